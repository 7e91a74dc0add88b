"""The tensors and options of dropout_add_layer_norm."""

from typing import Any, NamedTuple

from torch import Tensor

from vgkern.ops.symbolic import sym_min

# For each backend: the maximum number of partitions, and the number of elements per partition below that.
_PARTITIONING = {"cpu": (64, 16384), "triton": (512, 2048)}


def count_partitions(backend: str, numel: int) -> int:
    """Return the number of partial sums from which backward reduces the gradients of weight and bias."""
    max_partitions, elements_per_partition = _PARTITIONING[backend]
    return sym_min(max_partitions, (numel + elements_per_partition - 1) // elements_per_partition)


class Inputs(NamedTuple):
    x: Tensor  # [..., hidden_size]
    residual: Tensor  # [..., hidden_size]
    weight: Tensor | None = None  # [hidden_size]
    bias: Tensor | None = None  # [hidden_size]


class Options(NamedTuple):
    dropout_p: float
    eps: float
    backend: str = "auto"


class Results(NamedTuple):
    output: Tensor


class Gradients(NamedTuple):
    grad_x: Any = None
    grad_residual: Any = None
    grad_weight: Any = None
    grad_bias: Any = None
    partial_grads: Any = None  # float32 [partition_count, 2, hidden_size]: partial sums of grad_weight and grad_bias
