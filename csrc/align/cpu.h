// The align kernel on the CPU, and what it works out once for each plan.
#pragma once

#include "align/geometry.h"

namespace shapesafe::align {

// Makes two halves of 16 bytes, each from 16 neighbouring bytes of the source and the constant.
struct alignas(32) Shuffle {
  uint8_t order[32];
  uint8_t constant[32];
  int32_t from[2];
  int32_t to[2];
};

// How to write one whole row: a straight run of bytes, and shuffles for the rest.
struct RowProgram {
  enum class Kind {
    kElements,  // No program: a row goes element by element.
    // Under 32 bytes: one shuffle, of which this much of each half is stored. The two may overlap.
    kHalves4,
    kHalves8,
    kHalves16,
    kRun,      // The run, and at most one element more.
    kDoubled,  // The same, but the run has each of the source's elements twice.
    kMixed,    // Any run, and shuffles.
  };
  Kind kind = Kind::kElements;
  int64_t run_from = 0, run_to = 0, run_bytes = 0;
  int64_t spare_from = -1, spare_to = -1;  // That one element. These count elements; -1 is none.
  std::vector<Shuffle> shuffles;
};

// How to write all the axes inside `level` at once, where rows are too short to repay a loop.
// The halves are stored in order: each may write up to 15 wrong bytes, which the next one covers.
struct TileProgram {
  size_t level = 0;
  int64_t reach = 0;  // How many bytes of the source it reads.
  std::vector<Shuffle> shuffles;
};

struct CpuPlan : Plan {
  std::vector<RowProgram> rows;  // One of each for each source.
  std::vector<TileProgram> tiles;
};

// Whether some source has rows so short that a tile program may be faster.
bool has_short_rows(const Plan& plan);

void compile_programs(CpuPlan& plan, bool with_tiles);

// Writes elements [first, last) of one source, counted in its aligned shape, to their places.
void copy_range(const CpuPlan& plan, size_t source, void* out, const void* input, int64_t first,
                int64_t last);

// The same, but each is added to the element of `other`, which is laid out as the output is.
void add_range(const CpuPlan& plan, size_t source, void* out, const void* input, const void* other,
               int64_t first, int64_t last);

void fold(const Plan& plan, void* out, const void* input, int threads);

void run_cpu(const CpuPlan& plan, void* out, const void* const* inputs, int threads);

}  // namespace shapesafe::align
