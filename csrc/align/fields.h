// The fields of Python's named tuples: their places, and their meaning.
#pragma once

#include "align/geometry.h"
#include "runtime/python.h"

namespace shapesafe::align {

// shapesafe/_kernels/align/plan.py
struct RuleField {
  enum { kAnchor, kMode, kValue, kSpelling };
};

struct PlanField {
  enum { kOp, kDim, kRule, kAligned, kDtype, kDevice, kOperands, kShape, kStrides };
};

// shapesafe/_align/options.py
struct OptionsField {
  enum { kRule, kSize, kDims, kTolerance, kMultiple };
};

// The enumerator whose place among `names` is that of `name`.
template <typename Enum>
Enum to_enum(py::handle name, std::initializer_list<const char*> names) {
  int32_t place = 0;
  for (const char* each : names) {
    if (is_text(name, each)) return static_cast<Enum>(place);
    ++place;
  }
  throw py::value_error("the align kernel has no such operation, mode or anchor");
}

inline Mode mode_of(const Items& rule) {
  return to_enum<Mode>(rule[RuleField::kMode],
                       {"constant", "replicate", "reflect", "nearest", "linear"});
}

inline Anchor anchor_of(const Items& rule) {
  return to_enum<Anchor>(rule[RuleField::kAnchor], {"start", "center", "end"});
}

}  // namespace shapesafe::align
