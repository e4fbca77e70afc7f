// What code that runs on both the host and the device is written with.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHAPESAFE_HD __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define SHAPESAFE_HD inline __attribute__((always_inline))
#else
#define SHAPESAFE_HD inline
#endif

#ifdef __GNUC__
#define SHAPESAFE_NOINLINE __attribute__((noinline))
#else
#define SHAPESAFE_NOINLINE
#endif

#ifdef __CUDA_ARCH__
#define SHAPESAFE_UNROLL _Pragma("unroll")
#define SHAPESAFE_NO_UNROLL _Pragma("unroll 1")
#else
#define SHAPESAFE_UNROLL
#define SHAPESAFE_NO_UNROLL
#endif

namespace shapesafe {

template <typename To, typename From>
SHAPESAFE_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
SHAPESAFE_HD T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
SHAPESAFE_HD T larger(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
SHAPESAFE_HD T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace shapesafe
