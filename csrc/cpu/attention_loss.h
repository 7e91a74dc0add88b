// Attention losses on the CPU. Each thread processes whole sentences, vectorized over the clips.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "math/attention_loss.h"

namespace vgkern::cpu {
namespace {

template <class Scalar>
struct VectorGroup {
  using Lanes = Vector<Scalar>;
  static constexpr int kWidth = kVectorBytes / sizeof(Scalar);

  // The last step of a range may use only `count` lanes.
  struct Cursor {
    int64_t first;
    int count;

    VGKERN_INLINE Lanes load(const Scalar* row, int64_t stride) const {
      if (stride == 1) return count == kWidth ? cpu::load(row + first) : load_first(row + first, count);
      Lanes lanes{};
      for (int lane = 0; lane < count; ++lane) lanes[lane] = row[(first + lane) * stride];
      return lanes;
    }
    VGKERN_INLINE void store(Scalar* row, Lanes lanes) const {
      count == kWidth ? cpu::store(row + first, lanes) : store_first(row + first, lanes, count);
    }
    VGKERN_INLINE Lanes fill_inactive_lanes(Lanes lanes, Lanes fill_values) const {
      return count == kWidth ? lanes : get_lane_indices<Scalar>() < Scalar(count) ? lanes : fill_values;
    }
  };

  template <class Body>
  static VGKERN_INLINE void for_each_vector(Range range, const Body& body) {
    for (; range.size() >= kWidth; range.first += kWidth) body(Cursor{range.first, kWidth});
    if (range.size() > 0) body(Cursor{range.first, int(range.size())});
  }

  template <class Term>
  static VGKERN_INLINE Scalar reduce_sum(Range range, const Term& term) {
    Lanes sums{};
    for_each_vector(range, [&](Cursor cursor) { sums += cursor.fill_inactive_lanes(term(cursor), Lanes{}); });
    return reduce_lane_sum<Scalar>(sums);
  }

  template <class Term>
  static VGKERN_INLINE Scalar reduce_group_sum(Range range, const Term& term) {
    return reduce_sum(range, term);
  }

  static Range get_assigned_heads(int64_t num_heads) { return {0, num_heads}; }

  template <class Term>
  static VGKERN_INLINE Scalar reduce_max(Range range, Scalar row_max, const Term& term) {
    Lanes lane_maxima = Lanes{} + row_max;
    for_each_vector(range, [&](Cursor cursor) {
      const Lanes values = cursor.fill_inactive_lanes(term(cursor), lane_maxima);
      lane_maxima = values > lane_maxima ? values : lane_maxima;
    });
    for (int lane = 0; lane < kWidth; ++lane) row_max = lane_maxima[lane] > row_max ? lane_maxima[lane] : row_max;
    return row_max;
  }

  static VGKERN_INLINE Scalar exp(Scalar x) { return std::exp(x); }
  static VGKERN_INLINE Lanes exp(Lanes x) { return vector_exp<Scalar>(x); }

  static VGKERN_INLINE Scalar log(Scalar x) { return std::log(x); }
  static VGKERN_INLINE Lanes log(Lanes x) {
    for (int lane = 0; lane < kWidth; ++lane) x[lane] = std::log(x[lane]);
    return x;
  }

  static bool is_leader() { return true; }
  static void synchronize() {}
};

// Independent of the thread count, so that the sums are deterministic.
inline int64_t get_sentences_per_task(const AttentionLossProblem& problem) {
  return ceil_div(1 << 16,
                  problem.num_heads * (problem.source == problem.window_log_prob ? 1 : problem.num_clips) + 64);
}

template <class Scalar>
__attribute__((flatten)) PartialSum compute_sentence_losses(const AttentionLossProblem& problem, Range row_range) {
  PartialSum partial_sum{};
  for (int64_t row = row_range.first; row < row_range.end; ++row) {
    const SentenceLoss<Scalar, VectorGroup<Scalar>> sentence(problem, row);
    const Scalar loss = sentence.forward();
    if (problem.reduction.mode == Reduction::none) problem.reduction.result.as<Scalar>()[row] = loss;
    partial_sum.add({loss, double(sentence.is_valid())});
  }
  return partial_sum;
}

template <class Scalar>
__attribute__((flatten)) void compute_sentence_grads(const AttentionLossProblem& problem, Range row_range) {
  const Scalar grad_scale = problem.reduction.get_grad_scale<Scalar>(problem.count_rows());
  for (int64_t row = row_range.first; row < row_range.end; ++row)
    SentenceLoss<Scalar, VectorGroup<Scalar>>(problem, row).backward(grad_scale);
}

void attention_loss_forward(const AttentionLossProblem& problem, int num_threads) {
  dispatch_scalar_type(problem.attention.dtype, [&](auto zero) {
    using Scalar = decltype(zero);
    reduce_in_chunks<Scalar>(problem.reduction, problem.count_rows(), get_sentences_per_task(problem), num_threads,
                             [&](Range row_range) { return compute_sentence_losses<Scalar>(problem, row_range); });
  });
}

void attention_loss_backward(const AttentionLossProblem& problem, int num_threads) {
  dispatch_scalar_type(problem.attention.dtype, [&](auto zero) {
    for_each_chunk(problem.count_rows(), get_sentences_per_task(problem), num_threads,
                   [&](Range row_range) { compute_sentence_grads<decltype(zero)>(problem, row_range); });
  });
}

}  // namespace
}  // namespace vgkern::cpu
