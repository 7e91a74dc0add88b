"""The replacement rule for Moment-DETR's matcher and its copies."""

import contextlib
import numbers
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from vgkern.nn.adapters.proxy import sample_normal
from vgkern.nn.adapters.rule import ReplacementRule, TestCase, UnsupportedModuleError, has_attributes
from vgkern.nn.adapters.swapped import SwappedModule
from vgkern.nn.matcher import HungarianMatcher
from vgkern.ops.set_loss.params import PairingOptions
from vgkern.ops.set_loss.reference import compute_costs

COST_NAMES = "cost_class", "cost_span", "cost_giou"
# Moment-DETR computes GIoU in float32, even from float64 spans.
_COST_ATOL, _COST_RTOL = 1e-4, 1e-6


class SwappedMatcher(SwappedModule, HungarianMatcher):
    """The fused base class of a swapped matcher."""

    fused_forward = HungarianMatcher.forward


class _StrictDict(dict[str, Any]):
    """A dict that rejects iteration and any query of a missing key, which detects the use of an optional entry."""

    def __contains__(self, key: Any) -> bool:
        return self[key] is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]

    def __missing__(self, key: str) -> Any:
        raise UnsupportedModuleError(f"forward reads the entry {key!r}; expected only {list(dict.keys(self))}")

    def __iter__(self) -> NoReturn:
        raise UnsupportedModuleError(f"forward iterates over a dict; expected only lookups of {list(dict.keys(self))}")

    keys = values = items = __iter__


@contextlib.contextmanager
def _capture_cost_matrices(cls: type) -> Iterator[list[Tensor]]:
    """Yield a list of the nonempty cost matrices that methods of `cls` pass to scipy in the current thread."""
    import scipy.optimize  # a dependency of the matcher, not of vgkern

    solve_assignment, thread_id, matrices = scipy.optimize.linear_sum_assignment, threading.get_ident(), []

    def record_and_solve(cost_matrix: Any, maximize: bool = False) -> Any:
        if threading.get_ident() == thread_id and 0 not in np.shape(cost_matrix):
            matrices.append(torch.from_numpy(np.asarray(cost_matrix, np.float64) * (-1 if maximize else 1)))
        return solve_assignment(cost_matrix, maximize)

    modules = {
        scipy.optimize,
        *(sys.modules[base.__module__] for base in cls.__mro__ if base.__module__ in sys.modules),
    }
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name in [name for name, value in vars(module).items() if value is solve_assignment]:
                stack.callback(setattr, module, name, solve_assignment)
                setattr(module, name, record_and_solve)
        yield matrices


@contextlib.contextmanager
def _check_cost_matrices(module: Any, test_case: TestCase) -> Iterator[None]:
    """Raise on exit unless scipy received vgkern's cost matrix for each sample, up to an additive constant."""
    outputs, labels = test_case.arguments["outputs"], test_case.arguments["targets"]["span_labels"]
    options = PairingOptions(**{name: getattr(module, name) for name in COST_NAMES}, most=0)
    expected_matrices = [
        compute_costs(options, spans[None], logits[None], label["spans"][None])[0]
        for spans, logits, label in zip(outputs["pred_spans"], outputs["pred_logits"], labels, strict=True)
        if len(label["spans"])
    ]
    with _capture_cost_matrices(type(module)) as matrices:
        try:
            yield
        finally:  # scipy raises on a NaN cost, which is a difference too
            _compare_cost_matrices(matrices, expected_matrices, test_case)
    if len(matrices) != len(expected_matrices):
        raise UnsupportedModuleError(
            f"expected {len(expected_matrices)} cost matrices to reach scipy.optimize.linear_sum_assignment"
            f" {test_case.description}, got {len(matrices)}"
        )


def _compare_cost_matrices(actual_matrices: list[Tensor], expected_matrices: list[Tensor], test_case: TestCase) -> None:
    """Raise if a pair of cost matrices differs by more than an additive constant."""
    for actual, expected in zip(actual_matrices, expected_matrices, strict=False):
        if actual.shape != expected.shape:
            raise UnsupportedModuleError(
                f"the cost matrix has shape {tuple(actual.shape)} {test_case.description},"
                f" expected {tuple(expected.shape)}"
            )
        difference = actual - expected
        error, tolerance = difference.max() - difference.min(), _COST_ATOL + _COST_RTOL * expected.abs().max()
        if not error <= tolerance:
            raise UnsupportedModuleError(
                f"the cost matrix differs from vgkern's {test_case.description}:"
                f" maximum error {error:.2g}, tolerance {tolerance:.2g}"
            )


def _generate_test_cases(module: Any) -> Iterator[TestCase]:
    """Yield the test cases for a matcher."""
    if getattr(module, "span_loss_type", "l1") != "l1":
        raise UnsupportedModuleError(f"span_loss_type must be 'l1', got {module.span_loss_type!r}")

    def make_arguments(
        num_queries: int,
        target_counts: Sequence[int],
        center_range: tuple[float, float] = (0, 1),
        width_range: tuple[float, float] = (0, 1),
        logit_scale: float = 2,
    ) -> dict[str, Any]:
        def sample_spans(*shape: int) -> Tensor:
            return torch.stack([sample_normal(*shape).uniform_(*bounds) for bounds in (center_range, width_range)], -1)

        shape = len(target_counts), num_queries
        outputs = _StrictDict(pred_spans=sample_spans(*shape), pred_logits=logit_scale * sample_normal(*shape, 2))
        labels = [_StrictDict(spans=sample_spans(target_count)) for target_count in target_counts]
        return {"outputs": outputs, "targets": _StrictDict(span_labels=labels)}

    yield TestCase("with default arguments", make_arguments(10, [1, 2, 3, 8] * 8))
    yield TestCase("on very short spans", make_arguments(10, [8] * 4, center_range=(0, 1e-3), width_range=(0, 1e-4)))
    yield TestCase(
        "on spans outside [0, 1]",
        make_arguments(10, [8] * 4, center_range=(-300, 300), width_range=(0, 100)),
        optional=True,
    )
    yield TestCase("on negative widths", make_arguments(10, [8] * 4, width_range=(-1, 1)), optional=True)
    yield TestCase("on large logits", make_arguments(10, [8] * 4, logit_scale=30))
    yield TestCase("in evaluation mode", make_arguments(10, [8] * 4), training=False)
    yield TestCase("with many queries", make_arguments(130, [12, 1]))
    yield TestCase("with more targets than queries", make_arguments(3, [5, 3, 1]), optional=True)
    yield TestCase("on a sample with no target", make_arguments(3, [2, 0]), optional=True)


MATCHER_RULE = ReplacementRule(
    display_name="matcher",
    fused_class=SwappedMatcher,
    matches_structure=lambda module: has_attributes(module, **dict.fromkeys(COST_NAMES, numbers.Real)),
    member_names=(),
    argument_names=("outputs", "targets"),
    output_names=("indices",),
    generate_test_cases=_generate_test_cases,
    allowed_attribute_names=(*COST_NAMES, "span_loss_type", "foreground_label", "max_v_l"),
    check_intermediates=_check_cost_matrices,
)
