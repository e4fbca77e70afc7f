// Converts sixteen values at a time. Anything not finite and in range is left to `convert_one`.
#pragma once

#include "convert/formats.h"
#include "runtime/vectors.h"

#ifdef SHAPESAFE_X86

namespace shapesafe::convert::avx2 {

using namespace shapesafe::avx2;

constexpr int64_t kLanes = 8;

SHAPESAFE_AVX2 inline __m256i splat(uint32_t bits) {
  return _mm256_set1_epi32(static_cast<int32_t>(bits));
}

template <typename T>
SHAPESAFE_AVX2 inline __m256 load(const T* source) {
  [[maybe_unused]] const auto* vector = reinterpret_cast<const __m128i_u*>(source);
  if constexpr (sizeof(T) > 1) {
    return load8(source);
  } else if constexpr (std::is_same_v<T, E5M2>) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(vector)));
  } else {
    // Extending the sign puts a second copy of it in the half's top exponent bit: clear that.
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(vector)), 7);
    const __m128i half = _mm_andnot_si128(_mm_set1_epi16(0x4000), shifted);
    const __m128i ones = _mm_set1_epi16(0x3f80);
    const __m128i nan = _mm_cmpeq_epi16(_mm_and_si128(half, ones), ones);
    return _mm256_mul_ps(_mm256_cvtph_ps(_mm_or_si128(half, nan)), _mm256_set1_ps(256.0f));
  }
}

// Rounds as `encode` does, to the 8-bit format `T`.
template <typename T>
SHAPESAFE_AVX2 inline void store_bytes(T* out, __m256 values) {
  using R = Rounding<T>;
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i magnitude = _mm256_and_si256(bits, splat(kMagnitude));
  const __m256i magic = splat(R::kSubnormalMagic);
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(magic));
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(magnitude, R::kShift), splat(1));
  const __m256i biased = _mm256_add_epi32(_mm256_add_epi32(magnitude, splat(R::kOffset)), odd);
  const __m256i rounded = _mm256_blendv_epi8(
      _mm256_srli_epi32(biased, R::kShift), _mm256_sub_epi32(_mm256_castps_si256(sum), magic),
      _mm256_cmpgt_epi32(splat(R::kSmallestNormal), magnitude));
  const __m256i sign = _mm256_and_si256(_mm256_srli_epi32(bits, 24), splat(0x80));
  const __m256i codes = _mm256_or_si256(rounded, sign);
  const __m128i words =
      _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i_u*>(out), _mm_packus_epi16(words, words));
}

template <typename T>
SHAPESAFE_AVX2 inline void store_pair(T* out, __m256 first, __m256 second) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // The commonest cast packs both at once.
    const __m256i packed = _mm256_packus_epi32(round_bfloat16(first), round_bfloat16(second));
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), _mm256_permute4x64_epi64(packed, 0xd8));
  } else if constexpr (sizeof(T) > 1) {
    store8(out, first);
    store8(out + kLanes, second);
  } else {
    store_bytes(out, first);
    store_bytes(out + kLanes, second);
  }
}

// Converts whole pairs of vectors. Returns how many values are done: none, if one needs more care.
template <typename From, typename To>
SHAPESAFE_AVX2_ENTRY int64_t convert(const From* source, To* out, int64_t count, float scale) {
  const int64_t whole = count / (2 * kLanes) * (2 * kLanes);
  __m256i largest = _mm256_setzero_si256();
  const auto scaled = [&](int64_t i) SHAPESAFE_AVX2 {
    const __m256 values = _mm256_mul_ps(load(source + i), _mm256_set1_ps(scale));
    largest =
        _mm256_max_epi32(largest, _mm256_and_si256(_mm256_castps_si256(values), splat(kMagnitude)));
    return values;
  };
  for (int64_t i = 0; i < whole; i += 2 * kLanes) {
    // Runs are too short for the hardware to prefetch them well.
    __builtin_prefetch(reinterpret_cast<const char*>(source + i) + 1024);
    __builtin_prefetch(reinterpret_cast<char*>(out + i) + 1024, 1);
    store_pair(out + i, scaled(i), scaled(i + kLanes));
  }
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, splat(Traits<To>::kLargest))) ? 0 : whole;
}

}  // namespace shapesafe::convert::avx2

#endif
