// What a device is.
#include "cuda/host/driver.hpp"

namespace gemm8::impl::gpu {
namespace {

// Never launched: the occupancy query needs some kernel to reason about.
__global__ void idle_kernel() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "cannot query the device");
  return value;
}

int resident_clusters(int size, const Hardware& hardware) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(size * hardware.multiprocessors);
  config.blockDim = dim3(128);
  config.dynamicSmemBytes = hardware.shared_bytes_per_block;
  config.attrs = &cluster;
  config.numAttrs = 1;
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, reinterpret_cast<const void*>(idle_kernel), &config) == cudaSuccess) {
    return clusters;
  }
  cudaGetLastError();  // a slice of a card may be too small for this size
  return 0;
}

}  // namespace

Hardware describe_device(int device) {
  const RelaxedCapture relaxed;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cannot query the device");
  if (properties.major < 8) {
    fail(GEMM8_NO_DEVICE, "CUDA device ", device, " (", properties.name, ") has compute capability ", properties.major,
         ".", properties.minor, ", but 8.0 (Ampere) or later is needed");
  }

  Hardware hardware;
  hardware.name = properties.name;
  hardware.capability = 10 * properties.major + properties.minor;
  hardware.multiprocessors = properties.multiProcessorCount;
  hardware.shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin);
  hardware.shared_bytes_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor);
  hardware.cache_bytes = properties.l2CacheSize;
  // Two transfers a clock. Cards that share the host's memory may report no clock: take them for slow ones.
  const double bandwidth = 2e-3 * attribute(cudaDevAttrMemoryClockRate, device) * properties.memoryBusWidth / 8;
  hardware.memory_bytes_per_us = bandwidth > 0 ? bandwidth : 200e3;

  if (properties.clusterLaunch != 0) {
    allow_shared_memory(reinterpret_cast<const void*>(idle_kernel), hardware);
    hardware.clusters[1] = hardware.multiprocessors;
    for (size_t size = 2; size < hardware.clusters.size(); ++size) {
      hardware.clusters[size] = resident_clusters(static_cast<int>(size), hardware);
    }
  }
  return hardware;
}

}  // namespace gemm8::impl::gpu
