// PRVG's two attention losses (eq. 7 and 8) for one sentence, and their gradients.
//
// A Group is a CPU thread or a CUDA block. The heads are distributed over its subgroups: the single thread, or the
// warps. A subgroup iterates over a range of clips in parallel, in SIMD lanes or threads. Each step receives a Cursor
// that loads and stores Group::Lanes, and every member receives the result of reduce_sum and reduce_max. Every thread
// of the Group must call reduce_group_sum and synchronize.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention_loss_problem.h"

namespace vgkern {

template <class Scalar, class Group>
class SentenceLoss {
 public:
  VGKERN_DEVICE SentenceLoss(const AttentionLossProblem& problem, int64_t row)
      : problem_(problem),
        batch_idx_(row / problem.num_queries),
        query_(row % problem.num_queries),
        window_(load_window(problem.windows, batch_idx_, query_, problem.num_clips)),
        full_clip_range_{0, problem.num_clips},
        head_range_(Group::get_assigned_heads(problem.num_heads)),
        stats_(has_logits() ? problem.softmax_stats.as<HeadStats>() + row * problem.num_heads : nullptr) {}

  // An empty window marks a padded sentence.
  VGKERN_DEVICE bool is_valid() const { return window_.size() > 0; }

  VGKERN_DEVICE Scalar forward() const {
    if (has_logits()) compute_head_stats();
    if (!is_valid()) return 0;
    if (!problem_.positionwise)
      return has_weights() ? -std::log(clamp_weight(compute_window_prob()))
                           : -clamp_log_weight(compute_window_log_prob());
    const Scalar sum = Group::reduce_group_sum(window_, [&](Cursor cursor) {
      return has_logits() ? clamp_log_weight(compute_log_mean_weight(cursor))
                          : Group::log(clamp_weight(compute_mean_weight(cursor)));
    });
    return -sum / window_.size();
  }

  // Writes the gradient of `attention`. This sentence's loss has the gradient grad_scale * grad_output.
  VGKERN_DEVICE void backward(Scalar grad_scale) const {
    const TensorView& result = problem_.reduction.result;
    const Scalar grad_output =
        grad_scale * result.as<Scalar>()[batch_idx_ * result.strides[0] + query_ * result.strides[1]];
    if (problem_.source == problem_.window_log_prob) return backward_to_window_log_prob(grad_output);
    if (!is_valid() || has_weights()) return backward_to_weights(grad_output / problem_.num_heads);
    problem_.positionwise ? positionwise_backward_to_logits(grad_output) : proposal_backward_to_logits(grad_output);
  }

 private:
  using Lanes = typename Group::Lanes;
  using Cursor = typename Group::Cursor;

  static constexpr Scalar kMinWeight = Scalar(1e-10), kLogMinWeight = Scalar(-23.025850929940457);
  static constexpr Scalar kLogZero = -Scalar(INFINITY);  // log(0)
  static constexpr Scalar kLowest = Scalar(
      sizeof(Scalar) == 4 ? -FLT_MAX : -DBL_MAX);  // initial maximum; unlike -inf, it can be subtracted from -inf

  // The maximum and the log-sum are stored separately, since adding a large maximum would absorb the log-sum.
  struct SoftmaxStats {
    Scalar row_max, log_sum;

    VGKERN_DEVICE Lanes compute_log_weight(Lanes logits) const {
      return logits - row_max - (log_sum == kLogZero ? 0 : log_sum);
    }
  };
  struct HeadStats {
    SoftmaxStats full_row, window;

    VGKERN_DEVICE Scalar compute_window_log_prob() const {
      return full_row.log_sum == kLogZero ? kLogZero
                                          : (window.row_max - full_row.row_max) + (window.log_sum - full_row.log_sum);
    }
  };

  template <class T>
  static VGKERN_DEVICE T clamp_weight(T weight) {
    return weight < kMinWeight ? T{} + kMinWeight : weight;
  }
  template <class T>
  static VGKERN_DEVICE T clamp_log_weight(T log_weight) {
    return log_weight == kLogZero ? T{} + kLogMinWeight : log_weight;
  }

  VGKERN_DEVICE bool has_weights() const { return problem_.source == problem_.weights; }
  VGKERN_DEVICE bool has_logits() const { return problem_.source == problem_.logits; }

  VGKERN_DEVICE Scalar* get_row(const TensorView& view, int64_t head) const {
    return view.as<Scalar>() + batch_idx_ * view.strides[0] + head * view.strides[1] + query_ * view.strides[2];
  }

  VGKERN_DEVICE Lanes load_attention(int64_t head, Cursor cursor) const {
    return cursor.load(get_row(problem_.attention, head), problem_.attention.strides[3]);
  }

  VGKERN_DEVICE Scalar* get_grad_row(int64_t head) const { return get_row(problem_.grad_attention, head); }

  template <class InsideGrad, class OutsideGrad>
  VGKERN_DEVICE void write_gradient(int64_t head, const InsideGrad& inside_grad,
                                    const OutsideGrad& outside_grad) const {
    Scalar* row = get_grad_row(head);
    Group::for_each_vector({0, window_.first}, [&](Cursor cursor) { cursor.store(row, outside_grad(cursor)); });
    Group::for_each_vector(window_, [&](Cursor cursor) { cursor.store(row, inside_grad(cursor)); });
    Group::for_each_vector({window_.end, problem_.num_clips},
                           [&](Cursor cursor) { cursor.store(row, outside_grad(cursor)); });
  }

  // Loss and gradient from weights.

  VGKERN_DEVICE Lanes sum_over_heads(Cursor cursor) const {
    Lanes sum{};
    VGKERN_OVERLAP_LOADS
    for (int64_t head = 0; head < problem_.num_heads; ++head) sum += load_attention(head, cursor);
    return sum;
  }

  VGKERN_DEVICE Lanes compute_mean_weight(Cursor cursor) const {
    return sum_over_heads(cursor) / Scalar(problem_.num_heads);
  }

  VGKERN_DEVICE Scalar compute_window_prob() const {
    return Group::reduce_group_sum(window_, [&](Cursor cursor) { return sum_over_heads(cursor); }) / problem_.num_heads;
  }

  VGKERN_DEVICE void backward_to_weights(Scalar grad_output) const {
    const auto compute_log_grad = [](Lanes weight, Scalar scale) {
      return weight < kMinWeight ? Lanes{} : -scale / weight;
    };
    const Lanes window_grad =
        problem_.positionwise ? Lanes{} : compute_log_grad(Lanes{} + compute_window_prob(), grad_output);
    const auto inside_grad = [&](Cursor cursor) {
      return problem_.positionwise ? compute_log_grad(compute_mean_weight(cursor), grad_output / window_.size())
                                   : window_grad;
    };
    const auto outside_grad = [](Cursor) { return Lanes{}; };
    if (head_range_.size() == 0) return;
    write_gradient(head_range_.first, inside_grad, outside_grad);
    // All heads have the same gradient.
    const Scalar* first_row = get_grad_row(head_range_.first);
    const auto load_first_row = [&](Cursor cursor) { return cursor.load(first_row, 1); };
    for (int64_t head = head_range_.first + 1; head < head_range_.end; ++head)
      write_gradient(head, load_first_row, outside_grad);
  }

  // Loss and gradient from logits and from window log-probabilities.

  VGKERN_DEVICE SoftmaxStats compute_softmax_stats(int64_t head, Range clip_range) const {
    const Scalar row_max =
        Group::reduce_max(clip_range, kLowest, [&](Cursor cursor) { return load_attention(head, cursor); });
    return {row_max, std::log(Group::reduce_sum(clip_range, [&](Cursor cursor) {
              return Group::exp(load_attention(head, cursor) - row_max);
            }))};
  }

  VGKERN_DEVICE void compute_head_stats() const {
    for (int64_t head = head_range_.first; head < head_range_.end; ++head) {
      const HeadStats stats =
          is_valid() ? HeadStats{compute_softmax_stats(head, full_clip_range_), compute_softmax_stats(head, window_)}
                     : HeadStats{};
      if (Group::is_leader()) stats_[head] = stats;
    }
    Group::synchronize();
  }

  // Returns log(mean over heads of exp(term(head))).
  template <class T, class Term>
  VGKERN_DEVICE T compute_log_mean_exp(const Term& term) const {
    T row_max = T{} + kLowest, sum{};
    VGKERN_OVERLAP_LOADS
    for (int64_t head = 0; head < problem_.num_heads; ++head) {
      const T value = term(head);
      row_max = value > row_max ? value : row_max;
    }
    VGKERN_OVERLAP_LOADS
    for (int64_t head = 0; head < problem_.num_heads; ++head) sum += Group::exp(term(head) - row_max);
    return row_max + Group::log(sum / Scalar(problem_.num_heads));
  }

  VGKERN_DEVICE Scalar load_head_log_prob(int64_t head) const {
    return has_logits() ? stats_[head].compute_window_log_prob() : *get_row(problem_.attention, head);
  }

  VGKERN_DEVICE Scalar compute_window_log_prob() const {
    return compute_log_mean_exp<Scalar>([&](int64_t head) { return load_head_log_prob(head); });
  }

  VGKERN_DEVICE Lanes compute_log_weight(int64_t head, Cursor cursor) const {
    return stats_[head].full_row.compute_log_weight(load_attention(head, cursor));
  }

  VGKERN_DEVICE Lanes compute_log_mean_weight(Cursor cursor) const {
    return compute_log_mean_exp<Lanes>([&](int64_t head) { return compute_log_weight(head, cursor); });
  }

  // Returns one head's fraction of the mean over heads, given the logs of both.
  template <class T>
  VGKERN_DEVICE T compute_head_fraction(T log_head_weight, T log_mean) const {
    return log_mean == kLogZero ? T{} : Group::exp(log_head_weight - log_mean) / Scalar(problem_.num_heads);
  }

  VGKERN_DEVICE void backward_to_window_log_prob(Scalar grad_output) const {
    const Scalar log_mean = compute_window_log_prob();
    for (int64_t head = head_range_.first; Group::is_leader() && head < head_range_.end; ++head)
      *get_grad_row(head) = is_valid() ? -grad_output * compute_head_fraction(load_head_log_prob(head), log_mean) : 0;
  }

  VGKERN_DEVICE void proposal_backward_to_logits(Scalar grad_output) const {
    const Scalar log_mean = compute_window_log_prob();
    for (int64_t head = head_range_.first; head < head_range_.end; ++head) {
      const HeadStats stats = stats_[head];
      const Scalar scale = grad_output * compute_head_fraction(stats.compute_window_log_prob(), log_mean);
      const auto outside_grad = [&](Cursor cursor) {
        return scale * Group::exp(stats.full_row.compute_log_weight(load_attention(head, cursor)));
      };
      write_gradient(
          head,
          [&](Cursor cursor) {
            return outside_grad(cursor) -
                   scale * Group::exp(stats.window.compute_log_weight(load_attention(head, cursor)));
          },
          outside_grad);
    }
  }

  VGKERN_DEVICE void positionwise_backward_to_logits(Scalar grad_output) const {
    if (head_range_.size() == 0) return;
    grad_output /= window_.size();
    // The last head's gradient row is written last, so it serves as scratch memory for log_means until then.
    Scalar* log_means = get_grad_row(head_range_.end - 1);
    Group::for_each_vector(window_, [&](Cursor cursor) { cursor.store(log_means, compute_log_mean_weight(cursor)); });
    for (int64_t head = head_range_.first; head < head_range_.end; ++head) {
      const auto compute_fraction = [&](Cursor cursor) {
        return compute_head_fraction(compute_log_weight(head, cursor), cursor.load(log_means, 1));
      };
      const Scalar fraction_sum = Group::reduce_sum(window_, compute_fraction);
      const auto outside_grad = [&](Cursor cursor) {
        return grad_output * fraction_sum * Group::exp(compute_log_weight(head, cursor));
      };
      write_gradient(
          head, [&](Cursor cursor) { return outside_grad(cursor) - grad_output * compute_fraction(cursor); },
          outside_grad);
    }
  }

  const AttentionLossProblem& problem_;
  const int64_t batch_idx_, query_;
  const Range window_, full_clip_range_, head_range_;
  HeadStats* const stats_;
};

}  // namespace vgkern
