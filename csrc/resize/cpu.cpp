// The resize kernel on the CPU. It cuts the output into tiles that fit the cache, and resizes a
// tile one axis at a time, through scratch memory in the wide type.
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>

#include "resize/avx2.h"
#include "resize/passes.h"
#include "runtime/parallel.h"

namespace shapesafe::resize {
namespace {

// The most that lies between two passes of a tile. Two such fit a 512 kB L2, with what streams by.
constexpr int64_t kTileBytes = 96 << 10;
// From this many, the lanes of a column are a run of their own.
constexpr int64_t kManyLanes = 8;
// A thinner tile would spend too much on the source rows that it shares with its neighbours.
constexpr int64_t kThinnest = 8;
// The columns' tables take up to 50 bytes for each.
constexpr int64_t kWidest = 1024;

// How the work is cut, and the order of a tile's passes.
struct Tiling {
  std::array<Axis, kTileRank> axes;
  std::vector<Axis> outer;
  std::vector<int> order;
  Extents tile;

  Tiling(const Plan& plan, int64_t most_elements, int threads) : outer(plan.batch) {
    axes = {Axis{1, 1, 0, 0}, plan.resized[0], plan.resized[1], plan.resized[2], plan.lanes};
    if (!outer.empty()) axes[kPlanes] = outer.back(), outer.pop_back();
    // The columns' pass costs most for each element, so it runs where there are fewest rows.
    for (const int axis : {kDepth, kHeight}) {
      if (axes[axis].size < axes[axis].source_size) order.push_back(axis);
    }
    order.push_back(kColumns);
    for (const int axis : {kHeight, kDepth}) {
      if (axes[axis].size > axes[axis].source_size) order.push_back(axis);
    }
    for (int axis = 0; axis < kTileRank; ++axis) tile[axis] = axes[axis].size;
    while (tile[kColumns] > kWidest) halve(kColumns, kWidest);
    while (scratch_needed() > most_elements && shrink()) continue;
    // Enough tiles that the threads' shares are even.
    while (threads > 1 && count() < 8 * threads && count_of(tile) > most_elements / 4 && shrink()) {
      continue;
    }
  }

  int64_t tiles_on(int axis) const { return ceil_div(axes[axis].size, tile[axis]); }

  int64_t count() const {
    int64_t count = 1;
    for (const Axis& axis : outer) count *= axis.size;
    for (int axis = 0; axis < kTileRank; ++axis) count *= tiles_on(axis);
    return count;
  }

 private:
  // About the most that any pass but the last writes, or that a lone pass reads.
  int64_t scratch_needed() const {
    Extents sizes = tile;
    for (const int axis : order) {
      const Axis& whole = axes[axis];
      sizes[axis] = std::min(tile[axis] * whole.source_size / whole.size + 2, whole.source_size);
    }
    int64_t most = order.size() == 1 ? std::max(count_of(sizes), count_of(tile)) : 0;
    for (size_t pass = 0; pass + 1 < order.size(); ++pass) {
      sizes[order[pass]] = tile[order[pass]];
      most = std::max(most, count_of(sizes));
    }
    return most;
  }

  bool halve(int axis, int64_t floor) {
    if (tile[axis] <= floor) return false;
    tile[axis] = ceil_div<int64_t>(tile[axis], 2);
    return true;
  }

  bool shrink() {
    const int thicker = tile[kDepth] >= tile[kHeight] ? kDepth : kHeight;
    const int64_t narrowest = axes[kLanes].size < kManyLanes ? 16 * kThinnest : kThinnest;
    return halve(kPlanes, 1) || halve(thicker, 2 * kThinnest) || halve(kColumns, 2 * narrowest) ||
           halve(thicker, kThinnest) || halve(kLanes, 8 * kManyLanes) || halve(thicker, 1) ||
           halve(kColumns, 2 * kThinnest);
  }
};

// One thread's tables and scratch memory.
template <typename Math, typename T>
class Worker {
 public:
  using W = Wide<T>;

  Worker(const Plan& plan, const Tiling& tiling, Neighbour neighbour)
      : plan_(plan), tiling_(tiling), neighbour_(neighbour) {}

  void run_tile(T* out, const T* source, int64_t number) {
    View<T> to{out, {}, {}};
    View<const T> from{source, {}, {}};
    const auto take = [&](int64_t count) { return std::exchange(number, number / count) % count; };
    const auto place = [&](int axis) {
      const Axis& whole = tiling_.axes[axis];
      const int64_t first = take(tiling_.tiles_on(axis)) * tiling_.tile[axis];
      const Range range{first, std::min(first + tiling_.tile[axis], whole.size)};
      if (whole.changes() && taps_[axis].cover(plan_, whole, range) && axis == kColumns &&
          few_lanes()) {
        rows_.prepare(taps_[axis], tiling_.axes[kLanes].size);
      }
      const Range reads = whole.changes() ? taps_[axis].reads() : range;
      to.data += first * whole.out_stride, from.data += reads.first * whole.source_stride;
      to.sizes[axis] = range.size(), to.strides[axis] = whole.out_stride;
      from.sizes[axis] = reads.size(), from.strides[axis] = whole.source_stride;
    };
    // Tiles go in memory order, unless the columns have tables that are costly to make again.
    place(kLanes);
    const bool has_first_lane = to.data == out;
    if (!few_lanes()) place(kColumns);
    for (const int axis : {kHeight, kDepth, kPlanes}) place(axis);
    for (auto axis = tiling_.outer.rbegin(); axis != tiling_.outer.rend(); ++axis) {
      const int64_t i = take(axis->size);
      to.data += i * axis->out_stride, from.data += i * axis->source_stride;
    }
    if (few_lanes()) place(kColumns);
    run_passes(to, from);
    if (neighbour_.data && has_first_lane) copy_neighbour(to, out);
  }

 private:
  // The two share cache lines, so a pass of its own would fetch much of the output a second time.
  void copy_neighbour(const View<T>& tile, const T* first) const {
    const int64_t lanes = neighbour_.lanes, period = plan_.lanes.size + lanes;
    const T* const data = static_cast<const T*>(neighbour_.data);
    View<const T> source{data + (tile.data - first) / period * lanes, tile.sizes, tile.strides};
    for (int64_t& stride : source.strides) stride = stride / period * lanes;
    const Walk pixels(tile, source, 0, kLanes);
    pixels.run(tile.data + neighbour_.offset, source.data,
               [&](T* to, const T* from) { memcpy(to, from, lanes * sizeof(T)); });
  }

  bool few_lanes() const { return tiling_.axes[kLanes].size < kManyLanes; }

  // Whether a pass finds its runs or rows dense in this view.
  template <typename Any>
  bool suits(const View<Any>& view) const {
    return view.dense_from() <= (few_lanes() ? kColumns : kLanes);
  }

  void run_passes(const View<T>& out, const View<const T>& source) {
    const std::vector<int>& order = tiling_.order;
    const bool direct_in =
        suits(source) && !(order[0] == kColumns && few_lanes() && rows_.needs_scratch());
    const bool direct_out = suits(out);
    if (order.size() == 1 && direct_in && direct_out) return pass(out, source, order[0]);
    size_t next = 0;
    View<W> now = scratch(source.sizes, direct_in ? order[0] : -1);
    direct_in ? pass(now, source, order[next++]) : copy(now, source);
    for (; next + direct_out < order.size(); ++next) {
      const View<W> after = scratch(now.sizes, order[next]);
      pass(after, View<const W>{now.data, now.sizes, now.strides}, order[next]);
      now = after;
    }
    const View<const W> last{now.data, now.sizes, now.strides};
    direct_out ? pass(out, last, order.back()) : copy(out, last);
  }

  // The other of the two buffers, for a tile of these sizes once `axis` has been resized.
  View<W> scratch(Extents sizes, int axis) {
    if (axis >= 0) sizes[axis] = taps_[axis].size();
    std::swap(buffers_[0], buffers_[1]);
    // A row may be read a little past its end.
    const int64_t needed = count_of(sizes) + taps_[kColumns].most() + 8;
    if (buffers_[0].size < needed) buffers_[0] = {std::unique_ptr<W[]>(new W[needed]), needed};
    return View<W>::dense(buffers_[0].data.get(), sizes);
  }

  template <typename Out, typename In>
  void pass(const View<Out>& out, const View<In>& in, int axis) {
    if (axis == kColumns && few_lanes()) return Math::enter([&] { resize_rows(out, in, rows_); });
    Math::enter([&] { blend_runs<Math>(out, in, axis, taps_[axis]); });
  }

  template <typename Out, typename In>
  void copy(const View<Out>& out, const View<In>& in) {
    Math::enter([&] { copy_tile<Math>(out, in); });
  }

  struct Buffer {
    std::unique_ptr<W[]> data;
    int64_t size = 0;
  };

  const Plan& plan_;
  const Tiling& tiling_;
  const Neighbour neighbour_;
  std::array<Taps<W>, kTileRank> taps_;
  typename Math::template Rows<W> rows_;
  Buffer buffers_[2];
};

template <typename Math, typename T>
void run_tiles(const Plan& plan, T* out, const T* source, Neighbour neighbour, int threads) {
  const Tiling tiling(plan, kTileBytes / sizeof(Wide<T>), threads);
  int64_t touched = plan.lanes.size * sizeof(Wide<T>);
  for (const Axis& axis : plan.batch) touched *= axis.size;
  for (const Axis& axis : plan.resized) touched *= std::max(axis.size, axis.source_size);
  std::atomic<bool> out_of_memory = false;
  parallel_for(tiling.count(), touched, threads, [&](int64_t first, int64_t last) {
    try {
      Worker<Math, T> worker(plan, tiling, neighbour);
      for (int64_t tile = first; tile < last; ++tile) worker.run_tile(out, source, tile);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace

void run_cpu(const Plan& plan, void* out, const void* source, Neighbour neighbour, int threads) {
  with_number(plan.number, [&](auto zero) {
    using T = decltype(zero);
    T* const to = static_cast<T*>(out);
    const T* const from = static_cast<const T*>(source);
#ifdef SHAPESAFE_X86
    if constexpr (!std::is_same_v<T, double>) {
      if (has_avx2()) return run_tiles<Avx2>(plan, to, from, neighbour, threads);
    }
#endif
    run_tiles<Portable>(plan, to, from, neighbour, threads);
  });
}

}  // namespace shapesafe::resize
