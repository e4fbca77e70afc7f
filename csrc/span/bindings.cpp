#include "runtime/bindings.h"

#include <string_view>

#include "span/geometry.h"

namespace shapesafe::span {
namespace {

int64_t to_integer(PyObject* number) {
  const int64_t value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// A constant, or (address, type, stride[, document stride]). The C API reads these several times
// faster than pybind11's casters, which shows on a small mask.
Column to_column(PyObject* column) {
  if (!PyTuple_Check(column)) return {to_integer(column), 0, 0, Integer::kConstant};
  const auto field = [&](Py_ssize_t i) {
    return i < PyTuple_GET_SIZE(column) ? to_integer(PyTuple_GET_ITEM(column, i)) : 0;
  };
  return {field(0), field(2), field(3), static_cast<Integer>(field(1))};
}

// Lengths that come as a list. They are on the host, so only a host kernel is ever given them.
using Listed = std::vector<int64_t>;

Column to_column(PyObject* column, Listed& listed) {
  if (!PyList_Check(column)) return to_column(column);
  listed.resize(PyList_GET_SIZE(column));
  for (size_t i = 0; i < listed.size(); ++i) listed[i] = to_integer(PyList_GET_ITEM(column, i));
  return {reinterpret_cast<int64_t>(listed.data()), 1, 0, Integer::kI64};
}

Plan to_plan(std::string_view layout, uintptr_t out, const py::tuple& columns, Listed& listed) {
  if (layout.size() != sizeof(Layout) || columns.size() != 4) {
    throw py::value_error("the extension is out of date: rebuild shapesafe");
  }
  Plan plan{};
  memcpy(static_cast<Layout*>(&plan), layout.data(), sizeof(Layout));
  plan.out = reinterpret_cast<char*>(out);
  plan.lengths = to_column(PyTuple_GET_ITEM(columns.ptr(), 0), listed);
  plan.start = to_column(PyTuple_GET_ITEM(columns.ptr(), 1));
  plan.q_start = to_column(PyTuple_GET_ITEM(columns.ptr(), 2));
  plan.prefix = to_column(PyTuple_GET_ITEM(columns.ptr(), 3));
  if (plan.chunk) plan.by_chunk = Divisor<int32_t>::of(plan.chunk);
  return plan;
}

const Bindings bindings([](py::module_& module) {
  module.def("span_cpu",
             [](std::string_view layout, uintptr_t out, const py::tuple& columns, int threads) {
               Listed listed;
               const Plan plan = to_plan(layout, out, columns, listed);
               const ReleaseGilIfLarge release(plan.bytes());
               run_cpu(plan, threads);
             });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("span_cuda", [](std::string_view layout, uintptr_t out, const py::tuple& columns,
                             uintptr_t stream) {
    Listed listed;
    run_cuda(to_plan(layout, out, columns, listed), stream);
  });
#endif
});

}  // namespace
}  // namespace shapesafe::span
