// Attention weights, recomputed from the softmax statistics of the forward pass.
#pragma once

#include "cpu/attention/head.h"
#include "cpu/attention/schedule.h"

namespace vgkern::cpu {
namespace {

class WeightsPass {
 public:
  // Large enough to amortize loading a head's keys, and small enough for the sums to stay in cache.
  static constexpr int64_t kQueriesPerTile = 4 * kQueryBlock;

  WeightsPass(const AttentionProblem& problem, const AttentionWeights& weights)
      : problem_(problem),
        weights_(weights),
        head_(problem),
        padded_seqlen_k_(round_up(problem.seqlen_k, kLanes)),
        sums_(ceil_div(std::min(kQueriesPerTile, problem.seqlen_q), kQueryBlock) * padded_seqlen_k_, kQueryBlock),
        rows_(kLanes, problem.seqlen_k),
        padded_row_(problem.seqlen_k) {}

  // `group` is the flattened (batch, head) index of the result.
  void run(int64_t group, Range query_range) {
    for (int64_t head_in_group = 0; head_in_group < weights_.averaged_head_count; ++head_in_group) {
      head_.select_head(group * weights_.averaged_head_count + head_in_group, false);
      if (head_in_group + 1 < weights_.averaged_head_count && query_range.size() == problem_.seqlen_q) {
        head_.prefetch_next_head({{&problem_.key, {problem_.seqlen_k, problem_.head_dim}},
                                  {&problem_.query, {problem_.seqlen_q, problem_.head_dim}}},
                                 {.score_matmul_count = 1});
      }
      for (int64_t first = query_range.first; first < query_range.end; first += kQueryBlock) {
        const Matrix sums = get_sums(first - query_range.first);
        if (head_in_group == 0) std::fill(sums[0], sums[head_.get_valid_keys().count()], 0.0f);
        accumulate_block(query_range.get_block_at(first, kQueryBlock), sums);
      }
    }
    for (int64_t first = query_range.first; first < query_range.end; first += kLanes) {
      const Matrix sums = get_sums(first - query_range.first);
      transpose(sums.data, kQueryBlock, head_.get_valid_keys().count(), kLanes, rows_.data, rows_.stride);
      for (int64_t query = first; query < std::min(first + kLanes, query_range.end); ++query)
        write_row(group, query, rows_[query - first]);
    }
  }

 private:
  Matrix get_sums(int64_t query) const {
    return sums_.get_submatrix(query / kQueryBlock * padded_seqlen_k_, query % kQueryBlock);
  }

  void accumulate_block(Range block, Matrix sums) {
    head_.load_queries(block);
    head_.load_stat(kRowMax, row_maxima_);
    head_.load_stat(kInvRowSum, inv_row_sums_);
    const Range key_range = head_.get_visible_keys(block);
    head_.for_each_key_block(key_range, [&](Range key_block) {
      const int64_t first = key_block.first;
      head_.compute_scores(key_block);
      for (int64_t lane = 0; lane < block.size(); lane += kLanes) {
        const Floats row_max = load(row_maxima_ + lane);
        const Floats scale = load(inv_row_sums_ + lane) * (problem_.keep_scale / weights_.averaged_head_count);
        for (int64_t key = first; key < key_block.end; ++key) {
          Floats weight = fast_exp(load(head_.scores[key - first] + lane) - row_max) * scale;
          if (problem_.seed) weight = head_.apply_dropout(weight, key, lane);
          store(sums[key] + lane, load(sums[key] + lane) + weight);
        }
      }
    });
  }

  void write_row(int64_t group, int64_t query, const float* row) {
    const ValidTokens& valid_keys = head_.get_valid_keys();
    if (valid_keys.count() < problem_.seqlen_k) {
      std::fill(padded_row_.begin(), padded_row_.end(), 0.0f);
      for (int64_t key = 0; key < valid_keys.count(); ++key) padded_row_[valid_keys[key]] = row[key];
      row = padded_row_.data();
    }
    dispatch_float_dtype(weights_.result, [&](auto* data) {
      convert_elements(row, 1, data + (group * problem_.seqlen_q + query) * problem_.seqlen_k, 1, problem_.seqlen_k);
    });
  }

  const AttentionProblem& problem_;
  const AttentionWeights& weights_;
  Head head_;
  const int64_t padded_seqlen_k_;
  const Scratch sums_;  // [query blocks * padded_seqlen_k_, kQueryBlock]: the weights summed over the averaged heads
  const Scratch rows_;  // [kLanes, seqlen_k]
  std::vector<float> padded_row_;  // [seqlen_k], with zeros at padded keys
  alignas(kVectorBytes) float row_maxima_[kQueryBlock] = {}, inv_row_sums_[kQueryBlock] = {};
};

void attention_weights(const AttentionProblem& problem, const AttentionWeights& weights, int num_threads) {
  const int64_t total_heads = problem.batch_size * problem.num_heads;
  if (total_heads == 0 || problem.seqlen_q == 0 || problem.seqlen_k == 0) return;
  const int64_t num_groups = total_heads / weights.averaged_head_count;
  const auto make_grid = [&](const AttentionProblem&, int num_threads) {
    return WorkGrid{num_groups, std::max(ceil_div(problem.seqlen_q, WeightsPass::kQueriesPerTile),
                                         get_num_splits(num_groups, problem.seqlen_q, num_threads))};
  };
  for_each_work_tile(
      {&problem, 1}, num_threads, make_grid, [&](int64_t) { return WeightsPass(problem, weights); },
      [&](WeightsPass& pass, const WorkTile& work) {
        pass.run(work.head, get_split_range(problem.seqlen_q, kQueryBlock, work.split_idx, work.num_splits));
      });
}

}  // namespace
}  // namespace vgkern::cpu
