// All that the API and the runtime see of a kind of device.
#pragma once

#include <functional>

#include "core/kernel.hpp"
#include "core/packing.hpp"

namespace gemm8::impl {

using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // These two fail with GEMM8_NO_DEVICE, and the reason, where there is no driver or no such device.
  virtual int device_count() const = 0;
  virtual const Hardware& hardware(int device) const = 0;

  // Makes a device the calling thread's current one, and returns the one that was.
  virtual int exchange_device(int device) const = 0;

  virtual const KernelTable& kernels() const = 0;
  virtual const GroupedKernelTable& grouped_kernels() const = 0;

  // The parts of the tables that src/compose/ makes. The first two hold single launches, and may be empty: GEMMs that
  // quantize their activation, and GEMMs that make hidden codes. An expert kernel sees no norm and no router's weight.
  virtual const LinearKernelTable& quantizing_kernels() const = 0;
  virtual const LinearKernelTable& activating_kernels() const = 0;
  virtual const ExpertKernelTable& expert_kernels() const = 0;

  virtual size_t workspace_bytes(const Quantization& problem, const Hardware& hardware) const = 0;
  virtual void quantize(const Quantization& problem, const Context& context) const = 0;
  virtual void router_logits(const RouterLogits& problem, const Context& context) const = 0;
  virtual void top_k(const TopK& problem, const Context& context) const = 0;
  // Does the work of those two before the layer's experts, if it has faster kernels for the problem. If the top-k has
  // no router, it writes the logits.
  virtual bool route(const RouterLogits& /*logits*/, const TopK& /*top_k*/, const ExpertLayer& /*layer*/,
                     const Context& /*context*/) const {
    return false;
  }
  virtual void look_up(const Lookup& problem, const Context& context) const = 0;
  virtual void pack(const Packing& problem, const Context& context) const = 0;

  // The rest serves the tuner and the check of ids: no operator allocates or waits.
  virtual bool is_capturing(void* stream) const = 0;
  virtual Buffer allocate(size_t bytes) const = 0;  // aligned as a workspace is
  // Either side may be on the host. Returns when the stream has done it.
  virtual void copy(void* to, const void* from, size_t bytes, void* stream) const = 0;
  // Waits for `stream`. Then gives a function that runs what `work` queues, and returns the microseconds that it took.
  // `work` is handed a stream of the back end's own.
  virtual std::function<double()> stopwatch(void* stream, std::function<void(void*)> work) const = 0;
};

const Backend& cpu_backend();
const Backend& cuda_backend();  // fails with GEMM8_NO_DEVICE in a build without CUDA

// Zero returns to OpenMP's setting.
void set_cpu_threads(int threads);
int cpu_threads();

}  // namespace gemm8::impl
