// Attention backward pass. The weights are recomputed block by block from the saved softmax statistics.
#pragma once

#include "cpu/attention/head.h"
#include "cpu/attention/schedule.h"

namespace vgkern::cpu {
namespace {

class BackwardPass {
 public:
  BackwardPass(const AttentionProblem& problem, const AttentionGradients& grads)
      : problem_(problem),
        grads_(grads),
        head_(problem),
        outputs_(kQueryBlock, problem.head_dim_v),
        grad_outputs_(kQueryBlock, problem.head_dim_v),
        outputs_transposed_(problem.head_dim_v, kQueryBlock),
        grad_outputs_transposed_(problem.head_dim_v, kQueryBlock),
        grad_scores_(kKeyBlock, kQueryBlock),
        grad_queries_(kQueryBlock, problem.head_dim),
        grad_keys_(problem.seqlen_k, problem.head_dim),
        grad_values_(problem.seqlen_k, problem.head_dim_v) {}

  // With one split, a head computes all three gradients at once. Otherwise the first half of the splits partition the
  // keys and the second half the queries. That computes the weights twice, but no two threads accumulate into the same
  // element, so the result is deterministic.
  void run(const WorkTile& work) {
    const int64_t splits_per_pass = ceil_div(work.num_splits, 2), pass_split_idx = work.split_idx % splits_per_pass;
    writes_key_grads_ = work.split_idx < splits_per_pass;
    writes_query_grads_ = work.num_splits == 1 || !writes_key_grads_;
    head_.select_head(work.head);
    if (work.owns_next_head) prefetch_next_head();
    Range query_range{0, head_.get_valid_queries().count()}, key_range{0, head_.get_valid_keys().count()};
    if (writes_query_grads_)
      query_range = get_split_range(query_range.end, kQueryBlock, pass_split_idx, splits_per_pass);
    // With a single query block, one product gives the complete gradient of a key.
    accumulates_key_grads_ = !head_.has_small_seqlen_q || query_range.size() == 0;
    if (writes_key_grads_) key_range = get_split_range(key_range.end, kKeyBlock, pass_split_idx, splits_per_pass);
    if (writes_key_grads_ && accumulates_key_grads_) {
      std::fill(grad_keys_[key_range.first], grad_keys_[key_range.end], 0.0f);
      std::fill(grad_values_[key_range.first], grad_values_[key_range.end], 0.0f);
    }
    const int64_t block_size = head_.get_query_block_size();
    for (int64_t first = query_range.first; first < query_range.end; first += block_size) {
      compute_block_grads(work.head, query_range.get_block_at(first, block_size), key_range);
    }
    if (writes_key_grads_ && (accumulates_key_grads_ || !head_.is_accessed_in_place(grads_.key, problem_.head_dim))) {
      head_.write_rows(grads_.key, head_.get_valid_keys(), key_range, problem_.head_dim,
                       grad_keys_.get_submatrix(key_range.first), [&](int64_t) { return head_.get_epilogue_scale(); });
    }
    if (writes_key_grads_ &&
        (accumulates_key_grads_ || !head_.is_accessed_in_place(grads_.value, problem_.head_dim_v))) {
      head_.write_rows(grads_.value, head_.get_valid_keys(), key_range, problem_.head_dim_v,
                       grad_values_.get_submatrix(key_range.first), [](int64_t) { return 1.0f; });
    }
    if (work.split_idx != 0) return;
    head_.zero_padded_rows(grads_.query, head_.get_valid_queries(), problem_.head_dim);
    head_.zero_padded_rows(grads_.key, head_.get_valid_keys(), problem_.head_dim);
    head_.zero_padded_rows(grads_.value, head_.get_valid_keys(), problem_.head_dim_v);
  }

 private:
  void prefetch_next_head() {
    const AttentionProblem& p = problem_;
    const Extent query_extent{p.seqlen_q, p.head_dim}, key_extent{p.seqlen_k, p.head_dim},
        value_extent{p.seqlen_k, p.head_dim_v}, output_extent{p.seqlen_q, p.head_dim_v};
    head_.prefetch_next_head({{&p.key, key_extent},
                              {&p.value, value_extent},
                              {&p.query, query_extent},
                              {&p.output, output_extent},
                              {&grads_.output, output_extent},
                              {&grads_.query, query_extent},
                              {&grads_.key, key_extent},
                              {&grads_.value, value_extent}},
                             {.score_matmul_count = 2, .query_matmul_count = 1, .key_matmul_count = 2});
  }

  void compute_block_grads(int64_t batch_head_idx, Range block, Range key_range) {
    const Range visible_range = head_.get_visible_keys(block);
    key_range = {std::max(key_range.first, visible_range.first), std::min(key_range.end, visible_range.end)};
    if (key_range.size() <= 0 && !writes_query_grads_) return;
    load_block(block);
    const int64_t num_queries = block.size(), head_dim = problem_.head_dim, head_dim_v = problem_.head_dim_v;
    if (key_range.size() <= 0) std::fill(grad_queries_[0], grad_queries_[num_queries], 0.0f);
    head_.for_each_key_block(key_range, [&](Range key_block) {
      const int64_t first = key_block.first;
      const int64_t num_keys = key_block.size();
      head_.compute_scores(key_block);
      head_.multiply_by_queries(head_.get_values(key_block), grad_outputs_, grad_outputs_transposed_, num_keys,
                                head_dim_v, grad_scores_);
      for (int64_t lane = 0; lane < num_queries; lane += kLanes) (this->*softmax_grad_function_)(key_block, lane);
      if (writes_key_grads_) {
        head_.matmul(make_operand(head_.scores), grad_outputs_, {num_keys, head_dim_v, num_queries},
                     head_.get_key_rows(grads_.value, head_dim_v, grad_values_, key_block), accumulates_key_grads_);
        head_.matmul(make_operand(grad_scores_), head_.queries, {num_keys, head_dim, num_queries},
                     head_.get_key_rows(grads_.key, head_dim, grad_keys_, key_block), accumulates_key_grads_);
      }
      if (writes_query_grads_) {
        head_.matmul(make_transposed_operand(grad_scores_), head_.get_keys(key_block),
                     {num_queries, head_dim, num_keys}, grad_queries_, first > key_range.first);
        if (grads_.scores) write_grad_scores(batch_head_idx, num_queries, key_block);
      }
    });
    if (writes_query_grads_)
      head_.write_block(grads_.query, head_dim, grad_queries_, [&](int64_t) { return problem_.scale; });
  }

  void load_block(Range block) {
    head_.load_queries(block);
    head_.read_block(problem_.output, problem_.head_dim_v, outputs_);
    head_.read_block(grads_.output, problem_.head_dim_v, grad_outputs_);
    head_.transpose_query_rows(grad_outputs_, problem_.head_dim_v, grad_outputs_transposed_);
    head_.load_stat(kRowMax, row_maxima_);
    head_.load_stat(kInvRowSum, inv_row_sums_);
    compute_deltas(block.size());
    if (!problem_.windows) return;
    // The gradient of window_log_prob is (softmax within the window) - (softmax over all keys).
    head_.load_stat(kWindowMax, window_maxima_);
    head_.load_stat(kWindowInvSum, window_scales_);
    for (int64_t row = 0; row < block.size(); ++row) {
      const float grad = head_.get_query_element(grads_.window_log_prob, head_.get_query_position(row));
      deltas_[row] += grad;
      window_scales_[row] *= grad;
    }
  }

  // Computes delta = rowsum(output * grad_output), in the summation order of the weight gradients, so that a row with
  // one key has a gradient of exactly 0.
  void compute_deltas(int64_t num_queries) {
    const int64_t head_dim_v = problem_.head_dim_v;
    if (head_.has_small_seqlen_q) {
      head_.multiply_by_queries(outputs_, grad_outputs_, grad_outputs_transposed_, num_queries, head_dim_v,
                                grad_scores_);
      for (int64_t row = 0; row < num_queries; ++row) deltas_[row] = grad_scores_[row][row];
      return;
    }
    head_.transpose_query_rows(outputs_, head_dim_v, outputs_transposed_);
    for (int64_t lane = 0; lane < num_queries; lane += kLanes) {
      Floats sum{};
      for (int64_t column = 0; column < head_dim_v; ++column)
        sum += load(outputs_transposed_[column] + lane) * load(grad_outputs_transposed_[column] + lane);
      store(deltas_ + lane, sum);
    }
  }

  // In place, converts the scores to the weights after dropout, and the weight gradients to score gradients.
  template <bool kDropout, bool kWindows>
  void compute_softmax_grad(Range key_block, int64_t lane) {
    const Matrix scores = head_.scores.get_submatrix(0, lane), grad_scores = grad_scores_.get_submatrix(0, lane);
    const Floats row_max = load(row_maxima_ + lane), inv_row_sum = load(inv_row_sums_ + lane);
    const Floats delta = load(deltas_ + lane);
    const float keep_scale = problem_.keep_scale;
    for (int64_t row = 0, key = key_block.first; key < key_block.end; ++row, ++key) {
      const Floats score = load(scores[row]), grad = load(grad_scores[row]);
      const Floats weight = fast_exp(score - row_max) * inv_row_sum;
      const Floats dropped_weight = kDropout ? head_.apply_dropout(weight * keep_scale, key, lane) : weight;
      Floats grad_score = kDropout ? dropped_weight * grad - weight * delta : weight * (grad - delta);
      if (kWindows) {
        grad_score += fast_exp(head_.mask_outside_window(score, key, lane) - load(window_maxima_ + lane)) *
                      load(window_scales_ + lane);
      }
      store(scores[row], dropped_weight);
      store(grad_scores[row], grad_score);
    }
  }

  void write_grad_scores(int64_t batch_head_idx, int64_t num_queries, Range key_block) const {
    for (int64_t row = 0; row < num_queries; ++row) {
      float* destination = grads_.scores.as<float>() +
                           (batch_head_idx * problem_.seqlen_q + head_.get_query_position(row)) * problem_.seqlen_k;
      for (int64_t i = 0; i < key_block.size(); ++i)
        destination[head_.get_valid_keys()[key_block.first + i]] = grad_scores_[i][row];
    }
  }

  using SoftmaxGradFunction = void (BackwardPass::*)(Range, int64_t);
  template <bool kDropout>
  SoftmaxGradFunction select_softmax_grad() const {
    return problem_.windows ? &BackwardPass::compute_softmax_grad<kDropout, true>
                            : &BackwardPass::compute_softmax_grad<kDropout, false>;
  }

  const AttentionProblem& problem_;
  const AttentionGradients& grads_;
  const SoftmaxGradFunction softmax_grad_function_ =
      problem_.seed ? select_softmax_grad<true>() : select_softmax_grad<false>();
  Head head_;
  const Scratch outputs_, grad_outputs_;                        // [kQueryBlock, head_dim_v]
  const Scratch outputs_transposed_, grad_outputs_transposed_;  // [head_dim_v, kQueryBlock]
  const Scratch grad_scores_;                                   // [kKeyBlock, kQueryBlock]
  const Scratch grad_queries_;                                  // [kQueryBlock, head_dim]
  const Scratch grad_keys_, grad_values_;                       // [seqlen_k, head_dim], [seqlen_k, head_dim_v]
  bool writes_query_grads_ = false, writes_key_grads_ = false;  // the gradients that the current WorkTile writes
  bool accumulates_key_grads_ = true;
  alignas(kVectorBytes) float row_maxima_[kQueryBlock] = {}, inv_row_sums_[kQueryBlock] = {};
  alignas(kVectorBytes) float window_maxima_[kQueryBlock] = {}, window_scales_[kQueryBlock] = {};
  alignas(kVectorBytes) float deltas_[kQueryBlock] = {};  // rowsum(output * grad_output)
};

void attention_backward(AttentionProblems problems, const AttentionGradients* grads, int num_threads) {
  const auto make_grid = [&](const AttentionProblem& problem, int num_threads) {
    const int64_t total_heads = problem.batch_size * problem.num_heads;
    const bool has_idle_threads = total_heads > 0 && 2 * total_heads * problems.count <= num_threads;
    return WorkGrid{total_heads,
                    has_idle_threads ? 2 * get_num_splits(2 * total_heads, problem.seqlen_q, num_threads) : 1};
  };
  for_each_work_tile(
      problems, num_threads, make_grid,
      [&](int64_t index) { return BackwardPass(problems.first[index], grads[index]); },
      [](BackwardPass& pass, const WorkTile& work) { pass.run(work); });
}

}  // namespace
}  // namespace vgkern::cpu
