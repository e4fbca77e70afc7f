#include "runtime/bindings.h"

#include <tuple>

#include "align/cpu.h"

namespace shapesafe::align {
namespace {

// As `Axis` and `Source` in shapesafe/_align/plan.py.
using AxisFields = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;
using SourceFields = std::tuple<int64_t, int64_t, int64_t, std::vector<AxisFields>>;

Source make_source(const SourceFields& fields, Op op) {
  const auto& [operand, begin, length, axes] = fields;
  if (axes.empty() || axes.size() > kMaxRank) throw py::value_error("a source has 1 to 6 axes");
  Source source{operand, begin, length, {}, {}, 1};
  // The CPU walks planes of rows, so there are always three axes.
  for (size_t rank = axes.size(); rank < 3; ++rank) {
    source.axes.push_back({1, 1, 0, 0, 1.0f});
    source.out_strides.push_back(0);
  }
  for (const auto& [size, source_size, source_stride, out_stride, shift] : axes) {
    const float n = static_cast<float>(source_size), m = static_cast<float>(size);
    source.axes.push_back(
        {size, source_size, source_stride, shift, op == Op::kFold ? m / n : n / m});
    source.out_strides.push_back(out_stride);
    source.extent += (source_size - 1) * source_stride;
  }
  return source;
}

CpuPlan make_plan(int op, int mode, int number, int64_t width, int64_t total, int64_t period,
                  std::array<uint64_t, 2> fill, const std::vector<SourceFields>& sources) {
  CpuPlan plan{{Op{op}, Mode{mode}, Number{number}, width, total, period, fill, {}}, {}, {}};
  for (const SourceFields& fields : sources) {
    plan.sources.push_back(make_source(fields, plan.op));
    plan.rows.push_back(compile_row(plan, plan.sources.back().axes.back()));
    plan.tiles.push_back(compile_tile(plan, plan.sources.back()));
  }
  return plan;
}

// The output's address, then each source's. Calling data_ptr() from here saves a microsecond.
std::vector<void*> read_pointers(const Plan& plan, py::handle out, py::handle tensors) {
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  std::vector<void*> pointers;
  pointers.reserve(plan.sources.size() + 1);
  const auto read = [&](py::handle tensor) {
    const auto address =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method));
    pointers.push_back(address ? PyLong_AsVoidPtr(address.ptr()) : nullptr);
    if (PyErr_Occurred()) throw py::error_already_set();
    if (pointers.back() == nullptr) throw std::runtime_error("a tensor's storage has been freed");
  };
  read(out);
  const auto operands = py::reinterpret_borrow<py::sequence>(tensors);
  for (const Source& source : plan.sources) read(py::object(operands[source.operand]));
  return pointers;
}

const Bindings bindings([](py::module_& module) {
  py::class_<CpuPlan>(module, "AlignPlan", py::module_local()).def(py::init(&make_plan));
  module.def("align_cpu", [](const CpuPlan& plan, py::handle out, py::handle tensors, int threads) {
    const std::vector<void*> pointers = read_pointers(plan, out, tensors);
    const ReleaseGilIfLarge release(plan.total * plan.width);
    run_cpu(plan, pointers[0], pointers.data() + 1, threads);
  });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("align_cuda",
             [](const CpuPlan& plan, py::handle out, py::handle tensors, uintptr_t stream) {
               const std::vector<void*> pointers = read_pointers(plan, out, tensors);
               run_cuda(plan, pointers[0], pointers.data() + 1, stream);
             });
#endif
});

}  // namespace
}  // namespace shapesafe::align
