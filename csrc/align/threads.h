// What one CUDA thread of a copy or a sum does: it writes 16 bytes of the output.
//
// A block serves one source, so that its threads take the same path.
#pragma once

#include <limits>

#include "align/geometry.h"
#include "runtime/divisor.h"
#include "runtime/launch.h"

namespace shapesafe::align {

template <typename Index>
struct DeviceAxis : Axis<Index> {
  Index minus_size;  // Saves a negation for each element.
  Divisor<Index> by_size;
};

template <typename T, typename Index>
struct DeviceSource {
  const T* data;
  Mode mode;
  int32_t rank;
  bool has_chunks;  // Whether each aligned 16 bytes of its output come from an aligned 16.
  DeviceAxis<Index> axes[kMaxRank];  // The row first, then outwards.
};

// Where a source's `count` elements go: from `begin` on, in pieces with a gap after each.
template <typename Index>
struct Place {
  Index count, begin, gap;
  Divisor<Index> by_piece;
  bool has_chunks;  // Whether every piece starts on 16 bytes.

  SHAPESAFE_HD Index of(Index element) const {
    return begin + element + by_piece.divide(element) * gap;
  }
};

// An offset that stands for the constant. It stays negative when another offset is added to it.
template <typename Index>
constexpr Index kOutside = std::numeric_limits<Index>::min() / 2;

// Takes each element's index on one axis out of `rests`, and adds its part of the source offset.
template <typename Index, int kCount>
SHAPESAFE_HD void take_axis(const DeviceAxis<Index> axis, Mode mode, Index (&rests)[kCount],
                            Index (&offsets)[kCount]) {
  Index indices[kCount];
  SHAPESAFE_UNROLL
  for (int k = 0; k < kCount; ++k) {
    const Index above = axis.by_size.divide(rests[k]);
    indices[k] = rests[k] + above * axis.minus_size;
    rests[k] = above;
  }
  const auto map = [&](Mode known) {
    SHAPESAFE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      const Index j = source_index(axis, known, indices[k]);
      const bool is_outside = known == Mode::kConstant && j < 0;
      offsets[k] = is_outside ? kOutside<Index> : offsets[k] + j * axis.source_stride;
    }
  };
  // The mode is tested once for all the elements. A chain of tests would become a jump table.
  if (axis.unchanged()) {
    SHAPESAFE_UNROLL
    for (int k = 0; k < kCount; ++k) offsets[k] += indices[k] * axis.source_stride;
  } else if (mode <= Mode::kReplicate) {
    mode == Mode::kConstant ? map(Mode::kConstant) : map(Mode::kReplicate);
  } else {
    mode == Mode::kNearest ? map(Mode::kNearest) : map(Mode::kReflect);
  }
}

template <typename T, typename Index, int kCount>
SHAPESAFE_HD void take_axes(const DeviceSource<T, Index>& source, int first, Index (&rests)[kCount],
                            Index (&offsets)[kCount]) {
  SHAPESAFE_NO_UNROLL
  for (int a = first; a < source.rank; ++a) take_axis(source.axes[a], source.mode, rests, offsets);
}

// A thread's elements. They are neighbours where they make an aligned chunk of the output.
// Elsewhere they lie a block apart, so that a warp's single stores are neighbours.
template <typename T, typename Index>
struct Share {
  static constexpr int kSize = Chunk<T>::kSize;
  Index first, step;

  SHAPESAFE_HD Share(const Place<Index>& place, Index block, Index lane) {
    const Index start = block * (kBlockThreads * kSize);
    step = place.has_chunks ? 1 : kBlockThreads;
    first = start + (place.has_chunks ? lane * kSize : lane);
  }

  // An index past the source's end wraps round, so it is safe to read.
  SHAPESAFE_HD Chunk<T> read(const DeviceSource<T, Index>& source, T fill) const {
    Chunk<T> chunk;
    if (source.has_chunks && step == 1) {
      Index rest[1] = {first}, offset[1] = {};
      take_axes(source, 0, rest, offset);
      if (offset[0] >= 0) return load_chunk<T>(source.data + offset[0]);
      SHAPESAFE_UNROLL
      for (int k = 0; k < kSize; ++k) chunk.values[k] = fill;
      return chunk;
    }
    Index rests[kSize], offsets[kSize] = {};
    SHAPESAFE_UNROLL
    for (int k = 0; k < kSize; ++k) rests[k] = first + k * step;
    take_axis(source.axes[0], source.mode, rests, offsets);
    if (step == 1 && source.axes[0].size >= kSize - 1) {  // There are at most two rows to find.
      Index rows[2] = {rests[0], rests[kSize - 1]}, row_offsets[2] = {};
      take_axes(source, 1, rows, row_offsets);
      SHAPESAFE_UNROLL
      for (int k = 0; k < kSize; ++k) {
        offsets[k] += rests[k] == rests[0] ? row_offsets[0] : row_offsets[1];
      }
    } else {
      take_axes(source, 1, rests, offsets);
    }
    const T* const data = source.data;
    SHAPESAFE_UNROLL
    for (int k = 0; k < kSize; ++k) chunk.values[k] = offsets[k] < 0 ? fill : data[offsets[k]];
    return chunk;
  }

  SHAPESAFE_HD void write(T* out, const Place<Index>& place, const Chunk<T>& chunk) const {
    if (step == 1 && first + kSize <= place.count) return store_chunk(out + place.of(first), chunk);
    SHAPESAFE_UNROLL
    for (int k = 0; k < kSize; ++k) {
      if (first + k * step < place.count) out[place.of(first + k * step)] = chunk.values[k];
    }
  }
};

template <typename T, typename Index>
struct CopyPlan {
  // As many as fit in a launch's 4 KB of arguments with 64-bit indices.
  static constexpr int kSources = 8;

  T* out;
  T fill;
  int32_t end_blocks[kSources];  // One past each source's last block.
  Place<Index> places[kSources];
  DeviceSource<T, Index> sources[kSources];
};

struct Copy {
  template <typename T, typename Index>
  static SHAPESAFE_HD void run(const CopyPlan<T, Index>& plan, uint64_t thread) {
    const auto block = static_cast<int32_t>(thread / kBlockThreads);
    int32_t s = 0, first_block = 0;
    SHAPESAFE_NO_UNROLL
    while (block >= plan.end_blocks[s]) first_block = plan.end_blocks[s++];
    const Share<T, Index> share(plan.places[s], block - first_block, thread % kBlockThreads);
    share.write(plan.out, plan.places[s], share.read(plan.sources[s], plan.fill));
  }
};

template <typename T, typename Index>
struct AddPlan {
  T* out;
  T fill;
  Place<Index> place;
  DeviceSource<T, Index> a, b;
};

struct Add {
  template <typename T, typename Index>
  static SHAPESAFE_HD void run(const AddPlan<T, Index>& plan, uint64_t thread) {
    const Share<T, Index> share(plan.place, thread / kBlockThreads, thread % kBlockThreads);
    Chunk<T> sum = share.read(plan.a, plan.fill);
    const Chunk<T> other = share.read(plan.b, plan.fill);
    SHAPESAFE_UNROLL
    for (int k = 0; k < Chunk<T>::kSize; ++k) {
      sum.values[k] = narrow<T>(widen(sum.values[k]) + widen(other.values[k]));
    }
    share.write(plan.out, plan.place, sum);
  }
};

}  // namespace shapesafe::align
