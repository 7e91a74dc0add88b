// Argmin candidate, ordered by key and then by rank, so that the result is independent of the reduction order.
#pragma once

#include <cmath>

#include "tensor_view.h"

namespace vgkern {

constexpr int kNoRank = INT32_MAX;

// Key and Rank are scalars or SIMD vectors. A candidate with a NaN key is never selected.
template <class Key, class Rank = int>
struct Candidate {
  Key key = Key{} + INFINITY;
  Rank rank = Rank{} + kNoRank;

  VGKERN_INLINE auto is_better_than(const Candidate& other) const {
    return (key < other.key) | ((key == other.key) & (rank < other.rank));
  }

  VGKERN_INLINE void keep_better(const Candidate& other) {
    const auto is_better = other.is_better_than(*this);
    key = is_better ? other.key : key;
    rank = is_better ? other.rank : rank;
  }
};

}  // namespace vgkern
