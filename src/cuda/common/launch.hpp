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
  // A small kernel between two products keeps their split of L1 and shared memory: only an idle multiprocessor can
  // change it. The price is a small L1, which would slow a long stream.
  bool among_products = false;
};

// Raises the kernel's limit on dynamic shared memory to the device's, once for each device.
void allow_shared_memory(const void* kernel, const Hardware& hardware);

// From Hopper on, the kernel may start before its predecessor ends: see dependency.cuh for what it owes in return.
template <class Parameters>
void launch(void (*kernel)(Parameters), const Grid& grid, const Context& context, const Parameters& parameters) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > 48 * 1024) allow_shared_memory(function, context.hardware);

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (context.hardware.capability >= 90) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (grid.cluster > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    if (grid.among_products) {
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
  }

  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = attributes.data();
  config.numAttrs = count;
  void* argument = const_cast<Parameters*>(&parameters);
  check(cudaLaunchKernelExC(&config, function, &argument), "cannot launch a kernel");
}

}  // namespace gemm8::impl::gpu
