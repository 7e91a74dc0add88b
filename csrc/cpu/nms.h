// Non-maximum suppression on the CPU. Each thread processes whole groups, whose kept spans are then merged.
#pragma once

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "nms_problem.h"

namespace vgkern::cpu {
namespace {

constexpr int64_t kMinPairsForThreads = 1 << 19;

// The unsuppressed spans of one group, as a structure of arrays sorted by span index.
template <class Scalar>
class Candidates {
 public:
  using KeptSpan = Candidate<Scalar>;  // key: the negated score; rank: the span index

  Candidates(const NmsProblem& problem, int* indices, int size)
      : rule_(problem.rule.to<Scalar>()), indices_(indices), size_(size), storage_(3 * round_up(size, kWidth), NAN) {
    starts_ = storage_.data();
    ends_ = starts_ + storage_.size() / 3;
    scores_ = ends_ + storage_.size() / 3;
    for (int position = 0; position < size; ++position) {
      const Span<Scalar> span = problem.load_span<Scalar>(indices[position]);
      starts_[position] = span.start;
      ends_[position] = span.end;
      scores_[position] = problem.load_score<Scalar>(indices[position]);
    }
  }

  // Writes up to `max_kept` spans to `kept_spans`, by descending score.
  void suppress(int max_kept, KeptSpan* kept_spans) {
    Candidate<Scalar> best_candidate = update_scores([](Lanes scores, Span<Lanes>) { return scores; });
    for (int count = 0; count < max_kept && best_candidate.rank != kNoRank; ++count) {
      kept_spans[count] = {best_candidate.key, indices_[best_candidate.rank]};
      const Span<Lanes> kept_span{Lanes{} + starts_[best_candidate.rank], Lanes{} + ends_[best_candidate.rank]};
      scores_[best_candidate.rank] = NAN;
      if (size_ > kWidth && num_remaining_ < size_ - size_ / 4) compact_candidates();
      best_candidate = update_scores([rule = rule_, kept_span](Lanes scores, Span<Lanes> spans) {
        return rule.update_score(scores, spans, kept_span, [](Lanes x) { return vector_exp<Scalar>(x); });
      });
    }
  }

 private:
  using Lanes = Vector<Scalar>;
  using Position = std::conditional_t<sizeof(Scalar) == 4, int32_t, int64_t>;
  using Positions = Vector<Position>;
  static constexpr int kWidth = kVectorBytes / sizeof(Scalar);

  // Updates every score and returns the best candidate, in one pass.
  template <class Update>
  VGKERN_INLINE Candidate<Scalar> update_scores(const Update& update) {
    Candidate<Lanes, Positions> best_candidate;
    Positions remaining_counts{};
    const Scalar *starts = starts_, *ends = ends_;
    Scalar* scores = scores_;
    for (int first = 0, size = size_; first < size; first += kWidth) {
      const Lanes score = update(load(scores + first), {load(starts + first), load(ends + first)});
      store(scores + first, score);
      best_candidate.keep_better({-score, get_lane_indices<Position>() + first});
      remaining_counts = score == score ? remaining_counts + 1 : remaining_counts;
    }
    num_remaining_ = int(reduce_lane_sum<Position>(remaining_counts));
    return reduce_lane_best<Scalar, Position>(best_candidate);
  }

  void compact_candidates() {
    int count = 0;
    for (int position = 0; position < size_; ++position) {
      const Scalar score = scores_[position];
      starts_[count] = starts_[position];
      ends_[count] = ends_[position];
      indices_[count] = indices_[position];
      scores_[count] = score;
      count += score == score;
    }
    std::fill(scores_ + count, scores_ + round_up(count, kWidth), NAN);
    size_ = count;
  }

  const Suppression<Scalar> rule_;
  int* indices_;
  int size_, num_remaining_ = 0;
  std::vector<Scalar> storage_;
  Scalar *starts_, *ends_, *scores_;
};

// Fills `indices` group by group, each in ascending order, and returns the range of each group.
inline std::vector<Range> sort_into_groups(const NmsProblem& problem, std::vector<int>& indices) {
  if (!problem.groups) {
    std::iota(indices.begin(), indices.end(), 0);
    return {{0, problem.num_spans}};
  }
  std::unordered_map<int64_t, int> positions;  // the size of each group, later its next free position
  for (int index = 0; index < problem.num_spans; ++index) ++positions[problem.load_group(index)];
  std::vector<Range> group_ranges;
  for (auto& [group, position] : positions) {
    const int64_t first = group_ranges.empty() ? 0 : group_ranges.back().end;
    group_ranges.push_back({first, first + position});
    position = int(first);
  }
  for (int index = 0; index < problem.num_spans; ++index) indices[positions[problem.load_group(index)]++] = index;
  return group_ranges;
}

template <class Scalar>
void suppress_spans(const NmsProblem& problem, int num_threads) {
  using KeptSpan = typename Candidates<Scalar>::KeptSpan;
  std::vector<int> indices(problem.num_spans);
  const std::vector<Range> group_ranges = sort_into_groups(problem, indices);
  int64_t num_pairs = 0;
  for (const Range& group : group_ranges) num_pairs += group.size() * std::min<int64_t>(group.size(), problem.max_kept);
  std::vector<KeptSpan> kept_spans(problem.num_spans);
  for_each_chunk(group_ranges.size(), 1, num_pairs < kMinPairsForThreads ? 1 : num_threads, [&](Range task) {
    const Range group = group_ranges[task.first];
    Candidates<Scalar>(problem, indices.data() + group.first, int(group.size()))
        .suppress(problem.max_kept, kept_spans.data() + group.first);
  });
  kept_spans.erase(std::remove_if(kept_spans.begin(), kept_spans.end(),
                                  [](KeptSpan candidate) { return candidate.rank == kNoRank; }),
                   kept_spans.end());
  const int count = std::min(int(kept_spans.size()), problem.max_kept);
  if (group_ranges.size() > 1) {
    // Scores never increase, so this order equals that of a single search over all groups.
    const auto precedes = [](KeptSpan candidate, KeptSpan other) { return bool(candidate.is_better_than(other)); };
    std::nth_element(kept_spans.begin(), kept_spans.begin() + count, kept_spans.end(), precedes);
    std::sort(kept_spans.begin(), kept_spans.begin() + count, precedes);
  }
  for (int position = 0; position < count; ++position)
    problem.store_kept(position, kept_spans[position].rank, -kept_spans[position].key);
  for (int position = count; position < problem.max_kept; ++position) problem.store_kept(position, -1, Scalar(0));
  *problem.kept_count.as<int64_t>() = count;
}

void nms(const NmsProblem& problem, int num_threads) {
  dispatch_scalar_type(problem.spans.dtype, [&](auto zero) { suppress_spans<decltype(zero)>(problem, num_threads); });
}

}  // namespace
}  // namespace vgkern::cpu
