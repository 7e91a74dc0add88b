"""Moment-DETR's matcher, without host synchronization."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vgkern.ops.checks import check_choice, check_tensor
from vgkern.ops.set_loss.pairing import PAIR_SPANS
from vgkern.ops.set_loss.params import PairingInputs, PairingOptions


class HungarianMatcher(nn.Module):
    """A drop-in replacement for Moment-DETR's matcher, whose indices stay on the device.

    It minimizes cost_span * L1 - cost_giou * GIoU - cost_class * foreground probability. `span_loss_type` and `max_v_l`
    are accepted for compatibility with Moment-DETR's constructor, and are not stored.
    """

    def __init__(
        self,
        cost_class: float = 1.0,
        cost_span: float = 1.0,
        cost_giou: float = 1.0,
        span_loss_type: str = "l1",
        max_v_l: int = 75,
    ) -> None:
        super().__init__()
        check_choice("span_loss_type", span_loss_type, ["l1"])
        self.cost_class, self.cost_span, self.cost_giou = cost_class, cost_span, cost_giou

    def forward(self, outputs: Mapping[str, Any], targets: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Return (query indices, target indices) per sample: min(num_queries, count) pairs, ordered by query.

        Args:
            outputs: "pred_spans" as (center, width), and "pred_logits" with foreground first: (batch, num_queries, 2).
            targets: "span_labels", a list with {"spans": (count, 2)} for each sample.
        """
        spans = outputs["pred_spans"]
        check_tensor("pred_spans", spans)
        label_spans = [label["spans"] for label in targets["span_labels"]]
        target_spans = _concatenate_spans(label_spans, pred_spans=spans)
        target_counts = [label.shape[0] for label in label_spans]
        options = PairingOptions(
            cost_span=self.cost_span,
            cost_giou=self.cost_giou,
            cost_class=self.cost_class,
            most=_get_padded_target_count(target_counts),
        )
        pairs = PAIR_SPANS(
            options,
            PairingInputs(spans, outputs["pred_logits"], target_spans, _make_offsets(target_counts, spans.device)),
        )
        num_queries = spans.shape[1]
        sample_pairs = zip(target_counts, *(indices.split_with_sizes(target_counts) for indices in pairs), strict=True)
        return [
            (query_indices, target_indices)
            if target_count <= num_queries
            else (query_indices[:num_queries], target_indices[:num_queries])
            for target_count, query_indices, target_indices in sample_pairs
        ]

    def extra_repr(self) -> str:
        return f"cost_class={self.cost_class}, cost_span={self.cost_span}, cost_giou={self.cost_giou}"


def _concatenate_spans(label_spans: list[Tensor], pred_spans: Tensor) -> Tensor:
    """Concatenate `label_spans`. `pred_spans` provides the dtype and device of an empty result."""
    try:
        return torch.cat(label_spans) if label_spans else pred_spans.new_empty(0, 2)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"span_labels must contain (count, 2) spans on one device: {error}") from None


def _get_padded_target_count(target_counts: Sequence[int]) -> int:
    """Return the maximum of `target_counts` rounded up to a multiple of 8, which increases plan cache hits."""
    return (max([0, *target_counts]) + 7) // 8 * 8


def _make_offsets(target_counts: Sequence[int], device: torch.device) -> Tensor:
    """Return the prefix sums of `target_counts`, starting at 0, on `device`."""
    offsets = torch.tensor([0, *itertools.accumulate(target_counts)], device="cpu")
    if device.type == "cuda" and not torch.compiler.is_compiling():
        offsets = offsets.pin_memory()  # only a copy from pinned memory is guaranteed to be asynchronous
    return offsets.to(device, non_blocking=True)
