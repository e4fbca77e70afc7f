#include "align/cpu.h"
#include "align/fields.h"
#include "align/layout.h"
#include "runtime/python.h"

namespace shapesafe::align {
namespace {

// A capsule that holds a `CpuPlan`, or None for a plan that the kernels do not take.
py::object prepare(py::handle given, int32_t number, std::string_view fill) {
  const Items fields(given), rule(fields[PlanField::kRule]);
  auto plan = std::make_unique<CpuPlan>();
  plan->op = to_enum<Op>(fields[PlanField::kOp], {"copy", "add", "fold"});
  plan->mode = mode_of(rule);
  plan->number = Number{number};
  plan->width = fill.size();
  if (fill.size() > sizeof(plan->fill)) return py::none();
  memcpy(plan->fill.data(), fill.data(), fill.size());

  const Items described(fields[PlanField::kOperands]), aligned(fields[PlanField::kAligned]);
  std::vector<Operand> operands;
  operands.reserve(described.size());
  for (int64_t i = 0; i < described.size(); ++i) {
    const Items one(described[i]);
    operands.push_back({to_sizes(one[Description::kShape]), to_sizes(one[Description::kStrides]),
                        to_sizes(aligned[i])});
  }
  const py::handle dim = fields[PlanField::kDim];
  const Output output{to_sizes(fields[PlanField::kShape]), to_sizes(fields[PlanField::kStrides]),
                      dim.is_none() ? -1 : to_integer(dim)};
  if (!lay_out(*plan, operands, output, anchor_of(rule))) return py::none();
  if (is_text(attribute(fields[PlanField::kDevice], SHAPESAFE_NAME("type")), "cpu")) {
    compile_programs(*plan, true);
  }
  return capsule_of(std::move(plan));
}

// The output's address, then each source's.
std::vector<void*> read_pointers(const Plan& plan, py::handle out, py::handle tensors) {
  std::vector<void*> pointers;
  pointers.reserve(plan.sources.size() + 1);
  pointers.push_back(data_of(out));
  for (const Source& source : plan.sources) {
    pointers.push_back(data_of(Items(tensors)[source.operand]));
  }
  return pointers;
}

const Bindings bindings([](py::module_& module) {
  module.def("align_prepare", &prepare);
  module.def("align_cpu", [](py::handle held, py::handle out, py::handle tensors, int threads) {
    const CpuPlan& plan = held_in<CpuPlan>(held);
    if (plan.sources.empty()) return;
    const std::vector<void*> pointers = read_pointers(plan, out, tensors);
    const ReleaseGilIfLarge release(plan.total * plan.width);
    run_cpu(plan, pointers[0], pointers.data() + 1, threads);
  });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("align_cuda",
             [](py::handle held, py::handle out, py::handle tensors, uintptr_t stream) {
               const CpuPlan& plan = held_in<CpuPlan>(held);
               if (plan.sources.empty()) return;
               const std::vector<void*> pointers = read_pointers(plan, out, tensors);
               run_cuda(plan, pointers[0], pointers.data() + 1, stream);
             });
#endif
});

}  // namespace
}  // namespace shapesafe::align
