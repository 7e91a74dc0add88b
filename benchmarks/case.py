"""The interface between a suite and the runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

VGKERN = "vgkern"  # the name of the provider under test

type Shape = tuple[int, ...]


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class BenchmarkConfig:
    """The command-line settings that a suite reads."""

    device: torch.device
    dtype: torch.dtype
    shapes: Sequence[Shape] = ()  # from --shape; they replace the suite's shapes
    use_sweep_shapes: bool = False  # from --wide
    compile_baselines: bool = True
    count_launches: bool = True

    def select_shapes(self, paper_shapes: Mapping[str, Shape], sweep_shapes: Sequence[Shape]) -> Mapping[str, Shape]:
        """Return the shapes to run, by label."""
        if not self.shapes and not self.use_sweep_shapes:
            return paper_shapes
        example = next(iter(paper_shapes.values()))
        for shape in self.shapes:
            if len(shape) != len(example):
                raise SystemExit(
                    f"--shape={format_shape(shape)} has {len(shape)} sizes, expected {len(example)} for this suite, "
                    f"such as {format_shape(example)}"
                )
        return {format_shape(shape): shape for shape in self.shapes or sweep_shapes}

    def randn(self, *shape: int) -> Tensor:
        """Call torch.randn with this device and dtype."""
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def compile_baseline(self, name: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """Return {name: `function` compiled for static shapes}, or {} if compile_baselines is False."""
        return {name: torch.compile(function, dynamic=False)} if self.compile_baselines else {}


@dataclass(frozen=True)
class Case:
    """One shape and mode of a suite, with the providers to compare."""

    label: str
    mode: str  # the cases of one mode share a geometric mean
    make_inputs: Callable[[], Sequence[Any]]
    providers: Mapping[str, Any]  # VGKERN, then the baselines; each is called with the inputs
    backward: bool  # differentiate with respect to each input that requires a gradient, and to `parameters`
    has_dropout: bool = False  # if True, the baselines' results are not compared with vgkern's
    # (provider, inputs) -> its measured dropout rate, and whether that is the requested one
    check_dropout: Callable[[Any, Sequence[Any]], tuple[float, bool]] | None = None
    parameters: dict[str, Sequence[Tensor]] = field(default_factory=dict)  # by provider
    backward_output_count: int | None = None  # backward starts from this many outputs; None means all
    output_masks: Sequence[Tensor | None] = ()  # for each output, True at the elements that are compared
    uncapturable_providers: Sequence[str] = ()  # those that a CUDA graph cannot capture, such as those that sync
    is_full_step: bool = False  # providers run their own backward and CUDA graphs; matmul time is reported separately
    non_baselines: Sequence[str] = ()  # providers that are timed, but never count as the fastest baseline
    flops: float = 0.0  # of the required matmuls, excluding recomputation and padded keys
    bytes: float = 0.0  # the minimum that must be read and written
