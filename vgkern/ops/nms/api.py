"""Non-maximum suppression, with its validation, allocation and launch code.

The number of kept spans depends on the values, so on a GPU each call synchronizes once to read it.
"""

import math
import operator

import torch
from torch import Tensor

from vgkern.ops import reduction
from vgkern.ops.backends import get_extension_unsupported_reason
from vgkern.ops.checks import check_tensor, validate_number
from vgkern.ops.extension import native
from vgkern.ops.nms import reference
from vgkern.ops.nms.params import ALL_SPANS, Inputs, Options, Results
from vgkern.ops.op import Op
from vgkern.ops.plans import launch_extension
from vgkern.ops.precision import cast_to_dtype, promote_to_compute_dtype
from vgkern.ops.private_api import is_tracing_or_in_dispatch_mode
from vgkern.ops.seeds import Seed
from vgkern.ops.spans.checks import check_real_dtype
from vgkern.ops.symbolic import sym_min

MAX_SPAN_COUNT = 2**30  # the kernels use int32 indices


def nms_1d(spans: Tensor, scores: Tensor, iou_threshold: float, *, groups: Tensor | None = None) -> Tensor:
    """Return the indices of the spans whose IoU with every better kept span is at most `iou_threshold`, best first.

    Args:
        spans: (count, 2): start and end.
        scores: (count). Ties go to the lower index. A span whose score is NaN is never kept.
        iou_threshold: from 0 to 1.
        groups: (count) integers, such as classes or videos. A span suppresses only spans in the same group.
    """
    results = NMS(Options(soft=False, iou_threshold=iou_threshold), Inputs(spans, scores, groups))
    return results.indices[_select_kept(results)]


def soft_nms_1d(
    spans: Tensor,
    scores: Tensor,
    *,
    sigma: float = 0.5,
    min_score: float = 0.001,
    max_spans: int | None = None,
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Repeatedly keep the best span, multiply other scores by exp(-IoU^2 / sigma), and drop those below min_score.

    `spans`, `scores` and `groups` are as in nms_1d. It stops after `max_spans`, counted over all groups.

    Returns:
        The kept spans' indices, best first, and their decayed scores, which have no gradient.
    """
    max_span_count = ALL_SPANS if max_spans is None else max_spans
    results = NMS(
        Options(soft=True, sigma=sigma, min_score=min_score, max_spans=max_span_count), Inputs(spans, scores, groups)
    )
    kept_positions = _select_kept(results)
    return results.indices[kept_positions], results.kept_scores[kept_positions]


def _select_kept(results: Results) -> Tensor | slice:
    # A tracer would record the count as a constant.
    if torch.compiler.is_compiling() or is_tracing_or_in_dispatch_mode():
        return (results.indices >= 0).nonzero()[:, 0]
    return slice(results.kept_count.item())


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    spans, scores, groups = inputs
    check_real_dtype("spans", spans)
    check_real_dtype("scores", scores, spans.device)
    if spans.dim() != 2 or spans.shape[1] != 2:
        raise ValueError(f"spans must be (count, 2), got {tuple(spans.shape)}")
    if groups is not None:
        check_tensor("groups", groups, spans.device)
        if groups.is_floating_point() or groups.is_complex():
            raise TypeError(f"groups must have an integer dtype, got {groups.dtype}")
    for name, values in ("scores", scores), ("groups", groups):
        if values is not None and values.shape != spans.shape[:1]:
            raise ValueError(f"{name} must be (count,) = ({spans.shape[0]},), got {tuple(values.shape)}")
    return _validate_options(options)


def _validate_options(options: Options) -> Options:
    iou_threshold = validate_number("iou_threshold", options.iou_threshold)
    sigma, min_score = validate_number("sigma", options.sigma), validate_number("min_score", options.min_score)
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {iou_threshold}")
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be above 0 and finite, got {sigma}")
    if not min_score >= 0:
        raise ValueError(f"min_score must be 0 or more, since decay would raise a negative score, got {min_score}")
    try:
        max_spans = operator.index(options.max_spans)
    except TypeError:
        raise TypeError(f"max_spans must be an integer or None, got {type(options.max_spans).__name__}") from None
    if max_spans < 0:
        raise ValueError(f"max_spans must be 0 or more, or None, got {max_spans}")
    return options._replace(iou_threshold=iou_threshold, sigma=sigma, min_score=min_score, max_spans=max_spans)


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    spans, scores = inputs.spans, inputs.scores
    if not options.soft and not (spans.is_floating_point() and scores.is_floating_point()):
        spans = spans.double()  # float32 merges integers above 2^24, which changes the kept indices
    spans, scores = promote_to_compute_dtype(spans, scores)
    return Inputs(spans, scores, groups=None if inputs.groups is None else cast_to_dtype(inputs.groups, torch.int64))


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    scores = inputs.scores
    num_spans = scores.shape[0]
    max_kept = sym_min(num_spans, options.max_spans)
    needs_workspace = reduction.uses_cuda_blocks(scores)
    return Results(
        indices=scores.new_empty(max_kept, dtype=torch.int64),
        kept_scores=scores.new_empty(max_kept),
        kept_count=scores.new_empty((), dtype=torch.int64),
        workspace=scores.new_empty((6, num_spans)) if needs_workspace else None,
        block_ranges=scores.new_empty((native.CUDA_MAX_BLOCKS, 2), dtype=torch.int64) if needs_workspace else None,
    )


def _launch_kernel(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    # Checked at launch: under torch.compile the count is often data-dependent, so validation cannot branch on it.
    if inputs.scores.shape[0] > MAX_SPAN_COUNT:
        raise ValueError(f"spans must have at most {MAX_SPAN_COUNT} rows, got {inputs.scores.shape[0]}")
    fields = {
        **inputs._asdict(),
        **results._asdict(),
        **options._asdict(),
        "num_spans": inputs.scores.shape[0],
        "max_kept": results.indices.shape[0],
    }
    launch_extension("nms", inputs.spans.device, fields)


NMS = Op(
    "nms",
    display_name="non-maximum suppression",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=Results._fields,
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_extension_unsupported_reason(inputs.spans.device),
    allocate=_allocate_results,
    launch=_launch_kernel,
    reference=reference.compute_reference,
)
