// The align kernel's plan, and the index maps that the CPU and CUDA share.
#pragma once

#include <array>
#include <vector>

#include "runtime/floats.h"
#include "runtime/portable.h"

namespace shapesafe::align {

constexpr int kMaxRank = 6;

enum class Op : int32_t { kCopy, kAdd, kFold };
enum class Mode : int32_t { kConstant, kReplicate, kReflect, kNearest, kLinear };
enum class Anchor : int32_t { kStart, kCenter, kEnd };

// One axis of one source. Strides count elements.
template <typename Index>
struct Axis {
  Index size;
  Index source_size;
  Index source_stride;
  Index shift;  // Where the source's first element lands; negative for a crop.
  float scale;  // For nearest: the forward map's input size over its output size.

  SHAPESAFE_HD bool unchanged() const { return size == source_size; }
};

template <typename Index>
SHAPESAFE_HD Index nearest_index(Index i, float scale, Index limit) {
  return smaller(static_cast<Index>(static_cast<float>(i) * scale), limit - 1);
}

// The source index of output index `i`, or -1 where the constant goes.
template <typename Index>
SHAPESAFE_HD Index source_index(const Axis<Index>& axis, Mode mode, Index i) {
  const Index n = axis.source_size, j = i - axis.shift;
  if (mode == Mode::kNearest) return axis.unchanged() ? i : nearest_index(i, axis.scale, n);
  if (mode == Mode::kReplicate) return smaller(larger(j, Index{0}), n - 1);
  if (j >= 0 && j < n) return j;
  if (mode == Mode::kConstant) return -1;
  const Index period = larger(2 * (n - 1), Index{1}), phase = (j < 0 ? -j : j) % period;
  return phase < n ? phase : period - phase;
}

// A fold is the gradient of a replicate or nearest map: its output `i` sums the source's
// [fold_start(i), fold_start(i + 1)).
template <typename Index>
SHAPESAFE_HD Index fold_start(const Axis<Index>& axis, Mode mode, Index i) {
  const Index n = axis.source_size;
  if (i == 0 || i == axis.size) return i == 0 ? 0 : n;
  if (mode != Mode::kNearest || axis.unchanged()) {
    return smaller(larger(i - axis.shift, Index{0}), n);
  }
  // The quotient is only a guess: what counts is how the forward map rounded.
  Index j = smaller(static_cast<Index>(static_cast<float>(i) / axis.scale), n);
  while (j > 0 && nearest_index(j - 1, axis.scale, axis.size) >= i) --j;
  while (j < n && nearest_index(j, axis.scale, axis.size) < i) ++j;
  return j;
}

// The output is dense. In each `period` of its elements, a source owns [begin, begin + length).
// In linear mode only unchanged operands are sources, and the resize kernel fills the gaps.
struct Source {
  int64_t operand;
  int64_t begin;
  int64_t length;
  std::vector<Axis<int64_t>> axes;  // In the output's memory order. The last is the row.
  std::vector<int64_t> out_strides;
  int64_t extent;  // One past the furthest element that the source holds.
};

struct Plan {
  Op op;
  Mode mode;
  Number number;  // For add and fold.
  int64_t width;  // Of an element, in bytes.
  int64_t total;
  int64_t period;
  std::array<uint64_t, 2> fill;
  std::vector<Source> sources;
};

struct Bytes16 {
  uint64_t low, high;
};

// Calls `visit` with a value of the type that moves elements of this width.
template <typename Visit>
void with_width(int64_t width, const Visit& visit) {
  if (width == 1) return visit(uint8_t{});
  if (width == 2) return visit(uint16_t{});
  if (width == 4) return visit(uint32_t{});
  if (width == 8) return visit(uint64_t{});
  visit(Bytes16{});
}

template <typename T>
T fill_value(const Plan& plan) {
  T value;
  memcpy(&value, plan.fill.data(), sizeof(T));
  return value;
}

void run_cuda(const Plan& plan, void* out, const void* const* inputs, uintptr_t stream);

}  // namespace shapesafe::align
