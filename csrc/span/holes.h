// Masks with padding between real tokens, on the CPU.
#pragma once

#include "span/geometry.h"

namespace shapesafe::span {

// As `KeptSpans` in shapesafe/_masks/spans.py.
struct Kept {
  int64_t *lengths, *start;
  uint8_t* holes;
};

// `keep` holds contiguous integers. Returns the number of holes, or -1 if a value is not 0 or 1.
int64_t read_keep(const void* keep, int64_t element_bytes, int64_t batch, int64_t keys, Kept out);

// `holes` is a contiguous `(batch, keys)`.
void run_cpu_with_holes(const Plan& plan, const uint8_t* holes, int threads);

}  // namespace shapesafe::span
