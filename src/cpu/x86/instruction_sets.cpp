// The rows of the vector kernels, and which of them this processor may run.
#include "cpu/x86/instruction_sets.hpp"

#include <cpuid.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cpu/portable/product.hpp"
#include "cpu/x86/methods.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr double kCyclesPerMicrosecond = 3500;
constexpr double kBytesPerCycle = 8;  // that one core reads from memory

enum Set : size_t { kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Bf16, kSets };
constexpr std::array<std::string_view, kSets> kSetNames{"portable", "avx2", "avx_vnni", "avx512", "avx512_bf16"};

struct Instance {
  Set set;
  const Routines& routines;
  Costs costs;
};

// The widest of each type comes first. The costs are a Zen 5's.
const Instance kInstances[] = {
    {kAvx512Bf16, kAvx512Bf16Fp8, {0.5, 0.55, 3}},
    {kAvx512, kAvx512Fp8, {0.5, 0.55, 8}},
    {kAvx2, kAvx2Fp8, {0.5, 0.55, 16}},
    {kAvx512, kAvx512Int8, {0.5, 0.95, 0.5}},
    {kAvxVnni, kAvxVnniInt8, {0.5, 0.55, 1}},
    {kAvx2, kAvx2Int8, {0.52, 0.57, 3}},
};

// Compilers' own checks cover the operating system's support too, but older ones lack these two features.
bool has_eax_or_ecx_bit(unsigned leaf, unsigned subleaf, unsigned eax_bit, unsigned ecx_bit) {
  std::array<unsigned, 4> words{};
  auto& [eax, ebx, ecx, edx] = words;
  return __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx) != 0 && ((eax & eax_bit) | (ecx & ecx_bit)) != 0;
}

std::array<bool, kSets> supported_sets() {
  __builtin_cpu_init();
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_eax_or_ecx_bit(1, 0, 0, bit_F16C);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16");
  return {true, avx2, avx2 && has_eax_or_ecx_bit(7, 1, bit_AVXVNNI, 0), avx512, bf16};
}

size_t widest_allowed_set() {
  const char* name = std::getenv("GEMM8_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): read once
  if (name == nullptr || *name == '\0') return kSets - 1;
  const auto* found = std::ranges::find(kSetNames, name);
  if (found == kSetNames.end()) {
    fail(GEMM8_BAD_VALUE, "GEMM8_CPU_ISA is '", name, "': expected portable, avx2, avx_vnni, avx512 or avx512_bf16");
  }
  return found - kSetNames.begin();
}

class VectorKernel final : public Kernel {
 public:
  VectorKernel(const Instance& instance, const Method& method, const char* unavailable, bool serves_invariant_calls)
      : Kernel(concat("cpu.", kSetNames[instance.set], ".", method.name,
                      instance.routines.type == Type::kFp8 ? ".fp8" : ".int8")),
        routines_(instance.routines),
        costs_(instance.costs),
        method_(method),
        unavailable_(unavailable),
        serves_invariant_calls_(serves_invariant_calls) {
    // Intel's cores issue this set's multiply at a fraction of their fp32 rate.
    if (instance.set == kAvx512Bf16 && !__builtin_cpu_is("amd")) {
      costs_.multiply *= 3;
      costs_.streamed *= 3;
    }
  }

  const char* declines(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    if (unavailable_ != nullptr) return unavailable_;
    if (gemm.w.type != routines_.type) return routines_.type == Type::kFp8 ? "needs FP8 codes" : "needs INT8 codes";
    if (gemm.batch_invariant && !serves_invariant_calls_) return kAnotherOrder;
    return method_.declines(gemm, routines_);
  }

  double estimate(const GemmProblem& gemm, const Hardware& hardware) const override {
    return microseconds(gemm) / hardware.multiprocessors;
  }

  size_t workspace_bytes(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return method_.workspace_bytes(gemm, routines_);
  }

  size_t workspace_bound(const GemmProblem& gemm, const Hardware& /*hardware*/) const override {
    return unavailable_ == nullptr && gemm.w.type == routines_.type ? method_.workspace_bound(gemm, routines_) : 0;
  }

  void launch(const GemmProblem& gemm, const Context& context) const override {
    method_.run(gemm, routines_, microseconds(gemm), reinterpret_cast<Word*>(context.workspace));
  }

 private:
  // Reading and arithmetic overlap, but not perfectly.
  double microseconds(const GemmProblem& gemm) const {
    const double reading = static_cast<double>(gemm.n() * gemm.k()) / kBytesPerCycle;
    return std::hypot(reading, method_.cycles(gemm, routines_, costs_)) / kCyclesPerMicrosecond;
  }

  const Routines& routines_;
  Costs costs_;
  const Method& method_;
  const char* unavailable_;
  bool serves_invariant_calls_;
};

}  // namespace

const Spans* add_x86_kernels(KernelTable& table) {
  const std::array<bool, kSets> supported = supported_sets();
  const size_t widest = widest_allowed_set();
  Type served = Type::kAbsent;
  for (const Instance& instance : kInstances) {
    const char* unavailable = !supported[instance.set] ? "needs instructions that this processor lacks"
                              : instance.set > widest  ? "needs instructions that GEMM8_CPU_ISA rules out"
                                                       : nullptr;
    // Kernels add in different orders, so of each type only the widest takes batch-invariant calls.
    const bool is_widest = unavailable == nullptr && served != instance.routines.type;
    if (is_widest) served = instance.routines.type;
    for (const Method* method : {&kStream, &kTiled}) {
      table.push_back(
          std::make_unique<VectorKernel>(instance, *method, unavailable, is_widest && method->is_batch_invariant));
    }
  }
  return served != Type::kAbsent ? &kAvx2Spans : nullptr;
}

}  // namespace gemm8::impl::cpu
