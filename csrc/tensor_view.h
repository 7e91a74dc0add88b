// Tensor views and index ranges. Python validates shapes, dtypes and devices before it creates a view.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define VGKERN_INLINE __host__ __device__ __forceinline__
#define VGKERN_DEVICE __device__ __forceinline__
#define VGKERN_OVERLAP_LOADS _Pragma("unroll 4")  // hides the load latency of a GPU thread
#else
#define VGKERN_INLINE inline __attribute__((always_inline))
#define VGKERN_DEVICE inline
#define VGKERN_OVERLAP_LOADS
#endif

namespace vgkern {

constexpr int kMaxDims = 6;

enum class Dtype { float32, float64, float16, bfloat16, boolean, int64 };

struct TensorView {
  void* data = nullptr;  // null for a missing or empty tensor
  Dtype dtype = Dtype::float32;
  int64_t strides[kMaxDims] = {};  // in elements

  VGKERN_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  VGKERN_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

VGKERN_INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
VGKERN_INLINE int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

struct Range {
  int64_t first, end;

  VGKERN_INLINE int64_t size() const { return end - first; }
  VGKERN_INLINE Range get_block_at(int64_t start, int64_t max_size) const {
    return {start, start + max_size < end ? start + max_size : end};
  }
};

// Loads windows[batch_idx][query], clamped so that 0 <= first <= end <= num_clips.
VGKERN_INLINE Range load_window(const TensorView& windows, int64_t batch_idx, int64_t query, int64_t num_clips) {
  const int64_t* bounds = windows.as<int64_t>() + batch_idx * windows.strides[0] + query * windows.strides[1];
  const int64_t first = bounds[0] < 0           ? 0
                        : bounds[0] > num_clips ? num_clips
                                                : bounds[0],
                end = bounds[windows.strides[2]];
  return {first, end < first ? first : end > num_clips ? num_clips : end};
}

// Calls function(Scalar()), where Scalar is double for float64 and float otherwise.
template <class Function>
void dispatch_scalar_type(Dtype dtype, const Function& function) {
  dtype == Dtype::float64 ? function(double()) : function(float());
}

}  // namespace vgkern
