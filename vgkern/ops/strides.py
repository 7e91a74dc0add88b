"""Allocation in the memory layout of another tensor."""

from torch import Tensor

from vgkern.ops.symbolic import sym_max


def new_empty_like(tensor: Tensor) -> Tensor:
    """Return a dense tensor with the dimension order of `tensor`, as torch.empty_like does, for symbolic tensors too.

    A broadcast dimension keeps its position.
    """
    source_strides = tensor.stride()
    dim_order = list(range(tensor.dim()))  # from the outermost dimension to the innermost
    non_broadcast_dims = [dim for dim in dim_order if source_strides[dim] != 0]
    for position, dim in zip(
        non_broadcast_dims, sorted(non_broadcast_dims, key=source_strides.__getitem__, reverse=True), strict=True
    ):
        dim_order[position] = dim
    strides, next_stride = [0] * len(dim_order), 1
    for dim in reversed(dim_order):
        strides[dim], next_stride = next_stride, next_stride * sym_max(tensor.shape[dim], 1)
    return tensor.new_empty_strided(tensor.shape, strides)
