#include "runtime/bindings.h"

#include <algorithm>
#include <utility>

#include "convert/geometry.h"
#include "convert/system.h"
#include "runtime/pages.h"

namespace shapesafe::convert {
namespace {

// The jobs of a flat list of their fields. Checked here, since a worker thread must not throw.
std::vector<Job> read_table(const std::vector<int64_t>& fields) {
  constexpr size_t kFields = sizeof(Job) / sizeof(int64_t);
  if (fields.size() % kFields != 0) throw std::invalid_argument("the table ends inside a job");
  std::vector<Job> jobs(fields.size() / kFields);
  if (!jobs.empty()) memcpy(jobs.data(), fields.data(), jobs.size() * sizeof(Job));
  for (const Job& job : jobs) {
    const bool known = std::min(job.from, job.to) >= 0 && std::max(job.from, job.to) < kFormats;
    const bool has_blocks = std::min({job.columns, job.block_rows, job.block_columns}) > 0;
    if (!known || (job.from == kBytes) != (job.to == kBytes) || (job.scales && !has_blocks)) {
      throw std::invalid_argument("a convert job has unknown formats or empty blocks");
    }
  }
  return jobs;
}

// Tensors that were allocated together lie end to end. Advised as one range, the small ones get
// huge pages too.
void advise_outputs(std::vector<std::pair<int64_t, int64_t>> ranges) {
  constexpr int64_t kAllocatorGap = 16 << 10;
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 0; i < ranges.size();) {
    const int64_t first = ranges[i].first;
    int64_t end = first;
    for (; i < ranges.size() && ranges[i].first <= end + kAllocatorGap; ++i) {
      end = std::max(end, ranges[i].first + ranges[i].second);
    }
    advise_output(reinterpret_cast<void*>(first), end - first);
  }
}

const Bindings bindings([](py::module_& module) {
  module.attr("convert_reads_files") = static_cast<bool>(SHAPESAFE_READS_FILES);
  module.def("convert_advise", &advise_outputs);
  module.def("convert_cpu", [](const std::vector<int64_t>& fields, uintptr_t flags, int threads) {
    const std::vector<Job> jobs = read_table(fields);
    const py::gil_scoped_release release;
    const ReadFailure failure =
        run_cpu(jobs.data(), jobs.size(), reinterpret_cast<int32_t*>(flags), std::max(threads, 1));
    return std::pair{failure.job, failure.error};
  });
#ifdef SHAPESAFE_WITH_CUDA
  module.def("convert_cuda",
             [](const std::vector<int64_t>& fields, uintptr_t flags, uintptr_t stream) {
               const std::vector<Job> jobs = read_table(fields);
               for (const Job& job : jobs) {
                 if (job.file >= 0) throw std::invalid_argument("the CUDA kernel reads no files");
               }
               run_cuda(jobs.data(), jobs.size(), reinterpret_cast<int32_t*>(flags), stream);
             });
#endif
});

}  // namespace
}  // namespace shapesafe::convert
