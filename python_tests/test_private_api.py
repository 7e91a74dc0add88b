"""The private names of torch and Triton that vgkern uses."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vgkern
from vgkern.ops import private_api

SOURCE = Path(private_api.__file__).read_text()
NAMES = sorted(set(re.findall(r'"((?:torch|triton)[\w.]*:[\w.]+)"', SOURCE)))
NAMES += ["torch.autograd.forward_ad:_current_level", "torch.autograd.profiler:_is_profiler_enabled"]
# Names of the standard library, and vgkern's own extension.
NON_TORCH_NAMES = {"_make", "_replace", "_asdict", "_fields", "_field_defaults", "_ArgumentGroup", "_getframe", "_C"}


@pytest.mark.parametrize("name", NAMES)
def test_private_name_exists(name):
    if name.startswith("triton"):
        pytest.importorskip("triton")
    if "cuda" in name and not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")
    sentinel = object()
    assert private_api.resolve_or_default(name, sentinel) is not sentinel, (
        "vgkern takes a slower path without this name"
    )


@pytest.mark.parametrize(
    "owner, attribute",
    [
        (torch.Tensor, "__dlpack_c_exchange_api__"),
        (torch.compiler.assume_constant_result(lambda: None), "_dynamo_marked_constant"),
        *((torch.nn.TransformerDecoderLayer, f"_{prefix}_block") for prefix in ("sa", "mha", "ff")),
        *((torch.nn.Module(), f"_{prefix}_hooks") for prefix in ("forward_pre", "forward", "backward_pre", "backward")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_private_attribute_exists(owner, attribute):
    assert hasattr(owner, attribute)


MISSING_NAME_SCRIPT = """
import os, pkgutil, sys, traceback, torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

def check_attention(attention):
    x, tangent = torch.randn(2, 2, 1, 3, 4, generator=torch.Generator().manual_seed(0))
    function = lambda x: attention(x, x, x)
    with torch.device("cpu"):
        results = [function(x)]
    results += torch.autograd.grad(function(leaf := x.clone().requires_grad_()), leaf, tangent)
    results.append(torch.func.vmap(function)(x[None]))
    with forward_ad.dual_level():
        results.append(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent)
    with FlopCounterMode(display=False), torch.autocast("cpu", enabled=False):
        return [*results, function(x)]

expected = check_attention(lambda query, key, value: (query @ key.mT / 2).softmax(-1) @ value)
resolve_name = pkgutil.resolve_name
for missing_name in sys.argv[1:]:
    if os.fork() == 0:  # vgkern resolves the names when it is imported, so each case needs a process
        pkgutil.resolve_name = lambda name: resolve_name(name + "_moved" * (name == missing_name))
        try:
            import vgkern
            torch.testing.assert_close(check_attention(vgkern.attention), expected)
            print(missing_name, flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_ops_work_without_each_private_name():
    names = [name for name in NAMES if name.startswith("torch")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # CUDA and OpenMP are not fork-safe
    output = subprocess.check_output([sys.executable, "-c", MISSING_NAME_SCRIPT, *names], env=environment, text=True)
    assert output.split() == names


def test_missing_name_error_includes_name():
    with pytest.raises(ImportError, match=r"vgkern requires torch\._C:_missing"):
        private_api.resolve_symbol("torch._C:_missing")


def test_private_names_are_confined_to_private_api():
    trees = {path: ast.parse(path.read_text()) for path in Path(vgkern.__file__).parent.rglob("*.py")}
    trees = {path: tree for path, tree in trees.items() if path.name != "private_api.py"}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    vgkern_names = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    vgkern_names |= {
        node.attr for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    violations = []
    for path, node in nodes:
        if isinstance(node, ast.Attribute):
            names = (
                [node.attr]
                if node.attr not in vgkern_names | NON_TORCH_NAMES or ast.unparse(node) == "torch._C"
                else []
            )
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "triton")):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        else:
            continue
        violations += [f"{path.name}: {name}" for name in names if name.startswith("_") and not name.endswith("__")]
    assert not violations


def test_interpreter_patches_are_restored():
    pytest.importorskip("triton")
    script = """
import torch, triton.language as tl, vgkern
from triton.runtime import interpreter
owners = tl, tl.core, tl.math, tl.tensor, interpreter, interpreter.InterpreterBuilder, interpreter.InterpretedFunction
before = [dict(vars(owner)) for owner in owners]
with vgkern.backend("triton"):
    vgkern.attention(*torch.ones(3, 1, 1, 4, 16, dtype=torch.bfloat16), dropout_p=0.5)
print([name for owner, original in zip(owners, before) for name in original if vars(owner)[name] is not original[name]])
"""
    changed_names = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, text=True
    )
    assert changed_names.strip() == "[]"
