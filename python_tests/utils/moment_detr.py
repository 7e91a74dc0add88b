"""Moment-DETR's matching and losses computed per sample, with scipy and the naive formulas."""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

ENDPOINTS = {
    "start_end": lambda start, end: (start, end),
    "center_width": lambda center, width: (center - width / 2, center + width / 2),
    "offsets": lambda left, right: (-left, right),
}


def compute_naive_giou(a, b, fmt):
    (a_start, a_end), (b_start, b_end) = (ENDPOINTS[fmt](*spans.unbind(-1)) for spans in (a, b))
    intersection = (a_end.minimum(b_end) - a_start.maximum(b_start)).clamp(min=0)
    union = (a_end - a_start) + (b_end - b_start) - intersection
    hull = a_end.maximum(b_end) - a_start.minimum(b_start)
    return intersection / union - (hull - union) / hull


def match_with_scipy(spans, logits, targets, fmt="center_width", cost_span=10.0, cost_giou=1.0, cost_class=4.0):
    """Return the matched query indices of one sample in ascending order, and their target indices."""
    spans, logits, targets = (tensor.detach().double().cpu() for tensor in (spans, logits, targets))
    cost = (
        cost_span * torch.cdist(spans, targets, p=1)
        - cost_giou * compute_naive_giou(spans[:, None], targets, fmt)
        - cost_class * logits.softmax(-1)[:, :1]
    )
    return tuple(map(torch.from_numpy, linear_sum_assignment(cost)))


def compute_scipy_losses(spans, logits, targets, valid, fmt="center_width", eos_coef=0.1, **costs):
    layer_losses = []
    for layer_spans, layer_logits in zip(spans, logits, strict=True):
        matched_spans, matched_targets, classes = (
            [],
            [],
            torch.ones(layer_logits.shape[:2], dtype=torch.int64, device=spans.device),
        )
        for batch_idx, valid_mask in enumerate(valid):
            query_indices, target_indices = match_with_scipy(
                layer_spans[batch_idx], layer_logits[batch_idx], targets[batch_idx, valid_mask], fmt, **costs
            )
            matched_spans.append(layer_spans[batch_idx, query_indices])
            matched_targets.append(targets[batch_idx, valid_mask][target_indices])
            classes[batch_idx, query_indices] = 0
        matched_spans, matched_targets = torch.cat(matched_spans), torch.cat(matched_targets)
        label_loss = F.cross_entropy(layer_logits.mT, classes, logits.new_tensor([1, eos_coef]), reduction="none")
        layer_losses.append(
            (
                F.l1_loss(matched_spans, matched_targets),
                (1 - compute_naive_giou(matched_spans, matched_targets, fmt)).mean(),
                label_loss.mean(),
            )
        )
    return tuple(map(torch.stack, zip(*layer_losses, strict=True)))
