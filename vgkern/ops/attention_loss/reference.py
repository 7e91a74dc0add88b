"""The attention losses in PyTorch ops: the reference implementation, which specifies the kernels."""

import math

import torch
from torch import Tensor

from vgkern.ops.attention_loss.params import Inputs, Options, Results, view_as_4d
from vgkern.ops.attention_loss.windows import is_window_empty, make_window_mask
from vgkern.ops.reduction import reduce_rows
from vgkern.ops.seeds import Seed

MIN_WEIGHT = 1e-10  # from logits, it applies only to a weight of exactly 0


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    windows, from_logits = inputs.windows, options.source == "logits"
    if options.source == "log_mass":
        return Results(result=compute_loss_from_log_prob(inputs.attention, windows, options.clips))
    attention = view_as_4d(options, inputs.attention)
    num_clips = attention.shape[3]
    in_window, is_empty = make_window_mask(windows, num_clips), is_window_empty(windows, num_clips)
    attention = attention.where(~is_empty[:, None, :, None] if from_logits else in_window[:, None], 0)
    if options.positionwise:
        log_probs = (
            _compute_log_mean_over_heads(_compute_safe_log_softmax(attention))
            if from_logits
            else _compute_clamped_log(attention.mean(1))
        )
        losses = -log_probs.where(in_window, 0).sum(-1) / in_window.sum(-1).clamp(min=1)  # eq. 7
    elif from_logits:
        losses = compute_loss_from_log_prob(compute_window_log_prob(attention, windows), windows, num_clips)
    else:
        losses = -_compute_clamped_log(attention.mean(1).sum(-1))  # eq. 8
    return Results(result=reduce_rows(losses, ~is_empty, options.reduction))


def compute_safe_softmax(logits: Tensor) -> Tensor:
    """Return the softmax over the last dimension, with zeros for a row of -inf."""
    is_fully_masked = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_fully_masked, 0).softmax(-1).masked_fill(is_fully_masked, 0)


def compute_window_log_prob(logits: Tensor, windows: Tensor) -> Tensor:
    """Return the log of each head's total weight in each window, as [batch_size, num_heads, num_queries]."""
    return _compute_safe_logsumexp(
        _compute_safe_log_softmax(logits).where(make_window_mask(windows, logits.shape[3])[:, None], -math.inf), -1
    )


def compute_loss_from_log_prob(window_log_prob: Tensor, windows: Tensor, num_clips: int) -> Tensor:
    """Return PRVG eq. 8 for each query."""
    return (-_compute_log_mean_over_heads(window_log_prob)).masked_fill(is_window_empty(windows, num_clips), 0)


def _compute_log_mean_over_heads(log_probs: Tensor) -> Tensor:
    log_sum = _compute_safe_logsumexp(log_probs, 1)
    return torch.where(log_sum == -math.inf, math.log(MIN_WEIGHT), log_sum - math.log(max(log_probs.shape[1], 1)))


def _compute_safe_log_softmax(logits: Tensor) -> Tensor:
    is_fully_masked = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(is_fully_masked, 0).log_softmax(-1).masked_fill(is_fully_masked, -math.inf)


def _compute_safe_logsumexp(log_probs: Tensor, dim: int) -> Tensor:
    """Return logsumexp. The gradient of torch's is NaN for a row of -inf, and too large for a row near -1e9."""
    is_fully_masked = (log_probs == -math.inf).all(dim, keepdim=True)
    log_probs = log_probs.masked_fill(is_fully_masked, 0)
    shift = log_probs.detach().logsumexp(dim, keepdim=True)
    return (
        (shift + (log_probs - shift).logsumexp(dim, keepdim=True)).masked_fill(is_fully_masked, -math.inf).squeeze(dim)
    )


def _compute_clamped_log(weights: Tensor) -> Tensor:
    return weights.masked_fill(weights < MIN_WEIGHT, MIN_WEIGHT).log()
