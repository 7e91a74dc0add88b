// Makes a device current for a scope.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace vgkern::cuda {

inline void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Resolves a driver API function through the runtime, so that the extension does not link against libcuda.
template <class Function>
Function* load_driver_function(const char* symbol) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_status(cudaGetDriverEntryPointByVersion(symbol, &function, 12000, cudaEnableDefault));
#else
  check_status(cudaGetDriverEntryPoint(symbol, &function, cudaEnableDefault));
#endif
  if (!function) throw std::runtime_error(std::string("CUDA: the driver does not export ") + symbol);
  return reinterpret_cast<Function*>(function);
}

// Restores the thread's previous context, which may be null, instead of its previous device. Since CUDA 12,
// cudaSetDevice creates a context, and a thread without a context reports device 0. torch's MaybeSetDevice avoids that
// allocation with a thread-local deferred device index, which this guard leaves valid.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int previous_device;
    check_status(cudaGetDevice(&previous_device));
    if (const int status = get_context_api().get_current(&previous_context_); status != 0)
      throw std::runtime_error("CUDA: cuCtxGetCurrent failed with CUresult " + std::to_string(status));
    must_restore_ = !previous_context_ || previous_device != device;
    if (must_restore_) check_status(cudaSetDevice(device));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (must_restore_) get_context_api().set_current(previous_context_);
  }

 private:
  struct ContextApi {
    int (*get_current)(void**) = load_driver_function<int(void**)>("cuCtxGetCurrent");
    int (*set_current)(void*) = load_driver_function<int(void*)>("cuCtxSetCurrent");
  };

  static const ContextApi& get_context_api() {
    static const ContextApi api;
    return api;
  }

  void* previous_context_ = nullptr;
  bool must_restore_ = false;
};

}  // namespace vgkern::cuda
