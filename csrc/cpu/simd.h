// SIMD vectors of the native width, in the vector extensions of GCC and Clang.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "math/candidate.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace vgkern::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisterCount = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisterCount = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisterCount = 32;
#else
constexpr int kVectorBytes = 16, kRegisterCount = 16;
#endif

template <class Scalar, int kBytes>
struct VectorType {
  typedef Scalar type __attribute__((vector_size(kBytes)));
};
template <class Scalar, int kBytes = kVectorBytes>
using Vector = typename VectorType<Scalar, kBytes>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

constexpr int kLanes = kVectorBytes / sizeof(float);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To, class From>
VGKERN_INLINE To bit_cast(From source) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &source, sizeof result);
  return result;
}

template <class Scalar>
VGKERN_INLINE Vector<Scalar> load(const Scalar* source) {
  Vector<Scalar> vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Scalar>
VGKERN_INLINE void store(Scalar* destination, Vector<Scalar> vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

VGKERN_INLINE Floats splat(float value) { return value - Floats{}; }

// Returns {0, 1, 2, ...}.
template <class Scalar>
VGKERN_INLINE Vector<Scalar> get_lane_indices() {
  alignas(64) static constexpr Scalar kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices);
}

// load_first and store_first access memory for the first `count` lanes only.
template <class Scalar>
VGKERN_INLINE Vector<Scalar> load_first(const Scalar* source, int count) {
#ifdef __AVX512F__
  return bit_cast<Vector<Scalar>>(_mm512_maskz_loadu_epi32((1u << count * sizeof(Scalar) / 4) - 1, source));
#else
  Vector<Scalar> vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = source[lane];
  return vector;
#endif
}

template <class Scalar>
VGKERN_INLINE void store_first(Scalar* destination, Vector<Scalar> vector, int count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_epi32(destination, (1u << count * sizeof(Scalar) / 4) - 1, bit_cast<__m512i>(vector));
#else
  for (int lane = 0; lane < count; ++lane) destination[lane] = vector[lane];
#endif
}

// Reduces pairwise by halves, which stays in vector registers.
template <class Scalar, int kBytes = kVectorBytes>
VGKERN_INLINE Scalar reduce_lane_sum(Vector<Scalar, kBytes> vector) {
  if constexpr (kBytes == 2 * sizeof(Scalar)) {
    return vector[0] + vector[1];
  } else {
    Vector<Scalar, kBytes / 2> halves[2];
    std::memcpy(halves, &vector, kBytes);
    return reduce_lane_sum<Scalar, kBytes / 2>(halves[0] + halves[1]);
  }
}

template <class Key, class Rank, int kBytes = kVectorBytes>
VGKERN_INLINE Candidate<Key> reduce_lane_best(Candidate<Vector<Key, kBytes>, Vector<Rank, kBytes>> lanes) {
  if constexpr (kBytes == 16) {
    Candidate<Key> best_candidate;
    for (size_t lane = 0; lane < kBytes / sizeof(Key); ++lane)
      best_candidate.keep_better({lanes.key[lane], int(lanes.rank[lane])});
    return best_candidate;
  } else {
    Vector<Key, kBytes / 2> keys[2];
    Vector<Rank, kBytes / 2> ranks[2];
    std::memcpy(keys, &lanes.key, kBytes);
    std::memcpy(ranks, &lanes.rank, kBytes);
    Candidate<Vector<Key, kBytes / 2>, Vector<Rank, kBytes / 2>> half{keys[0], ranks[0]};
    half.keep_better({keys[1], ranks[1]});
    return reduce_lane_best<Key, Rank, kBytes / 2>(half);
  }
}

// Computes 2^fraction on [-1/2, 1/2] with a minimax polynomial. The relative error is 1e-7.
VGKERN_INLINE Floats compute_exp2_polynomial(Floats fraction) {
  Floats series = splat(0.00132647291f);
  for (float coefficient : {0.00967151264f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f})
    series = series * fraction + coefficient;
  return series;
}

// Computes e^x for x < 88. Returns exactly 1 at 0, 0 at -inf and NaN for NaN.
VGKERN_INLINE Floats fast_exp(Floats x) {
  Floats power = x * 1.44269504f;
#ifdef __AVX512DQ__
  const Floats fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);  // 0 at -inf
  return _mm512_maskz_scalef_ps(0xffff, compute_exp2_polynomial(fraction), power - fraction);
#else
  power = power < -127.0f ? splat(-127.0f) : power;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with float32's exponent bias, in the low bits.
  constexpr float kRoundingBias = 12582912.0f + 127.0f;
  const Floats biased_exponent = power + kRoundingBias;
  return compute_exp2_polynomial(power - (biased_exponent - kRoundingBias)) *
         bit_cast<Floats>(bit_cast<Words>(biased_exponent) << 23);
#endif
}

template <class Scalar>
VGKERN_INLINE Vector<Scalar> vector_exp(Vector<Scalar> x) {
  if constexpr (std::is_same_v<Scalar, float>) return fast_exp(x);
  for (size_t lane = 0; lane < kVectorBytes / sizeof(Scalar); ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

// Interleaves lanes kFirst, kFirst + 1, ... of `even` and `odd`.
template <int kFirst, int... kLane>
VGKERN_INLINE Floats interleave(Floats even, Floats odd, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(even, odd, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(even, odd, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Both matrices must be padded to multiples of kLanes rows and columns.
inline void transpose(const float* source, int64_t source_stride, int64_t num_rows, int64_t num_columns,
                      float* destination, int64_t destination_stride) {
  constexpr auto kLaneSequence = std::make_integer_sequence<int, kLanes>();
  for (int64_t row = 0; row < num_rows; row += kLanes) {
    for (int64_t column = 0; column < num_columns; column += kLanes) {
      Floats tile[kLanes], shuffled_tile[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) tile[i] = load(source + (row + i) * source_stride + column);
#pragma GCC unroll 4
      for (int width = 1; width < kLanes; width *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes / 2; ++i) {
          shuffled_tile[2 * i] = interleave<0>(tile[i], tile[i + kLanes / 2], kLaneSequence);
          shuffled_tile[2 * i + 1] = interleave<kLanes / 2>(tile[i], tile[i + kLanes / 2], kLaneSequence);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) tile[i] = shuffled_tile[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(destination + (column + i) * destination_stride + row, tile[i]);
    }
  }
}

// Enables flush-to-zero for a scope. Small softmax weights give subnormal products, which are slow on many x86
// processors.
class FlushToZeroGuard {
#ifdef __SSE2__
 public:
  FlushToZeroGuard() { _mm_setcsr(saved_csr_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZeroGuard() { _mm_setcsr(saved_csr_); }

 private:
  unsigned saved_csr_ = _mm_getcsr();
#endif
};

}  // namespace
}  // namespace vgkern::cpu
