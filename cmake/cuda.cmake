# Finds nvcc, if there is one, and says how CUDA sources are compiled.
include(CheckLanguage)
if(NOT DEFINED GEMM8_CUDA)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(found_nvcc ON)
endif()
option(GEMM8_CUDA "Build the CUDA back end" ${found_nvcc})
set(GEMM8_CUDA_ARCHITECTURES native
    CACHE STRING "The cards to build for: native (those present, or all if none is), all, or a list such as 80-real;90-real")
if(NOT GEMM8_CUDA)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
gemm8_architectures(GEMM8_CUDA_ARCHITECTURES "${GEMM8_CUDA_ARCHITECTURES}")
message(STATUS "gemm8 is built for ${GEMM8_CUDA_ARCHITECTURES}; GEMM8_CUDA_ARCHITECTURES chooses other cards")
set(CMAKE_CUDA_ARCHITECTURES ${GEMM8_CUDA_ARCHITECTURES})
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# Before 3.25.2, CMake knows no C++20 flag for nvcc.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# In a tuned kernel, a register spill or a serialized wgmma fails the build.
function(gemm8_tuned target)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
  set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
               sh ${PROJECT_SOURCE_DIR}/cmake/refuse_slow_code.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endfunction()
