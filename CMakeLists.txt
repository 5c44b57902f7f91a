cmake_minimum_required(VERSION 3.18...3.31)
project(narrowfloat LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "narrowfloat needs GCC 12 or later, or Clang; this is GCC ${CMAKE_CXX_COMPILER_VERSION}")
endif()

# A fused multiply-add rounds once where the reference rounds twice. These follow any flags from the environment.
set(NF_OPTIONS -Wall -Wextra -fno-fast-math -ffp-contract=off)

add_library(narrowfloat_core STATIC csrc/ops.cpp csrc/pool.cpp csrc/targets.cpp)
target_include_directories(narrowfloat_core PUBLIC csrc)
target_compile_options(narrowfloat_core PUBLIC ${NF_OPTIONS})
target_link_libraries(narrowfloat_core PUBLIC Threads::Threads)

# Builds the kernels for csrc/simd/<name>.h with the flags that follow. csrc/targets.cpp checks for the same features.
function(add_kernels name)
  add_library(kernels_${name} OBJECT csrc/kernels/target.cpp)
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE NF_TARGET=${name})
  target_compile_options(kernels_${name} PRIVATE ${NF_OPTIONS} ${ARGN})
  target_sources(narrowfloat_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set(architecture "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(architecture "${CMAKE_OSX_ARCHITECTURES}")
endif()

add_kernels(baseline)
if(architecture MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mbmi2 -mavx512f -mavx512bw -mavx512dq -mavx512vl)

  # The avx512_bf16 and amx targets are avx512's kernels with another GEMM, whose instructions the assembler must know.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("vdpbf16ps %zmm0, %zmm1, %zmm2"); asm("tdpbf16ps %tmm0, %tmm1, %tmm2"); }]]
                            NF_HAS_BFLOAT16)
  if(NF_HAS_BFLOAT16)
    target_compile_definitions(kernels_avx512 PRIVATE NF_HAS_BFLOAT16=1)
    target_compile_definitions(narrowfloat_core PRIVATE NF_HAS_BFLOAT16=1)
  endif()
elseif(architecture MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
else()
  message(FATAL_ERROR "narrowfloat builds for x86-64 or aarch64, one at a time, and not for ${architecture}")
endif()

# Without pip there is only the library, which the tests link into a program of their own.
if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_STATIC csrc/module.cpp)
  target_link_libraries(_native PRIVATE narrowfloat_core)
  install(TARGETS _native LIBRARY DESTINATION narrowfloat/backends/cpu)

  nanobind_add_module(_dlpack NB_STATIC csrc/dlpack.cpp)
  target_compile_options(_dlpack PRIVATE -Wall -Wextra)
  target_link_libraries(_dlpack PRIVATE Threads::Threads)
  install(TARGETS _dlpack LIBRARY DESTINATION narrowfloat/arrays)
endif()
