// The resize kernel's plan, and the weights that the CPU and CUDA share.
#pragma once

#include <array>
#include <vector>

#include "runtime/divisor.h"
#include "runtime/floats.h"

namespace shapesafe::resize {

// As `MOST_BATCH_AXES` in shapesafe/_kernels/resize/plan.py.
constexpr int kMostBatchAxes = 4;

// As `Axis` there. Strides count elements.
struct Axis {
  int64_t size, source_size, source_stride, out_stride;

  bool changes() const { return size != source_size; }
};

// As `Plan` there.
struct Plan {
  Number number;
  bool transposed, align_corners;
  std::vector<Axis> batch;
  std::array<Axis, 3> resized;  // Outermost first. Those that are not needed have one element.
  Axis lanes;
};

// Elements [first, end) of an axis.
template <typename Index>
struct Span {
  Index first, end;

  SHAPESAFE_HD Index size() const { return end - first; }
};

// Interpolation of `inputs` values to `outputs`. A position among the inputs is a whole number of
// `unit`s for each element, so the weights are exact at any size.
template <typename Index>
struct Map {
  Index step, origin, unit, inputs, outputs;
  Index end;  // The last input's position.
  Divisor<Index> by_step, by_unit;

  // `Index` must hold 2 * (inputs + 1) * (outputs + 1).
  static Map of(const Plan& plan, const Axis& axis) {
    const int64_t n = plan.transposed ? axis.size : axis.source_size;
    const int64_t m = plan.transposed ? axis.source_size : axis.size;
    const int64_t step = plan.align_corners ? larger<int64_t>(n - 1, 1) : 2 * n;
    const int64_t origin = plan.align_corners ? 0 : n - m;
    const int64_t unit = plan.align_corners ? larger<int64_t>(m - 1, 1) : 2 * m;
    const auto index = [](int64_t value) { return static_cast<Index>(value); };
    return {index(step),
            index(origin),
            index(unit),
            index(n),
            index(m),
            index((n - 1) * unit),
            Divisor<Index>::of(index(step)),
            Divisor<Index>::of(index(unit))};
  }

  SHAPESAFE_HD Index position(Index output) const {
    return smaller(larger(output * step + origin, Index{0}), end);
  }

  // What an input gives to an output, in units. It is positive for the pairs in the spans below.
  SHAPESAFE_HD Index share(Index output, Index input) const {
    const Index distance = position(output) - input * unit;
    return unit - (distance < 0 ? -distance : distance);
  }

  SHAPESAFE_HD Span<Index> inputs_of(Index output) const {
    const Index at = position(output), first = by_unit.divide(at);
    return {first, first + 1 + (first * unit != at)};
  }

  // It may be empty, where the interpolation shrinks.
  SHAPESAFE_HD Span<Index> outputs_of(Index input) const {
    return {input == 0 ? 0 : count_below((input - 1) * unit + 1),
            input == inputs - 1 ? outputs : count_below((input + 1) * unit)};
  }

 private:
  // How many outputs lie before a position.
  SHAPESAFE_HD Index count_below(Index at) const {
    return smaller(by_step.divide(larger(at - origin, Index{0}) + step - 1), outputs);
  }
};

// A dense operand whose lanes alternate with the plan's in a dense output, as channels-last has it.
struct Neighbour {
  const void* data = nullptr;
  int64_t lanes = 0;
  int64_t offset = 0;  // From the plan's place to its own, in elements.
};

void run_cpu(const Plan& plan, void* out, const void* source, Neighbour neighbour, int threads);
void run_cuda(const Plan& plan, void* out, const void* source, uintptr_t stream);

}  // namespace shapesafe::resize
