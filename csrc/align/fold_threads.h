// What one CUDA thread of a fold does. Each output sums the box of inputs that were its copies.
//
// Finding a box costs more than summing it, so a thread takes a group of outputs that are
// neighbours on an unchanged axis, and finds one box for all. In channels-last they make a chunk.
// Elsewhere they lie in different planes, and it is the threads of a warp that read neighbours.
#pragma once

#include "align/threads.h"

namespace shapesafe::align {

// An axis that is shorter than this has groups of one.
constexpr int kPlaneGroup = 16;

template <typename T, typename Index>
struct FoldPlan {
  T* out;
  Index groups;
  // The axis that groups lie on.
  Index size, out_stride, source_stride, groups_along;
  Divisor<Index> by_out_stride, by_groups_along;
  float inverse_scales[kMaxRank];
  DeviceSource<T, Index> source;
};

// The plan has at most three axes that change. The others only move the origin.
template <typename Index>
struct Box {
  Index origin = 0, counts[3] = {1, 1, 1}, strides[3] = {0, 0, 0};
};

// As `fold_start`, with no loop. Below 2^21 the rounded quotient is right, or one short.
template <typename Index>
SHAPESAFE_HD Index first_nearest(const Axis<Index>& axis, float inverse_scale, Index i) {
  const float place = static_cast<float>(static_cast<int32_t>(i));
  const auto guess = static_cast<int32_t>(place * inverse_scale + 0.5f);
  return smaller<Index>(guess + (static_cast<float>(guess) * axis.scale < place), axis.source_size);
}

struct Fold {
  template <typename T, typename Index>
  static SHAPESAFE_HD void run(const FoldPlan<T, Index>& plan, int64_t thread) {
    if (thread >= plan.groups) return;
    if (plan.source.has_chunks) return write_chunk(plan, static_cast<Index>(thread));
    if (plan.size < kPlaneGroup) return write_planes<1>(plan, static_cast<Index>(thread));
    write_planes<kPlaneGroup>(plan, static_cast<Index>(thread));
  }

  template <typename T, typename Index>
  static SHAPESAFE_HD void write_chunk(const FoldPlan<T, Index>& plan, Index group) {
    constexpr int kSize = Chunk<T>::kSize;
    Wide<T> sums[kSize] = {};
    for_each_copy(find_box(plan, group * kSize), [&](Index offset) {
      const Chunk<T> copy = load_chunk<T>(plan.source.data + offset);
      SHAPESAFE_UNROLL
      for (int k = 0; k < kSize; ++k) sums[k] += widen(copy.values[k]);
    });
    Chunk<T> chunk;
    SHAPESAFE_UNROLL
    for (int k = 0; k < kSize; ++k) chunk.values[k] = narrow<T>(sums[k]);
    store_chunk(plan.out + group * kSize, chunk);
  }

  template <int kCount, typename T, typename Index>
  static SHAPESAFE_HD void write_planes(const FoldPlan<T, Index>& plan, Index group) {
    const Index rest = plan.by_out_stride.divide(group), outer = plan.by_groups_along.divide(rest);
    // The last group overlaps the one before, so that no member needs a test.
    const Index plane = smaller((rest - outer * plan.groups_along) * kCount, plan.size - kCount);
    const Index first = group + (outer * plan.size + plane - rest) * plan.out_stride;
    Wide<T> sums[kCount] = {};
    for_each_copy(find_box(plan, first), [&](Index offset) {
      const T* copy = plan.source.data + offset;
      SHAPESAFE_UNROLL
      for (int k = 0; k < kCount; ++k, copy += plan.source_stride) sums[k] += widen(*copy);
    });
    T* to = plan.out + first;
    SHAPESAFE_UNROLL
    for (int k = 0; k < kCount; ++k, to += plan.out_stride) *to = narrow<T>(sums[k]);
  }

  template <typename T, typename Index>
  static SHAPESAFE_HD Box<Index> find_box(const FoldPlan<T, Index>& plan, Index element) {
    Box<Index> box;
    SHAPESAFE_UNROLL
    for (int a = 0; a < kMaxRank; ++a) {
      if (a == plan.source.rank) break;
      const DeviceAxis<Index>& axis = plan.source.axes[a];
      const Index above = axis.by_size.divide(element);
      Index start = element - above * axis.size, end;
      element = above;
      if (!axis.unchanged()) {
        if (plan.source.mode == Mode::kNearest) {
          end = first_nearest(axis, plan.inverse_scales[a], start + 1);
          start = first_nearest(axis, plan.inverse_scales[a], start);
        } else {
          end = fold_start(axis, Mode::kReplicate, start + 1);
          start = fold_start(axis, Mode::kReplicate, start);
        }
        box = {box.origin,
               {end - start, box.counts[0], box.counts[1]},
               {axis.source_stride, box.strides[0], box.strides[1]}};
      }
      box.origin += start * axis.source_stride;
    }
    return box;
  }

  template <typename Index, typename Visit>
  static SHAPESAFE_HD void for_each_copy(const Box<Index>& box, const Visit& visit) {
    SHAPESAFE_NO_UNROLL
    for (Index i = 0; i < box.counts[2]; ++i) {
      SHAPESAFE_NO_UNROLL
      for (Index j = 0; j < box.counts[1]; ++j) {
        const Index line = box.origin + i * box.strides[2] + j * box.strides[1];
        SHAPESAFE_NO_UNROLL
        for (Index k = 0; k < box.counts[0]; ++k) visit(line + k * box.strides[0]);
      }
    }
  }
};

}  // namespace shapesafe::align
