"""Block sizes and algorithms of the attention kernels. They are looked up, so nothing is tuned in a training loop.

An entry is named by dtype size, head dimension and shape class. It is taken from the first of these that has it:

1. The file that `vgkern tune` wrote for this GPU, Triton version and vgkern version.
2. The section of configs.json for this architecture, whose entries were verified and timed on such a GPU.
   Those of its "standard attention" section were not verified with co-attention or target ranges, which skip them.
3. An untimed section of configs.json, chosen from the register, spill and instruction counts of tools.compile_check.
   sm_90 and sm_100 read operands from their 227 KiB of shared memory. The others hold operands in registers, and have
   as little as 99 KiB.
"""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from vgkern.environment import get_versions
from vgkern.ops.plans import clear_plan_cache

SHIPPED_CONFIGS_PATH = Path(__file__).with_name("configs.json")

# Shape classes. Every table has an ALL_FEATURES entry, which is used where it has none for the other classes.
ALL_FEATURES = "all features"  # two passes and no "fp16x3": for causal and local attention, and for TF32
ANY_LENGTH = "any length"  # two passes: for attn_mask, long sequences and few heads
FEW_QUERIES = "few queries"
KEY_LIMITS = {"up to 64 keys": 64, "up to 128 keys": 128, "up to 512 keys": 512}
MAX_FEW_QUERIES = 16
MIN_ONE_PASS_HEAD_COUNT = 128  # batch x heads; with fewer, a program per head would leave multiprocessors idle


class BlockConfig(NamedTuple):
    """The tunable part of a forward or backward kernel."""

    block_m: int  # queries per tile; 64 is the minimum for sm_90's matrix instruction
    block_n: int  # keys per tile
    num_warps: int
    num_stages: int
    precision: str = "native"  # see matmul.py
    # Backward in two passes: the dQ programs own block_n queries each, and take this many keys per step. 0: one pass.
    dq_block_n: int = 0
    key_axis: int = 0  # backward: 0 for score tiles [block_n, block_m], and 1 for [block_m, block_n]
    packs_key_padding: bool = False  # see pack_key_padding in memory.py


class ConfigPair(NamedTuple):
    """The configurations of a forward and a backward kernel.

    Both have the same precision, since backward must recompute the forward pass's scores bit for bit.
    """

    forward: BlockConfig
    backward: BlockConfig


_override: ConfigPair | None = None


@contextlib.contextmanager
def override_configs(pair: ConfigPair) -> Iterator[None]:
    """Use `pair` for every shape inside this context, in all threads."""
    global _override
    previous_override, _override = _override, pair
    clear_plan_cache()
    try:
        yield
    finally:
        _override = previous_override
        clear_plan_cache()


def classify_shapes(head_count: int, seqlens: Sequence[tuple[int, int]]) -> str:
    """Return the shape class for the (seqlen_q, seqlen_k) of a launch's problems; head_count is batch x heads."""
    max_seqlen = 512 if head_count >= MIN_ONE_PASS_HEAD_COUNT else 128
    if any(seqlen_k > max_seqlen for _, seqlen_k in seqlens):
        return ANY_LENGTH
    # Co-attention takes the class of its shorter sequence. One pass loops over the key blocks of the other.
    shape_class = next(
        shape_class for shape_class, limit in KEY_LIMITS.items() if any(seqlen_k <= limit for _, seqlen_k in seqlens)
    )
    has_few_queries = KEY_LIMITS[shape_class] > 64 and all(seqlen_q <= MAX_FEW_QUERIES for seqlen_q, _ in seqlens)
    return FEW_QUERIES if has_few_queries else shape_class


def format_entry_name(dtype: torch.dtype, head_dim_padded: int, shape_class: str) -> str:
    return f"{8 * dtype.itemsize}-bit, head_dim {max(head_dim_padded, 32)}, {shape_class}"


def select_configs(
    device: torch.device,
    dtype: torch.dtype,
    head_dim_padded: int,
    shape_class: str,
    *,
    use_tuned: bool = True,
    is_standard_attention: bool = True,
) -> ConfigPair:
    """Return the entry for `shape_class`, or for ALL_FEATURES. `use_tuned=False` ignores the file of `vgkern tune`."""
    if _override is not None:
        return _override
    entries = _load_shipped_entries(get_device_arch(device), is_standard_attention)
    if use_tuned:
        entries = entries | _load_tuned_entries(get_tuned_configs_path(device))
    all_features_entry = entries[format_entry_name(dtype, head_dim_padded, ALL_FEATURES)]
    return entries.get(format_entry_name(dtype, head_dim_padded, shape_class), all_features_entry)


def get_untimed_configs(device: torch.device, dtype: torch.dtype, head_dim_padded: int) -> ConfigPair:
    """Return the two-pass configuration that fits every GPU of this architecture, with every feature enabled."""
    return _load_untimed_entries(get_device_arch(device))[format_entry_name(dtype, head_dim_padded, ALL_FEATURES)]


def get_device_arch(device: torch.device) -> int:
    """Return the compute capability as one number, such as 90."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return 10 * major + minor
    # CPU tensors are either interpreted, or compiled for the GPU of a stub driver.
    return 90 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def get_tuned_configs_path(device: torch.device) -> Path:
    """Return the file in the user's cache directory for this GPU, Triton version and vgkern version."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    file_name = f"{device_name}-triton-{triton.__version__}-vgkern-{_get_package_version()}.json"
    return Path(os.environ.get("VGKERN_CACHE_DIR") or cache_home / "vgkern") / re.sub(r"[^\w.]+", "-", file_name)


def serialize_entries(entries: dict[str, ConfigPair]) -> dict[str, Any]:
    return {
        name: {stage: config._asdict() for stage, config in pair._asdict().items()} for name, pair in entries.items()
    }


def store_tuned_entries(device: torch.device, entries: dict[str, ConfigPair]) -> Path:
    """Add `entries` to this device's file, and return its path."""
    path = get_tuned_configs_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_text(json.dumps(serialize_entries(_load_tuned_entries(path) | entries), indent=1) + "\n")
    temporary_path.replace(path)
    _load_tuned_entries.cache_clear()
    clear_plan_cache()
    return path


def _parse_entries(entries: dict[str, Any]) -> dict[str, ConfigPair]:
    pairs = {
        name: ConfigPair(BlockConfig(**entry["forward"]), BlockConfig(**entry["backward"]))
        for name, entry in entries.items()
    }
    for name, (forward, backward) in pairs.items():
        if forward.precision != backward.precision:
            raise ValueError(f"{name!r} must have one precision, got {forward.precision} and {backward.precision}")
    return pairs


@functools.cache
def _load_section(name: str) -> dict[str, ConfigPair]:
    return _parse_entries(json.loads(SHIPPED_CONFIGS_PATH.read_text()).get(name, {}))


def _load_untimed_entries(arch: int) -> dict[str, ConfigPair]:
    return _load_section("operands in shared memory" if arch // 10 in (9, 10) else "operands in registers")


def _load_shipped_entries(arch: int, is_standard_attention: bool) -> dict[str, ConfigPair]:
    standard_entries = _load_section(f"sm_{arch}, standard attention") if is_standard_attention else {}
    return _load_untimed_entries(arch) | standard_entries | _load_section(f"sm_{arch}")


@functools.cache
def _load_tuned_entries(path: Path) -> dict[str, ConfigPair]:
    """Load the entries at `path`. They are cached, so that a forward pass and its backward pass use the same ones."""
    try:
        return _parse_entries(json.loads(path.read_text()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        warnings.warn(f"ignoring {path} ({error!r}); run `vgkern tune` to write it again", stacklevel=2)
        return {}


@functools.cache
def _get_package_version() -> str:
    return get_versions()["vgkern"]
