// Turns index maps into byte shuffles. Crops, every pad and upsampling read at most 16
// neighbouring bytes for each 16 that they write, so one mechanism serves them all.
#include <algorithm>

#include "align/cpu.h"

namespace shapesafe::align {
namespace {

using Kind = RowProgram::Kind;

// More would outgrow the L1 cache, and the plan cache would hold them.
constexpr int64_t kMostShuffles = 640;

// From here up, a row's own loop is as fast as a tile program.
constexpr int64_t kShortRowBytes = 64;

// A byte of the output, and the byte of the source that it copies: -1 for the constant.
struct Lane {
  int64_t place, origin;
};

Shuffle make_shuffle(const Plan& plan, const Lane* lanes, int count, int64_t from) {
  Shuffle shuffle{{}, {}, static_cast<int32_t>(from), static_cast<int32_t>(lanes[0].place)};
  const auto* fill = reinterpret_cast<const uint8_t*>(plan.fill.data());
  for (int i = 0; i < count; ++i) {
    const bool constant = lanes[i].origin < 0;
    shuffle.order[i] = constant ? 0x80 : static_cast<uint8_t>(lanes[i].origin - from);
    shuffle.constant[i] = constant ? fill[lanes[i].place & (plan.width - 1)] : 0;
  }
  return shuffle;
}

// Adds a shuffle whose lanes make the row's bytes `place(0)` to `place(15)`, if one can.
template <typename Place>
bool add_shuffle(const Plan& plan, const Axis<int64_t>& row, const Place& place,
                 RowProgram& program) {
  Lane lanes[16];
  // Starting no later than this keeps the load inside a row that has 16 bytes.
  int64_t from = std::max<int64_t>(row.source_size * plan.width - 16, 0), furthest = 0;
  for (int i = 0; i < 16; ++i) {
    const int64_t within = place(i) & (plan.width - 1);
    if (within > 0 && i > 0 && place(i) == place(i - 1) + 1) {
      lanes[i] = {place(i), lanes[i - 1].origin < 0 ? -1 : lanes[i - 1].origin + 1};
    } else {
      const int64_t j = source_index(row, plan.mode, place(i) / plan.width);
      lanes[i] = {place(i), j < 0 ? -1 : j * plan.width + within};
    }
    if (lanes[i].origin >= 0) from = std::min(from, lanes[i].origin);
    furthest = std::max(furthest, lanes[i].origin);
  }
  if (furthest >= from + 16 || std::max(from, lanes[0].place) > INT32_MAX) return false;
  program.shuffles.push_back(make_shuffle(plan, lanes, 16, from));
  return true;
}

// Covers bytes [first, last) of the row. After the first, shuffles start at `phase` modulo 16.
bool cover(const Plan& plan, const Axis<int64_t>& row, int64_t first, int64_t last, int64_t phase,
           RowProgram& program) {
  for (int64_t at = first; at < last; at += 16 - (at + 16 - phase) % 16) {
    const int64_t start = std::min(at, row.size * plan.width - 16);
    if (!add_shuffle(plan, row, [&](int i) { return start + i; }, program)) return false;
  }
  return true;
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

}  // namespace

RowProgram compile_row(const Plan& plan, const Axis<int64_t>& row) {
  const int64_t bytes = row.size * plan.width;
  if (plan.op == Op::kFold || row.source_stride != 1 || bytes < 4) return {};
  RowProgram program;
  if (bytes < 16) {
    const int half = bytes < 8 ? 4 : 8;
    const auto place = [&](int i) { return i % half + (i / half == 1 ? bytes - half : 0); };
    program.kind = half == 4 ? Kind::kNarrow4 : Kind::kNarrow8;
    return add_shuffle(plan, row, place, program) ? program : RowProgram{};
  }
  const int64_t kept = std::min(row.size, row.source_size) * plan.width;
  if (row.unchanged() || (plan.mode != Mode::kNearest && (kept == bytes || kept > 32))) {
    program.run_to = std::max<int64_t>(row.shift, 0) * plan.width;
    program.run_from = std::max<int64_t>(-row.shift, 0) * plan.width;
    program.run_bytes = kept;
  }
  const int64_t needed = ceil_div<int64_t>(bytes - program.run_bytes, 16) + 2;
  if (needed > kMostShuffles) return {};
  // On a Zen 1 a store across a 16-byte boundary takes five cycles, not one.
  const bool phased = program.run_bytes == 0 && bytes >= kShortRowBytes &&
                      needed * (16 / plan.width) <= kMostShuffles;
  const int64_t step = phased ? plan.width : 16, run_end = program.run_to + program.run_bytes;
  for (int64_t address = 0; address < 16; address += step) {
    const auto first = static_cast<int32_t>(program.shuffles.size());
    const int64_t phase = (16 - address + run_end) % 16;
    if (!cover(plan, row, 0, program.run_to, 0, program)) return {};
    if (!cover(plan, row, run_end, bytes, phase, program)) return {};
    const std::pair span{first, static_cast<int32_t>(program.shuffles.size())};
    std::fill_n(program.phases.begin() + address, step, span);
  }
  program.kind = program.shuffles.empty() ? Kind::kRun : Kind::kMixed;
  return program;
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
    if (more * plan.width > 4 * kMostShuffles || source.out_strides[inside - 2] != more) break;
    // The last tile of each run goes row by row, so a few tiles gain nothing.
    if (source.axes[inside - 2].size < 4 && source.axes[inside - 2].unchanged()) break;
    count = more;
    --inside;
  }
  if (count == row.size || count * plan.width < 16) return {};
  std::vector<Lane> lanes;
  list_lanes(plan, source, inside, 0, lanes);
  TileProgram program{inside - 1, 0, {}};
  for (size_t at = 0; at < lanes.size();) {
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
    program.shuffles.push_back(make_shuffle(plan, &lanes[at], taken, low));
    program.reach = std::max(program.reach, low + 16);
    at += taken;
  }
  return program;
}

}  // namespace shapesafe::align
