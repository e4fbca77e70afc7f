// Division by a number that the plan knows, as a multiplication and a shift.
#pragma once

#include <type_traits>

#include "runtime/portable.h"

namespace shapesafe {

// `Index` is int32_t or int64_t. Exact for every dividend that is not negative.
template <typename Index>
struct Divisor {
  using Unsigned = std::make_unsigned_t<Index>;
  static constexpr int kBits = 8 * sizeof(Index);

  Unsigned magic;
  int32_t shift;

  static Divisor of(Index divisor) {
    int32_t shift = 0;
    while ((Unsigned{1} << shift) < static_cast<Unsigned>(divisor)) ++shift;
    // The quotient of (2^shift - divisor) * 2^kBits. Each launch makes several, so time counts.
    Unsigned remainder = (Unsigned{1} << shift) - divisor, quotient = 0;
    if constexpr (kBits == 32) {
      quotient = (uint64_t{remainder} << 32) / divisor;
    } else {
      for (int bit = 0; bit < kBits; ++bit) {  // No standard type holds the dividend.
        remainder <<= 1;
        const bool fits = remainder >= static_cast<Unsigned>(divisor);
        quotient = quotient << 1 | fits;
        remainder -= fits ? divisor : 0;
      }
    }
    return {static_cast<Unsigned>(quotient + 1), shift};
  }

  SHAPESAFE_HD Index divide(Index dividend) const {
    const Unsigned n = dividend;
    return static_cast<Index>((high_half(n, magic) + n) >> shift);
  }

 private:
  static SHAPESAFE_HD uint32_t high_half(uint32_t a, uint32_t b) {
    return static_cast<uint32_t>(uint64_t{a} * b >> 32);
  }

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
