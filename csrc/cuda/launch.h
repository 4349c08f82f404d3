// Starts the kernels that nvcc compiled into the extension.
#pragma once

#include <string>
#include <string_view>

#include "../core/platform.h"

namespace dnnfl {

// Queues a kernel on a stream of the current device. Throws if CUDA refuses.
void launch(const std::string& kernel, std::string_view arguments, u32 columns, u32 rows,
            i64 stream);

// Why these kernels cannot run on the current device, or nothing if they can.
std::string get_launch_error();

}  // namespace dnnfl
