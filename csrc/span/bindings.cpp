#include "span/fields.h"
#include "span/holes.h"

namespace shapesafe::span {
namespace {

// The arguments are as in shapesafe/_kernels/span/plan.py.
Plan to_plan(py::handle plan, py::handle constants, py::handle rows, py::handle codes,
             py::handle out) {
  const Items sizes(plan);
  const auto size = [&](int64_t i) { return to_integer(sizes[i]); };
  const MaskSizes mask{size(0), size(1), size(2), size(3), size(4)};
  return plan_of(mask, constants, to_columns(rows, codes), out);
}

const Bindings bindings([](py::module_& module) {
  module.def("span_cpu", [](py::handle sizes, py::handle constants, py::handle rows,
                            py::handle codes, py::handle out, int threads) {
    const Plan plan = to_plan(sizes, constants, rows, codes, out);
    check_rows(plan);
    write_on_cpu(plan, py::none(), threads);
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
