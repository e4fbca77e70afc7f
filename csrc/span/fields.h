// Reads the named tuples of shapesafe/_kernels/span/plan.py, by the places of their fields.
#pragma once

#include "runtime/python.h"
#include "span/geometry.h"
#include "span/holes.h"

namespace shapesafe::span {

struct RowsField {
  enum { kLengths, kStart, kQStart, kPrefix };
};

struct ConstantsField {
  enum { kInside, kOutside, kShift, kLeft, kRight, kChunk, kReach, kDocuments, kPadLeft, kRescue };
};

struct MaskSizes {
  int64_t batch, heads, queries, keys, stride;
};

// An int, or a tensor whose dtype is a key of `codes`.
inline Column to_column(py::handle column, py::handle codes) {
  if (PyLong_Check(column.ptr())) return {to_integer(column), 0, 0, Integer::kConstant};
  const Sizes strides = to_sizes(call(column, SHAPESAFE_NAME("stride")));
  const py::object code = codes[attribute(column, SHAPESAFE_NAME("dtype"))];
  return {reinterpret_cast<int64_t>(data_of(column)), strides[0], strides[strides.size() - 1],
          static_cast<Integer>(to_integer(code))};
}

using Columns = std::array<Column, 4>;  // In the order of `RowsField`.

inline Columns to_columns(py::handle rows, py::handle codes) {
  Columns columns;
  for (int i = 0; i < 4; ++i) columns[i] = to_column(Items(rows)[i], codes);
  return columns;
}

inline Plan plan_of(const MaskSizes& sizes, py::handle constants, const Columns& columns,
                    py::handle out) {
  using Field = ConstantsField;
  const Items fields(constants);
  const auto bits = [&](int64_t i) { return static_cast<uint64_t>(to_integer(fields[i])); };
  const auto field = [&](int64_t i) { return static_cast<int32_t>(to_integer(fields[i])); };
  Plan plan{{bits(Field::kInside), bits(Field::kOutside), field(Field::kShift), field(Field::kLeft),
             field(Field::kRight), field(Field::kChunk), field(Field::kReach),
             field(Field::kDocuments), field(Field::kPadLeft), field(Field::kRescue)},
            sizes.batch,
            static_cast<int32_t>(sizes.heads),
            static_cast<int32_t>(sizes.queries),
            static_cast<int32_t>(sizes.keys),
            static_cast<int32_t>(sizes.stride) << field(Field::kShift),
            static_cast<char*>(data_of(out)),
            columns[RowsField::kLengths],
            columns[RowsField::kStart],
            columns[RowsField::kQStart],
            columns[RowsField::kPrefix],
            {}};
  if (plan.chunk) plan.by_chunk = Divisor<int32_t>::of(plan.chunk);
  return plan;
}

// The rows must have been checked. `holes` is None, or a contiguous bool tensor of `(batch, keys)`.
inline void write_on_cpu(const Plan& plan, py::handle holes, int threads) {
  const auto* hidden = holes.is_none() ? nullptr : static_cast<uint8_t*>(data_of(holes));
  const ReleaseGilIfLarge release(plan.bytes());
  hidden ? run_cpu_with_holes(plan, hidden, threads) : run_cpu(plan, threads);
}

}  // namespace shapesafe::span
