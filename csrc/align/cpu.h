// The align kernel on the CPU, and what it works out once for each plan.
#pragma once

#include "align/geometry.h"

namespace shapesafe::align {

// Writes 16 bytes of an output row: one load, one byte shuffle, and the constant where it goes.
struct Shuffle {
  uint8_t order[16];
  uint8_t constant[16];
  int32_t from;
  int32_t to;
};

// How to write one whole row: a straight run of bytes, and shuffles for the rest.
struct RowProgram {
  enum class Kind {
    kElements,  // No program: a row goes element by element.
    kNarrow4,   // Under 8 bytes: one shuffle, stored as two overlapping 4-byte halves.
    kNarrow8,   // Under 16 bytes: the same, with 8-byte halves.
    kRun,       // The run alone.
    kMixed,
  };
  Kind kind = Kind::kElements;
  int64_t run_from = 0, run_to = 0, run_bytes = 0;
  std::vector<Shuffle> shuffles;
};

RowProgram compile_row(const Plan& plan, const Axis<int64_t>& row);

struct CpuPlan : Plan {
  std::vector<RowProgram> rows;  // One for each source.
};

// Writes elements [first, last) of one source, counted in its aligned shape, to their places.
void copy_range(const CpuPlan& plan, size_t source, void* out, const void* input, int64_t first,
                int64_t last);

void fold(const Plan& plan, void* out, const void* input, int threads);

void run_cpu(const CpuPlan& plan, void* out, const void* const* inputs, int threads);

}  // namespace shapesafe::align
