// What shapesafe/_runtime/tensors.py calls. `describe` is its `describe_in_python`, but quicker.
#include "runtime/pages.h"
#include "runtime/python.h"

namespace shapesafe {
namespace {

bool is_true(py::handle flag) { return flag.ptr() == Py_True; }

// What follows from a dtype, which is asked once for a run of tensors that share it.
struct Kind {
  py::object dtype;
  int64_t width = 0;
  bool is_complex = false;
};

// None where no kernel may take the tensor.
py::object describe_one(py::handle x, py::handle freed, Kind& kind) {
  py::object shape, strides, storage;
  int64_t address = 0;
  try {
    shape = attribute(x, SHAPESAFE_NAME("shape"));
    strides = call(x, SHAPESAFE_NAME("stride"));
    storage = call(x, SHAPESAFE_NAME("untyped_storage"));
    address = to_integer(call(storage, SHAPESAFE_NAME("data_ptr")));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return py::none();
  }
  const py::object dtype = attribute(x, SHAPESAFE_NAME("dtype"));
  if (!kind.dtype.is(dtype)) {
    if (is_true(attribute(x, SHAPESAFE_NAME("is_quantized")))) return py::none();
    kind = {dtype, to_integer(attribute(dtype, SHAPESAFE_NAME("itemsize"))),
            is_true(attribute(dtype, SHAPESAFE_NAME("is_complex")))};
  }
  const Sizes sizes = to_sizes(shape), steps = to_sizes(strides);
  if (!sizes.is_empty()) {
    int64_t end = to_integer(call(x, SHAPESAFE_NAME("storage_offset"))) + 1;
    for (int64_t axis = 0; axis < sizes.size(); ++axis) end += (sizes[axis] - 1) * steps[axis];
    end *= kind.width;
    if (end > to_integer(call(storage, SHAPESAFE_NAME("nbytes")))) {
      throw std::runtime_error(freed.cast<std::string>());
    }
    if (address == 0) return py::none();
  }
  const bool is_lazy = is_true(call(x, SHAPESAFE_NAME("is_neg"))) ||
                       (kind.is_complex && is_true(call(x, SHAPESAFE_NAME("is_conj"))));
  const py::object device = attribute(x, SHAPESAFE_NAME("device"));
  return owned(PyTuple_Pack(5, shape.ptr(), strides.ptr(), dtype.ptr(), device.ptr(),
                            is_lazy ? Py_True : Py_False));
}

const Bindings bindings([](py::module_& module) {
  module.def("describe", &describe);
  module.def("prepare_output", [](uintptr_t data, int64_t bytes, int threads) {
    const ReleaseGilIfLarge release(bytes);
    prepare_output(reinterpret_cast<void*>(data), bytes, threads);
  });
});

}  // namespace

py::object describe(py::handle types, py::handle freed, py::handle sequence) {
  const Items tensors(sequence);
  py::tuple found(tensors.size());
  Kind kind;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!has_type_in(Items(types), tensors[i])) return py::none();
    py::object one = describe_one(py::reinterpret_borrow<py::object>(tensors[i]), freed, kind);
    if (one.is_none()) return one;
    PyTuple_SET_ITEM(found.ptr(), i, one.release().ptr());
  }
  return std::move(found);
}

}  // namespace shapesafe
