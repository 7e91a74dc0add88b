"""The variants of a published model that are timed. Each `prepare_*` function modifies `modules` in place."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.fx import GraphModule

import vgkern
from benchmarks.case import VGKERN
from benchmarks.published.workload import Workload
from vgkern.compiler.backend import compile_graph
from vgkern.compiler.rewrite import rewrite_graph

type PrepareFn = Callable[[nn.ModuleDict, Workload], None]


class Provider(NamedTuple):
    name: str  # in results files
    prepare_modules: PrepareFn
    prepare_gradient_check: PrepareFn | None = None  # None if the provider runs none of vgkern's code
    is_compiled: bool = False


def prepare_published(modules: nn.ModuleDict, workload: Workload) -> None:
    """Leave `modules` unmodified."""


def prepare_swapped(modules: nn.ModuleDict, workload: Workload) -> None:
    if workload.apply_patch:
        workload.apply_patch(modules["model"])
    vgkern.swap(modules["model"], verbose=False)
    _swap_criterion(modules)


def prepare_inductor(modules: nn.ModuleDict, workload: Workload) -> None:
    _compile_model(modules, "inductor")


def prepare_vgkern_backend(modules: nn.ModuleDict, workload: Workload) -> None:
    # The entry point "vgkern" names this function, and exists only after `pip install`.
    _compile_model(modules, compile_graph)
    _swap_criterion(modules)


def prepare_rewritten(modules: nn.ModuleDict, workload: Workload) -> None:
    """Apply the backend's rewrite without Inductor, so that the gradient check needs no second compilation."""

    def compile_without_inductor(graph_module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        rewrite_graph(graph_module)
        return graph_module.forward

    _compile_model(modules, compile_without_inductor, uses_cuda_graphs=False)
    _swap_criterion(modules)


def _compile_model(modules: nn.ModuleDict, backend: Any, uses_cuda_graphs: bool = True) -> None:
    mode = "reduce-overhead" if uses_cuda_graphs and next(modules.parameters()).is_cuda else None
    modules["model"] = cast(nn.Module, torch.compile(modules["model"], backend=backend, mode=mode))


def _swap_criterion(modules: nn.ModuleDict) -> None:
    if "criterion" in modules:
        vgkern.swap(modules["criterion"], verbose=False)


AS_PUBLISHED, TORCH_COMPILE, VGKERN_BACKEND = "as published", "torch.compile", "vgkern backend"

# By the value of --provider, in the order in which they run.
PROVIDERS = {
    "published": Provider(AS_PUBLISHED, prepare_published),
    "swap": Provider(VGKERN, prepare_swapped, prepare_swapped),
    "backend": Provider(VGKERN_BACKEND, prepare_vgkern_backend, prepare_rewritten, is_compiled=True),
    "compile": Provider(TORCH_COMPILE, prepare_inductor, is_compiled=True),
}
