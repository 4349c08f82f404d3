// Loops and threads around csrc/core. Compiled once per instruction set, with DNNFL_DRIVERS naming
// the result; the loops are shaped for the compiler's vectorizer.
#include "drivers.h"

#include "attention.h"
#include "convolution.h"
#include "cover.h"
#include "criteria.h"
#include "depthwise.h"
#include "direct.h"
#include "packing.h"
#include "pooling.h"
#include "rectifier.h"
#include "scores.h"
#include "sums.h"
#include "winograd.h"

namespace dnnfl {

using attention::attend;
using convolution::convolve;
using depthwise_convolution::depthwise;
using direct_convolution::convolve_directly;
using winograd::gather;
using winograd::spread;

#define DNNFL_ADDRESS(name, Arguments) name,
const Drivers DNNFL_DRIVERS = {DNNFL_CPU_KERNELS(DNNFL_ADDRESS)};

}  // namespace dnnfl
