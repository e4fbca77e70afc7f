#include "resize/geometry.h"
#include "runtime/python.h"

namespace shapesafe::resize {
namespace {

Axis to_axis(py::handle fields) {
  const Sizes sizes = to_sizes(fields);
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

// The places of the fields of `ResizePlan` in shapesafe/_kernels/resize/plan.py.
enum Field { kTransposed, kAlignCorners, kOffset, kBatch, kResized, kLanes, kDtype };

Plan to_plan(const Items& fields, int32_t number) {
  Plan plan{Number{number},
            fields[kTransposed].ptr() == Py_True,
            fields[kAlignCorners].ptr() == Py_True,
            {},
            {},
            to_axis(fields[kLanes])};
  const Items batch(fields[kBatch]), resized(fields[kResized]);
  for (int64_t i = 0; i < batch.size(); ++i) plan.batch.push_back(to_axis(batch[i]));
  if (resized.size() < 1 || resized.size() > 3) throw py::value_error("1 to 3 axes are resized");
  plan.resized.fill({1, 1, 0, 0});
  for (int64_t i = 0; i < resized.size(); ++i) {
    plan.resized[3 - resized.size() + i] = to_axis(resized[i]);
  }
  return plan;
}

// Where the plan's place in the output begins.
void* place_in(py::handle out, const Items& fields) {
  const int64_t width = to_integer(attribute(fields[kDtype], SHAPESAFE_NAME("itemsize")));
  return static_cast<char*>(data_of(out)) + to_integer(fields[kOffset]) * width;
}

const Bindings bindings([](py::module_& module) {
  module.def("resize_cpu", [](py::handle given, int32_t number, py::handle out, py::handle source,
                              py::handle beside, int threads) {
    const Plan plan = to_plan(Items(given), number);
    void *const to = place_in(out, Items(given)), *const from = data_of(source);
    Neighbour neighbour;
    if (!beside.is_none()) {
      const int64_t lanes = to_sizes(attribute(beside, SHAPESAFE_NAME("shape")))[1];
      const bool is_first = to_integer(Items(given)[kOffset]) > 0;
      neighbour = {data_of(beside), lanes, is_first ? -lanes : plan.lanes.size};
    }
    const py::gil_scoped_release release;
    run_cpu(plan, to, from, neighbour, threads);
  });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("resize_cuda", [](py::handle given, int32_t number, py::handle out, py::handle source,
                               uintptr_t stream) {
    run_cuda(to_plan(Items(given), number), place_in(out, Items(given)), data_of(source), stream);
  });
#endif
});

}  // namespace
}  // namespace shapesafe::resize
