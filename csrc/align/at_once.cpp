// The usual `cat` on a CPU, from its arguments to its output. With no Python object for the plan,
// planning anew takes less time than finding a plan in the cache.
#include "align/cpu.h"
#include "align/fields.h"
#include "align/planner.h"

namespace shapesafe::align {
namespace {

// Up to here, a tile program takes longer to compile than it saves in one call.
constexpr int64_t kUntiledBytes = 32 << 10;

// As `_SETTINGS` in shapesafe/_align/dispatch.py.
struct Setting {
  enum { kTypes, kMostOperands, kFreed, kNewOutput, kRecordsGradients };
};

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
bool sizes_agree(py::handle constants, py::handle sequence, py::handle dim, py::handle like,
                 py::handle given) {
  const Items settings(constants), options(given);
  const py::handle types = settings[Setting::kTypes];
  if (!Items::are_in(sequence) || !options[OptionsField::kSize].is_none() ||
      !options[OptionsField::kDims].is_none() ||
      PyObject_IsTrue(Items(options[OptionsField::kRule])[RuleField::kValue].ptr())) {
    return false;
  }
  const Items tensors(sequence);
  const int64_t count = tensors.size();
  if (count == 0 || count > to_integer(settings[Setting::kMostOperands])) return false;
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

// A resize, or a constant but zero, is left to Python.
bool is_simple(const Items& rule) {
  const Mode mode = mode_of(rule);
  return mode != Mode::kNearest && mode != Mode::kLinear &&
         !PyObject_IsTrue(rule[RuleField::kValue].ptr()) && is_text(rule[RuleField::kSpelling], "");
}

py::object write(const Items& settings, const Items& tensors, const Items& operands,
                 const Call& call, const Items& rule, int threads) {
  const py::handle dtype = Items(operands[0])[Description::kDtype];
  CpuPlan plan{};
  plan.op = Op::kCopy, plan.mode = mode_of(rule), plan.number = Number::kNone;
  plan.width = to_integer(attribute(dtype, SHAPESAFE_NAME("itemsize")));
  // Some 8-bit floats have no zero.
  if (plan.width == 1 && plan.mode == Mode::kConstant) return py::none();
  std::vector<Operand> sources;
  sources.reserve(operands.size());
  for (int64_t i = 0; i < operands.size(); ++i) {
    const Sizes strides = to_sizes(Items(operands[i])[Description::kStrides]);
    sources.push_back({call.shapes[i], strides, call.aligned[i]});
  }
  const Output output = output_of(call, operands, 0, operands.size());
  if (!lay_out(plan, sources, output, anchor_of(rule))) return py::none();
  if (plan.total > kUntiledBytes / plan.width && has_short_rows(plan)) return py::none();
  compile_programs(plan, false);

  py::object out =
      settings[Setting::kNewOutput](to_tuple(output.shape), to_tuple(output.strides), dtype);
  void* const to = data_of(out);
  std::vector<const void*> from(tensors.size());
  for (int64_t i = 0; i < tensors.size(); ++i) from[i] = data_of(tensors[i]);
  {
    const ReleaseGilIfLarge release(plan.total * plan.width);
    run_cpu(plan, to, from.data(), threads);
  }
  return out;
}

// The output, or None for a call that Python must plan.
py::object cat_at_once(py::handle constants, py::handle sequence, py::handle dim, py::handle like,
                       py::handle given, int threads) {
  const Items settings(constants), options(given), rule(options[OptionsField::kRule]);
  const py::handle types = settings[Setting::kTypes];
  const int64_t most = to_integer(settings[Setting::kMostOperands]);
  if (!Items::are_in(sequence) || !is_simple(rule)) return py::none();
  const Items tensors(sequence);
  if (tensors.size() == 0 || tensors.size() > most) return py::none();
  for (int64_t i = 0; i < tensors.size(); ++i) {
    if (!has_type_in(Items(types), tensors[i]) ||
        (has_flag(tensors[i], SHAPESAFE_NAME("requires_grad")) &&
         settings[Setting::kRecordsGradients]().ptr() == Py_True) ||
        (i == 0 && !has_flag(tensors[i], SHAPESAFE_NAME("is_cpu")))) {
      return py::none();
    }
  }
  const py::object described = describe(types, settings[Setting::kFreed], sequence);
  if (described.is_none()) return described;
  const Items operands(described);
  const py::object target = like.is_none() ? py::none() : attribute(like, SHAPESAFE_NAME("shape"));
  const std::optional<Call> call = usual_call(Call::kCat, operands, dim, target, options);
  if (!call || call->aligned == call->shapes) return py::none();
  return write(settings, tensors, operands, *call, rule, threads);
}

const Bindings bindings([](py::module_& module) {
  module.def("align_sizes_agree", &sizes_agree);
  module.def("align_cat_at_once", &cat_at_once);
});

}  // namespace
}  // namespace shapesafe::align
