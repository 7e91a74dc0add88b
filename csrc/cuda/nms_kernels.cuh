// Non-maximum suppression on a GPU. Each kept span depends on the previous ones, so a group is processed by one block,
// with its spans distributed over the threads. With several blocks, a second kernel merges their lists of kept spans.
#pragma once

#include "cuda/block.cuh"
#include "nms_problem.h"

namespace vgkern::cuda {

constexpr int kNmsThreads = 512;

// The unsuppressed spans, as a structure of arrays sorted by span index.
template <class Scalar>
struct Candidates {
  static constexpr int kNumArrays = 4;
  Scalar *starts, *ends, *scores;
  int* indices;

  Candidates() = default;
  VGKERN_DEVICE Candidates(Scalar* memory, int64_t size)
      : starts(memory), ends(starts + size), scores(ends + size), indices(reinterpret_cast<int*>(scores + size)) {}
};

// Returns the kept spans as (negated score, index). problem.block_ranges holds the range of each block.
template <class Scalar>
VGKERN_DEVICE Candidate<Scalar>* get_kept_spans(const NmsProblem& problem) {
  return reinterpret_cast<Candidate<Scalar>*>(problem.workspace.as<Scalar>() +
                                              Candidates<Scalar>::kNumArrays * int64_t(problem.num_spans));
}

VGKERN_DEVICE unsigned get_block_index(int64_t group) { return (unsigned(group) ^ unsigned(group >> 32)) % gridDim.x; }

// The spans of the groups that are assigned to this block.
template <class Scalar>
class BlockCandidates {
 public:
  // Shared memory holds up to `max_shared_spans`; more spans are stored in problem.workspace.
  VGKERN_DEVICE BlockCandidates(const NmsProblem& problem, int max_shared_spans) : problem_(problem) {
    // Each thread scans a contiguous range of indices, so that a prefix sum over the threads preserves the order.
    const int64_t indices_per_thread = ceil_div(problem.num_spans, blockDim.x);
    const Range index_range =
        Range{0, problem.num_spans}.get_block_at(threadIdx.x * indices_per_thread, indices_per_thread);
    int local_count = 0, preceding_count = 0;
    for (int index = int(index_range.first); index < index_range.end; ++index) {
      const unsigned block = get_block_index(problem.load_group(index));
      local_count += block == blockIdx.x;
      preceding_count += block < blockIdx.x;
    }
    const PrefixSum prefix_sum = block_scan_sum(local_count);
    size_ = prefix_sum.block_total;
    first_ = block_scan_sum(preceding_count).block_total;
    spans_ = {size_ <= max_shared_spans
                  ? static_cast<Scalar*>(get_dynamic_shared_memory())
                  : problem.workspace.as<Scalar>() + Candidates<Scalar>::kNumArrays * int64_t(first_),
              size_};
    for (int index = int(index_range.first), position = prefix_sum.exclusive_sum; index < index_range.end; ++index) {
      if (get_block_index(problem.load_group(index)) != blockIdx.x) continue;
      const Span<Scalar> span = problem.load_span<Scalar>(index);
      spans_.starts[position] = span.start;
      spans_.ends[position] = span.end;
      spans_.scores[position] = problem.load_score<Scalar>(index);
      spans_.indices[position++] = index;
    }
    __syncthreads();  // from here on only the scores change, and each is accessed by a single thread
    int other_group_count = 0;
    for (int position = threadIdx.x; position < size_; position += blockDim.x) {
      other_group_count += load_group_at(position) != load_group_at(0);
      local_best_.keep_better({-spans_.scores[position], position});
    }
    has_multiple_groups_ = block_scan_sum(other_group_count).block_total > 0;
  }

  // Returns the number of spans in the preceding blocks.
  VGKERN_DEVICE int get_first_position() const { return first_; }

  // Calls keep(output_index, span_index, score) from one thread per kept span, by descending score. Returns the count.
  template <class Keep>
  VGKERN_DEVICE int suppress(const Keep& keep) {
    const Suppression<Scalar> rule = problem_.rule.template to<Scalar>();
    int count = 0;
    for (; count < problem_.max_kept; ++count) {
      const Candidate<Scalar> best_candidate = block_reduce_best(local_best_);
      if (best_candidate.rank == kNoRank) break;
      if (is_assigned_to_thread(best_candidate.rank)) {
        keep(count, spans_.indices[best_candidate.rank], -best_candidate.key);
        spans_.scores[best_candidate.rank] = NAN;
      }
      update_scores(rule, best_candidate.rank);
    }
    return count;
  }

 private:
  VGKERN_DEVICE int64_t load_group_at(int position) const { return problem_.load_group(spans_.indices[position]); }

  VGKERN_DEVICE void update_scores(const Suppression<Scalar>& rule, int kept_position) {
    const Span<Scalar> kept_span{spans_.starts[kept_position], spans_.ends[kept_position]};
    const int64_t group = has_multiple_groups_ ? load_group_at(kept_position) : 0;
    local_best_ = {};
    VGKERN_OVERLAP_LOADS
    for (int position = threadIdx.x; position < size_; position += blockDim.x) {
      const Span<Scalar> span{spans_.starts[position], spans_.ends[position]};
      Scalar score = spans_.scores[position];
      if (score == score && (!has_multiple_groups_ || load_group_at(position) == group)) {
        const bool is_disjoint = span.end < kept_span.start || span.start > kept_span.end;
        score = is_disjoint ? rule.apply_min_score(score)
                            : rule.update_score(score, span, kept_span, [](Scalar x) { return std::exp(x); });
        spans_.scores[position] = score;
      }
      local_best_.keep_better({-score, position});
    }
  }

  const NmsProblem& problem_;
  Candidates<Scalar> spans_;
  int size_, first_;
  bool has_multiple_groups_;      // whether the block's spans belong to more than one group
  Candidate<Scalar> local_best_;  // over this thread's spans: (negated score, position)
};

// Pads the outputs and stores the count. Exactly one block calls this.
template <class Scalar>
VGKERN_DEVICE void finalize_outputs(const NmsProblem& problem, int count) {
  for (int position = count + threadIdx.x; position < problem.max_kept; position += blockDim.x)
    problem.store_kept(position, -1, Scalar(0));
  if (threadIdx.x == 0) *problem.kept_count.as<int64_t>() = count < problem.max_kept ? count : problem.max_kept;
}

template <class Scalar>
__global__ void __launch_bounds__(kNmsThreads) nms_kernel(const NmsProblem problem, int max_shared_spans) {
  BlockCandidates<Scalar> spans(problem, max_shared_spans);
  const int first = spans.get_first_position();
  const int count = spans.suppress([&](int position, int index, Scalar score) {
    if (gridDim.x == 1) {
      problem.store_kept(position, index, score);
    } else {
      get_kept_spans<Scalar>(problem)[first + position] = {-score, index};
    }
  });
  if (gridDim.x == 1) {
    finalize_outputs<Scalar>(problem, count);
  } else if (threadIdx.x == 0) {
    problem.block_ranges.as<Range>()[blockIdx.x] = {first, first + count};
  }
}

// Returns the number of spans in the sorted `list` that are better than `span`.
template <class Scalar>
VGKERN_DEVICE int count_better_spans(const Candidate<Scalar>* kept_spans, Range list, Candidate<Scalar> span) {
  int64_t low = list.first, high = list.end;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (kept_spans[middle].is_better_than(span)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return int(low - list.first);
}

// Runs on the grid of nms_kernel. A warp computes the output index of one kept span, with one lane per list.
template <class Scalar>
__global__ void nms_merge_kernel(const NmsProblem problem) {
  const Candidate<Scalar>* kept_spans = get_kept_spans<Scalar>(problem);
  const Range *block_ranges = problem.block_ranges.as<Range>(), block_range = block_ranges[blockIdx.x];
  const unsigned lane = threadIdx.x % kWarpSize;
  for (int64_t index = block_range.first + threadIdx.x / kWarpSize; index < block_range.end;
       index += blockDim.x / kWarpSize) {
    const Candidate<Scalar> span = kept_spans[index];
    int better_count = 0;
    for (unsigned list = lane; list < gridDim.x; list += kWarpSize)
      better_count += count_better_spans(kept_spans, block_ranges[list], span);
    const int position = warp_reduce_sum(better_count);
    if (position >= problem.max_kept) break;
    if (lane == 0) problem.store_kept(position, span.rank, -span.key);
  }
  if (blockIdx.x != 0) return;
  int count = 0;
  for (unsigned list = lane; list < gridDim.x; list += kWarpSize) count += int(block_ranges[list].size());
  finalize_outputs<Scalar>(problem, warp_reduce_sum(count));
}

}  // namespace vgkern::cuda
