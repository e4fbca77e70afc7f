// The 16-bit float formats, as bits, and their conversions. All round to nearest even.
#pragma once

#include "runtime/portable.h"

namespace shapesafe {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

SHAPESAFE_HD float widen(float value) { return value; }
SHAPESAFE_HD double widen(double value) { return value; }
SHAPESAFE_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

SHAPESAFE_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16, magnitude = value.bits & 0x7fffu;
  uint32_t bits = (magnitude << 13) + (112u << 23);
  if (magnitude >= 0x7c00) bits += 112u << 23;
  if (magnitude < 0x400) bits = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>(sign | bits);
#endif
}

// The type that arithmetic on a `T` is done in.
template <typename T>
using Wide = decltype(widen(T{}));

template <typename T>
SHAPESAFE_HD T narrow(Wide<T> value) {
  return value;
}

template <>
SHAPESAFE_HD BFloat16 narrow<BFloat16>(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
}

template <>
SHAPESAFE_HD Half narrow<Half>(float value) {
  Half half;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  uint32_t result;
  if (magnitude >= 0x477ff000) {
    result = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {
    // Floats next to 0.5 are as far apart as subnormal halves, so this addition does the rounding.
    result = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  } else {
    result = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  half.bits = static_cast<uint16_t>(result | (bits >> 16 & 0x8000));
#endif
  return half;
}

// In the order of FLOATS in shapesafe/_runtime/tensors.py.
enum class Number : int32_t { kNone = -1, kHalf, kBFloat16, kFloat, kDouble };

// Calls `visit` with a value of that type.
template <typename Visit>
void with_number(Number number, const Visit& visit) {
  if (number == Number::kHalf) return visit(Half{});
  if (number == Number::kBFloat16) return visit(BFloat16{});
  if (number == Number::kFloat) return visit(float{});
  visit(double{});
}

}  // namespace shapesafe
