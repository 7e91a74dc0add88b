"""The tensors and options of non-maximum suppression."""

from typing import NamedTuple

from torch import Tensor

ALL_SPANS = 2**62


class Inputs(NamedTuple):
    spans: Tensor  # [num_spans, 2]: start and end
    scores: Tensor  # [num_spans]
    groups: Tensor | None = None  # integer [num_spans]


class Options(NamedTuple):
    soft: bool
    iou_threshold: float = 1.0
    sigma: float = 1.0
    min_score: float = 0.0
    max_spans: int = ALL_SPANS
    backend: str = "auto"


class Results(NamedTuple):
    """The results of NMS. The size of indices and kept_scores is known on the host; they are padded with -1 and 0."""

    indices: Tensor
    kept_scores: Tensor
    kept_count: Tensor
    workspace: Tensor | None = None  # for the CUDA kernels, as is block_ranges
    block_ranges: Tensor | None = None
