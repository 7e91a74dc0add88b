// Attention forward pass: an online softmax over blocks of keys.
#pragma once

#include <cmath>

#include "cpu/attention/head.h"
#include "cpu/attention/schedule.h"

namespace vgkern::cpu {
namespace {

// Returns the maximum of `running_max` and every load_score(row). Four rows per step shorten the dependency chain.
template <class LoadScore>
VGKERN_INLINE Floats reduce_max(Floats running_max, int64_t num_rows, const LoadScore& load_score) {
  const auto maximum = [](Floats x, Floats y) { return x > y ? x : y; };
  int64_t row = 0;
  for (; row + 4 <= num_rows; row += 4) {
    running_max = maximum(
        maximum(maximum(load_score(row), load_score(row + 1)), maximum(load_score(row + 2), load_score(row + 3))),
        running_max);
  }
  for (; row < num_rows; ++row) running_max = maximum(load_score(row), running_max);
  return running_max;
}

// Per query of a block: the running maximum score, and the running sum of exp(score - maximum).
struct OnlineSoftmax {
  alignas(kVectorBytes) float row_maxima[kQueryBlock], row_sums[kQueryBlock];

  void reset() {
    // Unlike -inf, the lowest finite value can be subtracted from a masked score.
    std::fill_n(row_maxima, kQueryBlock, std::numeric_limits<float>::lowest());
    std::fill_n(row_sums, kQueryBlock, 0.0f);
  }

  // Accumulates load_score(row) for kLanes queries and calls consume(row, weight). Returns the factor that rescales the
  // previous weights.
  template <class LoadScore, class Consume>
  VGKERN_INLINE Floats update(int64_t num_rows, int64_t lane, const LoadScore& load_score, const Consume& consume) {
    const Floats previous_max = load(row_maxima + lane);
    const Floats row_max = reduce_max(previous_max, num_rows, load_score);
    Floats sum{};
    for (int64_t row = 0; row < num_rows; ++row) {
      const Floats weight = fast_exp(load_score(row) - row_max);
      sum += weight;
      consume(row, weight);
    }
    const Floats row_scale = fast_exp(previous_max - row_max);
    store(row_maxima + lane, row_max);
    store(row_sums + lane, load(row_sums + lane) * row_scale + sum);
    return row_scale;
  }

  float get_inv_row_sum(int64_t row) const { return row_sums[row] == 0 ? 0 : 1 / row_sums[row]; }
};

class ForwardPass {
 public:
  explicit ForwardPass(const AttentionProblem& problem)
      : problem_(problem), head_(problem), acc_o_(kQueryBlock, problem.head_dim_v) {}

  void run(const WorkTile& work) {
    const AttentionProblem& p = problem_;
    head_.select_head(work.head);
    if (work.owns_next_head) {
      head_.prefetch_next_head({{&p.key, {p.seqlen_k, p.head_dim}},
                                {&p.value, {p.seqlen_k, p.head_dim_v}},
                                {&p.query, {p.seqlen_q, p.head_dim}},
                                {&p.output, {p.seqlen_q, p.head_dim_v}}},
                               {.score_matmul_count = 1, .query_matmul_count = 1});
    }
    const Range query_range =
        get_split_range(head_.get_valid_queries().count(), kQueryBlock, work.split_idx, work.num_splits);
    const int64_t block_size = head_.get_query_block_size();
    for (int64_t first = query_range.first; first < query_range.end; first += block_size)
      compute_query_block(query_range.get_block_at(first, block_size));
    if (work.split_idx != 0) return;
    head_.zero_padded_rows(p.output, head_.get_valid_queries(), p.head_dim_v);
    head_.get_valid_queries().for_each_padded(
        [&](int64_t query) { head_.get_stat(kRowMax, query) = head_.get_stat(kInvRowSum, query) = 0; });
  }

 private:
  void compute_query_block(Range block) {
    head_.load_queries(block);
    softmax_.reset();
    window_softmax_.reset();
    const Range key_range = head_.get_visible_keys(block);
    if (key_range.size() == 0) std::fill(acc_o_[0], acc_o_[block.size()], 0.0f);
    head_.for_each_key_block(key_range, [&](Range key_block) {
      const int64_t first = key_block.first;
      head_.compute_scores(key_block);
      for (int64_t lane = 0; lane < block.size(); lane += kLanes) {
        if (problem_.windows) update_window_softmax(key_block, lane);
        problem_.seed ? compute_weights<true>(key_block, lane) : compute_weights<false>(key_block, lane);
      }
      if (first > key_range.first) rescale_output(block.size());
      head_.matmul(make_transposed_operand(head_.scores), head_.get_values(key_block),
                   {block.size(), problem_.head_dim_v, key_block.size()}, acc_o_, first > key_range.first);
    });
    for (int64_t row = 0; row < block.size(); ++row) write_stats(row);
    head_.write_block(problem_.output, problem_.head_dim_v, acc_o_,
                      [&](int64_t row) { return softmax_.get_inv_row_sum(row) * problem_.keep_scale; });
  }

  // Converts the scores of kLanes queries to unnormalized weights.
  template <bool kDropout>
  void compute_weights(Range key_block, int64_t lane) {
    const Matrix scores = head_.scores.get_submatrix(0, lane);
    const auto store_weight = [&](int64_t row, Floats weight) {
      store(scores[row], kDropout ? head_.apply_dropout(weight, key_block.first + row, lane) : weight);
    };
    store(row_scales_ + lane,
          softmax_.update(key_block.size(), lane, [&](int64_t row) { return load(scores[row]); }, store_weight));
  }

  // A window has a separate maximum, since its scores can be far below the maximum over all keys.
  void update_window_softmax(Range key_block, int64_t lane) {
    const auto load_score = [&](int64_t row) {
      return head_.mask_outside_window(load(head_.scores[row] + lane), key_block.first + row, lane);
    };
    window_softmax_.update(key_block.size(), lane, load_score, [](int64_t, Floats) {});
  }

  void rescale_output(int64_t num_rows) {
    const Matrix acc_o = acc_o_;
    for (int64_t row = 0; row < num_rows; ++row) {
      const float row_scale = row_scales_[row];
      for (float* element = acc_o[row]; element < acc_o[row + 1]; element += kLanes)
        store(element, load(element) * row_scale);
    }
  }

  void write_stats(int64_t row) const {
    const int64_t query = head_.get_query_position(row);
    const float inv_row_sum = softmax_.get_inv_row_sum(row);
    head_.get_stat(kRowMax, query) = softmax_.row_maxima[row];
    head_.get_stat(kInvRowSum, query) = inv_row_sum;
    if (!problem_.windows) return;
    head_.get_stat(kWindowMax, query) = window_softmax_.row_maxima[row];
    head_.get_stat(kWindowInvSum, query) = window_softmax_.get_inv_row_sum(row);
    head_.get_query_element(problem_.window_log_prob, query) =
        (window_softmax_.row_maxima[row] - softmax_.row_maxima[row]) +
        std::log(window_softmax_.row_sums[row] * inv_row_sum);
  }

  const AttentionProblem& problem_;
  Head head_;
  const Scratch acc_o_;  // [kQueryBlock, head_dim_v]: the unnormalized output
  OnlineSoftmax softmax_, window_softmax_;
  alignas(kVectorBytes) float row_scales_[kQueryBlock];
};

void attention_forward(AttentionProblems problems, int num_threads) {
  const auto make_grid = [](const AttentionProblem& problem, int num_threads) {
    const int64_t total_heads = problem.seqlen_q == 0 ? 0 : problem.batch_size * problem.num_heads;
    return WorkGrid{total_heads, get_num_splits(total_heads, problem.seqlen_q, num_threads)};
  };
  for_each_work_tile(
      problems, num_threads, make_grid, [&](int64_t index) { return ForwardPass(problems.first[index]); },
      [](ForwardPass& pass, const WorkTile& work) { pass.run(work); });
}

}  // namespace
}  // namespace vgkern::cpu
