// Moment-DETR's matching cost, and the outputs that the matching ops derive from an assignment.
#pragma once

#include "matching_problem.h"
#include "math/assignment.h"

namespace vgkern {

// Softmax of one query's two logits: foreground (class 0) and background.
template <class Scalar>
class BinarySoftmax {
 public:
  VGKERN_INLINE BinarySoftmax(Scalar foreground, Scalar background) {
    const Scalar max_logit = foreground > background ? foreground : background;
    margin_ = (foreground - max_logit) - (background - max_logit);  // NaN if max_logit is infinite, as in torch
    odds_ = std::exp(-std::fabs(margin_));
  }

  VGKERN_INLINE Scalar get_probability(bool is_foreground) const {
    return (is_foreground == (margin_ > 0) ? 1 : odds_) / (1 + odds_);
  }

  VGKERN_INLINE Scalar compute_cross_entropy(bool is_foreground) const {
    const Scalar logit_deficit = is_foreground ? -margin_ : margin_;
    return (logit_deficit > 0 ? logit_deficit : 0) + std::log(1 + odds_);
  }

  // Returns the cross-entropy's derivative with respect to the foreground logit; the background's is its negation.
  VGKERN_INLINE Scalar compute_logit_grad(bool is_foreground) const {
    return (is_foreground ? -1 : 1) * get_probability(!is_foreground);
  }

 private:
  Scalar margin_, odds_;  // odds_ is that of the less probable class
};

// One layer's predictions for one sample, and the targets of that sample.
template <class Scalar>
class SampleSpans {
 public:
  VGKERN_INLINE SampleSpans(const SpanMatching& matching, int64_t layer, int64_t batch_idx, int64_t first_target = 0)
      : spans_(matching.spans, 2, layer, batch_idx),
        logits_(matching.logits, 2, layer, batch_idx),
        targets_(matching.targets, 1, batch_idx, first_target),
        giou_formula_{matching.format, Overlap::giou, 0, 0, 0, 1},
        cost_span_(Scalar(matching.cost_span)),
        cost_giou_(Scalar(matching.cost_giou)),
        cost_class_(Scalar(matching.cost_class)) {}

  VGKERN_INLINE Span<Scalar> get_span(int query) const { return spans_[query]; }
  VGKERN_INLINE Span<Scalar> get_target(int target) const { return targets_[target]; }
  VGKERN_INLINE BinarySoftmax<Scalar> get_class_softmax(int query) const {
    return {logits_[query].start, logits_[query].end};
  }

  // T is Scalar or a SIMD vector of Scalar.
  template <class T>
  VGKERN_INLINE SpanPair<T, Scalar> make_giou_pair(Span<T> span, Span<T> target) const {
    return {span, target, giou_formula_};
  }

  // Computes the L1 distance in the input format, without converting to start and end.
  template <class T>
  static VGKERN_INLINE T compute_l1(Span<T> span, Span<T> target) {
    return abs_value(span.start - target.start) + abs_value(span.end - target.end);
  }

  template <class T>
  VGKERN_INLINE T compute_cost(Span<T> span, T probability, Span<T> target) const {
    return cost_span_ * compute_l1(span, target) - cost_giou_ * make_giou_pair(span, target).compute_value() -
           cost_class_ * probability;
  }

 private:
  // Two-element rows along `dim`, starting at view[index0][index1].
  class Rows {
   public:
    VGKERN_INLINE Rows(const TensorView& view, int dim, int64_t index0, int64_t index1)
        : data_(view.as<Scalar>()),
          offset_(index0 * view.strides[0] + index1 * view.strides[1]),
          row_stride_(view.strides[dim]),
          element_stride_(view.strides[dim + 1]) {}

    VGKERN_INLINE Span<Scalar> operator[](int row) const {
      const Scalar* elements = data_ + offset_ + row * row_stride_;
      return {elements[0], elements[element_stride_]};
    }

   private:
    const Scalar* data_;
    int64_t offset_, row_stride_, element_stride_;
  };

  Rows spans_, logits_, targets_;
  SpanFormula<Scalar> giou_formula_;
  Scalar cost_span_, cost_giou_, cost_class_;
};

// Predicate for the valid targets of a sample. Without a mask, all targets are valid.
struct ValidTargets {
  const TensorView& valid;
  int64_t batch_idx;

  VGKERN_INLINE bool operator()(int target) const {
    return !valid || valid.as<uint8_t>()[batch_idx * valid.strides[0] + target * valid.strides[1]];
  }
};

template <class Scalar, class Group>
VGKERN_DEVICE void solve_problem(const AssignProblem& problem, int64_t batch_idx, Group&,
                                 Assignment<Group>& assignment) {
  const int num_targets = int(problem.sizes.max_targets);
  const Scalar* costs = problem.cost.as<Scalar>();
  const int64_t batch_offset = batch_idx * problem.cost.strides[0];
  const int64_t query_stride = problem.cost.strides[1], target_stride = problem.cost.strides[2];
  int64_t* query_indices = problem.query_indices.as<int64_t>() + batch_idx * num_targets;
  Group::for_each_item(num_targets, [&](int target) { query_indices[target] = -1; });
  assignment.solve(num_targets, ValidTargets{problem.valid, batch_idx}, [=](int query, int64_t target) {
    return costs[batch_offset + query * query_stride + target * target_stride];
  });
  Group::for_each_item(int(problem.sizes.num_queries), [&](int query) {
    if (const int target = assignment.get_target(query); target >= 0) query_indices[target] = query;
  });
}

template <class Scalar, class Group>
VGKERN_DEVICE void solve_problem(const PairingProblem& problem, int64_t batch_idx, Group& group,
                                 Assignment<Group>& assignment) {
  const Range target_range = load_window(problem.target_ranges, batch_idx, 0, problem.total_targets);
  const int num_queries = int(problem.sizes.num_queries),
            num_targets = int(target_range.get_block_at(target_range.first, problem.sizes.max_targets).size());
  const SampleSpans<Scalar> spans(problem, 0, batch_idx, target_range.first);
  const auto is_always_valid = [](int) { return true; };
  const int num_pairs = assignment.solve(num_targets, is_always_valid,
                                         group.make_span_costs(spans, num_queries, num_targets, is_always_valid));
  int64_t* paired_queries = problem.paired_queries.as<int64_t>() + target_range.first;
  int64_t* paired_targets = problem.paired_targets.as<int64_t>() + target_range.first;
  Group::for_each_item(num_targets - num_pairs,
                       [&](int index) { paired_queries[num_pairs + index] = paired_targets[num_pairs + index] = -1; });
  for (int query = 0, pair = 0; Group::is_leader() && pair < num_pairs; ++query) {
    if (assignment.get_target(query) < 0) continue;
    paired_queries[pair] = query;
    paired_targets[pair++] = assignment.get_target(query);
  }
}

}  // namespace vgkern
