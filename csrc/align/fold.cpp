// The gradient of a replicate or nearest map. Each output gathers and sums its own copies, so
// there are no atomics, and it is rounded once.
#include <algorithm>
#include <atomic>

#include "align/arithmetic.h"
#include "align/cpu.h"
#include "runtime/parallel.h"

namespace shapesafe::align {
namespace {

// `count` neighbouring outputs of a row, each the sum of `copies` neighbouring inputs.
struct Run {
  int64_t to, from, count, copies;
};

class Fold {
 public:
  explicit Fold(const Plan& plan) : axes_(plan.sources[0].axes), starts_(axes_.size()) {
    for (size_t a = 0; a < axes_.size(); ++a) {
      for (int64_t i = 0; !axes_[a].unchanged() && i <= axes_[a].size; ++i) {
        starts_[a].push_back(fold_start(axes_[a], plan.mode, i));
      }
    }
    const size_t row = axes_.size() - 1;
    if (axes_[row].unchanged()) runs_.push_back({0, 0, axes_[row].size, 1});
    for (int64_t i = 0; !axes_[row].unchanged() && i < axes_[row].size; ++i) {
      const int64_t copies = start(row, i + 1) - start(row, i);
      if (runs_.empty() || runs_.back().copies != copies) {
        runs_.push_back({i, start(row, i), 0, copies});
      }
      ++runs_.back().count;
    }
  }

  // `sums` has room for one input row.
  template <typename Math, typename T>
  void fold_rows(T* out, const T* in, int64_t first, int64_t last, Wide<T>* sums) const {
    const size_t height = axes_.size() - 2;
    const Axis<int64_t> row = axes_.back(), column = axes_[height];
    std::vector<int64_t> planes;
    int64_t plane = first / column.size, r = first % column.size;
    std::array<int64_t, kMaxRank> index{};
    for (size_t a = height; a-- > 0; plane /= axes_[a].size) index[a] = plane % axes_[a].size;
    find_planes(index, planes);
    for (T* to = out + first * row.size; first < last; ++first, to += row.size) {
      const int64_t top = start(height, r), rows = start(height, r + 1) - top;
      const T* const from = in + top * column.source_stride;
      if (rows == 0 || planes.empty()) {
        std::fill_n(to, row.size, T{});
      } else if (rows == 1 && planes.size() == 1 && row.source_stride == 1) {
        fold_columns<Math>(to, from + planes[0]);
      } else if (rows == 2 && planes.size() == 1 && row.source_stride == 1) {
        Math::add(sums, from + planes[0], from + planes[0] + column.source_stride, row.source_size);
        fold_columns<Math>(to, sums);
      } else {
        std::fill_n(sums, row.source_size, Wide<T>{});
        for (const int64_t offset : planes) {
          for (int64_t k = 0; k < rows; ++k) {
            accumulate<Math>(sums, from + offset + k * column.source_stride);
          }
        }
        fold_columns<Math>(to, sums);
      }
      if (++r == column.size && first + 1 < last) {
        r = 0;
        for (size_t a = height; a-- > 0 && ++index[a] == axes_[a].size;) index[a] = 0;
        find_planes(index, planes);
      }
    }
  }

 private:
  int64_t start(size_t axis, int64_t i) const {
    return starts_[axis].empty() ? i : starts_[axis][i];
  }

  // The offsets of the input planes that add up to the output plane at `index`.
  void find_planes(const std::array<int64_t, kMaxRank>& index, std::vector<int64_t>& planes) const {
    planes.resize(1);
    planes[0] = 0;
    for (size_t a = 0; a + 2 < axes_.size(); ++a) {
      const int64_t first = start(a, index[a]), last = start(a, index[a] + 1);
      if (first == last) return planes.clear();
      for (size_t p = 0, known = planes.size(); p < known; ++p) {
        for (int64_t j = first + 1; j < last; ++j) {
          planes.push_back(planes[p] + j * axes_[a].source_stride);
        }
        planes[p] += first * axes_[a].source_stride;
      }
    }
  }

  template <typename Math, typename T>
  void accumulate(Wide<T>* sums, const T* from) const {
    const Axis<int64_t>& row = axes_.back();
    if (row.source_stride == 1) return Math::add(sums, sums, from, row.source_size);
    for (int64_t i = 0; i < row.source_size; ++i)
      sums[i] += Math::load(from[i * row.source_stride]);
  }

  template <typename Math, typename T, typename In>
  void fold_columns(T* out, const In* in) const {
    for (const Run run : runs_) {
      T* const to = out + run.to;
      const In* from = in + run.from;
      if (run.copies == 1) {
        if constexpr (std::is_same_v<T, In>) {
          memcpy(to, from, run.count * sizeof(T));
        } else {
          Math::convert(to, from, run.count);
        }
      } else if (run.copies == 2) {
        Math::add_pairs(to, from, run.count);
      } else {
        for (int64_t i = 0; i < run.count; ++i) {
          Wide<T> sum = 0;
          for (int64_t k = 0; k < run.copies; ++k) sum += Math::load(*from++);
          to[i] = Math::template round<T>(sum);
        }
      }
    }
  }

  const std::vector<Axis<int64_t>>& axes_;
  std::vector<std::vector<int64_t>> starts_;  // Empty for an unchanged axis.
  std::vector<Run> runs_;
};

}  // namespace

void fold(const Plan& plan, void* out, const void* input, int threads) {
  const Fold fold(plan);
  const Axis<int64_t>& row = plan.sources[0].axes.back();
  with_number(plan.number, [&](auto zero) {
    using T = decltype(zero);
    std::atomic<bool> out_of_memory = false;
    parallel_for(plan.total / row.size, 2 * plan.total * plan.width, threads,
                 [&](int64_t first, int64_t last) {
                   try {
                     std::vector<Wide<T>> sums(row.source_size);
                     with_arithmetic<T>([&](auto math) {
                       fold.fold_rows<decltype(math)>(static_cast<T*>(out),
                                                      static_cast<const T*>(input), first, last,
                                                      sums.data());
                     });
                   } catch (const std::bad_alloc&) {
                     out_of_memory = true;
                   }
                 });
    if (out_of_memory) throw std::bad_alloc();
  });
}

}  // namespace shapesafe::align
