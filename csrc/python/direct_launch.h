// Launches a kernel that Triton has compiled and loaded, directly through the CUDA driver API.
#pragma once

#include <dlfcn.h>

#include <array>
#include <stdexcept>

#include "python/param_binding.h"

namespace vgkern::python {

// The library is opened on first use, so that the extension loads on a machine without a driver.
struct CudaDriver {
  // The binary layout of CUlaunchConfig.
  struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    uintptr_t stream;
    void* attributes;
    unsigned attribute_count;
  };

  int (*ctx_get_current)(void** context);
  int (*launch_kernel)(const LaunchConfig* config, uintptr_t function, void** params, void** extra);
  int (*get_error_string)(int status, const char** message);

  static const CudaDriver& get_instance() {
    static const CudaDriver instance = [] {
      CudaDriver driver;
      load_symbol("cuCtxGetCurrent", driver.ctx_get_current);
      load_symbol("cuLaunchKernelEx", driver.launch_kernel);
      load_symbol("cuGetErrorString", driver.get_error_string);
      return driver;
    }();
    return instance;
  }

  void check_status(int status) const {
    if (status == 0) return;
    const char* message = nullptr;
    get_error_string(status, &message);
    throw std::runtime_error("CUDA error " + std::to_string(status) + ": " + (message ? message : "unknown"));
  }

  void* get_current_context() const {
    void* context = nullptr;
    check_status(ctx_get_current(&context));
    return context;
  }

 private:
  template <class Function>
  static void load_symbol(const char* name, Function& function) {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
    if (!function) throw std::runtime_error(std::string("libcuda.so.1 does not export ") + name);
  }
};

class DirectLaunch {
 public:
  // Each item of `params` is the bytes of a constant, a SymTensor, or a SymInt with its size in bytes. `grid` holds
  // register indices. The context of `function` must be current. `owner` keeps `function` loaded.
  DirectLaunch(uintptr_t function, py::object owner, std::array<int, 3> grid, unsigned thread_count,
               unsigned shared_bytes, const py::list& params, py::object get_stream)
      : function_(function),
        owner_(std::move(owner)),
        context_(CudaDriver::get_instance().get_current_context()),
        grid_(grid),
        config_{{}, {thread_count, 1, 1}, shared_bytes, 0, nullptr, 0},
        constants_(params.size()),
        get_stream_(std::move(get_stream)) {
    if (params.size() > kMaxParamCount) {
      throw py::value_error("a direct launch takes at most " + std::to_string(kMaxParamCount) + " parameters, got " +
                            std::to_string(params.size()));
    }
    for (size_t index = 0; index < params.size(); ++index) {
      const py::object param = params[index];
      if (py::isinstance<py::bytes>(param)) {
        param.cast<std::string>().copy(reinterpret_cast<char*>(&constants_[index]), sizeof(KernelParam));
      } else if (py::isinstance<py::tuple>(param)) {
        const auto [value, byte_count] = param.cast<std::pair<py::object, size_t>>();
        bindings_.bind_integer(value, index * sizeof(KernelParam), byte_count);
      } else {
        bindings_.bind_pointer(param, index * sizeof(KernelParam));
      }
    }
  }

  // Returns false, and launches nothing, if the kernel's context is not current on this thread.
  bool run(const Call& call) const {
    const CudaDriver& driver = CudaDriver::get_instance();
    if (driver.get_current_context() != context_) return false;
    CudaDriver::LaunchConfig config = config_;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = call.get_register(grid_[axis]);
      if (size == 0) return true;
      if (size < 0 || size > INT32_MAX) {
        throw py::value_error("grid[" + std::to_string(axis) + "] must be from 0 to 2^31 - 1, got " +
                              std::to_string(size));
      }
      config.grid[axis] = unsigned(size);
    }
    KernelParam params[kMaxParamCount];
    void* param_pointers[kMaxParamCount];
    for (size_t index = 0; index < constants_.size(); ++index) {
      params[index] = constants_[index];
      param_pointers[index] = &params[index];
    }
    bindings_.fill(params, call);
    config.stream = get_stream_().cast<uintptr_t>();
    const py::gil_scoped_release released_gil;  // the driver blocks while its launch queue is full
    driver.check_status(driver.launch_kernel(&config, function_, param_pointers, nullptr));
    return true;
  }

 private:
  using KernelParam = uint64_t;  // a narrower parameter occupies the first bytes
  static constexpr size_t kMaxParamCount = 256;

  uintptr_t function_;
  py::object owner_;
  void* context_;
  std::array<int, 3> grid_;
  CudaDriver::LaunchConfig config_;
  std::vector<KernelParam> constants_;
  ParamBindings bindings_;
  py::object get_stream_;
};

}  // namespace vgkern::python
