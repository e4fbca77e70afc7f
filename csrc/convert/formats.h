// The formats that the convert kernel knows, and what it does to one value.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "runtime/floats.h"

namespace shapesafe::convert {

// As FORMATS in plan.py. Bytes are copied as they are.
enum Format : int64_t { kBytes, kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kFormats };

struct E4M3 {
  uint8_t bits;
};

struct E5M2 {
  uint8_t bits;
};

constexpr uint32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;

// `kLargest` is the format's largest finite value, as the bits of a float.
template <typename T>
struct Traits;

template <>
struct Traits<float> {
  static constexpr uint32_t kLargest = 0x7f7fffff, kInf = kInfinity, kNan = 0x7fc00000;
  using Bits = uint32_t;
};

template <>
struct Traits<Half> {
  static constexpr uint32_t kLargest = 0x477fe000, kInf = 0x7c00, kNan = 0x7e00;
  using Bits = uint16_t;
};

template <>
struct Traits<BFloat16> {
  static constexpr uint32_t kLargest = 0x7f7f0000, kInf = 0x7f80, kNan = 0x7fc0;
  using Bits = uint16_t;
};

template <>
struct Traits<E4M3> {
  // It has no infinity. NaN stands in, since 448 would pass for a weight.
  static constexpr uint32_t kLargest = 0x43e00000, kInf = 0x7f, kNan = 0x7f;
  static constexpr uint32_t kMantissa = 3, kBias = 7;
  using Bits = uint8_t;
};

template <>
struct Traits<E5M2> {
  static constexpr uint32_t kLargest = 0x47600000, kInf = 0x7c, kNan = 0x7f;
  static constexpr uint32_t kMantissa = 2, kBias = 15;
  using Bits = uint8_t;
};

// The constants that round a float to the 8-bit format `T`.
template <typename T>
struct Rounding {
  static constexpr uint32_t kShift = 23 - Traits<T>::kMantissa;
  static constexpr uint32_t kSmallestNormal = (128 - Traits<T>::kBias) << 23;
  // Floats next to this one are as far apart as T's subnormals, so adding it does the rounding.
  static constexpr uint32_t kSubnormalMagic = kSmallestNormal + (kShift << 23);
  // Moves the exponent to T's bias, and adds just under half of T's last place.
  static constexpr uint32_t kOffset = (1u << (kShift - 1)) - 1 - ((127 - Traits<T>::kBias) << 23);
};

template <typename T>
SHAPESAFE_HD float decode(T value) {
  if constexpr (std::is_same_v<T, E5M2>) {
    return widen(Half{static_cast<uint16_t>(value.bits << 8)});
  } else if constexpr (std::is_same_v<T, E4M3>) {
    // Laid out as a half it is 256 times too small, subnormals included.
    const uint32_t magnitude = value.bits & 0x7fu, sign = (value.bits & 0x80u) << 8;
    const uint32_t half = magnitude == 0x7f ? Traits<Half>::kNan : sign | magnitude << 7;
    return widen(Half{static_cast<uint16_t>(half)}) * 256.0f;
  } else {
    return widen(value);
  }
}

// Rounds to nearest even. The result means nothing unless `value` is within T's range.
template <typename T>
SHAPESAFE_HD T encode(float value) {
  if constexpr (sizeof(T) == 1) {
    using R = Rounding<T>;
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & kMagnitude;
    const float sum = bit_cast<float>(magnitude) + bit_cast<float>(R::kSubnormalMagic);
    const uint32_t subnormal = bit_cast<uint32_t>(sum) - R::kSubnormalMagic;
    const uint32_t normal = (magnitude + R::kOffset + (magnitude >> R::kShift & 1)) >> R::kShift;
    const uint32_t rounded = magnitude < R::kSmallestNormal ? subnormal : normal;
    return {static_cast<uint8_t>(rounded | (bits >> 24 & 0x80))};
  } else {
    return narrow<T>(value);
  }
}

// `value * scale` as a `To`. Sets `out_of_range` if a finite value lands beyond To's largest.
template <typename From, typename To>
SHAPESAFE_HD To convert_one(From value, float scale, bool& out_of_range) {
  using Bits = typename Traits<To>::Bits;
  const float wide = decode(value), scaled = wide * scale;
  const uint32_t bits = bit_cast<uint32_t>(scaled), magnitude = bits & kMagnitude;
  if (magnitude <= Traits<To>::kLargest) return encode<To>(scaled);
  out_of_range |= (bit_cast<uint32_t>(wide) & kMagnitude) < kInfinity;
  // Processors disagree on the sign and payload of a NaN, so there is only one.
  const uint32_t sign = bits >> 31 << (8 * sizeof(To) - 1);
  const bool is_nan = magnitude > kInfinity || Traits<To>::kInf == Traits<To>::kNan;
  return bit_cast<To>(static_cast<Bits>(is_nan ? Traits<To>::kNan : sign | Traits<To>::kInf));
}

// Calls `visit` with a value of the float type that `format` names.
template <typename Visit>
auto with_format(int64_t format, const Visit& visit) {
  switch (format) {
    case kFloat32:
      return visit(float{});
    case kFloat16:
      return visit(Half{});
    case kBFloat16:
      return visit(BFloat16{});
    case kE4M3:
      return visit(E4M3{});
    case kE5M2:
      return visit(E5M2{});
    default:
      throw std::invalid_argument("not a float format of the convert kernel");
  }
}

inline int64_t width_of(int64_t format) {
  if (format == kBytes) return 1;
  return with_format(format, [](auto value) { return static_cast<int64_t>(sizeof(value)); });
}

}  // namespace shapesafe::convert
