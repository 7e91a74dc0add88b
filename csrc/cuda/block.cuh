// Deterministic block-level and grid-level reductions, in a fixed order and without atomics.
#pragma once

#include "math/candidate.h"
#include "reduction.h"

namespace vgkern::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;
constexpr unsigned kFullWarpMask = 0xffffffff;

__device__ inline int64_t get_global_thread_index() { return int64_t(blockIdx.x) * kBlockSize + threadIdx.x; }
__device__ inline int64_t get_grid_thread_count() { return int64_t(gridDim.x) * kBlockSize; }

// Returns whether a block-stride loop assigns `item` to this thread. blockDim.x must be a power of two.
__device__ inline bool is_assigned_to_thread(int item) { return (item & (blockDim.x - 1)) == threadIdx.x; }

#ifdef __CUDACC__  // standard C++ cannot express this, so the emulator defines it separately
__device__ inline void* get_dynamic_shared_memory() {
  extern __shared__ double memory[];
  return memory;
}
#endif

template <class T>
__device__ T warp_reduce_sum(T value) {
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2)
    value += __shfl_xor_sync(kFullWarpMask, value, lane_mask);
  return value;
}

// Every thread of the block must call this, and each receives the sum.
template <class T>
__device__ T block_reduce_sum(T value) {
  __shared__ T warp_sums[kWarpsPerBlock];
  value = warp_reduce_sum(value);
  __syncthreads();  // other threads may still be reading the previous sum
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  T sum = 0;
  for (int warp = 0; warp < kWarpsPerBlock; ++warp) sum += warp * kWarpSize < int(blockDim.x) ? warp_sums[warp] : 0;
  return sum;
}

struct PrefixSum {
  int exclusive_sum, block_total;  // over the preceding threads, and over the block
};

// Every thread of the block must call this.
VGKERN_DEVICE PrefixSum block_scan_sum(int value) {
  __shared__ int warp_sums[kWarpSize];
  int exclusive_sum = 0, block_total = 0;
  for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
    const int partner_sum = __shfl_xor_sync(kFullWarpMask, value, lane_mask);
    exclusive_sum += threadIdx.x & lane_mask ? partner_sum : 0;
    value += partner_sum;
  }
  __syncthreads();  // other threads may still be reading the previous sum
  if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    exclusive_sum += warp < threadIdx.x / kWarpSize ? warp_sums[warp] : 0;
    block_total += warp_sums[warp];
  }
  return {exclusive_sum, block_total};
}

// Returns the best candidate of each aligned group of `num_lanes` lanes.
template <class Key>
VGKERN_DEVICE Candidate<Key> warp_reduce_best(Candidate<Key> candidate, int num_lanes) {
  for (int lane_mask = num_lanes / 2; lane_mask > 0; lane_mask /= 2)
    candidate.keep_better({__shfl_xor_sync(kFullWarpMask, candidate.key, lane_mask),
                           __shfl_xor_sync(kFullWarpMask, candidate.rank, lane_mask)});
  return candidate;
}

// Every thread of the block must call this, and each receives the best candidate. The warp count must be a power of
// two.
template <class Key>
VGKERN_DEVICE Candidate<Key> block_reduce_best(Candidate<Key> candidate) {
  __shared__ Key keys[kWarpSize];
  __shared__ int ranks[kWarpSize];
  candidate = warp_reduce_best(candidate, kWarpSize);
  const int num_warps = blockDim.x / kWarpSize;
  if (num_warps == 1) return candidate;
  __syncthreads();  // other threads may still be reading the previous result
  if (threadIdx.x % kWarpSize == 0) {
    keys[threadIdx.x / kWarpSize] = candidate.key;
    ranks[threadIdx.x / kWarpSize] = candidate.rank;
  }
  __syncthreads();
  const int warp = threadIdx.x & (num_warps - 1);
  return warp_reduce_best<Key>({keys[warp], ranks[warp]}, num_warps);
}

// One thread per block calls this. A single-block grid stores the result; a larger grid stores partial sums for
// finalize_reduction_kernel.
template <class Scalar>
__device__ void store_block_sum(const Reduction& reduction, PartialSum partial_sum) {
  if (gridDim.x == 1) {
    reduction.store_result<Scalar>(partial_sum);
  } else {
    reduction.block_totals.as<PartialSum>()[blockIdx.x] = partial_sum;
  }
}

// Every thread of the block must call this.
template <class Scalar>
__device__ void reduce_block_sums(const Reduction& reduction, PartialSum local_sum) {
  if (reduction.mode == Reduction::none) return;
  const PartialSum partial_sum{block_reduce_sum(local_sum.sum), block_reduce_sum(local_sum.count)};
  if (threadIdx.x == 0) store_block_sum<Scalar>(reduction, partial_sum);
}

template <class Scalar>
__global__ void finalize_reduction_kernel(const Reduction reduction, int num_blocks) {
  PartialSum partial_sum{};
  for (int block = threadIdx.x; block < num_blocks; block += kBlockSize)
    partial_sum.add(reduction.block_totals.as<PartialSum>()[block]);
  reduce_block_sums<Scalar>(reduction, partial_sum);
}

}  // namespace vgkern::cuda
