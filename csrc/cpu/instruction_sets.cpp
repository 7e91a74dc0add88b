#include "cpu/instruction_sets.h"

#include <atomic>
#include <stdexcept>

#ifdef VGKERN_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace vgkern::cpu {

extern const Kernels portable, avx2, avx512, avx512bf16, amx;

namespace {

#ifdef VGKERN_AMX
// Linux requires a process to request permission for AMX, and an old kernel or a sandbox can deny it.
bool request_amx_permission() {
  constexpr unsigned kBFloat16Tiles = 1u << 22 | 1u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned unused_register, feature_bits;
  return __get_cpuid_count(7, 0, &unused_register, &unused_register, &unused_register, &feature_bits) &&
         (feature_bits & kBFloat16Tiles) == kBFloat16Tiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> detect_supported_kernels() {
  std::vector<const Kernels*> supported_kernels;
#ifdef VGKERN_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    supported_kernels.push_back(&avx512);
    // The speedup was measured on AMD processors only, so other vendors default to avx512.
    if (__builtin_cpu_supports("avx512bf16"))
      supported_kernels.insert(__builtin_cpu_is("amd") ? supported_kernels.begin() : supported_kernels.end(),
                               &avx512bf16);
#ifdef VGKERN_AMX
    if (__builtin_cpu_supports("avx512bf16") && request_amx_permission())
      supported_kernels.insert(supported_kernels.begin(), &amx);
#endif
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported_kernels.push_back(&avx2);
#endif
  supported_kernels.push_back(&portable);
  return supported_kernels;
}

std::atomic<const Kernels*> selected_kernels{detect_supported_kernels().front()};

}  // namespace

std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : detect_supported_kernels()) names.push_back(kernels->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* kernels : detect_supported_kernels()) {
    if (name == kernels->name) {
      selected_kernels = kernels;
      return;
    }
  }
  throw std::invalid_argument("name must be an instruction set that this processor supports, got '" + name + "'");
}

const Kernels& get_active_kernels() { return *selected_kernels; }

}  // namespace vgkern::cpu
