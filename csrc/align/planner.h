// Plans the usual calls, as shapesafe/_align/planning.py does a hundred times slower. It only ever
// accepts: Python plans or explains whatever is wrong or unusual.
#pragma once

#include "align/layout.h"
#include "runtime/python.h"

namespace shapesafe::align {

// Past this, sums and products of two sizes might overflow.
constexpr int64_t kLargestSize = int64_t{1} << 30;

struct Call {
  enum Function { kCat, kAdd, kAlign, kFit } function;
  std::vector<Sizes> shapes, aligned;
  int64_t rank;
  int64_t dim;  // Of a cat, or -1.
  py::handle like, size, dims, tolerance, multiple;
  bool resizes;

  bool has_target() const { return !(like.is_none() && size.is_none() && multiple.is_none()); }
};

// A small integer, or -1.
inline int64_t small(py::handle number) {
  int overflow = 0;
  const int64_t value =
      PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow) : -1;
  return value > kLargestSize ? -1 : value;
}

// An axis that may be negative as one that is not, or -1.
inline int64_t normal_axis(py::handle given, int64_t rank) {
  int overflow = 0;
  if (!PyLong_CheckExact(given.ptr())) return -1;
  const int64_t axis = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
  return overflow || axis < -rank || axis >= rank ? -1 : (axis + rank) % rank;
}

// The call with its aligned shapes, if it is a usual one. `operands` holds descriptions.
std::optional<Call> usual_call(Call::Function function, const Items& operands, py::handle dim,
                               py::handle like, const Items& options);

// The output that operands [first, last) make.
Output output_of(const Call& call, const Items& operands, int64_t first, int64_t last);

}  // namespace shapesafe::align
