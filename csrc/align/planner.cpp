// Plans the usual calls, as shapesafe/_align/planning.py does a hundred times slower. It only ever
// accepts: whatever is wrong or unusual gives None, and Python then plans it or explains it.
#include <cmath>
#include <numeric>

#include "align/fields.h"
#include "runtime/python.h"

namespace shapesafe::align {
namespace {

// Past this, sums and products of two sizes might overflow.
constexpr int64_t kLargestSize = int64_t{1} << 30;

struct Call {
  enum Function { kCat, kAdd, kAlign, kFit } function;
  std::vector<Sizes> shapes;
  int64_t rank;
  int64_t dim;  // Of a cat, or -1.
  py::handle like, size, dims, tolerance, multiple;
  bool resizes;

  bool has_target() const { return !(like.is_none() && size.is_none() && multiple.is_none()); }
};

// A small integer, or -1.
int64_t small(py::handle number) {
  int overflow = 0;
  const int64_t value =
      PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow) : -1;
  return value > kLargestSize ? -1 : value;
}

// An axis that may be negative as one that is not, or -1.
int64_t normal_axis(py::handle given, int64_t rank) {
  int overflow = 0;
  if (!PyLong_CheckExact(given.ptr())) return -1;
  const int64_t axis = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
  return overflow || axis < -rank || axis >= rank ? -1 : (axis + rank) % rank;
}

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
  if (!limited && (call.function == Call::kFit || call.resizes)) return target;
  for (const int64_t size : {least, most}) {
    const double limit = limited ? tolerance : std::max<int64_t>(std::max(size, target) / 3, 1);
    if (std::abs(size - target) > limit) return -1;
  }
  return target;
}

// Brings `aligned`, a copy of the shapes, to the target.
bool align_shapes(const Call& call, std::vector<Sizes>& aligned) {
  const std::optional<Sizes> places = changing_axes(call);
  if (!places) return false;
  const bool joins = call.function == Call::kCat || call.function == Call::kAdd;
  for (int64_t axis = 0; axis < call.rank; ++axis) {
    if ((*places)[axis] >= 0) {
      const int64_t target = target_size(call, axis, (*places)[axis]);
      if (target <= 0) return false;
      for (Sizes& shape : aligned) shape[axis] = target;
    } else if (joins ? axis != call.dim : axis == 0 && call.dims.is_none()) {
      for (const Sizes& shape : call.shapes) {
        if (shape[axis] != call.shapes[0][axis]) return false;
      }
    }
  }
  return true;
}

bool can_interpolate(const Call& call, const std::vector<Sizes>& aligned, py::handle dtype) {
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

class Planner {
 public:
  Planner(py::handle plan_type, py::handle rule, const Call& call, const Items& operands,
          const std::vector<Sizes>& aligned)
      : plan_type_(plan_type), rule_(rule), call_(call), operands_(operands), aligned_(aligned) {}

  // The `Plan` for the output that operands [first, last) make, or None if none of them changes.
  py::object plan(int64_t first, int64_t last) const {
    if (std::equal(&aligned_[first], &aligned_[0] + last, &call_.shapes[first])) return py::none();
    py::tuple described(last - first), aligned(last - first);
    Sizes shape = aligned_[first], strides(call_.rank);
    bool channels_last = true;
    for (int64_t i = first; i < last; ++i) {
      PyTuple_SET_ITEM(described.ptr(), i - first, operands_[i].inc_ref().ptr());
      PyTuple_SET_ITEM(aligned.ptr(), i - first, to_tuple(aligned_[i]).release().ptr());
      if (i > first && call_.function == Call::kAdd) continue;
      if (i > first) shape[call_.dim] += aligned_[i][call_.dim];
      const Sizes steps = to_sizes(Items(operands_[i])[Description::kStrides]);
      channels_last = channels_last && is_channels_last(call_.shapes[i], steps);
    }
    for (int64_t place = 0, step = 1; place < call_.rank; ++place) {
      const int64_t axis = inner_axis(place, call_.rank, channels_last);
      strides[axis] = step;
      if (step > INT64_MAX / shape[axis]) throw std::overflow_error("the output is too large");
      step *= shape[axis];
    }
    const Items one(operands_[first]);
    const py::handle op =
        call_.function == Call::kAdd ? SHAPESAFE_NAME("add") : SHAPESAFE_NAME("copy");
    const py::object dim = call_.dim < 0 ? py::object(py::none()) : py::int_(call_.dim);
    const py::tuple fields =
        py::make_tuple(op, dim, rule_, aligned, one[Description::kDtype], one[Description::kDevice],
                       described, to_tuple(shape), to_tuple(strides), py::dict());
    auto* const type = reinterpret_cast<PyTypeObject*>(plan_type_.ptr());
    return owned(PyTuple_Type.tp_new(type, py::make_tuple(fields).ptr(), nullptr));
  }

 private:
  py::handle plan_type_, rule_;
  const Call& call_;
  const Items& operands_;
  const std::vector<Sizes>& aligned_;
};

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

py::object plan_call(py::handle plan_type, py::handle rule_for, py::handle function,
                     py::handle described, py::handle dim, py::handle like, py::handle given) {
  const Items operands(described), options(given), rule(options[OptionsField::kRule]);
  const bool is_linear = is_text(rule[RuleField::kMode], "linear");
  Call call{is_text(function, "cat")     ? Call::kCat
            : is_text(function, "add")   ? Call::kAdd
            : is_text(function, "align") ? Call::kAlign
                                         : Call::kFit,
            {},
            0,
            -1,
            like,
            options[OptionsField::kSize],
            options[OptionsField::kDims],
            options[OptionsField::kTolerance],
            options[OptionsField::kMultiple],
            is_linear || is_text(rule[RuleField::kMode], "nearest")};
  if (!read_shapes(operands, call)) return py::none();
  if (call.function == Call::kCat && (call.dim = normal_axis(dim, call.rank)) < 0)
    return py::none();
  std::vector<Sizes> aligned = call.shapes;
  if (!align_shapes(call, aligned)) return py::none();
  if (is_linear && !can_interpolate(call, aligned, Items(operands[0])[Description::kDtype])) {
    return py::none();
  }

  auto checked = py::reinterpret_borrow<py::object>(options[OptionsField::kRule]);
  if (is_text(rule[RuleField::kMode], "constant")) {
    checked = rule_for(checked, Items(operands[0])[Description::kDtype]);
  }
  const Planner planner(plan_type, checked, call, operands, aligned);
  if (call.function == Call::kCat || call.function == Call::kAdd) {
    return py::make_tuple(planner.plan(0, operands.size()));
  }
  py::tuple plans(operands.size());
  for (int64_t i = 0; i < operands.size(); ++i) plans[i] = planner.plan(i, i + 1);
  return std::move(plans);
}

// torch.cat crashes on a view at an offset into a freed storage, where `describe` raises.
bool may_be_freed(py::handle x) {
  try {
    return to_integer(call(x, SHAPESAFE_NAME("storage_offset"))) != 0 &&
           to_integer(call(call(x, SHAPESAFE_NAME("untyped_storage")), SHAPESAFE_NAME("nbytes"))) ==
               0;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return true;
  }
}

// Whether the tensors, and `like`, have one size on every axis but `dim`, and the options can
// neither ask for another nor be wrong.
bool sizes_agree(py::handle types, int64_t most, py::handle sequence, py::handle dim,
                 py::handle like, py::handle given) {
  const Items options(given);
  if (!Items::are_in(sequence) || !options[OptionsField::kSize].is_none() ||
      !options[OptionsField::kDims].is_none() ||
      PyObject_IsTrue(Items(options[OptionsField::kRule])[RuleField::kValue].ptr())) {
    return false;
  }
  const Items tensors(sequence);
  const int64_t count = tensors.size();
  if (count == 0 || count > most) return false;
  py::object first;
  int64_t joined = -1;
  for (int64_t i = 0; i < count + !like.is_none(); ++i) {
    const py::handle x = i < count ? tensors[i] : like;
    if (!has_type_in(Items(types), x)) return false;
    if (i > 0 && (x.is(tensors[0]) || x.is(tensors[i - 1]))) continue;
    auto shape =
        py::reinterpret_steal<py::object>(PyObject_GetAttr(x.ptr(), SHAPESAFE_NAME("shape")));
    if (!shape) return PyErr_Clear(), false;  // A nested tensor has none.
    const Items sizes(shape);
    if (i == 0) first = shape, joined = normal_axis(dim, sizes.size());
    if (joined < 0 || sizes.size() != Items(first).size()) return false;
    for (int64_t axis = 0; axis < sizes.size(); ++axis) {
      // A size that is not a small integer may be one that jit.trace is recording.
      if (axis != joined && (small(sizes[axis]) < 0 || !sizes[axis].equal(Items(first)[axis]))) {
        return false;
      }
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    if (i == 0 || !tensors[i].is(tensors[i - 1])) {
      if (may_be_freed(tensors[i])) return false;
    }
  }
  return true;
}

const Bindings bindings([](py::module_& module) {
  module.def("align_plan", &plan_call);
  module.def("align_sizes_agree", &sizes_agree);
});

}  // namespace
}  // namespace shapesafe::align
