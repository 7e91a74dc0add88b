// A stub libcuda.so.1 that reports an H100's attributes and runs no kernels. See stub_cuda_driver.py.
#include <stdint.h>

enum { kSuccess, kComputeMajor = 75, kComputeMinor = 76, kSharedPerProcessor = 81, kSharedPerBlock = 97 };
enum { kFunctionMaxThreads = 0 };

// Python reads and sets these.
long launch_count;
void* current_context = (void*)1;
void (*launch_observer)(const void* config, void* function, void** parameters);

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  launch_count++;
  if (launch_observer) launch_observer(config, function, parameters);
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case kComputeMajor:
      *value = 9;
      break;
    case kComputeMinor:
      *value = 0;
      break;
    case kSharedPerProcessor:
    case kSharedPerBlock:
      *value = 227 * 1024;
      break;
    default:
      *value = 32;
  }
  return kSuccess;
}

#define DEFINE_GETTER(name, Type, return_value, ...)  \
  int name(Type* result, ##__VA_ARGS__) { \
    *result = (Type)(return_value);             \
    return kSuccess;                      \
  }

static intptr_t loaded_module_count;

DEFINE_GETTER(cuModuleLoadData, void*, ++loaded_module_count)
DEFINE_GETTER(cuModuleGetFunction, void*, module, void* module)
DEFINE_GETTER(cuFuncGetAttribute, int, attribute == kFunctionMaxThreads ? 1024 : 0, int attribute)
DEFINE_GETTER(cuPointerGetAttribute, uint64_t, pointer, int attribute, uint64_t pointer)
DEFINE_GETTER(cuCtxGetCurrent, void*, current_context)
DEFINE_GETTER(cuCtxGetDevice, int, 0)
DEFINE_GETTER(cuDeviceGet, int, 0)

#define DEFINE_NOOP(name) \
  int name() { return kSuccess; }

DEFINE_NOOP(cuCtxGetLimit)
DEFINE_NOOP(cuCtxSetCurrent)
DEFINE_NOOP(cuCtxSetLimit)
DEFINE_NOOP(cuDevicePrimaryCtxRetain)
DEFINE_NOOP(cuDriverGetVersion)
DEFINE_NOOP(cuFuncSetAttribute)
DEFINE_NOOP(cuFuncSetCacheConfig)
DEFINE_NOOP(cuGetErrorString)
DEFINE_NOOP(cuInit)
DEFINE_NOOP(cuModuleUnload)
DEFINE_NOOP(cuPointerGetAttributes)
DEFINE_NOOP(cuStreamIsCapturing)
