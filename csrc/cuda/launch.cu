#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/attention_loss_kernels.cuh"
#include "cuda/device_guard.h"
#include "cuda/launch.h"
#include "cuda/matching_kernels.cuh"
#include "cuda/nms_kernels.cuh"
#include "cuda/span_kernels.cuh"

namespace vgkern::cuda {
namespace {

constexpr int kPairsPerReducingBlock = 8 * kBlockSize;  // a typical batch then needs one block and one launch
constexpr int64_t kMaxMatchingBlocks = 8 * kMaxBlocks;  // the blocks are small, so more are needed to fill a GPU

struct Grid {
  int num_blocks;
  int num_threads = kBlockSize;
  int64_t shared_bytes = 0;
};

// Returns the smallest power of two >= num_items, clamped to [kWarpSize, max_threads].
int get_thread_count(int64_t num_items, int max_threads) {
  int num_threads = kWarpSize;
  while (num_threads < num_items && num_threads < max_threads) num_threads *= 2;
  return num_threads;
}

// Launches kernels on one stream, whose device is current for the lifetime of this object.
class Launcher {
 public:
  explicit Launcher(Stream stream) : stream_(stream), guard_(stream.device) {}

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) const {
    if (grid.shared_bytes > kMaxSharedBytes) {
      throw std::length_error("shared_bytes must be at most " + std::to_string(kMaxSharedBytes) + ", got " +
                              std::to_string(grid.shared_bytes));
    }
    // Without the <<<>>> syntax this file is standard C++, which the tests run on the emulator.
    cudaLaunchConfig_t config{};
    config.gridDim.x = grid.num_blocks;
    config.blockDim.x = grid.num_threads;
    config.dynamicSmemBytes = grid.shared_bytes;
    config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
    config.stream = reinterpret_cast<cudaStream_t>(stream_.handle);
    check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  Stream stream_;
  DeviceGuard guard_;
};

__global__ void empty_kernel() {}

template <class Scalar, class Problem>
void launch_forward(void (*kernel)(Problem), const Problem& problem, int64_t requested_block_count, Stream stream) {
  const bool has_reduction = problem.reduction.mode != Reduction::none;
  if (!has_reduction && requested_block_count == 0) return;
  const Launcher launch(stream);
  const int num_blocks = int(std::clamp<int64_t>(requested_block_count, 1, kMaxBlocks));
  launch(kernel, {num_blocks}, problem);
  if (has_reduction && num_blocks > 1) launch(finalize_reduction_kernel<Scalar>, {1}, problem.reduction, num_blocks);
}

template <class Problem>
void launch_backward(void (*kernel)(Problem), const Problem& problem, int64_t requested_block_count, Stream stream) {
  if (requested_block_count == 0) return;
  const Launcher launch(stream);
  launch(kernel, {int(std::min(requested_block_count, kMaxBlocks))}, problem);
}

template <class Problem>
void launch_matching(const Problem& problem, const Launcher& launch) {
  const MatchingSizes& sizes = problem.sizes;
  if (sizes.count_problems() == 0) return;
  const Grid grid{int(std::min(sizes.count_problems(), kMaxMatchingBlocks)),
                  get_thread_count(std::max(sizes.num_queries, sizes.max_targets), kBlockSize),
                  Assignment<ThreadGroup>::get_workspace_bytes(sizes.num_queries, sizes.max_targets)};
  dispatch_scalar_type(problem.get_dtype(),
                       [&](auto zero) { launch(matching_kernel<decltype(zero), Problem>, grid, problem); });
}

}  // namespace

std::string get_launch_error(Stream stream) {
  try {
    const Launcher launch(stream);
    launch(empty_kernel, {1});
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void span_forward(const SpanProblem& problem, Stream stream) {
  const int pairs_per_block = problem.reduction.mode == Reduction::none ? kBlockSize : kPairsPerReducingBlock;
  dispatch_scalar_type(problem.first.dtype, [&](auto zero) {
    using Scalar = decltype(zero);
    launch_forward<Scalar>(span_forward_kernel<Scalar>, problem, ceil_div(problem.count_pairs(), pairs_per_block),
                           stream);
  });
}

void span_backward(const SpanProblem& problem, Stream stream) {
  dispatch_scalar_type(problem.first.dtype, [&](auto zero) {
    launch_backward(span_backward_kernel<decltype(zero)>, problem, ceil_div(problem.count_pairs(), kBlockSize), stream);
  });
}

void attention_loss_forward(const AttentionLossProblem& problem, Stream stream) {
  dispatch_scalar_type(problem.attention.dtype, [&](auto zero) {
    using Scalar = decltype(zero);
    launch_forward<Scalar>(attention_loss_forward_kernel<Scalar>, problem, problem.count_rows(), stream);
  });
}

void attention_loss_backward(const AttentionLossProblem& problem, Stream stream) {
  dispatch_scalar_type(problem.attention.dtype, [&](auto zero) {
    launch_backward(attention_loss_backward_kernel<decltype(zero)>, problem, problem.count_rows(), stream);
  });
}

void assign(const AssignProblem& problem, Stream stream) { launch_matching(problem, Launcher(stream)); }

void pair_spans(const PairingProblem& problem, Stream stream) { launch_matching(problem, Launcher(stream)); }

void set_loss_forward(const SetLossProblem& problem, Stream stream) {
  if (problem.sizes.num_layers == 0) return;
  const Launcher launch(stream);
  launch_matching(problem, launch);
  const Grid grid{int(std::min(problem.sizes.num_layers, kMaxBlocks)),
                  get_thread_count(problem.sizes.batch_size, kBlockSize)};
  dispatch_scalar_type(problem.get_dtype(),
                       [&](auto zero) { launch(finalize_set_loss_kernel<decltype(zero)>, grid, problem); });
}

void set_loss_backward(const SetLossProblem& problem, Stream stream) {
  const int64_t num_blocks = ceil_div(problem.sizes.count_problems() * problem.sizes.num_queries, kBlockSize);
  dispatch_scalar_type(problem.get_dtype(), [&](auto zero) {
    launch_backward(set_loss_backward_kernel<decltype(zero)>, problem, num_blocks, stream);
  });
}

void nms(const NmsProblem& problem, Stream stream) {
  constexpr int kSpansPerThread = 2;  // fewer warps make the block reduction faster
  // The groups are unknown on the host. Every block reads all of them, so the grid is limited to the resident blocks.
  constexpr int kSpansPerBlock = 64, kMaxNmsBlocks = 128;
  const int num_blocks = problem.groups ? std::clamp(problem.num_spans / kSpansPerBlock, 1, kMaxNmsBlocks) : 1;
  const int num_threads = get_thread_count(problem.num_spans / kSpansPerThread, kNmsThreads);
  const Launcher launch(stream);
  dispatch_scalar_type(problem.spans.dtype, [&](auto zero) {
    using Scalar = decltype(zero);
    constexpr int64_t kSpanBytes = Candidates<Scalar>::kNumArrays * sizeof(Scalar);
    const int max_shared_spans = std::min(problem.num_spans, int(kMaxSharedBytes / kSpanBytes));
    launch(nms_kernel<Scalar>, {num_blocks, num_threads, max_shared_spans * kSpanBytes}, problem, max_shared_spans);
    if (num_blocks > 1) launch(nms_merge_kernel<Scalar>, {num_blocks, num_threads}, problem);
  });
}

}  // namespace vgkern::cuda
