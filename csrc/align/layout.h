// Lays each operand's axes out within the output.
#pragma once

#include "align/geometry.h"
#include "runtime/sizes.h"

namespace shapesafe::align {

struct Operand {
  Sizes shape, strides, aligned;
};

// The dense output, and the axis on which the operands lie side by side, or -1.
struct Output {
  Sizes shape, strides;
  int64_t dim;
};

// Sets the plan's sources and counts. False for the rare plans that the kernels do not take.
bool lay_out(Plan& plan, const std::vector<Operand>& operands, const Output& output, Anchor anchor);

}  // namespace shapesafe::align
