"""The tensors and options of the set loss and of the matcher."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    spans: Tensor  # [num_layers, batch_size, num_queries, 2]
    logits: Tensor  # [num_layers, batch_size, num_queries, 2]: foreground, then background
    targets: Tensor  # [batch_size, max_targets, 2]
    valid: Tensor  # bool, broadcastable to [batch_size, max_targets]


class Options(NamedTuple):
    fmt: str
    cost_span: float
    cost_giou: float
    cost_class: float
    eos_coef: float
    backend: str = "auto"
    learns_targets: bool = False


class Results(NamedTuple):
    span: Tensor  # [num_layers], as are giou and label
    giou: Tensor
    label: Tensor
    matches: Tensor | None = None  # [num_layers, batch_size, num_queries]: each query's target, or -1
    num_pairs: Tensor | None = None  # [num_layers]: the divisor of the means
    loss_sums: Tensor | None = None  # [num_layers, batch_size, 4]: workspace for each sample's sums


class Gradients(NamedTuple):
    grad_spans: Tensor | None = None
    grad_logits: Tensor | None = None
    grad_targets: Tensor | None = None  # [num_layers, batch_size, max_targets, 2]


class PairingInputs(NamedTuple):
    spans: Tensor  # [batch_size, num_queries, 2]
    logits: Tensor  # [batch_size, num_queries, 2]
    targets: Tensor  # [total_targets, 2]: the concatenated targets of all samples
    bounds: Tensor  # int64 [batch_size + 1]: cumulative target counts, from 0


class PairingOptions(NamedTuple):
    cost_span: float
    cost_giou: float
    cost_class: float
    most: int  # the maximum number of targets per sample; exported programs store this name
    fmt: str = "center_width"
    backend: str = "auto"


class Pairs(NamedTuple):
    """The matched indices, each [total_targets]. A sample's range holds its pairs sorted by query, padded with -1."""

    paired_queries: Tensor
    paired_targets: Tensor
