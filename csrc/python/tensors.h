// Reads torch tensors through DLPack's C exchange API, so that the extension needs no torch header.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <string>

#include "third_party/dlpack/dlpack.h"

namespace vgkern::python {

namespace py = pybind11;

struct TorchApi {
  const DLPackExchangeAPI* dlpack;  // null if this torch has no compatible exchange API
  PyObject *tensor_type, *parameter_type, *is_neg;
};

// Set once, when the module is imported. The references are never released.
inline TorchApi torch;

inline void import_torch() {
  const py::module_ module = py::module_::import("torch");
  const auto leak = [](py::object object) { return object.release().ptr(); };
  torch = {nullptr, leak(module.attr("Tensor")), leak(module.attr("nn").attr("Parameter")),
           leak(module.attr("Tensor").attr("is_neg"))};
  const py::object capsule = py::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!py::isinstance<py::capsule>(capsule)) return;
  const auto* dlpack = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPI>();
  if (dlpack->header.version.major == DLPACK_MAJOR_VERSION && dlpack->dltensor_from_py_object_no_sync) {
    torch.dlpack = dlpack;
  }
}

inline uintptr_t get_address(const DLTensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
}

inline int64_t count_elements(const DLTensor& tensor) {
  uint64_t count = 1;
  for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
  return count;
}

// Returns false unless `object` is a dense base-class tensor whose memory holds its values. That excludes subclasses,
// negated views, and sparse, nested and meta tensors.
inline bool export_dense_tensor(PyObject* object, DLTensor& tensor) {
  const auto type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (!torch.dlpack || (type != torch.tensor_type && type != torch.parameter_type)) return false;
  const auto is_negated = py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.is_neg, object));
  if (!is_negated) throw py::error_already_set();
  if (torch.dlpack->dltensor_from_py_object_no_sync(object, &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  return is_negated.ptr() == Py_False && (tensor.data || count_elements(tensor) == 0);
}

constexpr int kPointerAlignment = 16;  // Triton specializes a kernel on whether each pointer is a multiple of this

// None, an integer or a tensor. It borrows the object and the tensor's sizes and strides.
struct Argument {
  PyObject* object;
  bool is_tensor;
  DLTensor tensor;
  int64_t integer;
};

// The arguments of one call, with each tuple replaced by its items.
class Arguments {
 public:
  Arguments(const py::args& args, size_t first_index) {
    for (size_t index = first_index; index < args.size(); ++index) {
      PyObject* object = PyTuple_GET_ITEM(args.ptr(), index);
      if (!PyTuple_Check(object)) {
        append(object);
        continue;
      }
      for (Py_ssize_t item = 0; item < PyTuple_GET_SIZE(object); ++item) append(PyTuple_GET_ITEM(object, item));
    }
  }

  // Whether every argument is None, an int64 or a tensor that export_dense_tensor accepts.
  bool are_supported() const { return are_supported_; }
  size_t size() const { return count_; }
  const Argument& operator[](size_t index) const { return items_[index]; }

  // The cache key: each argument's type, and each tensor's rank, device, dtype and alignment. Requires are_supported().
  py::bytes get_signature() const {
    constexpr size_t kBytesPerTensor = 8;
    char signature[kMaxCount * kBytesPerTensor], *end = signature;
    for (size_t index = 0; index < count_; ++index) {
      const Argument& argument = items_[index];
      *end++ = argument.is_tensor ? 'T' : argument.object == Py_None ? 'N' : 'I';
      if (!argument.is_tensor) continue;
      const DLTensor& tensor = argument.tensor;
      for (int field :
           {tensor.ndim, int(tensor.device.device_type), tensor.device.device_id, int(tensor.dtype.code),
            int(tensor.dtype.bits), int(tensor.dtype.lanes), int(get_address(tensor) % kPointerAlignment)}) {
        *end++ = char(field);
      }
    }
    return {signature, size_t(end - signature)};
  }

 private:
  static constexpr size_t kMaxCount = 64;

  void append(PyObject* object) {
    if (count_ == kMaxCount) {
      throw py::value_error("a kernel takes at most " + std::to_string(kMaxCount) + " arguments, got more");
    }
    Argument& argument = items_[count_++];
    argument.object = object;
    argument.is_tensor = object != Py_None && !PyLong_CheckExact(object);
    if (argument.is_tensor) {
      are_supported_ &= export_dense_tensor(object, argument.tensor) && argument.tensor.ndim <= INT8_MAX;
      return;
    }
    int overflow = 0;
    argument.integer = object == Py_None ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    are_supported_ &= overflow == 0;
  }

  Argument items_[kMaxCount];
  size_t count_ = 0;
  bool are_supported_ = true;
};

}  // namespace vgkern::python
