"""The set loss and its matching in PyTorch ops: the reference implementation, which specifies the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.assignment.reference import match_queries_to_targets
from vgkern.ops.seeds import Seed
from vgkern.ops.set_loss.params import Inputs, Options, PairingInputs, PairingOptions, Pairs, Results
from vgkern.ops.spans.reference import compute_giou, convert_to_start_end


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    spans, logits, targets, valid = inputs
    matches = _compute_matches(options, spans, logits, targets, valid)
    is_matched = matches >= 0
    # A query with no target compares a span of zeros with itself, which has loss 0.
    matched_targets = F.pad(targets, (0, 0, 1, 0))[None].take_along_dim(matches[..., None] + 1, 2)
    spans = spans.where(is_matched[..., None], 0)
    giou = compute_giou(convert_to_start_end(spans, options.fmt), convert_to_start_end(matched_targets, options.fmt))
    foreground_log_prob, background_log_prob = logits.log_softmax(-1).unbind(-1)
    pair_count = is_matched.sum((1, 2)).clamp(min=1)
    return Results(
        span=(spans - matched_targets).abs().sum((1, 2, 3)) / (2 * pair_count),
        giou=(1 - giou).sum((1, 2)) / pair_count,
        label=(-foreground_log_prob).where(is_matched, -options.eos_coef * background_log_prob).sum((1, 2))
        / max(is_matched.shape[1:].numel(), 1),
    )


def compute_pairs(options: PairingOptions, seed: Seed, inputs: PairingInputs) -> Pairs:
    spans, logits, targets, bounds = inputs
    total_targets = len(targets)
    target_indices = bounds[:-1, None] + torch.arange(options.most, device=bounds.device)
    padded_targets = F.pad(targets, (0, 0, 0, 1))[target_indices.clamp(0, total_targets)]
    matches = _compute_matches(options, spans, logits, padded_targets, valid=target_indices < bounds[1:, None])
    # A query with no target writes to an extra element, which is sliced off.
    destinations = (bounds[:-1, None] + (matches >= 0).cumsum(1) - 1).where(matches >= 0, total_targets).flatten()
    query_indices = torch.arange(matches.shape[1], device=bounds.device).expand_as(matches)
    return Pairs._make(
        bounds.new_full((total_targets + 1,), -1).scatter(0, destinations, indices.flatten())[:total_targets]
        for indices in (query_indices, matches)
    )


def _compute_matches(
    options: Options | PairingOptions, spans: Tensor, logits: Tensor, targets: Tensor, valid: Tensor
) -> Tensor:
    """Return each query's target, or -1."""
    return match_queries_to_targets(compute_costs(options, spans, logits, targets), valid)


def compute_costs(options: Options | PairingOptions, spans: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the matching costs [..., batch, queries, targets]."""
    spans, targets = torch.broadcast_tensors(spans.detach()[..., None, :], targets.detach()[:, None])
    return (
        options.cost_span * (spans - targets).abs().sum(-1)
        - options.cost_giou
        * compute_giou(convert_to_start_end(spans, options.fmt), convert_to_start_end(targets, options.fmt))
        - options.cost_class * logits.detach().softmax(-1)[..., :1]
    )
