// What becomes of a source's elements on their way to the output: they are stored as they are, or
// added to the other operand's. A store never reads the output, so stores may overlap.
#pragma once

#include "align/arithmetic.h"

namespace shapesafe::align {

template <typename T>
struct Overwrite {
  using Element = T;

  void run(T* to, const T* from, int64_t count) const { memcpy(to, from, count * sizeof(T)); }

  // For elements that were copied one by one.
  void finish(T*, int64_t) const {}

#ifdef SHAPESAFE_X86
  void element(T* to, T value) const { *to = value; }

  // The first `kBytes` of `values` are bound for `to`.
  template <int kBytes>
  SHAPESAFE_AVX2 void store(char* to, __m128i values) const {
    memcpy(to, &values, kBytes);
  }

  SHAPESAFE_AVX2 void store(char* to, __m256i values) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), values);
  }
#endif
};

// The other operand is laid out as the output is, `distance` bytes from it.
template <typename T>
struct AddOther {
  using Element = T;
  uintptr_t distance;

  const T* other(const void* to) const {
    return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(to) + distance);
  }

  SHAPESAFE_NOINLINE void run(T* to, const T* from, int64_t count) const {
    with_arithmetic<T>([&](auto math) { math.add(to, from, other(to), count); });
  }

  void finish(T* to, int64_t count) const { run(to, to, count); }

#ifdef SHAPESAFE_X86
  SHAPESAFE_AVX2 void element(T* to, T value) const {
    using Math = std::conditional_t<std::is_same_v<T, double>, Portable, Avx2>;
    *to = Math::template round<T>(Math::load(value) + Math::load(*other(to)));
  }

  template <int kBytes>
  SHAPESAFE_AVX2 void store(char* to, __m128i values) const {
    __m128i others = _mm_setzero_si128();
    memcpy(&others, other(to), kBytes);
    const __m128i sums = Avx2::add_bits<T>(values, others);
    memcpy(to, &sums, kBytes);
  }

  SHAPESAFE_AVX2 void store(char* to, __m256i values) const {
    if constexpr (std::is_same_v<T, float>) {
      const __m256 sums = _mm256_add_ps(_mm256_castsi256_ps(values), _mm256_loadu_ps(other(to)));
      _mm256_storeu_ps(reinterpret_cast<float*>(to), sums);
    } else {
      store<16>(to, _mm256_castsi256_si128(values));
      store<16>(to + 16, _mm256_extracti128_si256(values, 1));
    }
  }
#endif
};

}  // namespace shapesafe::align
