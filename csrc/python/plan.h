// The per-call work of a kernel: cache lookup, guard evaluation, allocation and launches. See vgkern/ops/plans.py.
#pragma once

#include <memory>

#include "cpu/huge_pages.h"
#include "python/shape_program.h"

namespace vgkern::python {

using RegisterIndices = std::vector<int>;  // indices into a Call's registers

// A traced host function.
struct Plan {
  ShapeProgram program;
  std::vector<std::pair<py::object, py::object>> settings;  // each getter, and the value that it must return
  py::object empty_strided;
  std::vector<std::tuple<RegisterIndices, RegisterIndices, py::object, py::object>>
      allocations;                   // shape, strides, dtype, device
  std::vector<py::object> launches;  // each is called with the Call
  py::object results_type;
  std::vector<int> result_indices;  // into the Call's tensors; -1 for None
  py::object options;
  bool needs_conversion;

  bool matches_settings() const {
    return std::all_of(settings.begin(), settings.end(),
                       [](auto& setting) { return setting.first().equal(setting.second); });
  }
};

// A plan bound to the arguments of one call, whose guards have passed.
class Call {
 public:
  Call(std::shared_ptr<const Plan> plan, const Arguments& arguments, std::vector<int64_t> registers)
      : plan_(std::move(plan)), registers_(std::move(registers)) {
    buffers_.reserve(arguments.size() + plan_->allocations.size());
    for (size_t index = 0; index < arguments.size(); ++index) {
      const Argument& argument = arguments[index];
      buffers_.push_back({py::reinterpret_borrow<py::object>(argument.object),
                          argument.is_tensor ? python::get_address(argument.tensor) : 0});
    }
    argument_count_ = arguments.size();
  }

  const Plan& get_plan() const { return *plan_; }
  int64_t get_register(size_t index) const { return registers_.at(index); }
  size_t count_buffers() const { return buffers_.size(); }

  // Buffers are the flattened arguments, followed by the plan's allocations.
  py::object get_buffer(size_t index) const { return buffers_.at(index).object; }
  uintptr_t get_address(size_t index) const { return buffers_.at(index).address; }

  // Allocates, launches and returns the results. `self` is this Call's Python object.
  py::object run(py::handle self) {
    buffers_.resize(argument_count_);
    for (const auto& [shape, strides, dtype, device] : plan_->allocations) allocate(shape, strides, dtype, device);
    for (const py::object& launch : plan_->launches) steal_or_throw(PyObject_CallOneArg(launch.ptr(), self.ptr()));
    py::tuple results(plan_->result_indices.size());
    for (size_t field = 0; field < results.size(); ++field) {
      const int index = plan_->result_indices[field];
      PyTuple_SET_ITEM(results.ptr(), field, (index < 0 ? py::none() : get_buffer(index)).release().ptr());
    }
    // tuple.__new__ skips the named tuple's constructor, which is written in Python.
    auto* type = reinterpret_cast<PyTypeObject*>(plan_->results_type.ptr());
    return steal_or_throw(PyTuple_Type.tp_new(type, py::make_tuple(results).ptr(), nullptr));
  }

 private:
  struct Buffer {
    py::object object;
    uintptr_t address;
  };

  static py::object steal_or_throw(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  py::tuple read_registers(const RegisterIndices& indices) const {
    py::tuple values(indices.size());
    for (size_t dim = 0; dim < indices.size(); ++dim) {
      PyTuple_SET_ITEM(values.ptr(), dim, py::int_(get_register(indices[dim])).release().ptr());
    }
    return values;
  }

  void allocate(const RegisterIndices& shape, const RegisterIndices& strides, py::handle dtype, py::handle device) {
    static PyObject* const keywords =
        Py_BuildValue("(NN)", PyUnicode_InternFromString("dtype"), PyUnicode_InternFromString("device"));
    const py::tuple shape_values = read_registers(shape), stride_values = read_registers(strides);
    PyObject* const args[] = {shape_values.ptr(), stride_values.ptr(), dtype.ptr(), device.ptr()};
    py::object object = steal_or_throw(PyObject_Vectorcall(plan_->empty_strided.ptr(), args, 2, keywords));
    DLTensor tensor;
    if (torch.dlpack->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) throw py::error_already_set();
    const uintptr_t address = python::get_address(tensor),
                    byte_count = count_elements(tensor) * (tensor.dtype.bits / 8);
    if (tensor.device.device_type == kDLCPU && byte_count >= 2 * cpu::kHugePageBytes)
      cpu::request_huge_pages(address, byte_count);
    buffers_.push_back({std::move(object), address});
  }

  std::shared_ptr<const Plan> plan_;
  std::vector<int64_t> registers_;
  std::vector<Buffer> buffers_;
  size_t argument_count_;
};

// lookup_plan(cache, key, *arguments) returns a Call for the first plan in cache[signature, key] whose guards pass.
// It returns None if there is none, or if an argument is unsupported or `key` is unhashable.
inline py::object lookup_plan(const py::args& args) {
  const py::dict cache = args[0];
  const Arguments arguments(args, 2);
  if (!arguments.are_supported()) return py::none();
  PyObject* entry = PyDict_GetItemWithError(cache.ptr(), py::make_tuple(arguments.get_signature(), args[1]).ptr());
  if (!entry) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)) throw py::error_already_set();
    PyErr_Clear();
    return py::none();
  }
  const py::tuple plans = py::reinterpret_borrow<py::object>(entry);
  std::vector<int64_t> registers;
  for (py::handle object : plans) {
    auto plan = object.cast<std::shared_ptr<Plan>>();
    if (plan->program.evaluate(arguments, registers) && plan->matches_settings()) {
      return py::cast(Call(std::move(plan), arguments, std::move(registers)));
    }
  }
  return py::none();
}

}  // namespace vgkern::python
