// What one CUDA thread of the align kernel does: it writes one aligned 16-byte chunk of the output.
#pragma once

#include "align/geometry.h"
#include "runtime/divisor.h"
#include "runtime/launch.h"

namespace shapesafe::align {

template <typename T, typename Index>
struct DeviceSource {
  const T* data;
  Index begin, length;
  int32_t rank;
  Axis<Index> axes[kMaxRank];  // The row first, then outwards.
  Divisor<Index> sizes[kMaxRank];
};

template <typename T, typename Index, int kSources>
struct DevicePlan {
  T* out;
  T fill;
  Mode mode;
  int32_t source_count;
  Index period;
  Divisor<Index> by_period;
  // This launch writes [begin, begin + length) of each period, or with one piece, all there is.
  Index begin, length, threads, piece_chunks;
  Divisor<Index> by_piece_chunks;
  DeviceSource<T, Index> sources[kSources];
};

// Where an output element comes from.
template <typename T, typename Index>
struct Cursor {
  const T* row;  // Null for a row of the constant.
  Index column;
  Axis<Index> axis;
};

template <Mode kMode, typename T, typename Index>
SHAPESAFE_HD Cursor<T, Index> locate(const DeviceSource<T, Index>& source, Index element) {
  Index rest = source.sizes[0].divide(element), offset = 0;
  const Index column = element - rest * source.axes[0].size;
  bool inside = true;
  SHAPESAFE_NO_UNROLL
  for (int a = 1; a < source.rank; ++a) {
    const Index above = source.sizes[a].divide(rest);
    const Index j = source_index(source.axes[a], kMode, rest - above * source.axes[a].size);
    if (kMode == Mode::kConstant) inside &= j >= 0;
    offset += j * source.axes[a].source_stride;
    rest = above;
  }
  return {inside ? source.data + offset : nullptr, column, source.axes[0]};
}

template <Mode kMode, typename T, typename Index>
SHAPESAFE_HD T read(const Cursor<T, Index>& at, Index step, T fill) {
  const Index j = source_index(at.axis, kMode, at.column + step);
  if (kMode == Mode::kConstant && (j < 0 || at.row == nullptr)) return fill;
  return at.row[j * at.axis.source_stride];
}

// Reads a chunk that spans at most two rows, and says whether this one does. Both rows are found
// up front: finding the second on the way would make each lane of a warp wait for all the others.
template <Mode kMode, typename T, typename Index, typename Find>
SHAPESAFE_HD bool gather(Chunk<T>& chunk, Index first, T fill, const Find& find) {
  constexpr int kSize = Chunk<T>::kSize;
  const Cursor<T, Index> head = find(first);
  const Index left = head.axis.size - head.column, j = head.column - head.axis.shift;
  Cursor<T, Index> tail = head;
  if (left < kSize) {
    tail = find(first + left);
    if (left + tail.axis.size < kSize) return false;
    tail.column = -left;
  } else if (head.row != nullptr && head.axis.source_stride == 1 && j >= 0 &&
             j + kSize <= head.axis.source_size &&
             (kMode != Mode::kNearest || head.axis.unchanged()) &&
             reinterpret_cast<uintptr_t>(head.row + j) % kChunkBytes == 0) {
    chunk = load_chunk<T>(head.row + j);
    return true;
  }
  SHAPESAFE_UNROLL
  for (int k = 0; k < kSize; ++k) {
    const Cursor<T, Index> at = k < left ? Cursor<T, Index>(head) : Cursor<T, Index>(tail);
    chunk.values[k] = read<kMode>(at, static_cast<Index>(k), fill);
  }
  return true;
}

// Gives `Op::write` the thread's elements [first, last), with the mode made a constant.
template <typename Op>
struct ChunkBody {
  template <typename T, typename Index, int kSources>
  static SHAPESAFE_HD void run(const DevicePlan<T, Index, kSources>& plan, int64_t thread) {
    if (thread >= plan.threads) return;
    constexpr Index kSize = Chunk<T>::kSize;
    const Index piece = plan.by_piece_chunks.divide(static_cast<Index>(thread));
    const Index start = piece * plan.period + plan.begin;
    const Index chunk = static_cast<Index>(thread) - piece * plan.piece_chunks;
    const Index base = (start & -kSize) + chunk * kSize;
    const Index first = larger(base, start), last = smaller(base + kSize, start + plan.length);
    if (plan.mode == Mode::kConstant) return Op::template write<Mode::kConstant>(plan, first, last);
    if (plan.mode == Mode::kNearest) return Op::template write<Mode::kNearest>(plan, first, last);
    if (plan.mode == Mode::kReflect) return Op::template write<Mode::kReflect>(plan, first, last);
    Op::template write<Mode::kReplicate>(plan, first, last);
  }
};

struct Copy {
  template <Mode kMode, typename T, typename Index, int kSources>
  static SHAPESAFE_HD void write(const DevicePlan<T, Index, kSources>& plan, Index first,
                                 Index last) {
    const auto find = [&](Index element) {
      const Index outer = plan.by_period.divide(element), place = element - outer * plan.period;
      int s = 0;
      while (s + 1 < plan.source_count && place >= plan.sources[s + 1].begin) ++s;
      const DeviceSource<T, Index>& source = plan.sources[s];
      return locate<kMode>(source, outer * source.length + place - source.begin);
    };
    Chunk<T> chunk;
    if (last - first == Chunk<T>::kSize && gather<kMode>(chunk, first, plan.fill, find)) {
      return store_chunk(plan.out + first, chunk);
    }
    SHAPESAFE_NO_UNROLL
    for (Index i = first; i < last; ++i) plan.out[i] = read<kMode>(find(i), Index{0}, plan.fill);
  }
};

struct Add {
  template <Mode kMode, typename T, typename Index>
  static SHAPESAFE_HD void write(const DevicePlan<T, Index, 2>& plan, Index first, Index last) {
    const auto find_a = [&](Index element) { return locate<kMode>(plan.sources[0], element); };
    const auto find_b = [&](Index element) { return locate<kMode>(plan.sources[1], element); };
    Chunk<T> a, b;
    if (last - first == Chunk<T>::kSize && gather<kMode>(a, first, plan.fill, find_a) &&
        gather<kMode>(b, first, plan.fill, find_b)) {
      SHAPESAFE_UNROLL
      for (int k = 0; k < Chunk<T>::kSize; ++k) {
        a.values[k] = narrow<T>(widen(a.values[k]) + widen(b.values[k]));
      }
      return store_chunk(plan.out + first, a);
    }
    SHAPESAFE_NO_UNROLL
    for (Index i = first; i < last; ++i) {
      plan.out[i] = narrow<T>(widen(read<kMode>(find_a(i), Index{0}, plan.fill)) +
                              widen(read<kMode>(find_b(i), Index{0}, plan.fill)));
    }
  }
};

// One output element a thread: a fold reads more than it writes, and neighbours read neighbours.
struct FoldBody {
  template <typename T, typename Index>
  static SHAPESAFE_HD void run(const DevicePlan<T, Index, 1>& plan, int64_t thread) {
    if (thread >= plan.threads) return;
    const DeviceSource<T, Index>& source = plan.sources[0];
    // The plan has at most three axes that change. The others only move the origin.
    Index counts[3] = {1, 1, 1}, strides[3] = {0, 0, 0};
    Index rest = static_cast<Index>(thread), origin = 0;
    SHAPESAFE_NO_UNROLL
    for (int a = 0; a < source.rank; ++a) {
      const Axis<Index>& axis = source.axes[a];
      const Index above = source.sizes[a].divide(rest);
      Index start = rest - above * axis.size;
      rest = above;
      if (!axis.unchanged()) {
        const Index end = fold_start(axis, plan.mode, start + 1);
        start = fold_start(axis, plan.mode, start);
        counts[2] = counts[1], counts[1] = counts[0], counts[0] = end - start;
        strides[2] = strides[1], strides[1] = strides[0], strides[0] = axis.source_stride;
      }
      origin += start * axis.source_stride;
    }
    Wide<T> sum = 0;
    SHAPESAFE_NO_UNROLL
    for (Index i = 0; i < counts[2]; ++i) {
      SHAPESAFE_NO_UNROLL
      for (Index j = 0; j < counts[1]; ++j) {
        const T* line = source.data + origin + i * strides[2] + j * strides[1];
        SHAPESAFE_NO_UNROLL
        for (Index k = 0; k < counts[0]; ++k) sum += widen(line[k * strides[0]]);
      }
    }
    plan.out[thread] = narrow<T>(sum);
  }
};

}  // namespace shapesafe::align
