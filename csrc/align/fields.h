// The places of the fields of Python's named tuples.
#pragma once

namespace shapesafe::align {

// shapesafe/_kernels/align/plan.py
struct RuleField {
  enum { kAnchor, kMode, kValue };
};

struct PlanField {
  enum { kOp, kDim, kRule, kAligned, kDtype, kDevice, kOperands, kShape, kStrides };
};

// shapesafe/_align/options.py
struct OptionsField {
  enum { kRule, kSize, kDims, kTolerance, kMultiple };
};

}  // namespace shapesafe::align
