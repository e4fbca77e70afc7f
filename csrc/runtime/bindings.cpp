// What shapesafe/_runtime/tensors.py calls. `describe` is its `describe_in_python`, but quicker.
#include "runtime/pages.h"
#include "runtime/python.h"

namespace shapesafe {
namespace {

// What follows from a dtype. Torch never frees one, so the last is remembered, under the GIL.
struct Kind {
  PyObject* dtype = nullptr;
  int64_t width = 0;
  bool is_complex = false, is_quantized = false;
};

Kind kind_of(py::handle x, py::handle dtype) {
  static Kind last;
  if (last.dtype != dtype.ptr()) {
    last = {dtype.ptr(), to_integer(attribute(dtype, SHAPESAFE_NAME("itemsize"))),
            has_flag(dtype, SHAPESAFE_NAME("is_complex")),
            has_flag(x, SHAPESAFE_NAME("is_quantized"))};
  }
  return last;
}

const Bindings bindings([](py::module_& module) {
  module.def("describe", &describe);
  module.def("prepare_output", [](uintptr_t data, int64_t bytes, int threads) {
    const ReleaseGilIfLarge release(bytes);
    prepare_output(reinterpret_cast<void*>(data), bytes, threads);
  });
});

}  // namespace

std::optional<TensorFacts> facts_of(py::handle types, py::handle freed, py::handle x) {
  if (!has_type_in(Items(types), x)) return std::nullopt;
  TensorFacts facts;
  py::object storage;
  try {
    facts.shape = attribute(x, SHAPESAFE_NAME("shape"));
    facts.strides = call(x, SHAPESAFE_NAME("stride"));
    storage = call(x, SHAPESAFE_NAME("untyped_storage"));
    facts.address = to_integer(call(storage, SHAPESAFE_NAME("data_ptr")));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return std::nullopt;
  }
  facts.dtype = attribute(x, SHAPESAFE_NAME("dtype"));
  const Kind kind = kind_of(x, facts.dtype);
  if (kind.is_quantized) return std::nullopt;
  const Sizes sizes = to_sizes(facts.shape), steps = to_sizes(facts.strides);
  if (!sizes.is_empty()) {
    const int64_t offset = to_integer(call(x, SHAPESAFE_NAME("storage_offset")));
    int64_t end = offset + 1;
    for (int64_t axis = 0; axis < sizes.size(); ++axis) end += (sizes[axis] - 1) * steps[axis];
    if (end * kind.width > to_integer(call(storage, SHAPESAFE_NAME("nbytes")))) {
      throw std::runtime_error(freed.cast<std::string>());
    }
    if (facts.address == 0) return std::nullopt;
    facts.address += offset * kind.width;
  }
  facts.is_lazy = call(x, SHAPESAFE_NAME("is_neg")).ptr() == Py_True ||
                  (kind.is_complex && call(x, SHAPESAFE_NAME("is_conj")).ptr() == Py_True);
  return facts;
}

py::object describe(py::handle types, py::handle freed, py::handle sequence) {
  const Items tensors(sequence);
  py::tuple found(tensors.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const auto x = py::reinterpret_borrow<py::object>(tensors[i]);
    const std::optional<TensorFacts> facts = facts_of(types, freed, x);
    if (!facts) return py::none();
    py::tuple one = py::make_tuple(facts->shape, facts->strides, facts->dtype,
                                   attribute(x, SHAPESAFE_NAME("device")), facts->is_lazy);
    PyTuple_SET_ITEM(found.ptr(), i, one.release().ptr());
  }
  return std::move(found);
}

}  // namespace shapesafe
