// vgkern._C. It includes no torch header, so one build works with every torch version.
//
// Each kernel is bound as a function that takes the kernel's fields in a dict and returns a Launch. Launch.run takes
// a Call, which supplies the pointers, sizes and strides.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>

#include "cpu/instruction_sets.h"
#include "cuda/launch.h"
#include "math/random.h"
#include "python/attention_fields.h"
#include "python/direct_launch.h"
#include "python/loss_fields.h"
#include "python/matching_fields.h"
#include "python/nms_fields.h"
#include "python/pointwise_fields.h"

using namespace vgkern;
using namespace vgkern::python;

namespace {

struct Launch {
  std::function<void(const Call&)> run;
};

// `run` is called as run(kernels, problem, num_threads), with the GIL released.
template <class Problem, class Run>
void bind_cpu_kernel(py::module_ module, const char* name, Run run) {
  const auto create_launch = [=](const py::dict& fields, py::object get_num_threads) {
    return Launch{[=, problem_template = ProblemTemplate<Problem>(fields)](const Call& call) {
      const Problem problem = problem_template.instantiate(call);
      const int num_threads = py::cast<int>(get_num_threads());
      const py::gil_scoped_release released_gil;
      run(cpu::get_active_kernels(), problem, num_threads);
    }};
  };
  module.def(name, create_launch, py::arg("fields"), py::kw_only(), py::arg("get_num_threads"));
}

template <class Problem>
void bind_cpu_member(py::module_ module, const char* name, void (*cpu::Kernels::*kernel)(const Problem&, int)) {
  bind_cpu_kernel<Problem>(module, name, [=](const cpu::Kernels& kernels, const Problem& problem, int num_threads) {
    (kernels.*kernel)(problem, num_threads);
  });
}

void bind_cpu(py::module_ module) {
  module.def("get_instruction_sets", cpu::get_instruction_sets);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("get_active_instruction_set", [] { return cpu::get_active_kernels().name; });
  bind_cpu_kernel<AttentionForwardParams>(
      module, "attention_forward", [](auto& kernels, auto& params, int num_threads) {
        kernels.attention_forward({params.problems.items, params.problems.count}, num_threads);
      });
  bind_cpu_kernel<AttentionBackwardParams>(
      module, "attention_backward", [](auto& kernels, auto& params, int num_threads) {
        kernels.attention_backward({params.problems.items, params.problems.count}, params.gradients.items, num_threads);
      });
  bind_cpu_kernel<AttentionWeightsParams>(module, "attention_weights",
                                          [](auto& kernels, auto& params, int num_threads) {
                                            kernels.attention_weights(params.problem, params.weights, num_threads);
                                          });
  bind_cpu_member(module, "activation_dropout", &cpu::Kernels::activation_dropout);
  bind_cpu_member(module, "add_norm_forward", &cpu::Kernels::add_norm_forward);
  bind_cpu_member(module, "add_norm_backward", &cpu::Kernels::add_norm_backward);
  bind_cpu_member(module, "span_forward", &cpu::Kernels::span_forward);
  bind_cpu_member(module, "span_backward", &cpu::Kernels::span_backward);
  bind_cpu_member(module, "attention_loss_forward", &cpu::Kernels::attention_loss_forward);
  bind_cpu_member(module, "attention_loss_backward", &cpu::Kernels::attention_loss_backward);
  bind_cpu_member(module, "assign", &cpu::Kernels::assign);
  bind_cpu_member(module, "pair_spans", &cpu::Kernels::pair_spans);
  bind_cpu_member(module, "set_loss_forward", &cpu::Kernels::set_loss_forward);
  bind_cpu_member(module, "set_loss_backward", &cpu::Kernels::set_loss_backward);
  bind_cpu_member(module, "nms", &cpu::Kernels::nms);
}

template <class Problem>
void bind_cuda_kernel(py::module_ module, const char* name, void (*kernel)(const Problem&, cuda::Stream)) {
  const auto create_launch = [=](const py::dict& fields, int device, py::object get_stream) {
    return Launch{[=, problem_template = ProblemTemplate<Problem>(fields)](const Call& call) {
      kernel(problem_template.instantiate(call), {device, py::cast<uintptr_t>(get_stream())});
    }};
  };
  module.def(name, create_launch, py::arg("fields"), py::kw_only(), py::arg("device"), py::arg("get_stream"));
}

void bind_cuda(py::module_ module) {
  module.attr("CUDA_MAX_BLOCKS") = cuda::kMaxBlocks;
  module.attr("CUDA_MAX_MATCHING_SIZE") = cuda::kMaxMatchingSize;
#ifdef VGKERN_CUDA
  module.attr("CUDA_VERSION") = VGKERN_CUDA;
  module.def("get_cuda_launch_error",
             [](int device, uintptr_t stream) { return cuda::get_launch_error({device, stream}); });
  bind_cuda_kernel(module, "cuda_span_forward", cuda::span_forward);
  bind_cuda_kernel(module, "cuda_span_backward", cuda::span_backward);
  bind_cuda_kernel(module, "cuda_attention_loss_forward", cuda::attention_loss_forward);
  bind_cuda_kernel(module, "cuda_attention_loss_backward", cuda::attention_loss_backward);
  bind_cuda_kernel(module, "cuda_assign", cuda::assign);
  bind_cuda_kernel(module, "cuda_pair_spans", cuda::pair_spans);
  bind_cuda_kernel(module, "cuda_set_loss_forward", cuda::set_loss_forward);
  bind_cuda_kernel(module, "cuda_set_loss_backward", cuda::set_loss_backward);
  bind_cuda_kernel(module, "cuda_nms", cuda::nms);
#else
  module.attr("CUDA_VERSION") = py::none();
#endif
}

void bind_plans(py::module_ module) {
  module.def("lookup_plan", lookup_plan);
  module.def("get_signature", [](const py::args& args) -> py::object {
    const Arguments arguments(args, 0);
    return arguments.are_supported() ? py::object(arguments.get_signature()) : py::none();
  });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init([](const ShapeProgram::Source& instructions, decltype(Plan::settings) settings,
                       py::object empty_strided, decltype(Plan::allocations) allocations,
                       std::vector<py::object> launches, py::object results_type, std::vector<int> result_indices,
                       py::object options, bool needs_conversion) {
             return Plan{ShapeProgram(instructions),
                         settings,
                         empty_strided,
                         allocations,
                         launches,
                         results_type,
                         result_indices,
                         options,
                         needs_conversion};
           }),
           py::kw_only(), py::arg("instructions"), py::arg("settings"), py::arg("empty_strided"),
           py::arg("allocations"), py::arg("launches"), py::arg("results_type"), py::arg("result_indices"),
           py::arg("options"), py::arg("needs_conversion"));
  py::class_<Call>(module, "Call")
      .def_property_readonly("options", [](const Call& call) { return call.get_plan().options; })
      .def_property_readonly("needs_conversion", [](const Call& call) { return call.get_plan().needs_conversion; })
      .def("count_buffers", &Call::count_buffers)
      .def("get_buffer", &Call::get_buffer)
      .def("get_register", &Call::get_register)
      .def("run", [](py::handle self) { return self.cast<Call&>().run(self); });
  py::class_<Launch>(module, "Launch").def("run", [](const Launch& launch, const Call& call) { launch.run(call); });
  py::class_<DirectLaunch>(module, "DirectLaunch")
      .def(py::init<uintptr_t, py::object, std::array<int, 3>, unsigned, unsigned, const py::list&, py::object>(),
           py::kw_only(), py::arg("function"), py::arg("owner"), py::arg("grid"), py::arg("thread_count"),
           py::arg("shared_bytes"), py::arg("params"), py::arg("get_stream"))
      .def("run", &DirectLaunch::run);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  import_torch();
  module.attr("HAS_DLPACK_EXCHANGE_API") = torch.dlpack != nullptr;
  module.attr("POINTER_ALIGNMENT") = kPointerAlignment;
  module.attr("MAX_DIMS") = kMaxDims;
  module.attr("COMPILER") = __VERSION__;
#ifdef _OPENMP
  module.attr("OPENMP") = true;
#else
  module.attr("OPENMP") = false;
#endif
  module.def("compute_philox_bits", compute_philox_bits, py::arg("seed"), py::arg("offset"));
  bind_plans(module);
  bind_cpu(module);
  bind_cuda(module);
}
