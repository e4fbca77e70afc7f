#include "align/planner.h"

#include <cmath>
#include <numeric>

#include "align/fields.h"

namespace shapesafe::align {
namespace {

// For each axis, its place among those that may change, or -1.
std::optional<Sizes> changing_axes(const Call& call) {
  Sizes places(call.rank);
  std::fill(places.begin(), places.end(), -1);
  const py::handle given = call.multiple.is_none() ? call.size : call.multiple;
  const int64_t entries = PyTuple_Check(given.ptr()) ? Items(given).size() : -1;
  int64_t count = 0;
  if (!call.dims.is_none()) {
    for (const Items dims(call.dims); count < dims.size(); ++count) {
      const int64_t axis = normal_axis(dims[count], call.rank);
      if (axis < 0 || axis == call.dim || places[axis] >= 0) return {};
      places[axis] = count;
    }
  } else {
    const bool trailing = call.function == Call::kFit && PyTuple_Check(call.size.ptr());
    const bool evident = call.function == Call::kCat ? call.dim == 1 : call.rank >= 4;
    const bool last = call.function == Call::kFit && !call.size.is_none();
    count = trailing ? entries : evident ? call.rank - 2 : last ? 1 : -1;
    if (count < 0 || count > call.rank) return {};
    std::iota(places.end() - count, places.end(), 0);
  }
  if (entries >= 0 && entries != count) return {};
  return places;
}

int64_t entry(py::handle given, int64_t place) {
  return small(PyTuple_Check(given.ptr()) ? Items(given)[place] : given);
}

// The size that an axis takes, or -1.
int64_t target_size(const Call& call, int64_t axis, int64_t place) {
  int64_t least = INT64_MAX, most = 0;
  for (const Sizes& shape : call.shapes) {
    least = std::min(least, shape[axis]);
    most = std::max(most, shape[axis]);
  }
  const bool limited = !call.tolerance.is_none();
  const double tolerance = limited ? PyFloat_AsDouble(call.tolerance.ptr()) : 1;
  if (PyErr_Occurred()) return PyErr_Clear(), -1;
  if (!call.has_target()) {
    const bool broadcasts = call.function == Call::kAdd && least == 1 && most > 1;
    return broadcasts || most - least > tolerance ? -1 : most % 2 ? most : least;
  }
  int64_t target;
  if (!call.like.is_none()) {
    target = small(Items(call.like)[axis]);
  } else if (!call.multiple.is_none()) {
    const int64_t multiple = entry(call.multiple, place);
    target = multiple > 0 ? (most + multiple - 1) / multiple * multiple : -1;
  } else {
    target = is_text(call.size, "max")   ? most
             : is_text(call.size, "min") ? least
                                         : entry(call.size, place);
  }
  return limited && std::max(most - target, target - least) > tolerance ? -1 : target;
}

// The default tolerance with a target, as `_check_is_border` in shapesafe/_align/shapes.py.
bool is_border(const Sizes& shape, const Sizes& aligned, const Sizes& places) {
  int64_t least = kLargestSize, most = 0;
  for (int64_t axis = 0; axis < shape.size(); ++axis) {
    if (places[axis] < 0) continue;
    const int64_t crop = shape[axis] - aligned[axis];
    if (crop < -1 || crop > std::max<int64_t>(shape[axis] / 3, 1)) return false;
    if (shape[axis] > 1) least = std::min(least, std::max<int64_t>(crop, 0));
    most = std::max(most, crop);
  }
  return most <= 2 * least + 2;
}

bool align_shapes(Call& call) {
  call.aligned = call.shapes;
  const std::optional<Sizes> places = changing_axes(call);
  if (!places) return false;
  const bool joins = call.function == Call::kCat || call.function == Call::kAdd;
  for (int64_t axis = 0; axis < call.rank; ++axis) {
    if ((*places)[axis] >= 0) {
      const int64_t target = target_size(call, axis, (*places)[axis]);
      if (target <= 0) return false;
      for (Sizes& shape : call.aligned) shape[axis] = target;
    } else if (joins ? axis != call.dim : axis == 0 && call.dims.is_none()) {
      for (const Sizes& shape : call.shapes) {
        if (shape[axis] != call.shapes[0][axis]) return false;
      }
    }
  }
  if (!call.tolerance.is_none() || call.function == Call::kFit || call.resizes) return true;
  for (size_t i = 0; i < call.shapes.size(); ++i) {
    if (!is_border(call.shapes[i], call.aligned[i], *places)) return false;
  }
  return true;
}

bool can_interpolate(const Call& call, py::handle dtype) {
  const std::vector<Sizes>& aligned = call.aligned;
  for (size_t i = 0; i < aligned.size(); ++i) {
    const int64_t changed =
        std::inner_product(aligned[i].begin(), aligned[i].end(), call.shapes[i].begin(), int64_t{0},
                           std::plus<>(), std::not_equal_to<>());
    if (changed > 3) return false;
  }
  return call.function != Call::kAdd &&
         attribute(dtype, SHAPESAFE_NAME("is_floating_point")).ptr() == Py_True &&
         to_integer(attribute(dtype, SHAPESAFE_NAME("itemsize"))) > 1;
}

// Of the axes from the innermost in memory, the one at `place`.
int64_t inner_axis(int64_t place, int64_t rank, bool channels_last) {
  if (!channels_last || place == rank - 1) return rank - 1 - place;
  return place == 0 ? 1 : rank - place;
}

bool is_channels_last(const Sizes& shape, const Sizes& strides) {
  const int64_t rank = shape.size();
  if ((rank != 4 && rank != 5) || strides[1] == 0) return false;
  for (int64_t place = 0, floor = strides[1]; place < rank; ++place) {
    const int64_t axis = inner_axis(place, rank, true);
    if (strides[axis] < floor || (axis == 0 && floor == strides[1])) return false;
    floor = strides[axis] * shape[axis];
  }
  return true;
}

// The `Plan` for the output that operands [first, last) make, or None if none of them changes.
py::object plan_of(py::handle plan_type, py::handle rule, const Call& call, const Items& operands,
                   int64_t first, int64_t last) {
  if (std::equal(&call.aligned[first], &call.aligned[0] + last, &call.shapes[first])) {
    return py::none();
  }
  py::tuple described(last - first), aligned(last - first);
  for (int64_t i = first; i < last; ++i) {
    PyTuple_SET_ITEM(described.ptr(), i - first, operands[i].inc_ref().ptr());
    PyTuple_SET_ITEM(aligned.ptr(), i - first, to_tuple(call.aligned[i]).release().ptr());
  }
  const Output output = output_of(call, operands, first, last);
  const Items one(operands[first]);
  const py::handle op =
      call.function == Call::kAdd ? SHAPESAFE_NAME("add") : SHAPESAFE_NAME("copy");
  const py::object dim = call.dim < 0 ? py::object(py::none()) : py::int_(call.dim);
  const py::tuple fields =
      py::make_tuple(op, dim, rule, aligned, one[Description::kDtype], one[Description::kDevice],
                     described, to_tuple(output.shape), to_tuple(output.strides), py::dict());
  return named_tuple(plan_type, fields);
}

// Reads the shapes of operands that are of one dtype, device and rank, and are not empty.
bool read_shapes(const Items& operands, Call& call) {
  const Items first(operands[0]);
  call.rank = Items(first[Description::kShape]).size();
  call.shapes.reserve(operands.size());
  for (int64_t i = 0; i < operands.size(); ++i) {
    const Items one(operands[i]);
    const Sizes& shape = call.shapes.emplace_back(to_sizes(one[Description::kShape]));
    if (shape.size() != call.rank || call.rank == 0 || shape.is_empty() ||
        *std::max_element(shape.begin(), shape.end()) > kLargestSize ||
        one[Description::kIsLazy].ptr() == Py_True ||
        !one[Description::kDtype].is(first[Description::kDtype]) ||
        !one[Description::kDevice].equal(first[Description::kDevice])) {
      return false;
    }
  }
  return call.like.is_none() || Items(call.like).size() == call.rank;
}

py::object plan_call(py::handle plan_type, py::handle rule_for, py::handle name,
                     py::handle described, py::handle dim, py::handle like, py::handle given) {
  const Items operands(described), options(given);
  const auto function = to_enum<Call::Function>(name, {"cat", "add", "align", "fit"});
  const std::optional<Call> call = usual_call(function, operands, dim, like, options);
  if (!call) return py::none();
  auto rule = py::reinterpret_borrow<py::object>(options[OptionsField::kRule]);
  if (mode_of(Items(rule)) == Mode::kConstant) {
    rule = rule_for(rule, Items(operands[0])[Description::kDtype]);
  }
  if (function == Call::kCat || function == Call::kAdd) {
    return py::make_tuple(plan_of(plan_type, rule, *call, operands, 0, operands.size()));
  }
  py::tuple plans(operands.size());
  for (int64_t i = 0; i < operands.size(); ++i) {
    plans[i] = plan_of(plan_type, rule, *call, operands, i, i + 1);
  }
  return std::move(plans);
}

const Bindings bindings([](py::module_& module) { module.def("align_plan", &plan_call); });

}  // namespace

std::optional<Call> usual_call(Call::Function function, const Items& operands, py::handle dim,
                               py::handle like, const Items& options) {
  const Mode mode = mode_of(Items(options[OptionsField::kRule]));
  Call call{function,
            {},
            {},
            0,
            -1,
            like,
            options[OptionsField::kSize],
            options[OptionsField::kDims],
            options[OptionsField::kTolerance],
            options[OptionsField::kMultiple],
            mode == Mode::kLinear || mode == Mode::kNearest};
  if (!read_shapes(operands, call)) return {};
  if (function == Call::kCat && (call.dim = normal_axis(dim, call.rank)) < 0) return {};
  if (!align_shapes(call)) return {};
  if (mode == Mode::kLinear && !can_interpolate(call, Items(operands[0])[Description::kDtype])) {
    return {};
  }
  return call;
}

Output output_of(const Call& call, const Items& operands, int64_t first, int64_t last) {
  Output output{call.aligned[first], Sizes(call.rank), call.dim};
  bool channels_last = true;
  for (int64_t i = first; i < (call.function == Call::kAdd ? first + 1 : last); ++i) {
    if (i > first) output.shape[call.dim] += call.aligned[i][call.dim];
    const Sizes strides = to_sizes(Items(operands[i])[Description::kStrides]);
    channels_last = channels_last && is_channels_last(call.shapes[i], strides);
  }
  for (int64_t place = 0, step = 1; place < call.rank; ++place) {
    const int64_t axis = inner_axis(place, call.rank, channels_last);
    output.strides[axis] = step;
    if (step > INT64_MAX / output.shape[axis]) throw std::overflow_error("the output is too large");
    step *= output.shape[axis];
  }
  return output;
}

}  // namespace shapesafe::align
