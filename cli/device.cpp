#include "device.hpp"

#include <charconv>
#include <chrono>
#include <cstring>
#include <nlohmann/json.hpp>

#ifdef GEMM8_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace gemm8::cli {
namespace {

gemm8_device parse_device(std::string_view name) {
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (name.starts_with("cuda:")) {
    int32_t index = 0;
    const auto [end, error] = std::from_chars(name.data() + 5, name.data() + name.size(), index);
    if (error == std::errc{} && end == name.data() + name.size() && index >= 0) return cuda(index);
  }
  throw Error(GEMM8_BAD_VALUE, "--device is '" + std::string(name) + "': expected cpu, cuda or cuda:N");
}

#ifdef GEMM8_WITH_CUDA
void check_cuda(cudaError_t result) {
  if (result != cudaSuccess) throw Error(GEMM8_DEVICE_ERROR, std::string("CUDA failed: ") + cudaGetErrorString(result));
}

template <class Handle, class Create>
auto create(cudaError_t (*destroy)(Handle), const Create& creator) {
  Handle handle = nullptr;
  check_cuda(creator(&handle));
  return std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>(handle, destroy);
}

double time_on_gpu(const std::function<void(void*)>& work, int64_t repeats) {
  const auto stream = create(cudaStreamDestroy, cudaStreamCreate);
  check_cuda(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  work(stream.get());
  const auto graph = create(cudaGraphDestroy, [&](cudaGraph_t* to) { return cudaStreamEndCapture(stream.get(), to); });
  const auto replay =
      create(cudaGraphExecDestroy, [&](cudaGraphExec_t* to) { return cudaGraphInstantiate(to, graph.get()); });
  const auto start = create(cudaEventDestroy, cudaEventCreate);
  const auto end = create(cudaEventDestroy, cudaEventCreate);
  check_cuda(cudaGraphLaunch(replay.get(), stream.get()));
  check_cuda(cudaEventRecord(start.get(), stream.get()));
  for (int64_t repeat = 0; repeat < repeats; ++repeat) check_cuda(cudaGraphLaunch(replay.get(), stream.get()));
  check_cuda(cudaEventRecord(end.get(), stream.get()));
  check_cuda(cudaEventSynchronize(end.get()));
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
  return 1e3 * milliseconds / static_cast<double>(repeats);
}
#endif

}  // namespace

Device::Device(const std::string& name) {
  const auto facts = nlohmann::json::parse(info());
  id_ = !name.empty() ? parse_device(name) : facts["cuda"]["devices"].empty() ? cpu() : cuda();
  const auto& backend = facts[id_.kind == GEMM8_CUDA ? "cuda" : "cpu"];
  const auto& devices = backend["devices"];
  if (id_.index >= std::ssize(devices)) {
    const auto& reason = backend["unavailable"];
    throw Error(GEMM8_NO_DEVICE, "--device is '" + name + "', but " +
                                     (reason.is_string() ? reason.get<std::string>()
                                                         : "the number of GPUs is " + std::to_string(devices.size())));
  }
  name_ = devices[id_.index]["name"];
  cache_bytes_ = devices[id_.index]["cache_bytes"];
#ifdef GEMM8_WITH_CUDA
  if (id_.kind == GEMM8_CUDA) check_cuda(cudaSetDevice(id_.index));
#endif
}

Memory Device::allocate(size_t bytes) const {
#ifdef GEMM8_WITH_CUDA
  if (id_.kind == GEMM8_CUDA) {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes));
    return {static_cast<std::byte*>(data), cudaFree};
  }
#endif
  static constexpr std::align_val_t kCacheLine{64};
  return {static_cast<std::byte*>(operator new(bytes, kCacheLine)),
          [](void* data) { operator delete(data, kCacheLine); }};
}

void Device::copy(void* to, const void* from, size_t bytes) const {
#ifdef GEMM8_WITH_CUDA
  if (id_.kind == GEMM8_CUDA) {
    check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    check_cuda(cudaDeviceSynchronize());
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

double Device::time(const std::function<void(void*)>& work, int64_t repeats) const {
#ifdef GEMM8_WITH_CUDA
  if (id_.kind == GEMM8_CUDA) return time_on_gpu(work, repeats);
#endif
  work(nullptr);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t repeat = 0; repeat < repeats; ++repeat) work(nullptr);
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
         static_cast<double>(repeats);
}

}  // namespace gemm8::cli
