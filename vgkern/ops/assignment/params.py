"""The tensors and options of `assign`."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    cost: Tensor  # [batch_size, num_queries, num_targets]
    valid: Tensor | None = None  # bool, broadcastable to [batch_size, num_targets]


class Options(NamedTuple):
    backend: str = "auto"


class Results(NamedTuple):
    query_indices: Tensor  # [batch_size, num_targets]: each target's query, or -1
