// Turns index maps into byte shuffles. Crops, every pad and upsampling read at most 16
// neighbouring bytes for each 16 that they write, so one mechanism serves them all.
#include <algorithm>
#include <optional>

#include "align/cpu.h"

namespace shapesafe::align {
namespace {

using Kind = RowProgram::Kind;

// More would outgrow the L1 cache, and the plan cache would hold them.
constexpr int64_t kMostShuffles = 256;

// Checking a longer row would take as long as writing it.
constexpr int64_t kLongestDoubled = 1 << 16;

// From here up, a row's own loop is as fast as a tile program.
constexpr int64_t kShortRowBytes = 64;

// A byte of the output, and the byte of the source that it copies: -1 for the constant.
struct Lane {
  int64_t place, origin;
};

// Makes one half of a shuffle give these lanes, from the source's 16 bytes at `from`.
void set_half(const Plan& plan, Shuffle& shuffle, int half, const Lane* lanes, int count,
              int64_t from) {
  shuffle.from[half] = static_cast<int32_t>(from);
  shuffle.to[half] = static_cast<int32_t>(lanes[0].place);
  const auto* fill = reinterpret_cast<const uint8_t*>(plan.fill.data());
  for (int i = 0; i < count; ++i) {
    const bool constant = lanes[i].origin < 0;
    shuffle.order[16 * half + i] = constant ? 0x80 : static_cast<uint8_t>(lanes[i].origin - from);
    shuffle.constant[16 * half + i] = constant ? fill[lanes[i].place & (plan.width - 1)] : 0;
  }
}

// Adds a shuffle whose halves make `count` of the row's bytes from each of `starts`, if one can.
bool add_shuffle(const Plan& plan, const Axis<int64_t>& row, std::array<int64_t, 2> starts,
                 int count, RowProgram& program) {
  Shuffle& shuffle = program.shuffles.emplace_back();
  for (int half = 0; half < 2; ++half) {
    Lane lanes[16];
    // Starting no later than this keeps the load inside a row that has 16 bytes.
    int64_t from = std::max<int64_t>(row.source_size * plan.width - 16, 0), furthest = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t place = starts[half] + i, within = place & (plan.width - 1);
      if (within > 0 && i > 0) {
        lanes[i] = {place, lanes[i - 1].origin < 0 ? -1 : lanes[i - 1].origin + 1};
      } else {
        const int64_t j = source_index(row, plan.mode, place / plan.width);
        lanes[i] = {place, j < 0 ? -1 : j * plan.width + within};
      }
      if (lanes[i].origin >= 0) from = std::min(from, lanes[i].origin);
      furthest = std::max(furthest, lanes[i].origin);
    }
    if (furthest >= from + 16 || std::max(from, starts[half]) > INT32_MAX) return false;
    set_half(plan, shuffle, half, lanes, count, from);
  }
  return true;
}

// Covers bytes [first, last) of a row that has at least 32.
bool cover(const Plan& plan, const Axis<int64_t>& row, int64_t first, int64_t last,
           RowProgram& program) {
  for (int64_t at = first; at < last; at += 32) {
    const int64_t start = std::min(at, row.size * plan.width - 32);
    if (!add_shuffle(plan, row, {start, start + 16}, 16, program)) return false;
  }
  return true;
}

// For a run that leaves out at most one element of the row.
RowProgram with_spare(const Plan& plan, const Axis<int64_t>& row, RowProgram program) {
  if (program.run_bytes < row.size * plan.width) {
    program.spare_to = program.run_to ? 0 : row.size - 1;
    program.spare_from = source_index(row, plan.mode, program.spare_to);
  }
  return program;
}

// Where the pairs begin, if the row is the source's elements twice each, and maybe one more.
std::optional<int64_t> first_pair(const Plan& plan, const Axis<int64_t>& row) {
  const int64_t pairs = row.size / 2, first = row.size % 2 && row.source_size == pairs;
  if (plan.mode != Mode::kNearest || pairs * plan.width < 16 || row.size > kLongestDoubled)
    return {};
  for (int64_t i = 0; i < 2 * pairs; ++i) {
    if (source_index(row, plan.mode, first + i) != i / 2) return {};
  }
  return first;
}

// Appends the bytes under one axis, whose first lies at `origin` in the source.
void list_lanes(const Plan& plan, const Source& source, size_t level, int64_t origin,
                std::vector<Lane>& lanes) {
  if (level == source.axes.size()) {
    for (int64_t byte = 0; byte < plan.width; ++byte) {
      lanes.push_back({static_cast<int64_t>(lanes.size()), origin < 0 ? -1 : origin + byte});
    }
    return;
  }
  const Axis<int64_t>& axis = source.axes[level];
  for (int64_t i = 0; i < axis.size; ++i) {
    const int64_t j = source_index(axis, plan.mode, i);
    const int64_t inner = origin < 0 || j < 0 ? -1 : origin + j * axis.source_stride * plan.width;
    list_lanes(plan, source, level + 1, inner, lanes);
  }
}

RowProgram compile_row(const Plan& plan, const Axis<int64_t>& row) {
  const int64_t bytes = row.size * plan.width;
  if (plan.op == Op::kFold || row.source_stride != 1 || bytes < 4) return {};
  RowProgram program;
  if (bytes < 32) {
    const int half = bytes < 8 ? 4 : bytes < 16 ? 8 : 16;
    program.kind = half == 4 ? Kind::kHalves4 : half == 8 ? Kind::kHalves8 : Kind::kHalves16;
    return add_shuffle(plan, row, {0, bytes - half}, half, program) ? program : RowProgram{};
  }
  if (const std::optional<int64_t> first = first_pair(plan, row)) {
    program.kind = Kind::kDoubled;
    program.run_to = *first * plan.width;
    program.run_bytes = row.size / 2 * 2 * plan.width;
    return with_spare(plan, row, program);
  }
  const int64_t kept = std::min(row.size, row.source_size) * plan.width;
  if (row.unchanged() || (plan.mode != Mode::kNearest && kept >= 32)) {
    program.kind = Kind::kRun;
    program.run_to = std::max<int64_t>(row.shift, 0) * plan.width;
    program.run_from = std::max<int64_t>(-row.shift, 0) * plan.width;
    program.run_bytes = kept;
    if (kept + plan.width >= bytes) return with_spare(plan, row, program);
  }
  program.kind = Kind::kMixed;
  const bool covered = ceil_div<int64_t>(bytes - program.run_bytes, 32) < kMostShuffles &&
                       cover(plan, row, 0, program.run_to, program) &&
                       cover(plan, row, program.run_to + program.run_bytes, bytes, program);
  return covered ? program : RowProgram{};
}

TileProgram compile_tile(const Plan& plan, const Source& source) {
  const Axis<int64_t>& row = source.axes.back();
  if (plan.op == Op::kFold || row.source_stride != 1 || row.size * plan.width >= kShortRowBytes ||
      source.extent * plan.width > INT32_MAX) {
    return {};
  }
  // The largest tile that is dense in the output, has a neighbour after it, and is small.
  size_t inside = source.axes.size() - 1;
  int64_t count = row.size;
  while (inside > 1 && source.out_strides[inside - 1] == count) {
    const int64_t more = count * source.axes[inside - 1].size;
    if (more * plan.width > 10 * kMostShuffles || source.out_strides[inside - 2] != more) break;
    // The last tile of each run goes row by row, so a few tiles gain nothing.
    if (source.axes[inside - 2].size < 4 && source.axes[inside - 2].unchanged()) break;
    count = more;
    --inside;
  }
  if (count == row.size || count * plan.width < 16) return {};
  std::vector<Lane> lanes;
  list_lanes(plan, source, inside, 0, lanes);
  TileProgram program{inside - 1, 0, {}};
  for (size_t at = 0, half = 0; at < lanes.size(); half ^= 1) {
    int64_t low = INT32_MAX, high = 0;
    int taken = 0;
    for (; taken < 16 && at + taken < lanes.size(); ++taken) {
      const int64_t origin = lanes[at + taken].origin;
      if (origin < 0) continue;
      if (std::max(high, origin) - std::min(low, origin) >= 16) break;
      low = std::min(low, origin);
      high = std::max(high, origin);
    }
    low = std::min(low, high);
    if (half == 0) program.shuffles.emplace_back();
    // With no second half to come, the first is stored twice.
    for (int h = half; h < 2; ++h)
      set_half(plan, program.shuffles.back(), h, &lanes[at], taken, low);
    program.reach = std::max(program.reach, low + 16);
    at += taken;
  }
  return program;
}

}  // namespace

bool has_short_rows(const Plan& plan) {
  return std::any_of(plan.sources.begin(), plan.sources.end(), [&](const Source& source) {
    return source.axes.back().size * plan.width < kShortRowBytes;
  });
}

void compile_programs(CpuPlan& plan, bool with_tiles) {
  plan.rows.reserve(plan.sources.size());
  plan.tiles.reserve(plan.sources.size());
  for (const Source& source : plan.sources) {
    plan.rows.push_back(compile_row(plan, source.axes.back()));
    plan.tiles.push_back(with_tiles ? compile_tile(plan, source) : TileProgram{});
  }
}

}  // namespace shapesafe::align
