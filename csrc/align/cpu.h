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
  // A row whose address is `a` takes shuffles [phases[a % 16].first, .second), which store aligned.
  std::array<std::pair<int32_t, int32_t>, 16> phases{};
};

// How to write all the axes inside `level` at once, where rows are too short to repay a loop.
// The shuffles run in order: each may write up to 15 wrong bytes, which the next one covers.
struct TileProgram {
  size_t level = 0;
  int64_t reach = 0;  // How many bytes of the source it reads.
  std::vector<Shuffle> shuffles;
};

RowProgram compile_row(const Plan& plan, const Axis<int64_t>& row);
TileProgram compile_tile(const Plan& plan, const Source& source);

struct CpuPlan : Plan {
  std::vector<RowProgram> rows;  // One of each for each source.
  std::vector<TileProgram> tiles;
};

// Writes elements [first, last) of one source, counted in its aligned shape, to their places.
void copy_range(const CpuPlan& plan, size_t source, void* out, const void* input, int64_t first,
                int64_t last);

// The same, but each is added to the element of `other`, which is laid out as the output is.
void add_range(const CpuPlan& plan, size_t source, void* out, const void* input, const void* other,
               int64_t first, int64_t last);

void fold(const Plan& plan, void* out, const void* input, int threads);

void run_cpu(const CpuPlan& plan, void* out, const void* const* inputs, int threads);

}  // namespace shapesafe::align
