// Moment-DETR's span, GIoU and label losses, and their gradients.
#pragma once

#include "math/matching.h"

namespace vgkern {

template <class Scalar>
VGKERN_INLINE Scalar get_class_weight(const SetLossProblem& problem, bool is_foreground) {
  return is_foreground ? 1 : Scalar(problem.eos_coef);
}

VGKERN_INLINE double count_labels(const MatchingSizes& sizes) {
  return sizes.batch_size * sizes.num_queries > 0 ? double(sizes.batch_size * sizes.num_queries) : 1;
}

template <class Group>
VGKERN_DEVICE SetLossSums reduce_loss_sums(const SetLossSums& local_sums) {
  return {Group::reduce_sum(local_sums.l1), Group::reduce_sum(local_sums.giou), Group::reduce_sum(local_sums.label),
          Group::reduce_sum(local_sums.num_pairs)};
}

// Matches one layer's queries to one sample's targets, and stores the sums of their losses.
template <class Scalar, class Group>
VGKERN_DEVICE void solve_problem(const SetLossProblem& problem, int64_t index, Group& group,
                                 Assignment<Group>& assignment) {
  const int num_queries = int(problem.sizes.num_queries), num_targets = int(problem.sizes.max_targets);
  const int64_t layer = index / problem.sizes.batch_size, batch_idx = index % problem.sizes.batch_size;
  const SampleSpans<Scalar> spans(problem, layer, batch_idx);
  const ValidTargets is_valid{problem.valid, batch_idx};
  assignment.solve(num_targets, is_valid, group.make_span_costs(spans, num_queries, num_targets, is_valid));
  SetLossSums local_sums{};
  Group::for_each_item(num_queries, [&](int query) {
    const int target = assignment.get_target(query);
    problem.matches.as<int64_t>()[index * num_queries + query] = target;
    local_sums.label += get_class_weight<Scalar>(problem, target >= 0) *
                        spans.get_class_softmax(query).compute_cross_entropy(target >= 0);
    if (target < 0) return;
    local_sums.l1 += spans.compute_l1(spans.get_span(query), spans.get_target(target));
    local_sums.giou += 1 - spans.make_giou_pair(spans.get_span(query), spans.get_target(target)).compute_value();
    local_sums.num_pairs += 1;
  });
  const SetLossSums sums = reduce_loss_sums<Group>(local_sums);
  if (Group::is_leader()) problem.loss_sums.as<SetLossSums>()[index] = sums;
}

// Reduces the per-sample sums of one layer to its three mean losses.
template <class Scalar, class Group>
VGKERN_DEVICE void finalize_layer_losses(const SetLossProblem& problem, int64_t layer) {
  SetLossSums local_sums{};
  Group::for_each_item(problem.sizes.batch_size, [&](int64_t batch_idx) {
    const SetLossSums& sample_sums = problem.loss_sums.as<SetLossSums>()[layer * problem.sizes.batch_size + batch_idx];
    local_sums = {local_sums.l1 + sample_sums.l1, local_sums.giou + sample_sums.giou,
                  local_sums.label + sample_sums.label, local_sums.num_pairs + sample_sums.num_pairs};
  });
  const SetLossSums sums = reduce_loss_sums<Group>(local_sums);
  if (!Group::is_leader()) return;
  const double num_pairs = sums.num_pairs > 0 ? sums.num_pairs : 1;
  problem.span.as<Scalar>()[layer] = Scalar(sums.l1 / (2 * num_pairs));
  problem.giou.as<Scalar>()[layer] = Scalar(sums.giou / num_pairs);
  problem.label.as<Scalar>()[layer] = Scalar(sums.label / count_labels(problem.sizes));
  problem.num_pairs.as<Scalar>()[layer] = Scalar(num_pairs);
}

// Gradients of one layer's predictions for one sample.
template <class Scalar>
class SetGradients {
 public:
  VGKERN_INLINE SetGradients(const SetLossProblem& problem, int64_t index)
      : problem_(problem),
        index_(index),
        layer_(index / problem.sizes.batch_size),
        batch_idx_(index % problem.sizes.batch_size),
        spans_(problem, layer_, batch_idx_),
        l1_grad_scale_(load_layer_value(problem.span) / (2 * load_layer_value(problem.num_pairs))),
        giou_grad_scale_(-load_layer_value(problem.giou) / load_layer_value(problem.num_pairs)),
        label_grad_scale_(load_layer_value(problem.label) / Scalar(count_labels(problem.sizes))) {}

  VGKERN_INLINE void write_query_grads(int query) const {
    const TensorView& matches = problem_.matches;
    const int64_t target =
        matches
            .as<int64_t>()[layer_ * matches.strides[0] + batch_idx_ * matches.strides[1] + query * matches.strides[2]];
    const bool is_matched = target >= 0 && target < problem_.sizes.max_targets;
    const int64_t row = index_ * problem_.sizes.num_queries + query;
    // An unused loss contributes no gradient, even if its inputs are NaN.
    const Scalar cross_entropy_grad =
        problem_.label ? spans_.get_class_softmax(query).compute_logit_grad(is_matched) : 0;
    const Scalar grad_logit = label_grad_scale_ * get_class_weight<Scalar>(problem_, is_matched) * cross_entropy_grad;
    problem_.grad_logits.as<Span<Scalar>>()[row] = {grad_logit, -grad_logit};
    Span<Scalar> grad_span{};
    if (is_matched) {
      const Span<Scalar> span = spans_.get_span(query), target_span = spans_.get_target(int(target));
      grad_span = compute_span_grad(span, target_span);
      if (problem_.grad_targets)
        problem_.grad_targets.as<Span<Scalar>>()[index_ * problem_.sizes.max_targets + target] =
            compute_span_grad(target_span, span);
    }
    problem_.grad_spans.as<Span<Scalar>>()[row] = grad_span;
  }

 private:
  VGKERN_INLINE Scalar load_layer_value(const TensorView& values) const {
    return values ? values.as<Scalar>()[layer_ * values.strides[0]] : 0;
  }

  // Returns the gradient with respect to `span`. Both losses are symmetric in their two spans.
  VGKERN_INLINE Span<Scalar> compute_span_grad(Span<Scalar> span, Span<Scalar> other) const {
    const Span<Scalar> grad_giou =
        problem_.giou ? spans_.make_giou_pair(span, other).compute_grad_first(giou_grad_scale_) : Span<Scalar>{};
    return {grad_giou.start + l1_grad_scale_ * sign(span.start - other.start),
            grad_giou.end + l1_grad_scale_ * sign(span.end - other.end)};
  }

  const SetLossProblem& problem_;
  int64_t index_, layer_, batch_idx_;
  SampleSpans<Scalar> spans_;
  Scalar l1_grad_scale_, giou_grad_scale_, label_grad_scale_;
};

}  // namespace vgkern
