// The steps of a mask that would take Python longer than a small mask takes to write. Each only
// ever accepts: Python handles or explains whatever is wrong or unusual.
#include "span/fields.h"

namespace shapesafe::span {
namespace {

// As `NATIVE_SETTINGS` in shapesafe/_masks/spans.py.
struct Setting {
  enum { kTypes, kFreed, kCodes, kNewOutput, kInt64, kRows, kSpans };
};

// As in shapesafe/_kernels/span/plan.py.
constexpr int64_t kUnlimited = int64_t{1} << 60;
constexpr int64_t kMostPositions = int64_t{1} << 26, kMostSequenceRows = int64_t{1} << 30;

// The width that `size` or `like` gives alone, or a negative number.
int64_t plain_width(const Items& types, py::handle size, py::handle like, py::handle dim,
                    int64_t batch) {
  if (like.is_none()) return small(size);
  if (!size.is_none() || !has_type_in(types, like)) return -1;
  const auto shape =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(like.ptr(), SHAPESAFE_NAME("shape")));
  if (!shape) return PyErr_Clear(), -1;  // A nested tensor has none.
  const Items sizes(shape);
  const int64_t axis = normal_axis(dim, sizes.size());
  if (axis < 0 || sizes.size() < 2 || small(sizes[axis ? 0 : 1]) != batch) return -1;
  return small(sizes[axis]);
}

struct Lengths {
  Column column;
  int64_t batch, width;
  bool is_cpu;
};

// A tensor of lengths that is already on the mask's device. On the CPU they also fit the width.
std::optional<Lengths> plain_lengths(const Items& settings, py::handle lengths, py::handle size,
                                     py::handle like, py::handle dim) {
  const py::handle types = settings[Setting::kTypes];
  const std::optional<TensorFacts> facts = facts_of(types, settings[Setting::kFreed], lengths);
  if (!facts || facts->is_lazy || Items(facts->shape).size() != 1) return std::nullopt;
  PyObject* const code = PyDict_GetItem(settings[Setting::kCodes].ptr(), facts->dtype.ptr());
  const int64_t batch = to_integer(Items(facts->shape)[0]);
  const int64_t width = plain_width(Items(types), size, like, dim, batch);
  const auto device = [](py::handle x) { return attribute(x, SHAPESAFE_NAME("device")); };
  if (!code || width < 0 || !(like.is_none() || device(like).equal(device(lengths)))) {
    return std::nullopt;
  }
  const Column column{facts->address, to_integer(Items(facts->strides)[0]), 0,
                      static_cast<Integer>(to_integer(code))};
  const bool is_cpu = has_flag(lengths, SHAPESAFE_NAME("is_cpu"));
  for (int64_t row = 0; is_cpu && row < batch; ++row) {
    if (const int64_t length = column.at(row); length < 0 || length > width) return std::nullopt;
  }
  return Lengths{column, batch, width, is_cpu};
}

py::object copy_as_int64(const Items& settings, const Lengths& lengths) {
  py::object copy = settings[Setting::kNewOutput](py::make_tuple(lengths.batch), py::make_tuple(1),
                                                  settings[Setting::kInt64]);
  auto* const to = static_cast<int64_t*>(data_of(copy));
  for (int64_t row = 0; row < lengths.batch; ++row) to[row] = lengths.column.at(row);
  return copy;
}

// The `Spans` of plain lengths, or None.
py::object read_lengths(py::handle constants, py::handle lengths, py::handle size, py::handle like,
                        py::handle dim, bool copies) {
  const Items settings(constants);
  const std::optional<Lengths> found = plain_lengths(settings, lengths, size, like, dim);
  if (!found) return py::none();
  auto kept = py::reinterpret_borrow<py::object>(lengths);
  if (copies) {
    kept = found->is_cpu ? copy_as_int64(settings, *found) : call(lengths, SHAPESAFE_NAME("clone"));
  }
  const py::object rows = named_tuple(settings[Setting::kRows], py::make_tuple(kept, 0, 0, 0));
  const py::object device = attribute(lengths, SHAPESAFE_NAME("device"));
  return named_tuple(settings[Setting::kSpans],
                     py::make_tuple(rows, found->batch, found->width, device, true));
}

// A column that is not on the CPU reads as zeros, which fit any width.
std::optional<Column> host_column(py::handle column, py::handle codes) {
  if (PyLong_Check(column.ptr())) {
    return small(column) < 0 ? std::nullopt : std::optional(to_column(column, codes));
  }
  if (!has_flag(column, SHAPESAFE_NAME("is_cpu"))) return Column{0, 0, 0, Integer::kConstant};
  if (call(column, SHAPESAFE_NAME("is_neg")).ptr() == Py_True) return std::nullopt;
  return to_column(column, codes);
}

// Whether the values that are on the host are known to fit the width.
bool rows_fit(py::handle constants, py::handle rows, int64_t batch, py::handle keys) {
  const Items settings(constants), given(rows);
  int overflow = 0;
  const int64_t width = PyLong_AsLongLongAndOverflow(keys.ptr(), &overflow);
  if (width < 0) return PyErr_Clear(), false;
  Column columns[4];
  for (int i = 0; i < 4; ++i) {
    const std::optional<Column> column = host_column(given[i], settings[Setting::kCodes]);
    if (!column) return false;
    columns[i] = *column;
  }
  const auto& [lengths, starts, q_starts, prefixes] = columns;
  int64_t documents = 1;
  if (lengths.type != Integer::kConstant) {
    const Sizes shape = to_sizes(attribute(given[RowsField::kLengths], SHAPESAFE_NAME("shape")));
    if (shape.size() == 2) documents = shape[1];
  }
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t start = starts.at(row), q_start = q_starts.at(row), prefix = prefixes.at(row);
    if (start < 0 || start > width || q_start < 0 || q_start > width) return false;
    if (prefix < 0 || prefix > kUnlimited) return false;
    for (int64_t document = 0, room = width - start; document < documents; ++document) {
      const int64_t length = lengths.at(row, document);
      if (length < 0 || length > room) return false;
      room -= length;
    }
  }
  return batch > 0;  // With no row, the loop has not looked at the constants.
}

// A new mask of `shape` on the CPU, or None where `fits_kernels` would be false.
py::object new_mask(const Items& settings, const MaskSizes& sizes, py::handle constants,
                    const Columns& columns, py::handle dtype, py::handle shape, py::handle holes,
                    int threads) {
  if (sizes.heads <= 0 || sizes.queries <= 0 || sizes.keys <= 0 || sizes.batch <= 0 ||
      sizes.keys > kMostPositions || sizes.queries > kMostPositions ||
      sizes.heads * sizes.queries > kMostSequenceRows ||
      to_integer(Items(constants)[ConstantsField::kDocuments]) > kMostPositions ||
      to_integer(Items(constants)[ConstantsField::kShift]) > 3) {
    return py::none();
  }
  const Items axes(shape);
  Sizes strides(axes.size());
  for (int64_t axis = axes.size() - 1, step = 1; axis >= 0; --axis) {
    strides[axis] = step;
    if (axis > 0) step *= to_integer(axes[axis]);
  }
  py::object out = settings[Setting::kNewOutput](shape, to_tuple(strides), dtype);
  const py::object hidden =
      holes.is_none() ? py::none() : call(holes, SHAPESAFE_NAME("contiguous"));
  write_on_cpu(plan_of(sizes, constants, columns, out), hidden, threads);
  return out;
}

// The mask of rows that have been checked.
py::object write_mask(py::handle given, py::handle counts, py::handle constants, py::handle rows,
                      py::handle dtype, py::handle shape, py::handle holes, int threads) {
  const Items settings(given), count(counts);
  const int64_t keys = small(count[3]);
  const MaskSizes sizes{to_integer(count[0]), small(count[1]), small(count[2]), keys, keys};
  const Columns columns = to_columns(rows, settings[Setting::kCodes]);
  return new_mask(settings, sizes, constants, columns, dtype, shape, holes, threads);
}

// The `(batch, width)` mask of plain lengths on the CPU, or None.
py::object length_mask(py::handle given, py::handle lengths, py::handle size, py::handle like,
                       py::handle dim, py::handle constants, py::handle dtype, int threads) {
  const Items settings(given);
  const std::optional<Lengths> found = plain_lengths(settings, lengths, size, like, dim);
  if (!found || !found->is_cpu) return py::none();
  const auto& [column, batch, width, is_cpu] = *found;
  return new_mask(settings, {batch, 1, 1, width, width}, constants, {column}, dtype,
                  py::make_tuple(batch, width), py::none(), threads);
}

const Bindings bindings([](py::module_& module) {
  module.def("span_read_lengths", &read_lengths);
  module.def("span_rows_fit", &rows_fit);
  module.def("span_write_mask", &write_mask);
  module.def("span_length_mask", &length_mask);
});

}  // namespace
}  // namespace shapesafe::span
