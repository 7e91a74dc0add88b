// CPU emulation of the CUDA features that the extension uses. Blocks run sequentially, and each thread is a fiber.
//
// A fiber runs until it blocks, in ascending or descending thread order according to VGKERN_THREAD_ORDER. If a barrier
// is missing, one of the two orders reads shared memory before it is written.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <set>
#include <string>
#include <vector>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(num_threads)

struct dim3 {
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;

constexpr unsigned long long cudaEnableDefault = 0;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

constexpr int kWarpSize = 32, kExpectedDevice = 1;
constexpr uintptr_t kExpectedStream = 0x51;
constexpr size_t kStackBytes = 32 * 1024, kSharedBytes = 48 * 1024;

// A context is identified by its device index.
constexpr int kNoContext = -1;
inline int current_context = kNoContext;
inline std::set<int> devices_with_context;
inline void* shared_memory = nullptr;

class Block {
 public:
  Block(unsigned num_threads, std::function<void()> body)
      : body_(std::move(body)),
        fibers_(num_threads),
        warp_barriers_(num_threads / kWarpSize),
        stacks_(num_threads * kStackBytes) {}

  // Runs the block. Returns false on a deadlock.
  bool run(bool is_descending) {
    current_block = this;
    for (size_t thread = 0; thread < fibers_.size(); ++thread) start_fiber(thread);
    size_t finished_count = 0;
    for (size_t step = 0; step < fibers_.size();) {
      threadIdx.x = is_descending ? fibers_.size() - 1 - step : step;
      Fiber& fiber = get_current_fiber();
      if (fiber.is_finished || (fiber.barrier && fiber.barrier->generation == fiber.awaited_generation)) {
        ++step;
        continue;
      }
      barrier_released_ = false;
      swapcontext(&scheduler_, &fiber.context);
      finished_count += fiber.is_finished;
      step = barrier_released_ ? 0 : step + 1;
    }
    return finished_count == fibers_.size();
  }

  void synchronize() { wait_at_barrier(block_barrier_, fibers_.size()); }

  double shuffle_xor(double value, int lane_mask) {
    // Double buffering suffices, since a fiber is at most one shuffle ahead of its warp.
    const int slot = get_current_fiber().num_shuffles++ % 2;
    get_current_fiber().shuffle_values[slot] = value;
    wait_at_barrier(warp_barriers_[threadIdx.x / kWarpSize], kWarpSize);
    return fibers_[threadIdx.x ^ lane_mask].shuffle_values[slot];
  }

  static inline Block* current_block;

 private:
  struct Barrier {
    size_t num_waiting = 0, generation = 0;
  };
  struct Fiber {
    ucontext_t context;
    bool is_finished;
    const Barrier* barrier;
    size_t awaited_generation, num_shuffles;
    double shuffle_values[2];
  };

  Fiber& get_current_fiber() { return fibers_[threadIdx.x]; }

  void start_fiber(size_t thread) {
    Fiber& fiber = fibers_[thread] = {};
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = &stacks_[thread * kStackBytes];
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, run_fiber, 0);
    // AddressSanitizer would clear this stack's red zones at every switch.
    fiber.context.uc_stack = {};
  }

  static void run_fiber() {
    current_block->body_();
    current_block->get_current_fiber().is_finished = true;
  }

  void wait_at_barrier(Barrier& barrier, size_t num_threads) {
    get_current_fiber().barrier = &barrier;
    get_current_fiber().awaited_generation = barrier.generation;
    if (++barrier.num_waiting == num_threads) {
      barrier = {0, barrier.generation + 1};
      barrier_released_ = true;
    }
    swapcontext(&get_current_fiber().context, &scheduler_);
  }

  std::function<void()> body_;
  std::vector<Fiber> fibers_;
  std::vector<Barrier> warp_barriers_;
  std::vector<char> stacks_;
  Barrier block_barrier_;
  ucontext_t scheduler_{};
  bool barrier_released_ = false;
};

}  // namespace emulator

inline void* get_dynamic_shared_memory() { return emulator::shared_memory; }

inline void __syncthreads() { emulator::Block::current_block->synchronize(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  return T(emulator::Block::current_block->shuffle_xor(value, lane_mask));
}

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_context == emulator::kNoContext ? 0 : emulator::current_context;
  return cudaSuccess;
}

// Creates the device's primary context, as it does since CUDA 12.
inline cudaError_t cudaSetDevice(int device) {
  emulator::devices_with_context.insert(device);
  emulator::current_context = device;
  return cudaSuccess;
}

// A context handle is the device index plus 1, so that kNoContext is null.
inline cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned, unsigned long long) {
  const auto get_current = +[](void** context) {
    *context = reinterpret_cast<void*>(intptr_t(emulator::current_context + 1));
    return 0;
  };
  const auto set_current = +[](void* context) {
    emulator::current_context = int(reinterpret_cast<intptr_t>(context)) - 1;
    return 0;
  };
  const std::string name = symbol;
  *function = name == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(get_current)
              : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_current)
                                          : nullptr;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (emulator::current_context != emulator::kExpectedDevice) return "launched on the wrong device";
  if (emulator::devices_with_context.size() > 1) return "a context was created on another device";
  if (reinterpret_cast<uintptr_t>(config->stream) != emulator::kExpectedStream) return "launched on the wrong stream";
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (gridDim.x == 0 || gridDim.x > INT32_MAX || config->blockDim.x > 1024) return "invalid configuration";
  if (config->dynamicSmemBytes > emulator::kSharedBytes) return "dynamicSmemBytes exceeds 48 KiB";
  const char* order = std::getenv("VGKERN_THREAD_ORDER");
  const bool is_descending = order && std::string(order) == "down";
  emulator::Block block(config->blockDim.x, [&] { kernel(arguments...); });
  for (unsigned step = 0; step < gridDim.x; ++step) {
    blockIdx.x = is_descending ? gridDim.x - 1 - step : step;
    // Exactly the requested size, filled with a nonzero pattern.
    std::vector<char> shared_buffer(config->dynamicSmemBytes, 0x7b);
    emulator::shared_memory = shared_buffer.data();
    if (!block.run(is_descending)) return "deadlock";
  }
  return cudaSuccess;
}
