// Plans the usual calls, as shapesafe/_align/plans.py does a hundred times slower. It only ever
// accepts: Python plans or explains whatever is wrong or unusual.
#pragma once

#include "align/layout.h"
#include "runtime/python.h"

namespace shapesafe::align {

struct Call {
  enum Function { kCat, kAdd, kAlign, kFit } function;
  std::vector<Sizes> shapes, aligned;
  int64_t rank;
  int64_t dim;  // Of a cat, or -1.
  py::handle like, size, dims, tolerance, multiple;
  bool resizes;

  bool has_target() const { return !(like.is_none() && size.is_none() && multiple.is_none()); }
};

// The call with its aligned shapes, if it is a usual one. `operands` holds descriptions.
std::optional<Call> usual_call(Call::Function function, const Items& operands, py::handle dim,
                               py::handle like, const Items& options);

// The output that operands [first, last) make.
Output output_of(const Call& call, const Items& operands, int64_t first, int64_t last);

}  // namespace shapesafe::align
