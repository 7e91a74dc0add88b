"""Non-contiguous tensor layouts."""

import torch


def make_noncontiguous(tensor, device):
    """Copy `tensor` to `device` with a random dimension order and a gap after each element."""
    order = [*torch.randperm(tensor.dim()).tolist(), tensor.dim()]
    return torch.empty_permuted((*tensor.shape, 2), order, dtype=tensor.dtype, device=device)[..., 1].copy_(tensor)
