// One pass over a tile: it resizes one axis, or only copies.
#pragma once

#include <numeric>

#include "resize/taps.h"

namespace shapesafe::resize {

// A tile's axes, outermost first. The middle three may change.
enum TileAxis { kPlanes, kDepth, kHeight, kColumns, kLanes, kTileRank };

using Extents = std::array<int64_t, kTileRank>;

inline int64_t count_of(const Extents& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

template <typename T>
struct View {
  T* data;
  Extents sizes, strides;

  static View dense(T* data, const Extents& sizes) {
    View view{data, sizes, {}};
    for (int64_t axis = kTileRank, step = 1; axis-- > 0; step *= sizes[axis]) {
      view.strides[axis] = step;
    }
    return view;
  }

  // The outermost axis from which the elements are one run of memory; kTileRank if none is.
  int dense_from() const {
    int axis = kTileRank;
    for (int64_t run = 1; axis > 0 && (sizes[axis - 1] == 1 || strides[axis - 1] == run);) {
      run *= sizes[--axis];
    }
    return axis;
  }
};

// Walks the output and the input together, over axes [first, end) of both.
class Walk {
 public:
  template <typename Out, typename In>
  Walk(const View<Out>& out, const View<In>& in, int first, int end) {
    for (int axis = end; axis-- > first;) {
      if (out.sizes[axis] > 1)
        loops_[rank_++] = {out.sizes[axis], out.strides[axis], in.strides[axis]};
    }
  }

  template <typename Out, typename In, typename Work>
  SHAPESAFE_HD void run(Out* out, In* in, const Work& work) const {
    const Loop inner = loops_[0];
    for (Extents index{};;) {
      for (int64_t i = 0; i < inner.size; ++i) work(out + i * inner.out, in + i * inner.in);
      int loop = 1;
      for (; loop < rank_ && ++index[loop] == loops_[loop].size; index[loop++] = 0) {
        out -= (loops_[loop].size - 1) * loops_[loop].out;
        in -= (loops_[loop].size - 1) * loops_[loop].in;
      }
      if (loop >= rank_) return;
      out += loops_[loop].out, in += loops_[loop].in;
    }
  }

  bool is_single() const { return rank_ == 0; }
  int64_t first_step() const { return loops_[0].out; }

 private:
  struct Loop {
    int64_t size = 1, out = 0, in = 0;
  };
  std::array<Loop, kTileRank> loops_{};  // Innermost first.
  int rank_ = 0;
};

// The length of the run that axes from `first` inwards make.
inline int64_t run_from(const Extents& sizes, int first) {
  return std::accumulate(sizes.begin() + first, sizes.end(), int64_t{1}, std::multiplies<>());
}

template <typename Math, typename Out, typename In>
void copy_tile(const View<Out>& out, const View<In>& in) {
  const int dense = std::max(out.dense_from(), in.dense_from());
  const int64_t run = run_from(out.sizes, dense);
  Walk(out, in, 0, dense).run(out.data, in.data, [&](Out* to, In* from) {
    Math::convert(to, from, run);
  });
}

constexpr int64_t kAheadBytes = 2048;

// Resizes an axis that has long runs inside it, by blending them.
template <typename Math, typename Out, typename In, typename W>
void blend_runs(const View<Out>& out, const View<In>& in, int axis, const Taps<W>& taps) {
  const int dense = std::max({out.dense_from(), in.dense_from(), axis + 1});
  const int64_t run = run_from(out.sizes, dense), count = taps.size();
  const int64_t out_stride = out.strides[axis], stride = in.strides[axis];
  const Walk inside(out, in, axis + 1, dense);
  // Where runs have gaps between them, as in channels-last, the hardware cannot tell what is next.
  const int64_t next = inside.is_single() ? out_stride : inside.first_step();
  const int64_t ahead = next * ceil_div<int64_t>(kAheadBytes, run * sizeof(Out));
  Walk(out, in, 0, axis).run(out.data, in.data, [&](Out* outer_to, In* outer_from) {
    for (int64_t i = 0; i < count; ++i) {
      const auto entry = taps[i];
      const auto blend = [&](Out* to, In* from) {
        Math::blend(to, from, stride, taps.weights_of(entry), entry.count, run, ahead);
      };
      Out* const to = outer_to + i * out_stride;
      In* const from = outer_from + entry.first * stride;
      inside.is_single() ? blend(to, from) : inside.run(to, from, blend);
    }
  });
}

// Resizes the columns of rows that are dense in both.
template <typename Out, typename In, typename Rows>
void resize_rows(const View<Out>& out, const View<In>& in, const Rows& rows) {
  Walk(out, in, 0, kColumns).run(out.data, in.data, [&](Out* to, In* from) { rows.run(to, from); });
}

}  // namespace shapesafe::resize
