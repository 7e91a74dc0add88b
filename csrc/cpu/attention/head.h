// State that the attention passes share: one head's keys in scratch memory, and one block of its scores.
//
// A score block is [key, query], with one lane per query, so softmax needs no reduction across lanes. Padded tokens are
// skipped: ranges of queries and keys index the valid tokens only.
#pragma once

#include <optional>
#include <vector>

#include "attention_problem.h"
#include "cpu/attention/head_rows.h"
#include "cpu/bfloat16_matmul.h"
#include "cpu/dot_products.h"
#include "cpu/scratch.h"
#include "math/random.h"

namespace vgkern::cpu {
namespace {

constexpr int64_t kQueryBlock = 64;
constexpr int64_t kKeyBlock = 96;

struct Extent {
  int64_t num_rows, num_columns;
};

// Number of matrix products per score block, by the shape of their result.
struct MatmulCounts {
  int score_matmul_count = 0, query_matmul_count = 0,
      key_matmul_count = 0;  // [keys, queries], [queries, dim] and [keys, dim]
};

class Head : public HeadRows {
 public:
  explicit Head(const AttentionProblem& problem)
      : HeadRows(problem),
        has_small_seqlen_q(problem.seqlen_q <= kMaxSmallSeqlenQ && !problem.is_local),
        queries(kQueryBlock, problem.head_dim),
        scores(kKeyBlock, kQueryBlock),
        problem_(problem),
        uses_bfloat16_(kHasBFloat16 && problem.query.dtype == Dtype::bfloat16 && !has_small_seqlen_q),
        keys_(problem.seqlen_k, problem.head_dim),
        values_(problem.seqlen_k, problem.head_dim_v),
        workspaces_(uses_bfloat16_ ? 3 * kKeyBlock : 0, std::max({kKeyBlock, problem.head_dim, problem.head_dim_v})),
        queries_transposed_(problem.head_dim, kQueryBlock),
        mask_rows_(problem.attn_mask ? kQueryBlock : 0, kKeyBlock),
        mask_transposed_(problem.attn_mask ? kKeyBlock : 0, kQueryBlock),
        valid_queries_(problem.seqlen_q),
        valid_keys_(problem.seqlen_k),
        column_hashes_(problem.seed ? problem.seqlen_k : 0) {
    for (size_t key = 0; key < column_hashes_.size(); ++key) column_hashes_[key] = hash_column(load_seed(), key);
    if (uses_bfloat16_) tile_config_.emplace();
  }

  // If true, each key is used so rarely that copying it would take longer than its products.
  const bool has_small_seqlen_q;
  const Scratch queries;  // [kQueryBlock, head_dim]: the current block, times scale / get_epilogue_scale()
  const Scratch scores;   // [kKeyBlock, kQueryBlock]

  const ValidTokens& get_valid_queries() const { return valid_queries_; }
  const ValidTokens& get_valid_keys() const { return valid_keys_; }

  // Loads the keys and optionally the values of head `index` = batch_idx * num_heads + head_idx.
  void select_head(int64_t index, bool needs_values = true) {
    prefetcher_.clear();
    if (index == batch_head_idx_) return;
    batch_head_idx_ = index;
    const int64_t previous_batch_idx = std::exchange(head_index_, unflatten_head_index(index)).batch_idx;
    if (head_index_.batch_idx != previous_batch_idx) {
      valid_queries_.load_padding_mask(problem_.query_padding_mask, head_index_.batch_idx);
      valid_keys_.load_padding_mask(problem_.key_padding_mask, head_index_.batch_idx);
      splits_at_padding_ = has_small_seqlen_q && valid_keys_.has_mean_run_length(kLanes);
    }
    const Range valid_key_range{0, valid_keys_.count()};
    if (!is_accessed_in_place(problem_.key, problem_.head_dim))
      read_rows(problem_.key, valid_keys_, valid_key_range, problem_.head_dim, keys_);
    if (needs_values && !is_accessed_in_place(problem_.value, problem_.head_dim_v))
      read_rows(problem_.value, valid_keys_, valid_key_range, problem_.head_dim_v, values_);
  }

  template <class Visit>
  VGKERN_INLINE void for_each_key_block(Range key_range, const Visit& visit) const {
    for (int64_t first = key_range.first; first < key_range.end;) {
      const Range max_block = key_range.get_block_at(first, kKeyBlock),
                  block = splits_at_padding_ ? valid_keys_.get_first_run(max_block) : max_block;
      visit(block);
      first = block.end;
    }
  }

  // Returns whether products access `view` [seqlen_k, dim] in place instead of through a copy.
  bool is_accessed_in_place(const TensorView& view, int64_t dim) const {
    return splits_at_padding_ && view.dtype == Dtype::float32 && view.strides[3] == 1 && dim % kLanes == 0;
  }

  // Returns the rows of `key_block`, from `view` if it is accessed in place and otherwise from `copy`.
  Matrix get_key_rows(const TensorView& view, int64_t dim, Matrix copy, Range key_block) const {
    if (!is_accessed_in_place(view, dim)) return copy.get_submatrix(key_block.first);
    return {view.as<float>() + get_offset(view, valid_keys_[key_block.first]), view.strides[2]};
  }
  Matrix get_keys(Range block) const { return get_key_rows(problem_.key, problem_.head_dim, keys_, block); }
  Matrix get_values(Range block) const { return get_key_rows(problem_.value, problem_.head_dim_v, values_, block); }

  // Schedules the next head's tensors for prefetching, evenly over this head's products.
  void prefetch_next_head(std::initializer_list<std::pair<const TensorView*, Extent>> tensors,
                          MatmulCounts matmul_counts) {
    for (const auto& [view, extent] : tensors) {
      if (view->strides[3] != 1) continue;
      const int64_t first = get_head_offset(*view, unflatten_head_index(batch_head_idx_ + 1)),
                    element_bytes = view->dtype == Dtype::float32 ? 4 : 2;
      prefetcher_.add_region(view->as<char>() + first * element_bytes, view->strides[2] * element_bytes,
                             extent.num_rows, extent.num_columns * element_bytes);
    }
    const int64_t num_queries = valid_queries_.count(), num_keys = valid_keys_.count(), dim = problem_.head_dim_v;
    prefetcher_.set_step_count(
        matmul_counts.score_matmul_count * count_tiles({num_keys, num_queries, 0}) +
        matmul_counts.query_matmul_count * count_tiles({num_queries, dim, 0}) * ceil_div(num_keys, kKeyBlock) +
        matmul_counts.key_matmul_count * count_tiles({num_keys, dim, 0}) * ceil_div(num_queries, kQueryBlock));
  }

  // Scaled queries would be rounded to bfloat16 again, so bfloat16 scores are scaled after the product.
  float get_epilogue_scale() const { return uses_bfloat16_ ? problem_.scale : 1; }

  void matmul(MatrixA a, Matrix b, ProductShape shape, Matrix result, bool accumulate = false) {
    if (kHasBFloat16 && uses_bfloat16_) {
      const Workspaces workspaces{workspaces_[0], workspaces_[kKeyBlock], workspaces_[2 * kKeyBlock]};
      return multiply_bfloat16(prefetcher_, a, b, shape, result, accumulate, workspaces);
    }
    cpu::matmul(prefetcher_, a, b, shape, result, accumulate);
  }

  // Computes result [num_keys, queries] = key_rows [num_keys, depth] x query_rows [queries, depth]^T.
  void multiply_by_queries(Matrix key_rows, Matrix query_rows, Matrix query_rows_transposed, int64_t num_keys,
                           int64_t depth, Matrix result) {
    const ProductShape shape{num_keys, block_.size(), depth};
    if (has_small_seqlen_q) return compute_dot_products(prefetcher_, key_rows, query_rows, shape, result);
    matmul(make_operand(key_rows), query_rows_transposed, shape, result);
  }

  // Writes the transposed copy [dim, kQueryBlock] that multiply_by_queries requires.
  void transpose_query_rows(Matrix query_rows, int64_t dim, Matrix query_rows_transposed) const {
    if (!has_small_seqlen_q)
      transpose(query_rows.data, query_rows.stride, block_.size(), dim, query_rows_transposed.data, kQueryBlock);
  }

  void load_queries(Range block) {
    block_ = block;
    read_block(problem_.query, problem_.head_dim, queries, uses_bfloat16_ ? 1 : problem_.scale);
    transpose_query_rows(queries, problem_.head_dim, queries_transposed_);
    if (problem_.seed) {
      const RowHasher hasher(load_seed(), problem_.direction, batch_head_idx_);
      for (int64_t row = 0; row < block.size(); ++row) {
        row_multipliers_[row] = hasher.compute_multiplier(get_query_position(row));
        row_xors_[row] = hasher.compute_xor(get_query_position(row));
      }
    }
    for (int64_t row = 0; problem_.windows && row < block.size(); ++row) {
      const Range window =
          load_window(problem_.windows, head_index_.batch_idx, get_query_position(row), problem_.seqlen_k);
      window_starts_[row] = int32_t(valid_keys_.count_before(window.first));
      window_ends_[row] = int32_t(valid_keys_.count_before(window.end));
    }
  }

  // Returns the position in the sequence of query `row` of the current block.
  int64_t get_query_position(int64_t row) const { return valid_queries_[block_.first + row]; }

  // Reads the rows of the current queries, and zero-pads the row count to a multiple of kLanes.
  void read_block(const TensorView& view, int64_t dim, Matrix destination, float scale = 1) const {
    read_rows(view, valid_queries_, block_, dim, destination, scale);
    std::fill(destination[block_.size()], destination[round_up(block_.size(), kLanes)], 0.0f);
  }

  template <class GetScale>
  void write_block(const TensorView& view, int64_t dim, Matrix source, const GetScale& get_scale) const {
    write_rows(view, valid_queries_, block_, dim, source, get_scale);
  }

  float& get_stat(SoftmaxStat stat_index, int64_t position) const {
    const TensorView& view = problem_.softmax_stats;
    return view.as<float>()[batch_head_idx_ * view.strides[1] + stat_index * problem_.seqlen_q + position];
  }

  void load_stat(SoftmaxStat stat_index, float* destination) const {
    for (int64_t row = 0; row < block_.size(); ++row) destination[row] = get_stat(stat_index, get_query_position(row));
  }

  // Returns the keys that at least one query of `block` attends to.
  Range get_visible_keys(Range block) const {
    if (!problem_.is_local) return {0, valid_keys_.count()};
    return {valid_keys_.count_before(block.first - problem_.window_size_left),
            valid_keys_.count_before(block.end + problem_.window_size_right)};
  }

  // A block computes every key that any of its queries attends to, so a narrow window uses smaller blocks.
  int64_t get_query_block_size() const {
    const int64_t window_size = problem_.window_size_left + problem_.window_size_right;
    return !problem_.is_local || window_size > 128 ? kQueryBlock : window_size > 32 ? kQueryBlock / 2 : kQueryBlock / 4;
  }

  // Fills `scores` for the current queries and a block of keys.
  void compute_scores(Range key_block) {
    multiply_by_queries(get_keys(key_block), queries, queries_transposed_, key_block.size(), problem_.head_dim, scores);
    if (const float scale = get_epilogue_scale(); scale != 1) {
      update_scores(key_block, [=](Floats score, int64_t, int64_t) { return score * scale; });
    }
    if (valid_keys_.has_bias()) {
      update_scores(key_block, [&](Floats score, int64_t key, int64_t) { return score + valid_keys_.get_bias(key); });
    }
    if (problem_.attn_mask) {
      load_mask(key_block);
      update_scores(key_block, [&](Floats score, int64_t key, int64_t lane) {
        const Floats bias = load(mask_transposed_[key - key_block.first] + lane);
        return bias == -kInfinity ? bias : score + bias;
      });
    }
    if (problem_.is_local && (valid_keys_[key_block.end - 1] > block_.first + problem_.window_size_right ||
                              valid_keys_[key_block.first] < block_.end - 1 - problem_.window_size_left)) {
      update_scores(key_block, [&](Floats score, int64_t key, int64_t lane) {
        const int64_t diagonal_lane = valid_keys_[key] - block_.first - lane;
        const auto first_visible_lane = int32_t(std::max<int64_t>(diagonal_lane - problem_.window_size_right, 0));
        const auto last_visible_lane = int32_t(std::min<int64_t>(diagonal_lane + problem_.window_size_left, kLanes));
        const Floats masked_score = splat(-kInfinity);
        return get_lane_indices<int32_t>() < first_visible_lane  ? masked_score
               : get_lane_indices<int32_t>() > last_visible_lane ? masked_score
                                                                 : score;
      });
    }
  }

  // Applies the dropout mask to the weights of one key and kLanes queries, starting at `lane`.
  VGKERN_INLINE Floats apply_dropout(Floats weights, int64_t key, int64_t lane) const {
    const Words xor_hashes = load(row_xors_ + lane) ^ column_hashes_[valid_keys_[key]];
    return bit_cast<Ints>(load(row_multipliers_ + lane) * xor_hashes) > problem_.dropout_threshold ? weights : Floats{};
  }

  // Masks the scores of one key for the queries whose window excludes it.
  VGKERN_INLINE Floats mask_outside_window(Floats scores, int64_t key, int64_t lane) const {
    const Floats masked_score = splat(-kInfinity);
    return load(window_starts_ + lane) > int32_t(key) ? masked_score
           : load(window_ends_ + lane) > int32_t(key) ? scores
                                                      : masked_score;
  }

 private:
  int64_t load_seed() const { return *problem_.seed.as<int64_t>(); }

  void load_mask(Range key_block) {
    const TensorView& mask = problem_.attn_mask;
    dispatch_mask_dtype(mask, [&](auto* data) {
      // One pass per run of consecutive valid keys.
      for (int64_t first = key_block.first, end; first < key_block.end; first = end) {
        end = valid_keys_.get_first_run({first, key_block.end}).end;
        for (int64_t row = 0; row < block_.size(); ++row) {
          convert_elements(data + get_offset(mask, get_query_position(row)) + valid_keys_[first] * mask.strides[3],
                           mask.strides[3], mask_rows_[row] + (first - key_block.first), 1, end - first);
        }
      }
    });
    transpose(mask_rows_.data, kKeyBlock, block_.size(), key_block.size(), mask_transposed_.data, kQueryBlock);
  }

  template <class Update>
  VGKERN_INLINE void update_scores(Range key_block, const Update& update) {
    for (int64_t key = key_block.first; key < key_block.end; ++key) {
      float* row = scores[key - key_block.first];
      for (int64_t lane = 0; lane < block_.size(); lane += kLanes)
        store(row + lane, update(load(row + lane), key, lane));
    }
  }

  const AttentionProblem& problem_;
  const bool uses_bfloat16_;
  std::optional<TileConfigGuard> tile_config_;
  Prefetcher prefetcher_;
  const Scratch keys_, values_;                // [seqlen_k, head_dim], [seqlen_k, head_dim_v]
  const Scratch workspaces_;                   // the three bfloat16 Workspaces
  const Scratch queries_transposed_;           // [head_dim, kQueryBlock]
  const Scratch mask_rows_, mask_transposed_;  // [kQueryBlock, kKeyBlock] and its transpose
  ValidTokens valid_queries_, valid_keys_;
  std::vector<uint32_t> column_hashes_;  // [seqlen_k], for dropout
  uint32_t row_multipliers_[kQueryBlock] = {}, row_xors_[kQueryBlock] = {};
  int32_t window_starts_[kQueryBlock] = {}, window_ends_[kQueryBlock] = {};
  int64_t batch_head_idx_ = -1;
  bool splits_at_padding_ = false;  // if true, key blocks end at padding, so that they can be accessed in place
  Range block_{};
};

}  // namespace
}  // namespace vgkern::cpu
