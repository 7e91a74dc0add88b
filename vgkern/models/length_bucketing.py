"""Length bucketing, which excludes most word padding from a CPU batch. Results change only by rounding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def run_in_length_buckets(
    function: Callable[..., Sequence[Tensor]],
    words: Tensor,
    padding: Tensor | None,
    *extra_inputs: Tensor,
    bucket_cost: float,
) -> Sequence[Tensor]:
    """Compute function(words, padding, *extra_inputs) on buckets of sentences of similar length.

    Every input and output has one row per sentence. A bucket is added if it saves more than `bucket_cost` tokens.
    Only CPU tensors are bucketed: on a GPU, reading the lengths would synchronize the host, and the extra launches
    would cost more than the padding.
    """
    if padding is None or not padding.is_cpu or torch.compiler.is_compiling() or len(padding) == 0:
        return function(words, padding, *extra_inputs)

    def run_bucket(rows: Tensor | slice, length: int) -> Sequence[Tensor]:
        return function(words[rows, :length], padding[rows, :length], *(tensor[rows] for tensor in extra_inputs))

    lengths, sorted_indices = (~padding * torch.arange(1, padding.shape[1] + 1)).amax(1).clamp(min=1).sort(stable=True)
    unique_lengths, row_counts = lengths.unique_consecutive(return_counts=True)
    bucket_sizes, bucket_lengths = zip(
        *_find_optimal_buckets(unique_lengths.tolist(), row_counts.tolist(), bucket_cost), strict=True
    )
    if len(bucket_sizes) == 1:
        return run_bucket(slice(None), bucket_lengths[0])
    results = map(run_bucket, sorted_indices.split(bucket_sizes), bucket_lengths)
    return [torch.cat(bucket_outputs)[sorted_indices.argsort()] for bucket_outputs in zip(*results, strict=True)]


def _find_optimal_buckets(lengths: list[int], row_counts: list[int], bucket_cost: float) -> list[tuple[int, int]]:
    """Return (row count, length) per bucket with minimal cost, given ascending `lengths` and their `row_counts`."""
    solutions: list[tuple[float, list[tuple[int, int]]]] = [(0.0, [])]  # (cost, buckets) for each prefix
    for last_index, length in enumerate(lengths):
        row_count, candidates = 0, []
        for first_index in range(last_index, -1, -1):
            row_count += row_counts[first_index]
            candidates.append((solutions[first_index][0] + row_count * length + bucket_cost, first_index, row_count))
        cost, first_index, row_count = min(candidates)
        solutions.append((cost, [*solutions[first_index][1], (row_count, length)]))
    return solutions[-1][1]
