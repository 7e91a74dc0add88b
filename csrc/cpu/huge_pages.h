// Requests transparent huge pages for a large new tensor.
//
// The allocator often creates a new mapping for such a tensor, so the first write to each 4 KiB page causes a page
// fault. Those faults take longer than most kernels. NumPy makes the same request for large arrays.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace vgkern::cpu {

constexpr uintptr_t kHugePageBytes = 2 << 20;

// Advises only the huge pages that are fully inside the tensor, so memory use does not grow. Failure is ignored.
inline void request_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t byte_count) {
#ifdef MADV_HUGEPAGE
  const uintptr_t first = (address + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const uintptr_t end = (address + byte_count) / kHugePageBytes * kHugePageBytes;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace vgkern::cpu
