// Runs row and tile programs.
#pragma once

#include "align/job.h"

#ifdef SHAPESAFE_X86

namespace shapesafe::align {

SHAPESAFE_AVX2 inline __m256i load32(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

SHAPESAFE_AVX2 inline __m256i apply(const Shuffle& shuffle, const char* from) {
  const __m256i windows =
      _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + shuffle.from[1]),
                          reinterpret_cast<const __m128i*>(from + shuffle.from[0]));
  return _mm256_or_si256(_mm256_shuffle_epi8(windows, load32(shuffle.order)),
                         load32(shuffle.constant));
}

// Stores the first `kBytes` of each half of a shuffle's result.
template <int kBytes, typename Store>
SHAPESAFE_AVX2 inline void store_halves(Store store, char* to, const Shuffle& shuffle,
                                        __m256i values) {
  store.template store<kBytes>(to + shuffle.to[0], _mm256_castsi256_si128(values));
  store.template store<kBytes>(to + shuffle.to[1], _mm256_extracti128_si256(values, 1));
}

// At least 32 bytes. The last store overlaps the one before it, so there is no tail.
template <typename Store, typename T = typename Store::Element>
SHAPESAFE_AVX2 inline void copy_run(Store store, char* to, const char* from, int64_t bytes) {
  // From here up, a call to memcpy costs nothing that shows.
  constexpr int64_t kLongRun = 4096;
  if (bytes >= kLongRun) {
    return store.run(reinterpret_cast<T*>(to), reinterpret_cast<const T*>(from), bytes / sizeof(T));
  }
  int64_t at = 0;
  for (; at + 64 <= bytes; at += 64) {
    // The hardware loses its stream between channels-last rows.
    __builtin_prefetch(to + at + 2048, 1);
    __builtin_prefetch(from + at + 1024);
    store.store(to + at, load32(from + at));
    store.store(to + at + 32, load32(from + at + 32));
  }
  if (at + 32 < bytes) store.store(to + at, load32(from + at));
  if (at < bytes) store.store(to + bytes - 32, load32(from + bytes - 32));
}

// As `copy_run`, but each element of the source is written twice.
template <typename Store, typename T = typename Store::Element>
SHAPESAFE_AVX2 inline void double_run(Store store, char* to, const char* from, int64_t bytes) {
  static constexpr auto kOrder = [] {
    std::array<uint8_t, 32> order{};
    for (size_t i = 0; i < 32; ++i) order[i] = i / (2 * sizeof(T)) * sizeof(T) + i % sizeof(T);
    return order;
  }();
  const auto write = [&](int64_t half) SHAPESAFE_AVX2 {
    const __m128i values = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + half));
    store.store(to + 2 * half,
                _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values), load32(kOrder.data())));
  };
  const int64_t last = bytes / 2 - 16;
  for (int64_t half = 0; half < last; half += 16) write(half);
  write(last);
}

// Writes some of the first of `tiles`, and returns the rest. The last is always left: a tile's
// program writes into the next tile.
template <typename Store, typename T>
SHAPESAFE_AVX2_ENTRY Range run_tiles(const Job<Store>& job, T* out, const T* in, Range tiles) {
  const Axis<int64_t> axis = job.source.axes[job.tile.level];
  const int64_t size = job.source.out_strides[job.tile.level];
  const uintptr_t last_load = reinterpret_cast<uintptr_t>(job.input_end) - job.tile.reach;
  const Shuffle* const first = job.tile.shuffles.data();
  const Shuffle* const last = first + job.tile.shuffles.size();
  const Mode mode = job.mode;
  const Store store = job.store;
  for (; tiles.first + 1 < tiles.last; ++tiles.first) {
    const auto* from = reinterpret_cast<const char*>(step_into(in, axis, mode, tiles.first));
    if (from == nullptr || reinterpret_cast<uintptr_t>(from) > last_load) break;
    char* const to = reinterpret_cast<char*>(out + tiles.first * size);
    for (const Shuffle* s = first; s != last; ++s) store_halves<16>(store, to, *s, apply(*s, from));
  }
  return tiles;
}

template <RowProgram::Kind kKind, typename Store, typename T>
SHAPESAFE_AVX2_ENTRY void run_rows(const Job<Store>& job, T* out, const T* in, Range planes,
                                   Range rows) {
  using Kind = RowProgram::Kind;
  // Copies, since a store of bytes might change anything that is behind a pointer.
  const Store store = job.store;
  const int64_t run_from = job.program.run_from, run_to = job.program.run_to;
  const int64_t run_bytes = job.program.run_bytes;
  const Shuffle* const first = job.program.shuffles.data();
  const Shuffle* const last = first + job.program.shuffles.size();
  const int64_t spare_from = job.program.spare_from, spare_to = job.program.spare_to;
  const T fill = job.fill;
  const Shuffle only = first == last ? Shuffle{} : *first;
  const uintptr_t last_load = reinterpret_cast<uintptr_t>(job.input_end) - 16;

  job.copy_planes(out, in, planes, rows, [&](T* row_out, const T* row_in) SHAPESAFE_AVX2 {
    char* const to = reinterpret_cast<char*>(row_out);
    const char* const from = reinterpret_cast<const char*>(row_in);
    if constexpr (kKind == Kind::kRun || kKind == Kind::kDoubled) {
      if (kKind == Kind::kRun) copy_run(store, to + run_to, from + run_from, run_bytes);
      if (kKind == Kind::kDoubled) double_run(store, to + run_to, from, run_bytes);
      if (spare_to >= 0)
        store.element(row_out + spare_to, spare_from < 0 ? fill : row_in[spare_from]);
    } else if (reinterpret_cast<uintptr_t>(from) > last_load) {
      // A row under 16 bytes is read together with what follows it, which the last rows lack.
      job.copy_elements(row_out, row_in, {0, job.source.axes.back().size});
    } else if constexpr (kKind == Kind::kMixed) {
      if (run_bytes) copy_run(store, to + run_to, from + run_from, run_bytes);
      for (const Shuffle* s = first; s != last; ++s) store.store(to + s->to[0], apply(*s, from));
    } else {
      constexpr int kHalf = kKind == Kind::kHalves4 ? 4 : kKind == Kind::kHalves8 ? 8 : 16;
      store_halves<kHalf>(store, to, only, apply(only, from));
    }
  });
}

}  // namespace shapesafe::align

#endif
