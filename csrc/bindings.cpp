// dnnfl_fast._core. Arguments arrive as the bytes of a struct in core/arguments.h.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cpu/drivers.h"
#if defined(DNNFL_WITH_CUDA)
#include "cuda/launch.h"
#endif

namespace py = pybind11;
using namespace dnnfl;

namespace {

// The instruction sets that this processor runs, fastest first.
std::vector<std::pair<std::string, Drivers>> instruction_sets() {
  std::vector<std::pair<std::string, Drivers>> sets;
#if defined(DNNFL_WITH_avx512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", avx512_drivers);
  }
#endif
#if defined(DNNFL_WITH_avx2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.emplace_back("avx2", avx2_drivers);
  }
#endif
#if defined(DNNFL_WITH_neon)
  sets.emplace_back("neon", neon_drivers);
#endif
  sets.emplace_back("portable", portable_drivers);
  return sets;
}

template <class Arguments>
auto method(void (*Drivers::*kernel)(const Arguments&, int)) {
  return [kernel](const Drivers& drivers, std::string_view bytes, int threads) {
    Arguments arguments;
    if (bytes.size() != sizeof arguments || threads < 1) {
      throw std::invalid_argument("wrong kernel arguments");
    }
    memcpy(&arguments, bytes.data(), sizeof arguments);
    const py::gil_scoped_release unlocked;
    (drivers.*kernel)(arguments, threads);
  };
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::class_<Drivers> drivers(module, "Drivers");
#define DNNFL_METHOD(name, Arguments) drivers.def(#name, method(&Drivers::name));
  DNNFL_CPU_KERNELS(DNNFL_METHOD)
  module.def("instruction_sets", instruction_sets);
#if defined(DNNFL_WITH_OPENMP)
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
#if defined(DNNFL_WITH_CUDA)
  module.def("launch", launch);
  module.def("get_launch_error", get_launch_error);
#endif
}
