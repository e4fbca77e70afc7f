// One source of one call, and the loops over its rows that serve any processor and any strides.
#pragma once

#include <algorithm>

#include "align/cpu.h"
#include "align/stores.h"

namespace shapesafe::align {

struct Range {
  int64_t first, last;
};

// The output indices whose source index is a plain shift.
inline Range interior(const Axis<int64_t>& axis, Mode mode, Range range) {
  if (mode == Mode::kNearest && !axis.unchanged()) return {range.last, range.last};
  return {std::clamp(axis.shift, range.first, range.last),
          std::clamp(axis.shift + axis.source_size, range.first, range.last)};
}

// A null input stands for the constant, on this axis and on all those inside it.
template <typename T>
SHAPESAFE_HD const T* step_into(const T* in, const Axis<int64_t>& axis, Mode mode, int64_t i) {
  const int64_t j = source_index(axis, mode, i);
  return in == nullptr || j < 0 ? nullptr : in + j * axis.source_stride;
}

template <typename Store>
struct Job {
  using T = typename Store::Element;

  Store store;
  const Source& source;
  const RowProgram& program;
  const TileProgram& tile;
  Mode mode;
  T fill;
  const T* input_end;

  // Any part of any row.
  SHAPESAFE_NOINLINE void copy_elements(T* out, const T* in, Range range) const {
    gather(out, in, range);
    store.finish(out + range.first, range.last - range.first);
  }

  void gather(T* out, const T* in, Range range) const {
    if (in == nullptr) return void(std::fill(out + range.first, out + range.last, fill));
    const Axis<int64_t> row = source.axes.back();
    const int64_t stride = row.source_stride;
    if (mode == Mode::kNearest && !row.unchanged()) {
      for (int64_t i = range.first; i < range.last; ++i) {
        out[i] = in[nearest_index(i, row.scale, row.source_size) * stride];
      }
      return;
    }
    const Range inner = interior(row, mode, range);
    if (stride != 1) {
      for (int64_t i = inner.first; i < inner.last; ++i) out[i] = in[(i - row.shift) * stride];
    } else if (inner.first < inner.last) {
      memcpy(out + inner.first, in + inner.first - row.shift,
             (inner.last - inner.first) * sizeof(T));
    }
    for (const Range edge : {Range{range.first, inner.first}, Range{inner.last, range.last}}) {
      for (int64_t i = edge.first; i < edge.last; ++i) {
        const T* element = step_into(in, row, mode, i);
        out[i] = element ? *element : fill;
      }
    }
  }

  // Whole rows `rows` of each of the planes `planes`. `copy_row` gets no null input.
  template <typename CopyRow>
  SHAPESAFE_HD void copy_planes(T* out, const T* in, Range planes, Range rows,
                                const CopyRow& copy_row) const {
    // Copies, since a store of bytes might change anything that is behind a pointer.
    const size_t rank = source.axes.size();
    const Axis<int64_t> depth = source.axes[rank - 3], height = source.axes[rank - 2];
    const int64_t plane_stride = source.out_strides[rank - 3];
    const int64_t row_stride = source.out_strides[rank - 2];
    const Axis<int64_t> row = source.axes.back();
    const Mode map = mode;
    const Range inner = interior(height, map, rows);
    const bool one_run = row.unchanged() && row.source_stride == 1 && row_stride == row.size &&
                         height.source_stride == row.size;
    for (int64_t p = planes.first; p < planes.last; ++p) {
      T* const plane_out = out + p * plane_stride;
      const T* const plane_in = step_into(in, depth, map, p);
      int64_t r = rows.first;
      if (map == Mode::kNearest && !height.unchanged()) {
        for (T* to = plane_out + r * row_stride; r < rows.last; ++r, to += row_stride) {
          copy_row(to, plane_in + nearest_index(r, height.scale, height.source_size) *
                                      height.source_stride);
        }
      }
      while (r < rows.last) {
        T* to = plane_out + r * row_stride;
        const T* from = step_into(plane_in, height, map, r);
        const int64_t count = from && r == inner.first ? larger<int64_t>(inner.last - r, 1) : 1;
        r += count;
        if (from == nullptr) {
          // Not `copy_elements`: on a Zen 3, a call from AVX2 code to SSE code takes 100 ns.
          std::fill_n(to, row.size, T{fill});
          store.finish(to, row.size);
        } else if (one_run && count > 1) {
          store.run(to, from, count * row.size);
        } else {
          for (int64_t k = 0; k < count; ++k, to += row_stride, from += height.source_stride) {
            copy_row(to, from);
          }
        }
      }
    }
  }
};

}  // namespace shapesafe::align
