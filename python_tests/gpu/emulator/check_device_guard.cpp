// Usage: check_device_guard INITIAL_DEVICE, where -1 means that the thread has no current context.
// Prints the current context inside and after a DeviceGuard for device 1, and then each device that has a context.
#include <iostream>

#include "cuda/device_guard.h"

int main(int, char** argv) {
  if (const int initial_device = std::stoi(argv[1]); initial_device >= 0) cudaSetDevice(initial_device);
  {
    const vgkern::cuda::DeviceGuard guard(1);
    std::cout << emulator::current_context << ' ';
  }
  std::cout << emulator::current_context;
  for (int device : emulator::devices_with_context) std::cout << ' ' << device;
}
