// Runs the source of csrc/cuda/convolution.cuh on a CPU. A warp's lanes are coroutines, and the
// instructions that exchange values between them follow the layouts in the PTX manual.
#include <ucontext.h>

#include <cstdlib>
#include <vector>

#define __device__

struct Index {
  unsigned x, y;
} threadIdx, blockIdx;

struct alignas(16) uint4 {
  unsigned cells[4];
};

// Like a GPU, it stops at a misaligned load.
template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<size_t>(address) % sizeof(T)) abort();
  return *address;
}

unsigned __shfl_sync(unsigned mask, unsigned value, int source, int width);

#include "cuda/convolution.cuh"

namespace dnnfl {

struct Half : Float16 {
  static float value(Word word) { return bit_cast<_Float16>(word); }
  static Word word(float value) { return bit_cast<Word>(static_cast<_Float16>(value)); }
};

ucontext_t scheduler, contexts[kWarp];
const BitConvolution* current_job;
int finished_count;

int get_lane() { return threadIdx.x % kWarp; }

void synchronize_warp() { swapcontext(&contexts[get_lane()], &scheduler); }

template <class Format>
void emulate_product(float (&sums)[4], const u32 (&left)[4], const u32 (&right)[2]) {
  static float a[16][16], b[16][8];
  const int group = get_lane() / 4, pair = get_lane() % 4 * 2;
  for (int index = 0; index < 8; ++index) {
    const float value = Format::value(left[index / 2] >> (index % 2 * 16));
    a[group + index / 2 % 2 * 8][pair + index % 2 + index / 4 * 8] = value;
  }
  for (int index = 0; index < 4; ++index) {
    b[pair + index % 2 + index / 2 * 8][group] =
        Format::value(right[index / 2] >> (index % 2 * 16));
  }
  synchronize_warp();
  for (int index = 0; index < 4; ++index) {
    for (int term = 0; term < 16; ++term) {
      sums[index] += a[group + index / 2 * 8][term] * b[term][pair + index % 2];
    }
  }
  synchronize_warp();
}

#define DNNFL_EMULATE(Format)                                                                    \
  template <>                                                                                    \
  void multiply_fragments<Format>(float (&sums)[4], const u32(&left)[4], const u32(&right)[2]) { \
    emulate_product<Format>(sums, left, right);                                                  \
  }                                                                                              \
  template <>                                                                                    \
  u32 round_pair<Format>(float low, float high, bool relu) {                                     \
    const auto round = [=](float value) -> u32 {                                                 \
      return Format::word(relu && value < 0 ? 0 : value);                                        \
    };                                                                                           \
    return round(low) | round(high) << 16;                                                       \
  }
DNNFL_EMULATE(Half)
DNNFL_EMULATE(BFloat16)

void run_lane() {
  if (current_job->format == 1) {
    bit_convolution::convolve<Half>(*current_job);
  } else {
    bit_convolution::convolve<BFloat16>(*current_job);
  }
  ++finished_count;
}

void run_warp(int first_thread) {
  constexpr size_t kStackBytes = 1 << 16;
  static std::vector<char> stacks(kWarp * kStackBytes);
  for (int lane = 0; lane < kWarp; ++lane) {
    getcontext(&contexts[lane]);
    contexts[lane].uc_stack.ss_sp = &stacks[lane * kStackBytes];
    contexts[lane].uc_stack.ss_size = kStackBytes;
    contexts[lane].uc_link = &scheduler;
    makecontext(&contexts[lane], run_lane, 0);
  }
  for (finished_count = 0; !finished_count;) {
    for (int lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &contexts[lane]);
    }
  }
  // Some lanes returned while others waited for them.
  if (finished_count != kWarp) abort();
}

extern "C" void launch(const BitConvolution* job, unsigned columns, unsigned rows) {
  current_job = job;
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x) {
      for (int thread = 0; thread < kThreads; thread += kWarp) run_warp(thread);
    }
  }
}

}  // namespace dnnfl

unsigned __shfl_sync(unsigned, unsigned value, int source, int width) {
  using namespace dnnfl;
  static unsigned values[kWarp];
  values[get_lane()] = value;
  synchronize_warp();
  const unsigned result = values[get_lane() / width * width + source];
  synchronize_warp();
  return result;
}
