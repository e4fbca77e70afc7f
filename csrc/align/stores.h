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
  // The first `kBytes` of `values` are bound for `to`.
  template <int kBytes = 16>
  SHAPESAFE_AVX2 void store(char* to, __m128i values) const {
    memcpy(to, &values, kBytes);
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
  template <int kBytes = 16>
  SHAPESAFE_AVX2 void store(char* to, __m128i values) const {
    __m128i others = _mm_setzero_si128();
    memcpy(&others, other(to), kBytes);
    const __m128i sums = Avx2::add_bits<T>(values, others);
    memcpy(to, &sums, kBytes);
  }
#endif
};

}  // namespace shapesafe::align
