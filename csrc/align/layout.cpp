// Orders the axes as the output lies in memory and merges those that it can, so channels-last
// needs no code of its own.
#include "align/layout.h"

#include <numeric>

namespace shapesafe::align {
namespace {

// From the outermost axis to the innermost. Of two with one stride, that of size 1 lies outside.
Sizes memory_order(const Output& output) {
  Sizes order(output.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    if (output.strides[a] != output.strides[b]) return output.strides[a] > output.strides[b];
    return output.shape[a] < output.shape[b];
  });
  return order;
}

int64_t shift_of(Anchor anchor, int64_t gap) {
  return anchor == Anchor::kCenter ? gap / 2 : anchor == Anchor::kEnd ? gap : 0;
}

void append(Source& source, const Axis<int64_t>& axis, int64_t out_stride) {
  source.axes.push_back(axis);
  source.out_strides.push_back(out_stride);
}

void add_axes(Source& source, const Operand& operand, const Output& output, const Sizes& order,
              Op op, Anchor anchor) {
  source.axes.reserve(kMaxRank);
  source.out_strides.reserve(kMaxRank);
  for (const int64_t i : order) {
    const int64_t size = operand.aligned[i], old = operand.shape[i], stride = operand.strides[i];
    if (size == 1 && old == 1) continue;
    source.extent += (old - 1) * stride;
    if (size == old && !source.axes.empty()) {
      Axis<int64_t>& outer = source.axes.back();
      if (outer.unchanged() && outer.source_stride == stride * size &&
          source.out_strides.back() == output.strides[i] * size) {
        outer = {outer.size * size, outer.size * size, stride, 0, 1.0f};
        source.out_strides.back() = output.strides[i];
        continue;
      }
    }
    const float n = static_cast<float>(old), m = static_cast<float>(size);
    const float scale = op == Op::kFold ? m / n : n / m;
    append(source, {size, old, stride, shift_of(anchor, size - old), scale}, output.strides[i]);
  }
  // A row is always contiguous in the output.
  if (source.axes.empty() || source.out_strides.back() != 1) append(source, {1, 1, 1, 0, 1.0f}, 1);
  // The CPU walks planes of rows, so there are always three axes.
  while (source.axes.size() < 3) {
    source.axes.insert(source.axes.begin(), {1, 1, 0, 0, 1.0f});
    source.out_strides.insert(source.out_strides.begin(), 0);
  }
}

bool can_fold(const Plan& plan, const Source& source) {
  int changed = 0;
  for (const Axis<int64_t>& axis : source.axes) {
    // Past 2^21, float32 rounds a nearest map by more than a fold looks around.
    if (!axis.unchanged() && std::max(axis.size, axis.source_size) >= 1 << 21) return false;
    changed += !axis.unchanged();
  }
  return plan.mode != Mode::kReflect && changed <= 3;
}

}  // namespace

bool lay_out(Plan& plan, const std::vector<Operand>& operands, const Output& output,
             Anchor anchor) {
  plan.total =
      std::accumulate(output.shape.begin(), output.shape.end(), int64_t{1}, std::multiplies<>());
  if (plan.total == 0) return true;
  if (plan.op != Op::kCopy && plan.number == Number::kNone) return false;
  const int64_t dim = output.dim;
  plan.period = dim < 0 ? plan.total : output.shape[dim] * output.strides[dim];
  const Sizes order = memory_order(output);
  plan.sources.reserve(operands.size());
  int64_t begin = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].aligned.is_empty()) continue;
    const int64_t length = dim < 0 ? plan.total : operands[i].aligned[dim] * output.strides[dim];
    if (plan.mode != Mode::kLinear || operands[i].aligned == operands[i].shape) {
      Source& source =
          plan.sources.emplace_back(Source{static_cast<int64_t>(i), begin, length, {}, {}, 1});
      add_axes(source, operands[i], output, order, plan.op, anchor);
      if (source.axes.size() > kMaxRank) return false;
      if (plan.op == Op::kFold && !can_fold(plan, source)) return false;
    }
    begin += dim < 0 ? 0 : length;
  }
  return true;
}

}  // namespace shapesafe::align
