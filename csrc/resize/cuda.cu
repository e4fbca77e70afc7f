// Turns a plan into a launch of the resize kernel.
#include <algorithm>

#include "resize/threads.h"

namespace shapesafe::resize {
namespace {

// A group of planes is made smaller while there are fewer threads than this, and each reads more.
constexpr int64_t kEnoughThreads = 64 << 10, kFewReads = 256;

std::vector<Axis> axes_of(const Plan& plan) {
  std::vector<Axis> axes(plan.batch);
  axes.insert(axes.end(), plan.resized.begin(), plan.resized.end());
  axes.push_back(plan.lanes);
  return axes;
}

template <typename T>
bool has_chunks(const Plan& plan, const T* out, const T* source) {
  int64_t offsets = plan.lanes.size;
  for (const Axis& axis : plan.batch) offsets |= axis.source_stride | axis.out_stride;
  for (const Axis& axis : plan.resized) offsets |= axis.source_stride | axis.out_stride;
  const auto addresses = reinterpret_cast<uintptr_t>(out) | reinterpret_cast<uintptr_t>(source);
  return plan.lanes.source_stride == 1 && (offsets * sizeof(T) | addresses) % kChunkBytes == 0;
}

int planes_in_group(const Plan& plan, const Axis& along) {
  int64_t writes = 1, reads = 1;
  for (const Axis& axis : axes_of(plan)) writes *= axis.size, reads *= axis.source_size;
  const int64_t fewest_threads = std::min(kEnoughThreads, reads / kFewReads);
  for (const int planes : {kManyPlanes, kFewPlanes}) {
    if (along.size >= planes && writes / planes >= fewest_threads) return planes;
  }
  return 1;
}

template <typename Index, typename T>
void launch_with(const Plan& plan, T* out, const T* source, uintptr_t stream) {
  const auto index = [](int64_t value) { return static_cast<Index>(value); };
  DevicePlan<T, Index> made{};
  made.out = out, made.source = source, made.threads = 1, made.transposed = plan.transposed;
  made.has_chunks = has_chunks(plan, out, source);
  const Axis* along = &plan.lanes;
  made.members = made.has_chunks ? Chunk<T>::kSize : 1;
  if (!made.has_chunks && !plan.batch.empty()) {
    along = &*std::max_element(plan.batch.begin(), plan.batch.end(),
                               [](const Axis& a, const Axis& b) { return a.size < b.size; });
    made.members = planes_in_group(plan, *along);
  }
  made.member_source_stride = index(along->source_stride);
  made.member_out_stride = index(along->out_stride);

  const auto digit = [&](const Axis& axis, int members) {
    const Index threads = index(ceil_div<int64_t>(axis.size, members));
    made.threads *= threads;
    // The stride of a single element may be any number.
    return DeviceAxis<Index>{threads, index(axis.source_size > 1 ? axis.source_stride : 0),
                             index(axis.out_stride), Divisor<Index>::of(threads)};
  };
  const auto kept = [&](const Axis& axis) {
    const int members = &axis == along ? made.members : 1;
    return KeptAxis<Index>{digit(axis, members), members, index(axis.size - members)};
  };
  made.lanes = kept(plan.lanes);
  for (auto axis = plan.resized.rbegin(); axis != plan.resized.rend() && axis->changes(); ++axis) {
    const auto map = Map<Index>::of(plan, *axis);
    made.resized[made.resized_rank++] = {digit(*axis, 1), map, Wide<T>(1.0 / map.unit)};
  }
  for (auto axis = plan.batch.rbegin(); axis != plan.batch.rend(); ++axis) {
    made.batch[made.batch_rank++] = kept(*axis);
  }
  launch<Resize, 1>(made, made.threads, stream);
}

// Whether every offset, and every position in a `Map`, is well within 32 bits.
bool is_narrow(const Plan& plan) {
  int64_t source_extent = 1, out_extent = 1, reach = 0;
  for (const Axis& axis : axes_of(plan)) {
    source_extent += (axis.source_size - 1) * axis.source_stride;
    out_extent += (axis.size - 1) * axis.out_stride;
    if (axis.changes()) reach = std::max(reach, 2 * (axis.size + 1) * (axis.source_size + 1));
  }
  return std::max({source_extent, out_extent, reach}) < int64_t{1} << 30;
}

}  // namespace

void run_cuda(const Plan& plan, void* out, const void* source, uintptr_t stream) {
  if (plan.batch.size() > kMostBatchAxes) throw std::length_error("the tensor has too many axes");
  with_number(plan.number, [&](auto zero) {
    using T = decltype(zero);
    const auto launcher = is_narrow(plan) ? launch_with<int32_t, T> : launch_with<int64_t, T>;
    launcher(plan, static_cast<T*>(out), static_cast<const T*>(source), stream);
  });
}

}  // namespace shapesafe::resize
