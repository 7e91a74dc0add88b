// Copies rows between tensors of any stride and dtype and float32 scratch memory.
#pragma once

#include <type_traits>

#include "cpu/simd.h"

namespace vgkern::cpu {
namespace {

// Enumerations and branch-free conversions let the compiler vectorize loops over these types.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class BoolMaskElement : uint8_t {};  // element of a boolean attention mask, read as an additive bias

constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

VGKERN_INLINE float convert_to_float(float value) { return value; }
VGKERN_INLINE float convert_to_float(BoolMaskElement element) { return uint8_t(element) ? 0.0f : -kInfinity; }
VGKERN_INLINE float convert_to_float(BFloat16 value) { return bit_cast<float>(uint32_t(value) << 16); }
VGKERN_INLINE float convert_to_float(Float16 value) {
  const int32_t magnitude = uint32_t(value) & 0x7fff;
  const uint32_t normal_bits = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kFloat16Rebias : kFloat16Rebias);
  const uint32_t subnormal_bits = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>((uint32_t(value) & 0x8000) << 16 | (magnitude < 0x400 ? subnormal_bits : normal_bits));
}

// Rounds to nearest, ties to even.
template <class To>
VGKERN_INLINE To convert_from_float(float value) {
  const uint32_t word = bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
  if constexpr (std::is_same_v<To, BFloat16>) {
    return To((magnitude > 0x7f800000 ? 0x7fc00000 : word + 0x7fff + (word >> 16 & 1)) >> 16);
  } else if constexpr (std::is_same_v<To, Float16>) {
    const float absolute_value = bit_cast<float>(magnitude);
    const uint32_t normal_bits = (magnitude - kFloat16Rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // A float32 near 1/2 has the spacing of float16's subnormals.
    const uint32_t subnormal_bits = bit_cast<uint32_t>(absolute_value + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t non_finite_bits = value != value ? 0x7e00 : 0x7c00;
    return To((word >> 16 & 0x8000) | (absolute_value < 0x1p-14f  ? subnormal_bits
                                       : absolute_value < 0x1p16f ? normal_bits
                                                                  : non_finite_bits));
  } else {
    return value;
  }
}

template <class Function>
VGKERN_INLINE void dispatch_float_dtype(const TensorView& view, const Function& function) {
  if (view.dtype == Dtype::float32) return function(view.as<float>());
  if (view.dtype == Dtype::bfloat16) return function(view.as<BFloat16>());
  return function(view.as<Float16>());
}

template <class Function>
VGKERN_INLINE void dispatch_mask_dtype(const TensorView& view, const Function& function) {
  if (view.dtype == Dtype::boolean) return function(view.as<BoolMaskElement>());
  dispatch_float_dtype(view, function);
}

template <class From, class To>
VGKERN_INLINE void convert_elements(const From* __restrict source, int64_t source_stride, To* __restrict destination,
                                    int64_t destination_stride, int64_t count, float scale = 1) {
  int64_t index = 0;
  if (source_stride == 1 && destination_stride == 1) {
    for (; index + kLanes <= count; index += kLanes) {
#ifdef __AVX512F__
      if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, float>) {  // GCC would use 256-bit vectors
        const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + index));
        store(destination + index,
              bit_cast<Floats>(bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16) * scale);
        continue;
      }
#endif
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane)
        destination[index + lane] = convert_from_float<To>(convert_to_float(source[index + lane]) * scale);
    }
  }
  for (; index < count; ++index)
    destination[index * destination_stride] =
        convert_from_float<To>(convert_to_float(source[index * source_stride]) * scale);
}

// Reads a column-major source [kLanes, num_columns], and zero-pads each destination row to a multiple of kLanes.
template <class From>
void read_transposed(const From* source, int64_t column_stride, float scale, float* destination,
                     int64_t destination_stride, int64_t num_columns) {
  alignas(kVectorBytes) float tile[kLanes][kLanes];
  for (int64_t first = 0; first < num_columns; first += kLanes) {
    for (int column = 0; column < kLanes; ++column) {
      if (first + column < num_columns) {
        convert_elements(source + (first + column) * column_stride, 1, tile[column], 1, kLanes, scale);
      } else {
        store(tile[column], Floats{});
      }
    }
    transpose(tile[0], kLanes, kLanes, kLanes, destination + first, destination_stride);
  }
}

// Writes source [kLanes, num_columns] to a column-major destination, scaling row i by scales[i].
template <class To>
void write_transposed(const float* source, int64_t source_stride, Floats scales, To* destination, int64_t column_stride,
                      int64_t num_columns) {
  alignas(kVectorBytes) float tile[kLanes][kLanes];
  for (int64_t first = 0; first < num_columns; first += kLanes) {
    transpose(source + first, source_stride, kLanes, kLanes, tile[0], kLanes);
    for (int column = 0; column < kLanes && first + column < num_columns; ++column) {
      store(tile[column], load(tile[column]) * scales);
      convert_elements(tile[column], 1, destination + (first + column) * column_stride, 1, kLanes);
    }
  }
}

}  // namespace
}  // namespace vgkern::cpu
