// The extension module. It takes pointers, sizes and a stream, and does not link libtorch.
#include "runtime/bindings.h"
#include "runtime/simd.h"

PYBIND11_MODULE(SHAPESAFE_MODULE, module) {
#ifdef SHAPESAFE_WITH_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
#ifdef _OPENMP
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
  module.attr("sources_digest") = SHAPESAFE_SOURCES_DIGEST;
  module.def("has_avx2", &shapesafe::has_avx2);
  module.def("allow_avx2", [](bool allowed) { shapesafe::avx2_allowed = allowed; });
  for (const shapesafe::Binder bind : shapesafe::binders()) bind(module);
}
