// The extension module. It takes pointers, sizes and a stream, and does not link libtorch.
#include <array>

#include "runtime/bindings.h"
#include "runtime/parallel.h"
#include "runtime/portable.h"
#include "runtime/simd.h"

PYBIND11_MODULE(SHAPESAFE_MODULE, module) {
#ifdef SHAPESAFE_WITH_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  module.attr("sources_digest") = SHAPESAFE_SOURCES_DIGEST;
  module.def("use_threads", [](const std::array<uintptr_t, 4>& addresses) {
    shapesafe::use_threads(shapesafe::bit_cast<shapesafe::ThreadEntries>(addresses));
  });
  module.def("has_threads", &shapesafe::has_threads);
  module.def("has_avx2", &shapesafe::has_avx2);
  module.def("allow_avx2", [](bool allowed) { shapesafe::avx2_allowed = allowed; });
  for (const shapesafe::Binder bind : shapesafe::binders()) bind(module);
}
