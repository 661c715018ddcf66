// The driver's API. Its functions are looked up, so that the library loads where there is no driver.
#pragma once

#include <cuda.h>

#include "cuda/host/launch.hpp"

namespace gemm8::impl::gpu {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (function == nullptr) fail(GEMM8_NO_DEVICE, "the NVIDIA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

// Names the calling thread's context. A device may have several, and a reset gives it a new one; no id comes twice.
uint64_t current_context_id();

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
