// The dense cooperative kernel with an expert layer's gated epilogue. Under multicast, one CTA loads the gate's rows
// and the other the up projection's.
#include "cuda/sm90/kernel/epilogue_gated.cuh"
#include "cuda/sm90/mlp.hpp"

namespace gemm8::impl::sm90 {
namespace {

template <Accumulation kAccumulation>
constexpr Config kGated = kCooperative<Type::kFp8, kAccumulation, 2 * kScaleBlock, Form::kGatedDense>;

template <Accumulation kAccumulation>
__global__ void __launch_bounds__(384, 1) gated_dense(const __grid_constant__ GatedParameters p) {
  const Cta<kGated<kAccumulation>> cta{p};
  run_persistent(cta, [&] {
    gpu::wait_for_earlier_kernels();
    consume_gated(cta);
  });
}

template <Accumulation... kAccumulations>
void add(std::vector<Instance>& list) {
  (list.push_back({kGated<kAccumulations>, reinterpret_cast<const void*>(gated_dense<kAccumulations>)}), ...);
}

}  // namespace

// INT8 has none: with group scales on the hidden values, its second GEMM would lose more than the first gains.
void add_gated_dense(std::vector<Instance>& list) {
  add<Accumulation::kDirect, Accumulation::kPromoted, Accumulation::kBlockScaled>(list);
}

}  // namespace gemm8::impl::sm90
