#include "runtime/python.h"
#include "span/geometry.h"
#include "span/holes.h"

namespace shapesafe::span {
namespace {

// An int, or a tensor whose dtype is a key of `codes`.
Column to_column(py::handle column, py::handle codes) {
  if (PyLong_Check(column.ptr())) return {to_integer(column), 0, 0, Integer::kConstant};
  const Sizes strides = to_sizes(call(column, SHAPESAFE_NAME("stride")));
  const py::object code = codes[attribute(column, SHAPESAFE_NAME("dtype"))];
  return {reinterpret_cast<int64_t>(data_of(column)), strides[0], strides[strides.size() - 1],
          static_cast<Integer>(to_integer(code))};
}

// The arguments are as in shapesafe/_kernels/span/plan.py.
Plan to_plan(py::handle sizes, py::handle constants, py::handle rows, py::handle codes,
             py::handle out) {
  const auto field = [](py::handle tuple, int64_t i) { return to_integer(Items(tuple)[i]); };
  const auto small = [&](py::handle tuple, int64_t i) {
    return static_cast<int32_t>(field(tuple, i));
  };
  Plan plan{{static_cast<uint64_t>(field(constants, 0)), static_cast<uint64_t>(field(constants, 1)),
             small(constants, 2), small(constants, 3), small(constants, 4), small(constants, 5),
             small(constants, 6), small(constants, 7), small(constants, 8), small(constants, 9)},
            field(sizes, 0),
            small(sizes, 1),
            small(sizes, 2),
            small(sizes, 3),
            small(sizes, 4) << small(constants, 2),
            static_cast<char*>(data_of(out)),
            to_column(Items(rows)[0], codes),
            to_column(Items(rows)[1], codes),
            to_column(Items(rows)[2], codes),
            to_column(Items(rows)[3], codes),
            {}};
  if (plan.chunk) plan.by_chunk = Divisor<int32_t>::of(plan.chunk);
  return plan;
}

const Bindings bindings([](py::module_& module) {
  module.def("span_cpu", [](py::handle sizes, py::handle constants, py::handle rows,
                            py::handle codes, py::handle out, py::handle holes, int threads) {
    const Plan plan = to_plan(sizes, constants, rows, codes, out);
    const auto* hidden = holes.is_none() ? nullptr : static_cast<uint8_t*>(data_of(holes));
    const ReleaseGilIfLarge release(plan.bytes());
    hidden ? run_cpu_with_holes(plan, hidden, threads) : run_cpu(plan, threads);
  });
  module.def("span_read_keep", [](py::handle keep, int64_t element_bytes, int64_t batch,
                                  int64_t keys, py::handle lengths, py::handle start,
                                  py::handle holes) {
    const Kept out{static_cast<int64_t*>(data_of(lengths)), static_cast<int64_t*>(data_of(start)),
                   static_cast<uint8_t*>(data_of(holes))};
    return read_keep(data_of(keep), element_bytes, batch, keys, out);
  });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("span_cuda", [](py::handle sizes, py::handle constants, py::handle rows,
                             py::handle codes, py::handle out, uintptr_t stream) {
    run_cuda(to_plan(sizes, constants, rows, codes, out), stream);
  });
#endif
});

}  // namespace
}  // namespace shapesafe::span
