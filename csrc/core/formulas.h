// Suspiciousness formulas. Each is one division of whole numbers, so scores that are equal on paper
// are equal as doubles, and ties are real ties.
#pragma once

#include "platform.h"

namespace dnnfl {

// In the order of FORMULAS in dnnfl_fast/kernels/arguments.py.
enum Formula { kTarantula, kOchiai, kJaccard, kDStar, kFormulas };

DNNFL_INLINE double score(int formula, double ef, double ep, double failed, double passed) {
  double value;
  switch (formula) {
    case kTarantula: {
      const double weighted = ef * (passed > 0 ? passed : 1);
      value = weighted / (weighted + ep * failed);
      break;
    }
    case kOchiai:
      value = sqrt(ef * ef / (failed * (ef + ep)));
      break;
    case kJaccard:
      value = ef / (failed + ep);
      break;
    default:
      value = ef * ef / (ep + (failed - ef));
  }
  return ef > 0 ? value : 0;
}

}  // namespace dnnfl
