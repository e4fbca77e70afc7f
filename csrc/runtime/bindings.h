// Lets each kernel add its own functions to the module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace shapesafe {

namespace py = pybind11;

using Binder = void (*)(py::module_&);

inline std::vector<Binder>& binders() {
  static std::vector<Binder> all;
  return all;
}

// A kernel's bindings.cpp holds one of these: `const Bindings bindings([](py::module_& m) {...});`
struct Bindings {
  explicit Bindings(Binder bind) { binders().push_back(bind); }
};

// Releases the GIL round work that is large enough to repay taking it back.
class ReleaseGilIfLarge {
 public:
  explicit ReleaseGilIfLarge(int64_t bytes) {
    if (bytes >= kBytes) release_.emplace();
  }

 private:
  static constexpr int64_t kBytes = 64 << 10;
  std::optional<py::gil_scoped_release> release_;
};

}  // namespace shapesafe
