// Score update of hard and soft non-maximum suppression.
// A suppressed span has a score of NaN. T is Scalar or a SIMD vector of Scalar.
#pragma once

#include <cmath>

#include "math/span.h"

namespace vgkern {

template <class Scalar>
struct Suppression {
  bool soft;
  Scalar iou_threshold;     // hard NMS only
  Scalar sigma, min_score;  // soft NMS only

  template <class Other>
  VGKERN_INLINE Suppression<Other> to() const {
    return {soft, Other(iou_threshold), Other(sigma), Other(min_score)};
  }

  template <class T, class Exp>
  VGKERN_INLINE T update_score(T score, Span<T> span, Span<T> kept_span, const Exp& exp) const {
    const T giou =
        SpanPair<T, Scalar>(span, kept_span, {SpanFormat::start_end, Overlap::giou, 0, 0, 0, 1}).compute_value();
    if (!soft) return giou > iou_threshold ? T{} + NAN : score;
    // A NaN overlap is treated as no overlap.
    return apply_min_score(giou > Scalar(0) ? score * exp(giou * giou * (-1 / sigma)) : score);
  }

  // Equivalent to update_score for a span that does not overlap the kept span.
  template <class T>
  VGKERN_INLINE T apply_min_score(T score) const {
    if (!soft) return score;
    return score < min_score ? T{} + NAN : score;
  }
};

}  // namespace vgkern
