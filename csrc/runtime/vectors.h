// Eight floats at a time, from and to each float format. They round as floats.h does.
#pragma once

#include <type_traits>

#include "runtime/floats.h"
#include "runtime/simd.h"

#ifdef SHAPESAFE_X86

namespace shapesafe::avx2 {

// Each lane's bfloat16 bits, rounded to nearest even. A NaN may become anything.
SHAPESAFE_AVX2 inline __m256i round_bfloat16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  return _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
}

// `T` is Half or BFloat16.
template <typename T>
SHAPESAFE_AVX2 inline __m256 widen8(__m128i bits) {
  if constexpr (std::is_same_v<T, Half>) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

template <typename T>
SHAPESAFE_AVX2 inline __m128i narrow8(__m256 values) {
  if constexpr (std::is_same_v<T, Half>) return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  const __m256i rounded =
      _mm256_blendv_epi8(round_bfloat16(values), _mm256_set1_epi32(0x7fc0), nan);
  return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

template <typename T>
SHAPESAFE_AVX2 inline __m256 load8(const T* from) {
  if constexpr (std::is_same_v<T, float>) return _mm256_loadu_ps(from);
  return widen8<T>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

template <typename T>
SHAPESAFE_AVX2 inline void store8(T* to, __m256 values) {
  if constexpr (std::is_same_v<T, float>) return _mm256_storeu_ps(to, values);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), narrow8<T>(values));
}

// As two `store8`s. For bfloat16 it takes two thirds of their instructions.
template <typename T>
SHAPESAFE_AVX2 inline void store16(T* to, __m256 low, __m256 high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (_mm256_movemask_ps(_mm256_cmp_ps(low, high, _CMP_UNORD_Q)) == 0) {
      const __m256i packed = _mm256_packus_epi32(round_bfloat16(low), round_bfloat16(high));
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                                 _mm256_permute4x64_epi64(packed, 0b11011000));
    }
  }
  store8(to, low);
  store8(to + 8, high);
}

}  // namespace shapesafe::avx2

#endif
