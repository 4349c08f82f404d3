#include <stdexcept>
#include <unordered_map>

#include "drivers.cu"
#include "launch.h"

namespace dnnfl {

void launch(const std::string& kernel, std::string_view arguments, u32 columns, u32 rows,
            i64 stream) {
  struct Entry {
    const void* function;
    size_t size;
  };
#define DNNFL_ENTRY(name, Arguments, driver) \
  {#name, {reinterpret_cast<const void*>(dnnfl_##name), sizeof(Arguments)}},
  static const std::unordered_map<std::string, Entry> kernels = {DNNFL_KERNELS(DNNFL_ENTRY)};

  const Entry& entry = kernels.at(kernel);
  if (arguments.size() != entry.size) throw std::invalid_argument("wrong arguments for " + kernel);
  void* parameters[] = {const_cast<char*>(arguments.data())};
  const cudaError_t status = cudaLaunchKernel(entry.function, dim3(columns, rows), dim3(kThreads),
                                              parameters, 0, at<CUstream_st>(stream));
  if (status != cudaSuccess) throw std::runtime_error(kernel + ": " + cudaGetErrorString(status));
}

std::string get_launch_error() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, dnnfl_count);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace dnnfl
