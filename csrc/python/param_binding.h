// Fills a kernel's parameter struct: constants once, by name, and pointers, sizes and strides on every call.
#pragma once

#include <cstring>
#include <type_traits>

#include "python/plan.h"
#include "tensor_view.h"

namespace vgkern::python {

inline bool is_symbolic_integer(py::handle value) { return py::hasattr(value, "register"); }

// The members of a parameter struct that change between calls. `byte_offset` locates a member within the struct.
class ParamBindings {
 public:
  // `value` is a SymInt, and the member is an int32_t or an int64_t.
  void bind_integer(py::handle value, size_t byte_offset, size_t byte_count) {
    integers_.push_back({byte_offset, value.attr("register").cast<int>(), byte_count == sizeof(int32_t)});
  }

  // `tensor` is a SymTensor.
  void bind_pointer(py::handle tensor, size_t byte_offset) {
    const auto [buffer, offset_register] = tensor.attr("locate_data")().cast<std::pair<int, int>>();
    pointers_.push_back({byte_offset, buffer, offset_register});
  }

  void fill(void* params, const Call& call) const {
    const auto store = [=](size_t byte_offset, auto value) {
      std::memcpy(static_cast<char*>(params) + byte_offset, &value, sizeof value);
    };
    for (const IntegerBinding& binding : integers_) {
      const int64_t value = call.get_register(binding.value_register);
      if (binding.is_int32 && value != int32_t(value)) {
        throw std::overflow_error("a kernel parameter must fit in int32, got " + std::to_string(value));
      }
      binding.is_int32 ? store(binding.byte_offset, int32_t(value)) : store(binding.byte_offset, value);
    }
    for (const PointerBinding& binding : pointers_) {
      const uintptr_t address = call.get_address(binding.buffer);  // null for an empty tensor, and it stays null
      store(binding.byte_offset, address ? address + call.get_register(binding.offset_register) : 0);
    }
  }

 private:
  struct IntegerBinding {
    size_t byte_offset;
    int value_register;
    bool is_int32;
  };
  struct PointerBinding {
    size_t byte_offset;
    int buffer, offset_register;
  };
  std::vector<IntegerBinding> integers_;
  std::vector<PointerBinding> pointers_;
};

// Reads a Python dict into the members of the struct at `params`.
class Fields {
 public:
  Fields(py::dict values, const void* params, ParamBindings& bindings)
      : values_(std::move(values)), params_(params), bindings_(bindings) {}

  Fields nested(py::handle values) const { return {values.cast<py::dict>(), params_, bindings_}; }
  py::object operator[](const char* name) const { return values_[name]; }

  template <class Number>
  void read(const char* name, Number& target) const {
    read_number(values_[name], target);
  }

  template <class Enum>
  void read(const char* name, Enum& target, const std::map<std::string, Enum>& choices) const {
    target = choices.at(values_[name].cast<std::string>());
  }

  void read(const char* name, int64_t (&target)[kMaxDims]) const { read_dims(name, values_[name], target); }

  // From a SymTensor, or from None for a null view.
  void read(const char* name, TensorView& target) const {
    static const std::map<std::string, Dtype> dtypes = {
        {"torch.float32", Dtype::float32},   {"torch.float64", Dtype::float64}, {"torch.float16", Dtype::float16},
        {"torch.bfloat16", Dtype::bfloat16}, {"torch.bool", Dtype::boolean},    {"torch.int64", Dtype::int64}};
    const py::object tensor = values_[name];
    if (tensor.is_none()) return;
    target.dtype = dtypes.at(py::str(tensor.attr("dtype")));
    read_dims(name, tensor.attr("stride")(), target.strides);
    bindings_.bind_pointer(tensor, get_byte_offset(&target.data));
  }

 private:
  size_t get_byte_offset(const void* member) const {
    return static_cast<const char*>(member) - static_cast<const char*>(params_);
  }

  template <class Number>
  void read_number(const py::object& value, Number& target) const {
    if constexpr (std::is_same_v<Number, int64_t> || std::is_same_v<Number, int32_t>) {
      if (is_symbolic_integer(value)) return bindings_.bind_integer(value, get_byte_offset(&target), sizeof target);
    }
    target = value.cast<Number>();
  }

  void read_dims(const char* name, const py::sequence& dims, int64_t (&target)[kMaxDims]) const {
    if (dims.size() > size_t(kMaxDims)) {
      throw py::value_error(std::string(name) + " must have at most " + std::to_string(kMaxDims) + " dimensions, got " +
                            std::to_string(dims.size()));
    }
    for (size_t dim = 0; dim < dims.size(); ++dim) read_number(dims[dim], target[dim]);
  }

  py::dict values_;
  const void* params_;
  ParamBindings& bindings_;
};

// For read_fields(fields, target): fills a member from the key of the same name.
#define VGKERN_READ(member) fields.read(#member, target.member)

// Specialized for a problem with members that are derived from each call's sizes and strides.
template <class Problem>
void finalize_problem(Problem&) {}

template <class Problem>
class ProblemTemplate {
 public:
  // Each problem's read_fields overload maps names to members.
  explicit ProblemTemplate(const py::dict& values) { read_fields(Fields(values, &problem_, bindings_), problem_); }

  Problem instantiate(const Call& call) const {
    Problem problem = problem_;
    bindings_.fill(&problem, call);
    finalize_problem(problem);
    return problem;
  }

 private:
  Problem problem_{};
  ParamBindings bindings_;
};

}  // namespace vgkern::python
