// Evaluates the integer expressions and guards that vgkern/ops/symbolic.py traced, on the sizes of one call.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "python/tensors.h"

namespace vgkern::python {

// Straight-line code in which instruction i writes register i.
class ShapeProgram {
 public:
  using Source = std::vector<std::tuple<std::string, int64_t, int64_t>>;  // opcode and two operands

  explicit ShapeProgram(const Source& source) {
    static const std::map<std::string, Opcode> opcodes = {
        {"constant", kConstant}, {"integer", kInteger}, {"size", kSize},         {"stride", kStride}, {"add", kAdd},
        {"sub", kSub},           {"mul", kMul},         {"floordiv", kFloorDiv}, {"mod", kMod},       {"min", kMin},
        {"max", kMax},           {"or_", kOr},          {"rshift", kShiftRight}, {"eq", kGuardEq},    {"ne", kGuardNe},
        {"lt", kGuardLt},        {"le", kGuardLe}};
    for (const auto& [name, left, right] : source) instructions_.push_back({opcodes.at(name), left, right});
  }

  // Returns false if a guard fails or a result is not an int64. `arguments` must have the traced signature.
  bool evaluate(const Arguments& arguments, std::vector<int64_t>& registers) const {
    registers.resize(instructions_.size());
    int64_t* result = registers.data();
    for (const auto& [opcode, left, right] : instructions_) {
      switch (opcode) {
        case kConstant:
          *result = left;
          break;
        case kInteger:
          *result = arguments[left].integer;
          break;
        case kSize:
          *result = arguments[left].tensor.shape[right];
          break;
        case kStride:
          *result = arguments[left].tensor.strides[right];
          break;
        default:
          if (!apply_binary_op(opcode, registers[left], registers[right], *result)) return false;
      }
      ++result;
    }
    return true;
  }

 private:
  // clang-format off
  enum Opcode {
    kConstant, kInteger, kSize, kStride,
    kAdd, kSub, kMul, kFloorDiv, kMod, kMin, kMax, kOr, kShiftRight,
    kGuardEq, kGuardNe, kGuardLt, kGuardLe,
  };

  // Division rounds toward negative infinity, as in Python.
  static bool apply_binary_op(Opcode opcode, int64_t a, int64_t b, int64_t& result) {
    switch (opcode) {
      case kAdd: return !__builtin_add_overflow(a, b, &result);
      case kSub: return !__builtin_sub_overflow(a, b, &result);
      case kMul: return !__builtin_mul_overflow(a, b, &result);
      case kFloorDiv: return b > 0 && (result = a / b - (a % b < 0), true);
      case kMod: return b > 0 && (result = a % b < 0 ? a % b + b : a % b, true);
      case kMin: return result = std::min(a, b), true;
      case kMax: return result = std::max(a, b), true;
      case kOr: return result = a | b, true;
      case kShiftRight: return b >= 0 && (result = a >> std::min<int64_t>(b, 63), true);
      case kGuardEq: return a == b;
      case kGuardNe: return a != b;
      case kGuardLt: return a < b;
      case kGuardLe: return a <= b;
      default: return false;
    }
  }
  // clang-format on

  struct Instruction {
    Opcode opcode;
    int64_t left, right;  // two registers; or a constant; or an argument index and a dimension
  };
  std::vector<Instruction> instructions_;
};

}  // namespace vgkern::python
