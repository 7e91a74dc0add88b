// Value and gradient of every span op.
// T is float, double or a SIMD vector of either, so conditions on T must be selects instead of branches.
#pragma once

#include "tensor_view.h"

namespace vgkern {

enum class SpanFormat { start_end, center_width, offsets };
enum class Overlap { giou, iou, diou };

template <class T>
VGKERN_INLINE T abs_value(T x) {
  return x > -x ? x : -x;
}

// Returns 0 for NaN, as torch.sign does.
template <class T>
VGKERN_INLINE T sign(T x) {
  return (x > T{} ? T{} + 1 : T{}) - (x < T{} ? T{} + 1 : T{});
}

// value = l1_weight * L1 + offset + overlap_weight * overlap
template <class Scalar>
struct SpanFormula {
  SpanFormat format;
  Overlap overlap;
  Scalar l1_weight, beta, offset, overlap_weight;

  template <class Other>
  VGKERN_INLINE SpanFormula<Other> to() const {
    return {format, overlap, Other(l1_weight), Other(beta), Other(offset), Other(overlap_weight)};
  }
};

template <class T>
struct Span {
  T start, end;  // outside SpanPair, the two elements of any SpanFormat
};

template <class T, class Scalar>
class SpanPair {
 public:
  VGKERN_INLINE SpanPair(Span<T> first, Span<T> second, const SpanFormula<Scalar>& formula)
      : formula_(formula), a_(convert_to_endpoints(first)), b_(convert_to_endpoints(second)) {
    max_endpoint_ = maximum(maximum(a_.start, a_.end), maximum(b_.start, b_.end));
    min_endpoint_ = minimum(minimum(a_.start, a_.end), minimum(b_.start, b_.end));
    max_start_ = maximum(a_.start, b_.start);
    min_end_ = minimum(a_.end, b_.end);
    // min and max discard NaN, so it is propagated explicitly.
    hull_ = propagate_nan(
        a_.start, propagate_nan(a_.end, propagate_nan(b_.start, propagate_nan(b_.end, max_endpoint_ - min_endpoint_))));
    giou_ = hull_ == get_zero() ? get_one() : (min_end_ - max_start_) / hull_;
  }

  VGKERN_INLINE T compute_value() const {
    T overlap = giou_;
    if (formula_.overlap != Overlap::giou) overlap = giou_ < get_zero() ? get_zero() : giou_;
    if (formula_.overlap == Overlap::diou) overlap -= compute_center_distance(a_, b_) * compute_center_distance(a_, b_);
    T result = formula_.offset + formula_.overlap_weight * overlap;
    if (formula_.l1_weight != 0)
      result += formula_.l1_weight * (compute_smooth_l1(a_.start - b_.start) + compute_smooth_l1(a_.end - b_.end));
    return result;
  }

  VGKERN_INLINE Span<T> compute_grad_first(T grad_output) const { return compute_grad(a_, b_, grad_output); }
  VGKERN_INLINE Span<T> compute_grad_second(T grad_output) const { return compute_grad(b_, a_, grad_output); }

 private:
  static VGKERN_INLINE T get_zero() { return T{}; }
  static VGKERN_INLINE T get_one() { return T{} + Scalar(1); }
  static VGKERN_INLINE T maximum(T x, T y) { return x > y ? x : y; }
  static VGKERN_INLINE T minimum(T x, T y) { return x < y ? x : y; }
  static VGKERN_INLINE T propagate_nan(T x, T fallback) { return x != x ? x : fallback; }
  static VGKERN_INLINE T indicate_equal(T x, T y) { return x == y ? get_one() : get_zero(); }

  VGKERN_INLINE Span<T> convert_to_endpoints(Span<T> span) const {
    if (formula_.format == SpanFormat::start_end) return span;
    if (formula_.format == SpanFormat::offsets) return {-span.start, span.end};
    return {span.start - Scalar(0.5) * span.end, span.start + Scalar(0.5) * span.end};
  }

  // Returns (center of `span` - center of `other`) / hull.
  VGKERN_INLINE T compute_center_distance(Span<T> span, Span<T> other) const {
    return hull_ == get_zero() ? get_zero()
                               : Scalar(0.5) * ((span.start - other.start) + (span.end - other.end)) / hull_;
  }

  VGKERN_INLINE T count_ties(T endpoint) const {
    return indicate_equal(a_.start, endpoint) + indicate_equal(a_.end, endpoint) + indicate_equal(b_.start, endpoint) +
           indicate_equal(b_.end, endpoint);
  }

  VGKERN_INLINE T compute_smooth_l1(T difference) const {
    T distance = abs_value(difference);
    if (formula_.beta == 0) return distance;
    return distance < formula_.beta ? Scalar(0.5) * distance * distance / formula_.beta
                                    : distance - Scalar(0.5) * formula_.beta;
  }

  VGKERN_INLINE T compute_smooth_l1_grad(T difference) const {
    T direction = sign(difference);
    if (formula_.beta == 0) return direction;
    return direction * difference < formula_.beta ? difference / formula_.beta : direction;
  }

  // Returns the gradient with respect to `span`; the value is symmetric in the two spans. Tied endpoints split it
  // evenly.
  VGKERN_INLINE Span<T> compute_grad(Span<T> span, Span<T> other, T grad_output) const {
    // Derivatives of the overlap, times the hull, with respect to the intersection, the negated hull and either
    // endpoint.
    T grad_intersection = get_one(), grad_hull = giou_, grad_center = get_zero();
    if (formula_.overlap != Overlap::giou) {
      grad_intersection = giou_ < get_zero() ? get_zero() : get_one();
      grad_hull *= grad_intersection;
    }
    if (formula_.overlap == Overlap::diou) {
      grad_center = -compute_center_distance(span, other);
      grad_hull -= Scalar(2) * grad_center * grad_center;
    }
    T grad_max_endpoint = grad_hull / count_ties(max_endpoint_),
      grad_min_endpoint = grad_hull / count_ties(min_endpoint_);
    T grad_start = (span.start == min_endpoint_ ? grad_min_endpoint : get_zero()) -
                   (span.start == max_endpoint_ ? grad_max_endpoint : get_zero());
    T grad_end = (span.end == min_endpoint_ ? grad_min_endpoint : get_zero()) -
                 (span.end == max_endpoint_ ? grad_max_endpoint : get_zero());
    grad_start -= grad_intersection *
                  (indicate_equal(span.start, max_start_) - Scalar(0.5) * indicate_equal(span.start, other.start));
    grad_end +=
        grad_intersection * (indicate_equal(span.end, min_end_) - Scalar(0.5) * indicate_equal(span.end, other.end));
    T grad_scale = hull_ == get_zero() ? get_zero() : formula_.overlap_weight / hull_;
    grad_start = (grad_start + grad_center) * grad_scale;
    grad_end = (grad_end + grad_center) * grad_scale;
    if (formula_.l1_weight != 0) {
      grad_start += formula_.l1_weight * compute_smooth_l1_grad(span.start - other.start);
      grad_end += formula_.l1_weight * compute_smooth_l1_grad(span.end - other.end);
    }
    if (formula_.format == SpanFormat::start_end) return {grad_output * grad_start, grad_output * grad_end};
    if (formula_.format == SpanFormat::offsets) return {grad_output * -grad_start, grad_output * grad_end};
    return {grad_output * (grad_start + grad_end), grad_output * Scalar(0.5) * (grad_end - grad_start)};
  }

  SpanFormula<Scalar> formula_;
  Span<T> a_, b_;
  T max_endpoint_, min_endpoint_, max_start_, min_end_, hull_, giou_;
};

}  // namespace vgkern
