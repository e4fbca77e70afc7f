// Sums of float rows, in at least float32: once portably, and once with AVX2 and F16C.
#pragma once

#include <type_traits>

#include "runtime/vectors.h"

namespace shapesafe::align {

struct Portable {
  template <typename T>
  static Wide<T> load(T value) {
    return widen(value);
  }

  template <typename T>
  static T round(Wide<T> value) {
    return narrow<T>(value);
  }

  // out = a + b, where each of the three is the element type or its wide type.
  template <typename Out, typename A, typename B>
  static void add(Out* out, const A* a, const B* b, int64_t count) {
    for (int64_t i = 0; i < count; ++i) out[i] = narrow<Out>(widen(a[i]) + widen(b[i]));
  }

  // out[i] = in[2i] + in[2i + 1]
  template <typename Out, typename In>
  static void add_pairs(Out* out, const In* in, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      out[i] = narrow<Out>(widen(in[2 * i]) + widen(in[2 * i + 1]));
  }

  template <typename Out, typename In>
  static void convert(Out* out, const In* in, int64_t count) {
    for (int64_t i = 0; i < count; ++i) out[i] = narrow<Out>(widen(in[i]));
  }
};

#ifdef SHAPESAFE_X86
// For all but double, which the compiler vectorises well enough.
struct Avx2 {
  template <typename T>
  SHAPESAFE_AVX2 static float load(T value) {
    if constexpr (std::is_same_v<T, Half>) return _cvtsh_ss(value.bits);
    return widen(value);
  }

  template <typename T>
  SHAPESAFE_AVX2 static T round(float value) {
    if constexpr (std::is_same_v<T, Half>) return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)};
    return narrow<T>(value);
  }

  template <typename Out, typename A, typename B>
  SHAPESAFE_AVX2 static void add(Out* out, const A* a, const B* b, int64_t count) {
    const auto sum = [&](int64_t at) SHAPESAFE_AVX2 {
      return _mm256_add_ps(avx2::load8(a + at), avx2::load8(b + at));
    };
    int64_t i = 0;
    for (; i + 16 <= count; i += 16) avx2::store16(out + i, sum(i), sum(i + 8));
    for (; i + 8 <= count; i += 8) avx2::store8(out + i, sum(i));
    for (; i < count; ++i) out[i] = round<Out>(load(a[i]) + load(b[i]));
  }

  template <typename Out, typename In>
  SHAPESAFE_AVX2 static void add_pairs(Out* out, const In* in, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m256 sums = _mm256_hadd_ps(avx2::load8(in + 2 * i), avx2::load8(in + 2 * i + 8));
      avx2::store8(out + i, _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(sums), 0xd8)));
    }
    for (; i < count; ++i) out[i] = round<Out>(load(in[2 * i]) + load(in[2 * i + 1]));
  }

  template <typename Out, typename In>
  SHAPESAFE_AVX2 static void convert(Out* out, const In* in, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) avx2::store8(out + i, avx2::load8(in + i));
    for (; i < count; ++i) out[i] = round<Out>(load(in[i]));
  }

  // The sum of two registers of `T`, which may be double too.
  template <typename T>
  SHAPESAFE_AVX2 static __m128i add_bits(__m128i a, __m128i b) {
    if constexpr (std::is_same_v<T, double>) {
      return _mm_castpd_si128(_mm_add_pd(_mm_castsi128_pd(a), _mm_castsi128_pd(b)));
    } else if constexpr (std::is_same_v<T, float>) {
      return _mm_castps_si128(_mm_add_ps(_mm_castsi128_ps(a), _mm_castsi128_ps(b)));
    } else {
      return avx2::narrow8<T>(_mm256_add_ps(avx2::widen8<T>(a), avx2::widen8<T>(b)));
    }
  }
};

template <typename Work>
SHAPESAFE_AVX2_ENTRY void run_with_avx2(const Work& work) {
  work(Avx2{});
}
#endif

// Calls `work` with the best of the two for elements of type `T`.
template <typename T, typename Work>
void with_arithmetic(const Work& work) {
#ifdef SHAPESAFE_X86
  if constexpr (!std::is_same_v<T, double>) {
    if (has_avx2()) return run_with_avx2(work);
  }
#endif
  work(Portable{});
}

}  // namespace shapesafe::align
