// Takes a range of one source to the output, through its index maps.
#include <algorithm>

#include "align/cpu.h"
#include "align/stores.h"

namespace shapesafe::align {
namespace {

using Kind = RowProgram::Kind;

struct Range {
  int64_t first, last;
};

// The output indices whose source index is a plain shift.
Range interior(const Axis<int64_t>& axis, Mode mode, Range range) {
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
      while (r < rows.last) {
        T* to = plane_out + r * row_stride;
        const T* from = step_into(plane_in, height, map, r);
        const int64_t count = from && r == inner.first ? larger<int64_t>(inner.last - r, 1) : 1;
        r += count;
        if (from == nullptr) {
          copy_elements(to, nullptr, {0, row.size});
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

#ifdef SHAPESAFE_X86
SHAPESAFE_AVX2 inline __m128i load16(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

// At least 16 bytes. The two ends overlap the aligned stores between them, so there is no tail.
template <typename Store, typename T = typename Store::Element>
SHAPESAFE_AVX2 inline void copy_run(const Store store, char* to, const char* from, int64_t bytes) {
  // From here up, a call to memcpy costs nothing that shows.
  constexpr int64_t kLongRun = 4096;
  if (bytes >= kLongRun) {
    return store.run(reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from), bytes / sizeof(T));
  }
  store.store(to, load16(from));
  if (bytes > 32) {
    int64_t at = 16 - reinterpret_cast<uintptr_t>(to) % 16;
    for (; at + 64 <= bytes; at += 64) {
      // The hardware loses its stream between channels-last rows: 1.6 times clone, and 1.25 with.
      __builtin_prefetch(to + at + 2048, 1);
      __builtin_prefetch(from + at + 1024);
      for (int i = 0; i < 64; i += 16) store.store(to + at + i, load16(from + at + i));
    }
    // Clamped, not skipped: how many are left changes with each row's address, and would
    // mispredict.
    const int64_t last = bytes - 16 - (reinterpret_cast<uintptr_t>(to) + bytes) % 16;
    for (int i = 0; i < 48; i += 16) {
      const int64_t place = smaller(at + i, last);
      store.store(to + place, load16(from + place));
    }
  }
  store.store(to + bytes - 16, load16(from + bytes - 16));
}

SHAPESAFE_AVX2 inline __m128i apply(const Shuffle& shuffle, const char* from) {
  return _mm_or_si128(_mm_shuffle_epi8(load16(from + shuffle.from), load16(shuffle.order)),
                      load16(shuffle.constant));
}

// Writes some of the first of `tiles`, and returns the rest. The last is always left: a tile's
// program writes into the next tile.
template <typename Store, typename T>
SHAPESAFE_AVX2_ENTRY Range run_tiles(const Job<Store>& job, T* out, const T* in, Range tiles) {
  const Axis<int64_t> axis = job.source.axes[job.tile.level];
  const int64_t size = job.source.out_strides[job.tile.level];
  const uintptr_t last_load = reinterpret_cast<uintptr_t>(job.input_end) - job.tile.reach;
  const Shuffle *const first = job.tile.shuffles.data(), *const last =
                                                             first + job.tile.shuffles.size();
  const Mode mode = job.mode;
  const Store store = job.store;
  for (; tiles.first + 1 < tiles.last; ++tiles.first) {
    const auto* from = reinterpret_cast<const char*>(step_into(in, axis, mode, tiles.first));
    if (from == nullptr || reinterpret_cast<uintptr_t>(from) > last_load) break;
    char* const to = reinterpret_cast<char*>(out + tiles.first * size);
    for (const Shuffle* s = first; s != last; ++s) store.store(to + s->to, apply(*s, from));
  }
  return tiles;
}

template <typename Store, Kind kKind>
class ProgrammedRow {
  using T = typename Store::Element;

 public:
  SHAPESAFE_AVX2 explicit ProgrammedRow(const Job<Store>& job)
      : job_(job),
        store_(job.store),
        size_(job.source.axes.back().size),
        run_from_(job.program.run_from),
        run_to_(job.program.run_to),
        run_bytes_(job.program.run_bytes),
        first_(job.program.shuffles.data()),
        phases_(job.program.phases.data()),
        last_load_(reinterpret_cast<uintptr_t>(job.input_end) - 16) {}

  SHAPESAFE_AVX2 void operator()(T* out, const T* in) const {
    char* const to = reinterpret_cast<char*>(out);
    const char* const from = reinterpret_cast<const char*>(in);
    // A row under 16 bytes is read together with what follows it, which the last rows lack.
    if (kKind != Kind::kRun && reinterpret_cast<uintptr_t>(from) > last_load_) {
      return job_.copy_elements(out, in, {0, size_});
    }
    if constexpr (kKind == Kind::kNarrow4 || kKind == Kind::kNarrow8) {
      constexpr int kHalf = kKind == Kind::kNarrow4 ? 4 : 8;
      const __m128i bytes = apply(*first_, from), second = _mm_srli_si128(bytes, kHalf);
      store_.template store<kHalf>(to, bytes);
      store_.template store<kHalf>(to + size_ * sizeof(T) - kHalf, second);
    } else {
      if (kKind == Kind::kRun || run_bytes_)
        copy_run(store_, to + run_to_, from + run_from_, run_bytes_);
      if constexpr (kKind == Kind::kMixed) {
        const auto [first, last] = phases_[reinterpret_cast<uintptr_t>(to) % 16];
        for (const Shuffle* s = first_ + first; s != first_ + last; ++s) {
          store_.store(to + s->to, apply(*s, from));
        }
      }
    }
  }

 private:
  const Job<Store>& job_;
  const Store store_;
  const int64_t size_, run_from_, run_to_, run_bytes_;
  const Shuffle* const first_;
  const std::pair<int32_t, int32_t>* const phases_;
  const uintptr_t last_load_;
};

template <Kind kKind, typename Store, typename T>
SHAPESAFE_AVX2_ENTRY void run_program(const Job<Store>& job, T* out, const T* in, Range planes,
                                      Range rows) {
  job.copy_planes(out, in, planes, rows, ProgrammedRow<Store, kKind>(job));
}
#endif

template <typename Store, typename T>
void copy_rows(const Job<Store>& job, T* out, const T* in, Range planes, Range rows) {
#ifdef SHAPESAFE_X86
  const Kind kind = has_avx2() ? job.program.kind : Kind::kElements;
  if (kind == Kind::kNarrow4) return run_program<Kind::kNarrow4>(job, out, in, planes, rows);
  if (kind == Kind::kNarrow8) return run_program<Kind::kNarrow8>(job, out, in, planes, rows);
  if (kind == Kind::kRun) return run_program<Kind::kRun>(job, out, in, planes, rows);
  if (kind == Kind::kMixed) return run_program<Kind::kMixed>(job, out, in, planes, rows);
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
