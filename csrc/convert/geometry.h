// The convert kernel's plan, and where each value finds its scale. Shared by the CPU and CUDA.
#pragma once

#include "convert/formats.h"
#include "runtime/divisor.h"

namespace shapesafe::convert {

// One run of values to convert: a row of the table that native.py builds.
struct Job {
  int64_t file;    // A descriptor, or -1 if `source` is an address.
  int64_t source;  // An offset in the file, or an address.
  int64_t out;
  int64_t count;
  int64_t from, to;
  int64_t tag;     // Which flag to raise.
  int64_t scales;  // The address of a row-major grid of floats, or 0.
  int64_t first;   // Where the run starts in the whole weight, which is `columns` wide.
  int64_t columns, block_rows, block_columns;
};

struct ScaleRun {
  float scale;
  int64_t length;  // How many values, from the one asked for, share it.
};

class ScaleGrid {
 public:
  static ScaleGrid of(const Job& job) {
    ScaleGrid grid{};
    if (job.scales == 0) return grid;
    grid.scales_ = reinterpret_cast<const float*>(job.scales);
    grid.first_ = job.first;
    grid.columns_ = job.columns;
    grid.block_columns_ = job.block_columns;
    grid.width_ = ceil_div(job.columns, job.block_columns);
    grid.by_columns_ = Divisor<int64_t>::of(job.columns);
    grid.by_block_rows_ = Divisor<int64_t>::of(job.block_rows);
    grid.by_block_columns_ = Divisor<int64_t>::of(job.block_columns);
    return grid;
  }

  // The scale of the job's value number `index`.
  SHAPESAFE_HD ScaleRun at(int64_t index) const {
    if (scales_ == nullptr) return {1.0f, INT64_MAX};
    const int64_t row = by_columns_.divide(first_ + index);
    const int64_t column = first_ + index - row * columns_;
    const int64_t block = by_block_columns_.divide(column);
    const int64_t end = smaller((block + 1) * block_columns_, columns_);
    return {scales_[by_block_rows_.divide(row) * width_ + block], end - column};
  }

 private:
  const float* scales_;
  int64_t first_, columns_, block_columns_, width_;
  Divisor<int64_t> by_columns_, by_block_rows_, by_block_columns_;
};

// The first job whose read failed, if any. An `error` of 0 means that its file ended.
struct ReadFailure {
  int64_t job = -1;
  int error = 0;
};

// Both set `flags[job.tag]` to 1 where a value is out of range. CUDA takes no files.
ReadFailure run_cpu(const Job* jobs, int64_t count, int32_t* flags, int threads);
void run_cuda(const Job* jobs, int64_t count, int32_t* flags, uintptr_t stream);

}  // namespace shapesafe::convert
