// Division by a number that the plan knows, as a multiplication and a shift.
#pragma once

#include "runtime/portable.h"

namespace shapesafe {

// `Index` is int32_t or int64_t. Exact for every dividend that is not negative.
template <typename Index>
struct Divisor;

// Two instructions on a GPU. No 32-bit multiplier divides by one, so that takes (n + 1) * (2^32 -
// 1).
template <>
struct Divisor<int32_t> {
  uint64_t addend;
  uint32_t magic;
  int32_t shift;

  static Divisor of(int32_t divisor) {
    if (divisor == 1) return {UINT32_MAX, UINT32_MAX, 0};
    int32_t shift = 0;
    while (int64_t{2} << shift < divisor) ++shift;
    return {0, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (32 + shift), divisor)),
            shift};
  }

  SHAPESAFE_HD int32_t divide(int32_t dividend) const {
    const uint64_t product = uint64_t{static_cast<uint32_t>(dividend)} * magic + addend;
    return static_cast<int32_t>(static_cast<uint32_t>(product >> 32) >> shift);
  }
};

template <>
struct Divisor<int64_t> {
  uint64_t magic;
  int32_t shift;

  static Divisor of(int64_t given) {
    const uint64_t divisor = given;
    int32_t shift = 0;
    while ((uint64_t{1} << shift) < divisor) ++shift;
    // The quotient of (2^shift - divisor) * 2^64, which no standard type holds.
    uint64_t remainder = (uint64_t{1} << shift) - divisor, quotient = 0;
    for (int bit = 0; bit < 64; ++bit) {
      remainder <<= 1;
      const bool fits = remainder >= divisor;
      quotient = quotient << 1 | fits;
      remainder -= fits ? divisor : 0;
    }
    return {quotient + 1, shift};
  }

  SHAPESAFE_HD int64_t divide(int64_t dividend) const {
    const uint64_t n = dividend;
    return static_cast<int64_t>((high_half(n, magic) + n) >> shift);
  }

 private:
  static SHAPESAFE_HD uint64_t high_half(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
    return __umul64hi(a, b);
#else
    const uint64_t a_low = a & 0xffffffff, a_high = a >> 32, b_low = b & 0xffffffff;
    const uint64_t middle = a_high * b_low + (a_low * b_low >> 32);
    return a_high * (b >> 32) + (middle >> 32) +
           ((a_low * (b >> 32) + (middle & 0xffffffff)) >> 32);
#endif
  }
};

}  // namespace shapesafe
