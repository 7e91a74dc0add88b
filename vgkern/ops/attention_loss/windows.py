"""Windows: integer [first, last) ranges of clips, one for each sentence. An empty one marks a padded sentence."""

import torch
from torch import Tensor

from vgkern.ops.checks import check_broadcasts, check_tensor

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def spans_to_windows(spans: Tensor, num_clips: int | Tensor) -> Tensor:
    """Return the range of clips that each span overlaps, with at least one clip.

    Args:
        spans: (..., 2), start and end as fractions of the video.
        num_clips: the video's number of clips; or a tensor of counts that broadcasts to (...), such as (batch, 1).

    Returns:
        (..., 2) int64. Zero the rows of padded sentences afterwards, to make their windows empty.
    """
    check_tensor("spans", spans)
    if spans.dim() == 0 or spans.shape[-1] != 2:
        raise ValueError(f"spans must be (..., 2), got {tuple(spans.shape)}")
    if not spans.is_floating_point():
        raise TypeError(f"spans must be floating point, as fractions of the video, got {spans.dtype}")
    if isinstance(num_clips, Tensor):
        check_tensor("num_clips", num_clips, spans.device)
        check_broadcasts("num_clips", num_clips, spans.shape[:-1], "the spans' shape without its last dimension")
    elif num_clips < 1:
        raise ValueError(f"num_clips must be 1 or more, got {num_clips}")
    dtype = torch.promote_types(spans.dtype, torch.float32)
    start, end = spans.detach().to(dtype).nan_to_num().clamp(0, 1).unbind(-1)
    # An endpoint on a boundary between clips may have been rounded across it.
    tolerance = 2 * torch.finfo(dtype).eps
    window_start = (start * num_clips * (1 + tolerance)).floor().long().clamp(max=num_clips - 1)
    window_end = (end * num_clips * (1 - tolerance)).ceil().long().maximum(window_start + 1)
    return torch.stack([window_start, window_end], -1)


def check_windows(windows: Tensor, batch_size: int, num_queries: int, device: torch.device) -> None:
    check_tensor("windows", windows, device)
    if windows.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"windows must be integer ranges of clips, as spans_to_windows returns, got {windows.dtype}")
    if windows.shape != (batch_size, num_queries, 2):
        raise ValueError(
            f"windows must be (batch, queries, 2) = {batch_size, num_queries, 2}, got {tuple(windows.shape)}"
        )


def make_window_mask(windows: Tensor, num_clips: int) -> Tensor:
    """Return a bool mask [..., num_clips] that is True inside each window."""
    clip_indices = torch.arange(num_clips, device=windows.device)
    return (clip_indices >= windows[..., :1]) & (clip_indices < windows[..., 1:])


def is_window_empty(windows: Tensor, num_clips: int) -> Tensor:
    window_start, window_end = windows.clamp(0, num_clips).unbind(-1)
    return window_end <= window_start
