#include "core/backend.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <new>

#include "core/error.hpp"
#include "cpu/common/experts.hpp"
#include "cpu/common/spans.hpp"
#include "cpu/common/threads.hpp"
#include "cpu/portable/product.hpp"
#include "cpu/x86/instruction_sets.hpp"

namespace gemm8::impl {
namespace {

std::string processor_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

Hardware describe_processor() {
  Hardware hardware;
  hardware.name = processor_name();
  hardware.multiprocessors = omp_get_num_procs();
#ifdef _SC_LEVEL3_CACHE_SIZE
  hardware.cache_bytes = std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE));
#endif
  if (hardware.cache_bytes <= 0) hardware.cache_bytes = int64_t{32} << 20;
  return hardware;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend() {
#ifdef GEMM8_X86
    if (const cpu::Spans* spans = cpu::add_x86_kernels(kernels_)) spans_ = spans;
#endif
    kernels_.push_back(cpu::portable_kernel(spans_ == &cpu::kPortableSpans));
    grouped_kernels_.push_back(cpu::grouped_kernel(kernels_));
    expert_kernels_.push_back(cpu::expert_kernel(kernels_, *spans_));
  }

  int device_count() const override { return 1; }

  const Hardware& hardware(int device) const override {
    if (device != 0) fail(GEMM8_NO_DEVICE, "there is no CPU of index ", device, ": the CPU's index is 0");
    return hardware_;
  }

  int exchange_device(int /*device*/) const override { return 0; }
  const KernelTable& kernels() const override { return kernels_; }
  const GroupedKernelTable& grouped_kernels() const override { return grouped_kernels_; }
  const LinearKernelTable& quantizing_kernels() const override { return no_kernels_; }
  const LinearKernelTable& activating_kernels() const override { return no_kernels_; }
  const ExpertKernelTable& expert_kernels() const override { return expert_kernels_; }
  size_t workspace_bytes(const Quantization& /*problem*/, const Hardware& /*hardware*/) const override { return 0; }

  void quantize(const Quantization& problem, const Context& /*context*/) const override {
    cpu::quantize(problem, *spans_);
  }

  void router_logits(const RouterLogits& problem, const Context& /*context*/) const override {
    cpu::router_logits(problem, *spans_);
  }

  void top_k(const TopK& problem, const Context& /*context*/) const override { cpu::top_k(problem); }
  void look_up(const Lookup& problem, const Context& /*context*/) const override { cpu::look_up(problem, *spans_); }

  void pack(const Packing& problem, const Context& /*context*/) const override {
    constexpr double kBytesPerMicrosecond = 300;
    cpu::parallel_for(problem.tasks(),
                      static_cast<double>(2 * problem.tasks() * problem.blocks.cols) / kBytesPerMicrosecond,
                      [&](int64_t task) { problem.run(task, 0, 1, std::identity{}); });
  }

  bool is_capturing(void* /*stream*/) const override { return false; }

  Buffer allocate(size_t bytes) const override {
    static constexpr std::align_val_t kAlignment{kWorkspaceAlignment};
    return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
            [](std::byte* data) { operator delete(data, kAlignment); }};
  }

  void copy(void* to, const void* from, size_t bytes, void* /*stream*/) const override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  std::function<double()> stopwatch(void* /*stream*/, std::function<void(void*)> work) const override {
    return [work = std::move(work)] {
      const auto start = std::chrono::steady_clock::now();
      work(nullptr);
      return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    };
  }

 private:
  Hardware hardware_ = describe_processor();
  KernelTable kernels_;
  GroupedKernelTable grouped_kernels_;
  LinearKernelTable no_kernels_;
  ExpertKernelTable expert_kernels_;
  const cpu::Spans* spans_ = &cpu::kPortableSpans;
};

}  // namespace

const Backend& cpu_backend() {
  // Never destroyed: other threads may still call while the process exits.
  static const auto* const kBackend = new CpuBackend;
  return *kBackend;
}

}  // namespace gemm8::impl
