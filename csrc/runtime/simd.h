// Chooses SIMD at run time, so that one build serves every x86-64 processor.
#pragma once

// On Windows, GCC does not align the stack for the 32-byte registers that it spills.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__MINGW32__)
#include <cpuid.h>
#include <immintrin.h>
#define SHAPESAFE_X86 1
// Marks a function that may be called only where has_avx2().
#define SHAPESAFE_AVX2 __attribute__((target("avx2,f16c,fma")))
// The same, for an entry point: portable code that it calls is inlined, and so compiled for AVX2.
#define SHAPESAFE_AVX2_ENTRY __attribute__((target("avx2,f16c,fma"), flatten))
#endif

namespace shapesafe {

// Tests clear this to reach the portable code.
inline bool avx2_allowed = true;

inline bool has_avx2() {
#ifdef SHAPESAFE_X86
  static const bool supported = [] {
    unsigned a, b, c, d;  // Clang 14's builtin does not know F16C.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  }();
  return supported && avx2_allowed;
#else
  return false;
#endif
}

}  // namespace shapesafe
