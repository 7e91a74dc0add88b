"""Non-maximum suppression in PyTorch ops: the reference implementation. It synchronizes once per kept span."""

import math

import torch

from vgkern.ops.nms.params import Inputs, Options, Results
from vgkern.ops.seeds import Seed
from vgkern.ops.spans.reference import compute_giou


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    spans, scores, groups = inputs
    max_kept = min(len(scores), options.max_spans)
    indices, kept_scores = scores.new_full((max_kept,), -1, dtype=torch.int64), scores.new_zeros(max_kept)
    for output_index in range(max_kept):
        # A kept or suppressed span has a score of NaN.
        remaining_indices = (~scores.isnan()).nonzero()[:, 0]
        if len(remaining_indices) == 0:
            break
        best_index = remaining_indices[scores[remaining_indices].argmax()]
        indices[output_index], kept_scores[output_index] = best_index, scores[best_index]
        giou = compute_giou(spans, spans[best_index].expand_as(spans))
        if options.soft:
            updated_scores = (scores * (-giou.square() / options.sigma).exp()).where(giou > 0, scores)
            updated_scores = updated_scores.masked_fill(updated_scores < options.min_score, math.nan)
        else:
            updated_scores = scores.masked_fill(giou > options.iou_threshold, math.nan)
        scores = (
            updated_scores if groups is None else updated_scores.where(groups == groups[best_index], scores)
        ).index_fill(0, best_index, math.nan)
    return Results(indices=indices, kept_scores=kept_scores, kept_count=(indices >= 0).sum())
