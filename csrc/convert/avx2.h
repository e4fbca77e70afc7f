// Converts sixteen values at a time. Anything not finite and in range is left to `convert_one`.
#pragma once

#include "convert/formats.h"
#include "runtime/simd.h"

#ifdef SHAPESAFE_X86

namespace shapesafe::convert::avx2 {

constexpr int64_t kLanes = 8;

SHAPESAFE_AVX2 inline __m256i splat(uint32_t bits) {
  return _mm256_set1_epi32(static_cast<int32_t>(bits));
}

template <typename T>
SHAPESAFE_AVX2 inline __m256 load(const T* source) {
  const auto* vector = reinterpret_cast<const __m128i_u*>(source);
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_loadu_ps(source);
  } else if constexpr (std::is_same_v<T, Half>) {
    return _mm256_cvtph_ps(_mm_loadu_si128(vector));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(vector));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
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

SHAPESAFE_AVX2 inline __m128i pack_to_16_bits(__m256i lanes) {
  return _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
}

// `(bits + offset + the last kept bit) >> shift`, which rounds a tie to even.
SHAPESAFE_AVX2 inline __m256i round_off(__m256i bits, uint32_t offset, int shift) {
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, shift), splat(1));
  return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, splat(offset)), odd), shift);
}

template <typename T>
SHAPESAFE_AVX2 inline void store(T* out, __m256 values) {
  auto* vector = reinterpret_cast<__m128i_u*>(out);
  const __m256i bits = _mm256_castps_si256(values);
  if constexpr (std::is_same_v<T, float>) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), bits);
  } else if constexpr (std::is_same_v<T, Half>) {
    _mm_storeu_si128(vector, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    _mm_storeu_si128(vector, pack_to_16_bits(round_off(bits, 0x7fff, 16)));
  } else {
    using R = Rounding<T>;
    const __m256i magnitude = _mm256_and_si256(bits, splat(kMagnitude));
    const __m256i magic = splat(R::kSubnormalMagic);
    const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(magic));
    const __m256i rounded =
        _mm256_blendv_epi8(round_off(magnitude, R::kOffset, R::kShift),
                           _mm256_sub_epi32(_mm256_castps_si256(sum), magic),
                           _mm256_cmpgt_epi32(splat(R::kSmallestNormal), magnitude));
    const __m256i sign = _mm256_and_si256(_mm256_srli_epi32(bits, 24), splat(0x80));
    const __m128i words = pack_to_16_bits(_mm256_or_si256(rounded, sign));
    _mm_storel_epi64(vector, _mm_packus_epi16(words, words));
  }
}

template <typename T>
SHAPESAFE_AVX2 inline void store_pair(T* out, __m256 first, __m256 second) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // The commonest cast packs both at once.
    const __m256i packed = _mm256_packus_epi32(round_off(_mm256_castps_si256(first), 0x7fff, 16),
                                               round_off(_mm256_castps_si256(second), 0x7fff, 16));
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out), _mm256_permute4x64_epi64(packed, 0xd8));
  } else {
    store(out, first);
    store(out + kLanes, second);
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
