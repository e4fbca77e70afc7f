// Takes a range of one source to the output, through its index maps.
#include "align/job.h"
#include "align/programs_avx2.h"

namespace shapesafe::align {
namespace {

template <typename Store, typename T>
void copy_rows(const Job<Store>& job, T* out, const T* in, Range planes, Range rows) {
#ifdef SHAPESAFE_X86
  using Kind = RowProgram::Kind;
  const Kind kind = has_avx2() ? job.program.kind : Kind::kElements;
  if (kind == Kind::kHalves4) return run_rows<Kind::kHalves4>(job, out, in, planes, rows);
  if (kind == Kind::kHalves8) return run_rows<Kind::kHalves8>(job, out, in, planes, rows);
  if (kind == Kind::kHalves16) return run_rows<Kind::kHalves16>(job, out, in, planes, rows);
  if (kind == Kind::kRun) return run_rows<Kind::kRun>(job, out, in, planes, rows);
  if (kind == Kind::kDoubled) return run_rows<Kind::kDoubled>(job, out, in, planes, rows);
  if (kind == Kind::kMixed) return run_rows<Kind::kMixed>(job, out, in, planes, rows);
#endif
  const Range whole{0, job.source.axes.back().size};
  job.copy_planes(out, in, planes, rows,
                  [&](T* to, const T* from) { job.copy_elements(to, from, whole); });
}

// Those of the whole blocks under `level` that no tile program has written.
template <typename Store, typename T>
Range after_tiles([[maybe_unused]] const Job<Store>& job, [[maybe_unused]] size_t level,
                  [[maybe_unused]] T* out, [[maybe_unused]] const T* in, Range blocks) {
#ifdef SHAPESAFE_X86
  if (level == job.tile.level && !job.tile.shuffles.empty() && has_avx2()) {
    return run_tiles(job, out, in, blocks);
  }
#endif
  return blocks;
}

// Cuts a range of elements into blocks of `size`: runs of whole blocks, and parts of one.
template <typename Whole, typename Part>
void cut(Range range, int64_t size, const Whole& whole, const Part& part) {
  const Range blocks{ceil_div(range.first, size), range.last / size};
  const int64_t head = range.first % size, tail = range.last % size;
  if (blocks.first > blocks.last) return part(blocks.last, Range{head, tail});
  if (head) part(blocks.first - 1, Range{head, size});
  if (blocks.first < blocks.last) whole(blocks);
  if (tail) part(blocks.last, Range{0, tail});
}

// Copies `range` of the `count` elements that lie under axis `level`.
template <typename Store, typename T>
void walk(const Job<Store>& job, size_t level, int64_t count, T* out, const T* in, Range range) {
  const auto& axes = job.source.axes;
  const auto& strides = job.source.out_strides;
  const int64_t inner = count / axes[level].size;
  if (level + 3 < axes.size()) {
    const auto descend = [&](int64_t i, Range part) {
      const T* from = step_into(in, axes[level], job.mode, i);
      walk(job, level + 1, inner, out + i * strides[level], from, part);
    };
    const auto descend_all = [&](Range whole) {
      whole = after_tiles(job, level, out, in, whole);
      for (int64_t i = whole.first; i < whole.last; ++i) descend(i, {0, inner});
    };
    return cut(range, inner, descend_all, descend);
  }
  const auto whole_planes = [&](Range planes) {
    copy_rows(job, out, in, after_tiles(job, level, out, in, planes), {0, axes[level + 1].size});
  };
  cut(range, inner, whole_planes, [&](int64_t p, Range of_plane) {
    const auto whole_rows = [&](Range rows) { copy_rows(job, out, in, {p, p + 1}, rows); };
    cut(of_plane, axes.back().size, whole_rows, [&](int64_t r, Range of_row) {
      const T* plane = step_into(in, axes[level], job.mode, p);
      job.copy_elements(out + p * strides[level] + r * strides[level + 1],
                        step_into(plane, axes[level + 1], job.mode, r), of_row);
    });
  });
}

template <typename Store>
void take_range(const CpuPlan& plan, size_t index, Store store, void* out, const void* input,
                Range range) {
  using T = typename Store::Element;
  const Source& source = plan.sources[index];
  const T* in = static_cast<const T*>(input);
  const Job<Store> job{store,
                       source,
                       plan.rows[index],
                       plan.tiles[index],
                       plan.mode,
                       fill_value<T>(plan),
                       in + source.extent};
  const int64_t count = plan.total / plan.period * source.length;
  walk(job, 0, count, static_cast<T*>(out) + source.begin, in, range);
}

}  // namespace

void copy_range(const CpuPlan& plan, size_t index, void* out, const void* input, int64_t first,
                int64_t last) {
  with_width(plan.width, [&](auto zero) {
    take_range(plan, index, Overwrite<decltype(zero)>{}, out, input, {first, last});
  });
}

void add_range(const CpuPlan& plan, size_t index, void* out, const void* input, const void* other,
               int64_t first, int64_t last) {
  const uintptr_t distance = reinterpret_cast<uintptr_t>(other) - reinterpret_cast<uintptr_t>(out);
  with_number(plan.number, [&](auto zero) {
    take_range(plan, index, AddOther<decltype(zero)>{distance}, out, input, {first, last});
  });
}

}  // namespace shapesafe::align
