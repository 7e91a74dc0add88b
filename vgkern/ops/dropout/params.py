"""The tensors and options of activation_dropout."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("none", "relu", "gelu")
ROW_SIZE = 256  # the dropout mask treats the flattened tensor as rows of this many elements


class Inputs(NamedTuple):
    values: Tensor


class Options(NamedTuple):
    dropout_p: float
    activation: str
    backend: str = "auto"


class Results(NamedTuple):
    output: Tensor
