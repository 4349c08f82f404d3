cmake_minimum_required(VERSION 3.24)
project(dnnfl_fast LANGUAGES CXX)

option(DNNFL_CUDA "Compile the CUDA kernels where nvcc is found" ON)
option(DNNFL_SANITIZE "Build the CPU kernels with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(DNNFL_SANITIZE)
  # Optimizing the instrumented code further takes longer than the tests that run it.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_core NO_EXTRAS csrc/bindings.cpp)
if(DNNFL_SANITIZE)
  target_compile_options(_core PRIVATE -O0) # The bindings hold no loop.
endif()

# torch's Linux wheels bring libgomp, which the loader then shares with this module. Any other
# OpenMP runtime would be a second thread pool, and on macOS a second copy aborts the process.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_compile_definitions(_core PRIVATE DNNFL_WITH_OPENMP)
endif()

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/drivers.cpp)
  target_compile_definitions(${name} PRIVATE DNNFL_DRIVERS=${name}_drivers)
  # Without contraction, scores are the same to the last bit on every instruction set.
  target_compile_options(${name} PRIVATE -Wall -Wextra -fopenmp-simd -fno-math-errno
                                         -fno-trapping-math -ffp-contract=off ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_core PRIVATE ${name})
  target_compile_definitions(_core PRIVATE DNNFL_WITH_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(portable -fno-tree-vectorize)
  add_instruction_set(neon)
else()
  add_instruction_set(portable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_instruction_set(avx2 -mavx2 -mfma)
  # A sanitized build runs only on this machine.
  if(DNNFL_SANITIZE)
    include(CheckCXXSourceRuns)
    check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx512f"); }]] HAS_AVX512)
  endif()
  if(HAS_AVX512 OR NOT DNNFL_SANITIZE)
    add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
                        -mprefer-vector-width=512)
  endif()
endif()

if(DNNFL_CUDA AND NOT DNNFL_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Turing, Ampere and Hopper; later chips compile the PTX when they load it.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.0)
    target_sources(_core PRIVATE csrc/cuda/launch.cu)
    target_compile_definitions(_core PRIVATE DNNFL_WITH_CUDA)
    target_compile_options(_core PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --threads=0>)
    set_target_properties(_core PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                           CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
endif()

install(TARGETS _core DESTINATION dnnfl_fast)
