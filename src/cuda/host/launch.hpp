// Launching a kernel so that it may overlap the one before it.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "core/error.hpp"
#include "core/kernel.hpp"

namespace gemm8::impl::gpu {

inline void check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // the caller hears of it now, not from some later call
  fail(result == cudaErrorMemoryAllocation ? GEMM8_OUT_OF_MEMORY : GEMM8_DEVICE_ERROR, what, ": ",
       cudaGetErrorString(result));
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  dim3 cluster{};
  // A small kernel between two GEMMs keeps their split of L1 and shared memory: only an idle multiprocessor can
  // change it. The price is a small L1, which would slow a long stream.
  bool among_gemms = false;
};

// Asks the current device, which must be `device`.
Hardware describe_device(int device);

// Raises the kernel's limit on dynamic shared memory to the device's, once for each context.
void allow_shared_memory(const void* kernel, const Hardware& hardware);

void launch_untyped(const void* kernel, const Grid& grid, const Context& context, const void* parameters);

// Code compiled for Hopper or later may start before its predecessor ends: dependency.cuh says what it owes in return.
template <class Parameters>
void launch(void (*kernel)(Parameters), const Grid& grid, const Context& context, const Parameters& parameters) {
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, context, &parameters);
}

}  // namespace gemm8::impl::gpu
