"""Small test cases that cover every kernel, which `vgkern check` compares with the reference on the user's machine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.environment import ATTENTION_OPS, LOSS_OPS
from vgkern.nn.matcher import HungarianMatcher
from vgkern.ops.add_norm.api import dropout_add_layer_norm
from vgkern.ops.assignment.api import assign
from vgkern.ops.attention.api import ATTENTION, attention, co_attention, proposal_attention
from vgkern.ops.attention.params import Inputs, Options
from vgkern.ops.attention_loss.api import positionwise_attention_loss, proposal_attention_loss
from vgkern.ops.backends import backend
from vgkern.ops.dropout.api import activation_dropout
from vgkern.ops.nms.api import nms_1d, soft_nms_1d
from vgkern.ops.set_loss.api import set_loss
from vgkern.ops.spans.api import diou_1d, iou_1d, pairwise_giou_1d, span_loss

# The maximum absolute error, in units of the dtype's epsilon times the maximum absolute value.
TOLERANCE = {torch.float32: 100, torch.float16: 4, torch.bfloat16: 4}


class Check(NamedTuple):
    family: str
    name: str
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]]  # of the inputs, which are random
    function: Callable[..., Sequence[Tensor]]


def compare_with_reference(check: Check, device: torch.device, backend_name: str) -> tuple[bool, str]:
    """Return whether the outputs and gradients match the reference's, and the error as text."""
    try:
        # The first call traces the plan, and the second runs it.
        _compute_outputs_and_grads(check, device, backend_name, check.dtype)
        actual = _compute_outputs_and_grads(check, device, backend_name, check.dtype)
        expected = _compute_outputs_and_grads(check, device, "reference", torch.float64)
        error = (
            torch.stack(
                [
                    (actual_tensor - expected_tensor).abs().max() / expected_tensor.abs().max()
                    for actual_tensor, expected_tensor in zip(actual, expected, strict=True)
                ]
            )
            .max()
            .item()
        )
    except Exception as exception:  # a kernel that does not compile or launch fails the check, and the others still run
        return False, f"{type(exception).__name__}: {' '.join(str(exception).split())[-300:]}"
    return error <= TOLERANCE[check.dtype] * torch.finfo(check.dtype).eps, f"relative error {error:.1e}"


def _compute_outputs_and_grads(
    check: Check, device: torch.device, backend_name: str, dtype: torch.dtype
) -> list[Tensor]:
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(check.dtype).to(device, dtype).requires_grad_() for shape in check.shapes]
    with backend(backend_name):
        outputs = check.function(*inputs)
    grad_outputs = [torch.randn(output.shape).to(check.dtype).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]


def _sample_padding_mask(tokens: Tensor) -> Tensor:
    return (torch.rand(tokens.shape[::2]) < 0.3).to(tokens.device)


def _sample_windows(like: Tensor, num_queries: int, num_clips: int) -> Tensor:
    return torch.randint(num_clips + 1, (len(like), num_queries, 2)).sort().values.to(like.device)


def _run_attention_with_weights(query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    results = ATTENTION(
        Options(dropout_p=0.1, weights="averaged"), Inputs(query, key, value, padding=_sample_padding_mask(key))
    )
    return results.output, results.weights


def _run_attention_losses(logits: Tensor) -> Sequence[Tensor]:
    windows = _sample_windows(logits, *logits.shape[2:])
    return [
        loss(logits if from_logits else logits.softmax(-1), windows, from_logits=from_logits, reduction=reduction)
        for loss in (proposal_attention_loss, positionwise_attention_loss)
        for from_logits, reduction in ((False, "none"), (True, "mean"))
    ]


def _run_span_ops(a: Tensor, b: Tensor) -> Sequence[Tensor]:
    valid = (torch.rand(len(a)) < 0.7).to(a.device)
    return (
        span_loss(a, b, beta=0.5, valid=valid),
        iou_1d(a, b, fmt="center_width"),
        diou_1d(a, b, fmt="offsets"),
        pairwise_giou_1d(a[:20], b[:30]),
    )


def _run_set_loss(spans: Tensor, logits: Tensor, targets: Tensor) -> Sequence[Tensor]:
    valid = (torch.rand(targets.shape[:2]) < 0.6).to(targets.device)
    return set_loss(spans.sigmoid(), logits, targets.sigmoid(), valid)


# An op that returns indices is checked through the values that they select.


def _gather_assigned_costs(cost: Tensor) -> Sequence[Tensor]:
    valid = (torch.rand(cost.shape[::2]) < 0.8).to(cost.device)
    return [cost.gather(1, assign(cost, valid)[:, None].clamp(min=0))]


def _gather_matched_spans(spans: Tensor, logits: Tensor, targets: Tensor) -> Sequence[Tensor]:
    labels = targets.sigmoid().split([3, 0, 12, 1])
    outputs = {"pred_spans": spans.sigmoid(), "pred_logits": logits}
    pairs = HungarianMatcher()(outputs, {"span_labels": [{"spans": label} for label in labels]})
    samples = zip(spans + logits, labels, pairs, strict=True)
    return [
        torch.cat(
            [
                prediction[query_indices] * label[target_indices]
                for prediction, label, (query_indices, target_indices) in samples
            ]
        )
    ]


def _gather_kept_scores(spans: Tensor, scores: Tensor) -> Sequence[Tensor]:
    groups = torch.randint(3, scores.shape).to(scores.device)
    sorted_spans = spans.sort().values
    kept_indices, decayed_scores = soft_nms_1d(sorted_spans, scores, max_spans=40, groups=groups)
    return spans[nms_1d(sorted_spans, scores, 0.3)], scores[kept_indices] * decayed_scores


_LONG_SHAPE, _SHORT_SHAPE = (2, 2, 140, 64), (2, 2, 20, 64)
_ATTENTION_CASES: dict[str, tuple[Sequence[tuple[int, ...]], Callable[..., Sequence[Tensor]]]] = {
    "attention with padding and dropout, and its weights": ([_LONG_SHAPE] * 3, _run_attention_with_weights),
    "causal attention with a learned mask": (
        [(1, 2, 70, 24), (1, 2, 100, 24), (1, 2, 100, 40), (70, 100)],
        lambda q, k, v, mask: [attention(q, k, v, mask, is_causal=True)],
    ),
    "local attention": (
        [(1, 2, 64, 300)] * 3,
        lambda *qkv: [attention(qkv[0].mT, qkv[1].mT, qkv[2].mT, window_size=(9, 5))],
    ),
    "dropout with GELU, and with LayerNorm": (
        [(70, 200), (70, 200), (200,), (200,)],
        lambda x, *rest: [
            activation_dropout(x, 0.1, "gelu"),
            dropout_add_layer_norm(x, rest[0], rest[1], rest[2], 0.1),
        ],
    ),
    "co_attention": (
        [_LONG_SHAPE] * 3 + [_SHORT_SHAPE] * 3,
        lambda *qkv: co_attention(qkv[:3], qkv[3:], y_padding_mask=_sample_padding_mask(qkv[3]), dropout_p=0.1),
    ),
    "proposal_attention": (
        [_SHORT_SHAPE, _LONG_SHAPE, _LONG_SHAPE],
        lambda q, k, v: proposal_attention(q, k, v, _sample_windows(q, 20, 140), dropout_p=0.1),
    ),
}
CHECKS = [
    *(Check(ATTENTION_OPS, name, dtype, *case) for name, case in _ATTENTION_CASES.items() for dtype in TOLERANCE),
    Check(LOSS_OPS, "attention losses", torch.float32, [(3, 2, 7, 75)], _run_attention_losses),
    Check(LOSS_OPS, "assign", torch.float32, [(3, 70, 16)], _gather_assigned_costs),
    Check(LOSS_OPS, "HungarianMatcher", torch.float32, [(4, 10, 2), (4, 10, 2), (16, 2)], _gather_matched_spans),
    Check(LOSS_OPS, "set_loss", torch.float32, [(2, 40, 10, 2), (2, 40, 10, 2), (40, 5, 2)], _run_set_loss),
    Check(LOSS_OPS, "hard and soft NMS", torch.float32, [(1500, 2), (1500,)], _gather_kept_scores),
    Check(LOSS_OPS, "span ops", torch.float32, [(5000, 2)] * 2, _run_span_ops),
]
