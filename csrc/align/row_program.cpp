// Turns a row's index map into byte shuffles. Crops, every pad and upsampling read at most 16
// neighbouring bytes for each 16 that they write, so one mechanism serves them all.
#include <algorithm>

#include "align/cpu.h"

namespace shapesafe::align {
namespace {

using Kind = RowProgram::Kind;

// More would outgrow the L1 cache, and the plan cache would hold them.
constexpr size_t kMostShuffles = 512;

// `places` are the bytes of the output row that the shuffle's 16 lanes make.
bool add_shuffle(const Plan& plan, const Axis<int64_t>& row, const std::array<int64_t, 16>& places,
                 RowProgram& program) {
  std::array<int64_t, 16> origins;
  // Starting no later than this keeps the load inside a row that has 16 bytes.
  int64_t from = std::max<int64_t>(row.source_size * plan.width - 16, 0);
  for (int lane = 0; lane < 16; ++lane) {
    const int64_t j = source_index(row, plan.mode, places[lane] / plan.width);
    origins[lane] = j < 0 ? -1 : j * plan.width + places[lane] % plan.width;
    if (j >= 0) from = std::min(from, origins[lane]);
  }
  if (std::max(from, places[0]) > INT32_MAX || program.shuffles.size() == kMostShuffles) {
    return false;
  }
  Shuffle shuffle{{}, {}, static_cast<int32_t>(from), static_cast<int32_t>(places[0])};
  const auto* fill = reinterpret_cast<const uint8_t*>(plan.fill.data());
  for (int lane = 0; lane < 16; ++lane) {
    if (origins[lane] >= from + 16) return false;
    shuffle.order[lane] = origins[lane] < 0 ? 0x80 : static_cast<uint8_t>(origins[lane] - from);
    shuffle.constant[lane] = origins[lane] < 0 ? fill[places[lane] % plan.width] : 0;
  }
  program.shuffles.push_back(shuffle);
  return true;
}

}  // namespace

RowProgram compile_row(const Plan& plan, const Axis<int64_t>& row) {
  const int64_t bytes = row.size * plan.width;
  if (plan.op == Op::kFold || row.source_stride != 1 || bytes < 4) return {};
  RowProgram program;
  std::array<int64_t, 16> places;
  if (bytes < 16) {
    const int half = bytes < 8 ? 4 : 8;
    for (int lane = 0; lane < 16; ++lane) {
      places[lane] = lane % half + (lane / half == 1 ? bytes - half : 0);
    }
    program.kind = half == 4 ? Kind::kNarrow4 : Kind::kNarrow8;
    return add_shuffle(plan, row, places, program) ? program : RowProgram{};
  }
  const auto cover = [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; at += 16) {
      for (int lane = 0; lane < 16; ++lane) places[lane] = std::min(at, bytes - 16) + lane;
      if (!add_shuffle(plan, row, places, program)) return false;
    }
    return true;
  };
  const int64_t kept = std::min(row.size, row.source_size) * plan.width;
  if (kept == bytes ? plan.mode != Mode::kNearest || row.unchanged()
                    : plan.mode != Mode::kNearest && kept > 32) {
    program.run_to = std::max<int64_t>(row.shift, 0) * plan.width;
    program.run_from = std::max<int64_t>(-row.shift, 0) * plan.width;
    program.run_bytes = kept;
  }
  if (!cover(0, program.run_to) || !cover(program.run_to + program.run_bytes, bytes)) return {};
  program.kind = program.shuffles.empty() ? Kind::kRun : Kind::kMixed;
  return program;
}

}  // namespace shapesafe::align
