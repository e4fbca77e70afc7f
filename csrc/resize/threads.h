// What one CUDA thread of a resize does. Each output sums a box of inputs, with a weight for each.
// So the transposed form gathers too, and needs no atomics.
//
// Finding a box and its weights costs more than summing it, so a thread takes a group of outputs
// that are neighbours on an unchanged axis. In channels-last they make a chunk. Elsewhere they lie
// in different planes, and it is the threads of a warp that write neighbours.
#pragma once

#include <cmath>

#include "resize/geometry.h"
#include "runtime/launch.h"

namespace shapesafe::resize {

// The sizes of a group of planes, but for 1. A photo has three.
constexpr int kManyPlanes = 16, kFewPlanes = 3;

template <typename Index>
struct DeviceAxis {
  Index threads, source_stride, out_stride;
  Divisor<Index> by_threads;

  // Takes this axis's digit off a thread's number.
  SHAPESAFE_HD Index take(Index& number) const {
    const Index above = by_threads.divide(number), digit = number - above * threads;
    number = above;
    return digit;
  }
};

template <typename Index>
struct KeptAxis : DeviceAxis<Index> {
  // The last group overlaps the one before, so that no member needs a test.
  Index members, last;
};

template <typename W, typename Index>
struct ResizedAxis : DeviceAxis<Index> {
  Map<Index> map;
  W per_unit;
};

template <typename T, typename Index>
struct DevicePlan {
  T* out;
  const T* source;
  Index threads;
  bool transposed, has_chunks;
  int32_t members, resized_rank, batch_rank;
  Index member_source_stride, member_out_stride;
  // The digits of a thread's number, from the lowest.
  KeptAxis<Index> lanes;
  ResizedAxis<Wide<T>, Index> resized[3];
  KeptAxis<Index> batch[kMostBatchAxes];
};

// One side of a box. Its taps lie at distances from the output's place that grow by `step`.
template <typename W, typename Index>
struct Side {
  Index count = 1, stride = 0, distance = 0, step = 0, least = 0, most = 0;
  W per_unit = 0;

  SHAPESAFE_HD W weight(Index tap) const {
    const Index at = smaller(larger(distance + tap * step, least), most);
    return std::fma(-std::fabs(static_cast<W>(at)), per_unit, W{1});
  }
};

struct Resize {
  template <typename T, typename Index>
  static SHAPESAFE_HD void run(const DevicePlan<T, Index>& plan, int64_t thread) {
    if (thread >= plan.threads) return;
    Index number = static_cast<Index>(thread), from = 0, to = 0;
    const auto place = [&](const KeptAxis<Index>& axis) {
      const Index i = smaller(axis.take(number) * axis.members, axis.last);
      from += i * axis.source_stride, to += i * axis.out_stride;
    };
    place(plan.lanes);
    Side<Wide<T>, Index> sides[3];
    SHAPESAFE_UNROLL
    for (int a = 0; a < 3; ++a) {
      if (a == plan.resized_rank) break;
      const Index i = plan.resized[a].take(number);
      to += i * plan.resized[a].out_stride;
      sides[a] = find_side(plan.resized[a], plan.transposed, i, from);
    }
    SHAPESAFE_UNROLL
    for (int a = 0; a < kMostBatchAxes; ++a) {
      if (a == plan.batch_rank) break;
      place(plan.batch[a]);
    }
    if (plan.has_chunks) return write_chunk(plan, sides, from, to);
    if (plan.members == kManyPlanes) return write_planes<kManyPlanes>(plan, sides, from, to);
    if (plan.members == kFewPlanes) return write_planes<kFewPlanes>(plan, sides, from, to);
    write_planes<1>(plan, sides, from, to);
  }

  // Moves `from` to the first tap.
  template <typename W, typename Index>
  static SHAPESAFE_HD Side<W, Index> find_side(const ResizedAxis<W, Index>& axis, bool transposed,
                                               Index i, Index& from) {
    const Map<Index>& map = axis.map;
    if (transposed) {
      const Span<Index> taps = map.outputs_of(i);
      const Index own = i * map.unit;
      from += taps.first * axis.source_stride;
      return {taps.size(),
              axis.source_stride,
              taps.first * map.step + map.origin - own,
              map.step,
              -own,
              map.end - own,
              axis.per_unit};
    }
    const Span<Index> taps = map.inputs_of(i);
    from += taps.first * axis.source_stride;
    return {taps.size(),  axis.source_stride, taps.first * map.unit - map.position(i),
            map.unit,     -map.unit,          map.unit,
            axis.per_unit};
  }

  template <typename T, typename Index, typename Sides>
  static SHAPESAFE_HD void write_chunk(const DevicePlan<T, Index>& plan, const Sides& sides,
                                       Index from, Index to) {
    constexpr int kSize = Chunk<T>::kSize;
    Wide<T> sums[kSize] = {};
    for_each_tap(sides, from, [&](Index offset, Wide<T> weight) {
      const Chunk<T> tap = load_chunk<T>(plan.source + offset);
      SHAPESAFE_UNROLL
      for (int k = 0; k < kSize; ++k) sums[k] = std::fma(widen(tap.values[k]), weight, sums[k]);
    });
    Chunk<T> chunk;
    SHAPESAFE_UNROLL
    for (int k = 0; k < kSize; ++k) chunk.values[k] = narrow<T>(sums[k]);
    store_chunk(plan.out + to, chunk);
  }

  template <int kCount, typename T, typename Index, typename Sides>
  static SHAPESAFE_HD void write_planes(const DevicePlan<T, Index>& plan, const Sides& sides,
                                        Index from, Index to) {
    Wide<T> sums[kCount] = {};
    for_each_tap(sides, from, [&](Index offset, Wide<T> weight) {
      const T* const tap = plan.source + offset;
      SHAPESAFE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        sums[k] = std::fma(widen(tap[k * plan.member_source_stride]), weight, sums[k]);
      }
    });
    T* const out = plan.out + to;
    SHAPESAFE_UNROLL
    for (int k = 0; k < kCount; ++k) out[k * plan.member_out_stride] = narrow<T>(sums[k]);
  }

  template <typename W, typename Index, typename Visit>
  static SHAPESAFE_HD void for_each_tap(const Side<W, Index> (&sides)[3], Index from,
                                        const Visit& visit) {
    SHAPESAFE_NO_UNROLL
    for (Index i = 0; i < sides[2].count; ++i) {
      const W of_plane = sides[2].weight(i);
      SHAPESAFE_NO_UNROLL
      for (Index j = 0; j < sides[1].count; ++j) {
        const W of_line = of_plane * sides[1].weight(j);
        const Index line = from + i * sides[2].stride + j * sides[1].stride;
        SHAPESAFE_NO_UNROLL
        for (Index k = 0; k < sides[0].count; ++k) {
          visit(line + k * sides[0].stride, of_line * sides[0].weight(k));
        }
      }
    }
  }
};

}  // namespace shapesafe::resize
