// Reads Python's objects through its C API, which is several times faster than pybind11's casters.
// Tensors are read through their Python methods, since the extension does not link libtorch.
#pragma once

#include <memory>

#include "runtime/bindings.h"
#include "runtime/sizes.h"

namespace shapesafe {

// A string that is looked up by its address. It lives as long as the process.
#define SHAPESAFE_NAME(text)                                        \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

inline py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object attribute(py::handle object, PyObject* name) {
  return owned(PyObject_GetAttr(object.ptr(), name));
}

inline py::object call(py::handle object, PyObject* method) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), method));
}

inline int64_t to_integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// Past this, sums and products of two sizes might overflow.
constexpr int64_t kLargestSize = int64_t{1} << 30;

// The value of a small int. Anything else gives a negative number.
inline int64_t small(py::handle number) {
  int overflow = 0;
  const int64_t value =
      PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow) : -1;
  return value > kLargestSize ? -1 : value;
}

// The axis counted from the front, or -1 if there is no such axis.
inline int64_t normal_axis(py::handle given, int64_t rank) {
  int overflow = 0;
  if (!PyLong_CheckExact(given.ptr())) return -1;
  const int64_t axis = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
  return overflow || axis < -rank || axis >= rank ? -1 : (axis + rank) % rank;
}

inline bool has_flag(py::handle x, PyObject* name) { return attribute(x, name).ptr() == Py_True; }

// Makes a NamedTuple without running its constructor, which is written in Python.
inline py::object named_tuple(py::handle type, const py::tuple& fields) {
  auto* const kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  return owned(PyTuple_Type.tp_new(kind, py::make_tuple(fields).ptr(), nullptr));
}

inline bool is_text(py::handle object, const char* text) {
  return PyUnicode_Check(object.ptr()) && !PyUnicode_CompareWithASCIIString(object.ptr(), text);
}

// The items of a tuple or a list, which must outlive this.
class Items {
 public:
  explicit Items(py::handle sequence) : sequence_(sequence.ptr()) {
    if (!are_in(sequence)) throw py::type_error("expected a tuple or a list");
  }

  static bool are_in(py::handle object) {
    return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr());
  }

  int64_t size() const { return PySequence_Fast_GET_SIZE(sequence_); }

  py::handle operator[](int64_t i) const {
    if (i >= size()) throw py::index_error("a sequence is shorter than the extension expects");
    return PySequence_Fast_GET_ITEM(sequence_, i);
  }

 private:
  PyObject* sequence_;
};

inline Sizes to_sizes(py::handle sequence) {
  const Items items(sequence);
  Sizes sizes(items.size());
  for (int64_t i = 0; i < items.size(); ++i) sizes[i] = to_integer(items[i]);
  return sizes;
}

inline py::tuple to_tuple(const Sizes& sizes) {
  py::tuple tuple(sizes.size());
  for (int64_t i = 0; i < sizes.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, owned(PyLong_FromLongLong(sizes[i])).release().ptr());
  }
  return tuple;
}

// Whether the object's own class, and not a base of it, is one of `types`.
inline bool has_type_in(const Items& types, py::handle object) {
  for (int64_t i = 0; i < types.size(); ++i) {
    if (types[i].ptr() == reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()))) return true;
  }
  return false;
}

inline void* data_of(py::handle tensor) {
  return reinterpret_cast<void*>(to_integer(call(tensor, SHAPESAFE_NAME("data_ptr"))));
}

// Hands a C++ object to Python, at a tenth of the cost of a pybind11 class.
template <typename T>
py::object capsule_of(std::unique_ptr<T> value) {
  py::object capsule = owned(PyCapsule_New(value.get(), nullptr, [](PyObject* held) {
    delete static_cast<T*>(PyCapsule_GetPointer(held, nullptr));
  }));
  value.release();
  return capsule;
}

template <typename T>
const T& held_in(py::handle capsule) {
  const void* held = PyCapsule_GetPointer(capsule.ptr(), nullptr);
  if (held == nullptr) throw py::error_already_set();
  return *static_cast<const T*>(held);
}

// As `Description` in shapesafe/_runtime/tensors.py.
struct Description {
  enum Field { kShape, kStrides, kDtype, kDevice, kIsLazy };
};

struct TensorFacts {
  py::object shape, strides, dtype;
  int64_t address = 0;  // Of its first element.
  bool is_lazy = false;
};

// Nothing where no kernel may take `x`. `freed` is the message for a tensor whose storage is gone.
std::optional<TensorFacts> facts_of(py::handle types, py::handle freed, py::handle x);

// As `describe` there.
py::object describe(py::handle types, py::handle freed, py::handle sequence);

}  // namespace shapesafe
