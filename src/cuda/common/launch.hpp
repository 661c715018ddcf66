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
  int cluster = 1;  // along x
};

// Raises the kernel's limit on dynamic shared memory to the device's, once for each device.
void allow_shared_memory(const void* kernel, const Hardware& hardware);

// From Hopper on, the kernel may start before its predecessor ends: see dependency.cuh for what it owes in return.
template <class Parameters>
void launch(void (*kernel)(Parameters), const Grid& grid, const Context& context, const Parameters& parameters) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > 48 * 1024) allow_shared_memory(function, context.hardware);

  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = attributes.data();
  config.numAttrs = context.hardware.capability < 90 ? 0 : grid.cluster > 1 ? 2 : 1;
  void* argument = const_cast<Parameters*>(&parameters);
  check(cudaLaunchKernelExC(&config, function, &argument), "cannot launch a kernel");
}

}  // namespace gemm8::impl::gpu
