"""The configurations that `vgkern tune` evaluates, and the shapes on which it times them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from vgkern.ops.attention.triton.configs import (
    ALL_FEATURES,
    ANY_LENGTH,
    FEW_QUERIES,
    KEY_LIMITS,
    BlockConfig,
    ConfigPair,
    get_untimed_configs,
    select_configs,
)


class Shape(NamedTuple):
    batch_size: int
    seqlen_q: int
    seqlen_k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


type ShapesByClass = Mapping[str, Sequence[Shape]]

_UP_TO_64, _UP_TO_128, _UP_TO_512 = KEY_LIMITS
GPU_SHAPES: ShapesByClass = {
    _UP_TO_64: [Shape(100, 128, 32), Shape(32, 75, 24), Shape(64, 50, 50)],
    _UP_TO_128: [Shape(32, 107, 107), Shape(100, 128, 128), Shape(100, 32, 128), Shape(32, 76, 76)],
    _UP_TO_512: [Shape(100, 161, 161), Shape(32, 256, 256), Shape(16, 512, 512), Shape(24, 200, 200)],
    FEW_QUERIES: [Shape(32, 10, 75), Shape(32, 8, 256), Shape(16, 8, 512)],
    ANY_LENGTH: [Shape(4, 400, 400), Shape(4, 1000, 1000), Shape(32, 107, 107)],
    ALL_FEATURES: [Shape(4, 1000, 1000), Shape(32, 107, 107), Shape(100, 161, 161)],
}
INTERPRETER_SHAPES: ShapesByClass = {_UP_TO_128: [Shape(1, 20, 70)], ANY_LENGTH: [Shape(1, 20, 70)]}


class Candidate(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    stage: str  # "forward" or "backward"
    config: BlockConfig | None  # None for SDPA, the baseline
    shapes: tuple[Shape, ...]
    other_stage_config: BlockConfig | None = None

    def get_config_pair(self) -> ConfigPair:
        assert self.config and self.other_stage_config
        other_config = self.other_stage_config._replace(precision=self.config.precision)
        return (
            ConfigPair(self.config, other_config) if self.stage == "forward" else ConfigPair(other_config, self.config)
        )


def generate_block_configs(dtype: torch.dtype, head_dim: int, stage: str) -> Iterator[BlockConfig]:
    """Yield the candidate configurations. A larger `head_dim` leaves fewer registers for a tile of scores."""
    is_float32 = dtype == torch.float32
    precision = "fp16x3" if is_float32 else "native"
    block_sizes = (16, 32) if head_dim > 64 else (32, 64)
    stage_counts = (1, 2) if is_float32 or stage == "backward" else (2, 3)
    if is_float32:  # for the shape class that excludes "fp16x3"
        for block_size, inner_block_size in (64, 32), (64, 16), (32, 32):
            if stage == "forward":
                yield BlockConfig(block_size, inner_block_size, 4, 1, "tf32x3")
            else:
                yield BlockConfig(inner_block_size, block_size, 4, 1, "tf32x3", dq_block_n=inner_block_size)
    if stage == "forward":
        for (block_m, num_warps), block_n, num_stages in itertools.product(
            [(64, 4), (128, 8)], block_sizes, stage_counts
        ):
            yield BlockConfig(block_m, block_n, num_warps, num_stages, precision, packs_key_padding=True)
        for block_n, num_warps in (32, 1), (64, 2), (64, 4):
            yield BlockConfig(16, block_n, num_warps, stage_counts[-1], precision, packs_key_padding=True)
        return
    for num_stages in stage_counts:
        yield BlockConfig(block_sizes[0], 64, 4, num_stages, precision, dq_block_n=32, packs_key_padding=True)
        for block_m in sorted({16, *block_sizes}):
            yield BlockConfig(block_m, 64, 4, num_stages, precision, key_axis=int(block_m == 64))
        if head_dim <= 64:
            yield BlockConfig(32, 128, 8 if is_float32 or head_dim == 64 else 4, num_stages, precision)


def is_eligible(stage: str, config: BlockConfig, shape_class: str) -> bool:
    """Return whether the entry for `shape_class` may use `config`."""
    if shape_class == ALL_FEATURES and config.precision == "fp16x3":
        return False
    if stage == "backward":
        return config.dq_block_n > 0 or shape_class not in (ALL_FEATURES, ANY_LENGTH)
    return config.block_m > 16 or shape_class == FEW_QUERIES


def generate_candidates(
    device: torch.device, dtype: torch.dtype, head_dim: int, shapes_by_class: ShapesByClass
) -> Iterator[Candidate]:
    """Yield, for each stage, SDPA, the shipped and untimed configurations, and generate_block_configs."""
    untimed_pair = get_untimed_configs(device, dtype, head_dim)
    default_pairs = [select_configs(device, dtype, head_dim, name, use_tuned=False) for name in shapes_by_class]
    for stage, other_stage_config in zip(ConfigPair._fields, reversed(untimed_pair), strict=True):
        yield Candidate(dtype, head_dim, stage, None, _collect_shapes(shapes_by_class, shapes_by_class))
        default_configs = [getattr(pair, stage) for pair in (*default_pairs, untimed_pair)]
        for config in dict.fromkeys([*default_configs, *generate_block_configs(dtype, head_dim, stage)]):
            if shape_classes := [name for name in shapes_by_class if is_eligible(stage, config, name)]:
                shapes = _collect_shapes(shapes_by_class, shape_classes)
                yield Candidate(dtype, head_dim, stage, config, shapes, other_stage_config)


def _collect_shapes(shapes_by_class: ShapesByClass, shape_classes: Iterable[str]) -> tuple[Shape, ...]:
    return tuple(dict.fromkeys(shape for name in shape_classes for shape in shapes_by_class[name]))
