#include "cuda/host/launch.hpp"

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/host/driver.hpp"

namespace gemm8::impl::gpu {
namespace {

// A kernel as one context has loaded it.
struct Function {
  explicit Function(const cudaFuncAttributes& attributes)
      : waits(attributes.ptxVersion >= 90), static_shared_bytes(static_cast<int>(attributes.sharedSizeBytes)) {}

  bool waits;  // its code was compiled with dependency.cuh's wait, which PTX for an older architecture lacks
  int static_shared_bytes;
  std::atomic<bool> has_all_shared_memory = false;
};

Function& loaded(const void* kernel) {
  static std::mutex mutex;
  static auto* const functions = new std::map<std::pair<const void*, uint64_t>, Function>;  // outlives every thread
  const std::pair key(kernel, current_context_id());
  std::unique_lock lock(mutex);
  if (const auto entry = functions->find(key); entry != functions->end()) return entry->second;
  lock.unlock();  // loading may wait for a device, and so for another thread's launch
  const RelaxedCapture relaxed;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "cannot load a kernel");
  lock.lock();
  return functions->try_emplace(key, attributes).first->second;
}

void allow_shared_memory(const void* kernel, Function& function, const Hardware& hardware) {
  if (function.has_all_shared_memory) return;
  const RelaxedCapture relaxed;
  const int bytes = hardware.shared_bytes_per_block - function.static_shared_bytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "cannot raise a kernel's shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "cannot raise a kernel's shared memory");
  function.has_all_shared_memory = true;
}

}  // namespace

uint64_t current_context_id() {
  static const auto get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long id = 0;
  if (get_id(nullptr, &id) != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "the thread's CUDA context has been destroyed");
  return id;
}

void allow_shared_memory(const void* kernel, const Hardware& hardware) {
  allow_shared_memory(kernel, loaded(kernel), hardware);
}

void launch_untyped(const void* kernel, const Grid& grid, const Context& context, const void* parameters) {
  Function& function = loaded(kernel);
  if (grid.shared_bytes > 48 * 1024) allow_shared_memory(kernel, function, context.hardware);

  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (grid.cluster.x * grid.cluster.y > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster.x, grid.cluster.y, 1};
  }
  if (function.waits) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (grid.among_gemms) {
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
  void* argument = const_cast<void*>(parameters);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "cannot launch a kernel");
}

}  // namespace gemm8::impl::gpu
