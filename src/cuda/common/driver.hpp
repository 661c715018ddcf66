// The driver's API. Its functions are looked up, so that the library loads where there is no driver.
#pragma once

#include <cuda.h>

#include "cuda/common/launch.hpp"

namespace gemm8::impl::gpu {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (function == nullptr) fail(GEMM8_NO_DEVICE, "the NVIDIA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

// Names the calling thread's context. A device may have several, and a reset gives it a new one; no id comes twice.
inline uint64_t current_context_id() {
  static const auto get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long id = 0;
  if (get_id(nullptr, &id) != CUDA_SUCCESS) fail(GEMM8_DEVICE_ERROR, "the thread's CUDA context has been destroyed");
  return id;
}

// Loading code or another library may allocate, which a capture in progress on any thread would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace gemm8::impl::gpu
