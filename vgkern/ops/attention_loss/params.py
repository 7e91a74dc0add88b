"""The tensors and options of an attention loss."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    # [batch_size, num_heads, num_queries, num_clips]. num_heads is optional, and source="log_mass" has no num_clips.
    attention: Tensor
    windows: Tensor  # int64 [batch_size, num_queries, 2]


class Options(NamedTuple):
    source: str  # what `attention` holds: "weights", "logits", or "log_mass" for the attention op's window_log_prob
    positionwise: bool = False
    reduction: str = "none"
    clips: int = 0  # num_clips, for source="log_mass" only
    backend: str = "auto"


class Results(NamedTuple):
    result: Tensor
    divisor: Tensor | None = None  # for a mean: the number of non-empty windows
    # From logits: [batch_size, num_queries, num_heads, 4], over all clips and over the window.
    softmax_stats: Tensor | None = None
    block_totals: Tensor | None = None


class Gradients(NamedTuple):
    grad_attention: Tensor


def view_as_4d(options: Options, attention: Tensor) -> Tensor:
    """Return a [batch_size, num_heads, num_queries, num_clips] view of `attention`."""
    if attention.dim() == 4:
        return attention
    return attention.unsqueeze(3 if options.source == "log_mass" else 1)
