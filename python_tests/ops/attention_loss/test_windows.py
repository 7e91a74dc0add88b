import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern


@given(st.integers(1, 2304), st.integers(0, 997), st.integers(0, 997))
def test_window_covers_overlapped_clips(num_clips, start_numerator, end_numerator):
    start, end = sorted([Fraction(start_numerator, 997), Fraction(end_numerator, 997)])
    first_clip = min(math.floor(start * num_clips), num_clips - 1)
    spans = torch.tensor([float(start), float(end)], dtype=torch.float64)
    assert vgkern.spans_to_windows(spans, num_clips).tolist() == [
        first_clip,
        max(math.ceil(end * num_clips), first_clip + 1),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("num_clips", [3, 10, 49, 100, 1800])
def test_aligned_span_excludes_adjacent_clips(dtype, num_clips):
    windows = torch.arange(num_clips)[:, None] + torch.tensor([0, 1])
    assert torch.equal(vgkern.spans_to_windows(windows.to(dtype) / num_clips, num_clips), windows)


def test_degenerate_spans_give_nonempty_windows():
    spans = torch.tensor([[1.0, 1.0], [0.8, 0.2], [-1.0, -0.5], [-1.0, math.inf], [math.nan, math.nan]])
    assert vgkern.spans_to_windows(spans, 10).tolist() == [[9, 10], [8, 9], [0, 1], [0, 10], [0, 1]]


def test_num_clips_per_video():
    spans = torch.tensor([0.5, 1.0]).expand(2, 3, 2)
    assert vgkern.spans_to_windows(spans, torch.tensor([[10], [4]]))[:, 0].tolist() == [[5, 10], [2, 4]]
