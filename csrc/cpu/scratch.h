// Per-thread scratch memory for matrix products.
#pragma once

#include <memory>

#include "cpu/amx.h"

namespace vgkern::cpu {
namespace {

// Aligned, uninitialized matrix, padded so that a full tile can start at any row. Kernels compute on the padding, but
// it never affects an output.
class Scratch : public Matrix {
 public:
  Scratch(int64_t rows, int64_t columns) : Matrix{nullptr, round_up(columns, kScratchPadding)} {
    memory_.reset(new char[(rows ? rows + kScratchPadding - 1 : 0) * stride * sizeof(float) + kVectorBytes]);
    data = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kVectorBytes));
  }

 private:
  std::unique_ptr<char[]> memory_;
};

}  // namespace
}  // namespace vgkern::cpu
