"""The tensors and options of a span op."""

from typing import Any, NamedTuple

from torch import Tensor

FORMATS = ("start_end", "center_width", "offsets")
OVERLAPS = ("giou", "iou", "diou")


class Inputs(NamedTuple):
    first: Tensor  # [..., 2]
    second: Tensor  # [..., 2], broadcastable with `first`
    valid: Tensor | None = None  # bool, broadcastable to the broadcast shape


class Options(NamedTuple):
    fmt: str
    overlap: str = "giou"
    pairwise: bool = False  # pairs each span of `first` [..., N, 2] with each of `second` [..., M, 2]
    is_loss: bool = False  # returns l1_weight * L1 + overlap_weight * (1 - overlap) in place of the overlap
    l1_weight: float = 0.0
    beta: float = 0.0
    overlap_weight: float = 1.0
    reduction: str = "none"
    backend: str = "auto"
    learns_first: bool = True  # which gradients backward writes
    learns_second: bool = False


class Results(NamedTuple):
    result: Tensor
    divisor: Tensor | None = None  # for a mean with `valid`: the number of valid pairs
    block_totals: Tensor | None = None


class Gradients(NamedTuple):
    """The results of the backward kernel, each [*broadcast shape, 2]."""

    grad_first: Tensor | None = None
    grad_second: Tensor | None = None


def get_broadcast_shape(options: Options, inputs: Inputs) -> Any:
    """Return the shape that the spans broadcast to, without the last dimension, or None if they do not broadcast."""
    first_shape, second_shape = tuple(inputs.first.shape[:-1]), tuple(inputs.second.shape[:-1])
    if options.pairwise:
        first_shape, second_shape = (*first_shape, 1), (*second_shape[:-1], 1, second_shape[-1])
    # torch.broadcast_shapes would import sympy, which is slow.
    size_pairs = list(
        zip(
            (1,) * (len(second_shape) - len(first_shape)) + first_shape,
            (1,) * (len(first_shape) - len(second_shape)) + second_shape,
            strict=True,
        )
    )
    if any(
        first_size != second_size and first_size != 1 and second_size != 1 for first_size, second_size in size_pairs
    ):
        return None
    return tuple(second_size if first_size == 1 else first_size for first_size, second_size in size_pairs)


def broadcast_inputs(options: Options, inputs: Inputs) -> Inputs:
    """Return views of the inputs, expanded to the broadcast shape."""
    shape, first_spans, second_spans = get_broadcast_shape(options, inputs), inputs.first, inputs.second
    if options.pairwise:
        first_spans, second_spans = first_spans.unsqueeze(-2), second_spans.unsqueeze(-3)
    valid = None if inputs.valid is None else inputs.valid.expand(shape)
    return Inputs(first_spans.expand((*shape, 2)), second_spans.expand((*shape, 2)), valid=valid)
