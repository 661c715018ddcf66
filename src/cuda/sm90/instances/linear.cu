// The swap-AB kernel, with eight warps that quantize the activation in place of the one that loads it.
#include "cuda/sm90/kernel/gemm_swap_ab.cuh"
#include "cuda/sm90/kernel/load_quantize.cuh"

namespace gemm8::impl::sm90 {
namespace {

template <Type kFormat, Accumulation kAccumulation, int kWarpgroups>
constexpr Config kLinear{Family::kSwapAB, kFormat, kAccumulation, kWarpgroups, kLinearTokens, Form::kQuantizing};

template <Type kFormat, Accumulation kAccumulation, int kWarpgroups>
__global__ void __launch_bounds__(kLinear<kFormat, kAccumulation, kWarpgroups>.threads(), 2)
    linear_swap_ab(const __grid_constant__ LinearParameters p) {
  constexpr Config kConfig = kLinear<kFormat, kAccumulation, kWarpgroups>;
  static_assert(32 * kConfig.writing_warps() == kQuantizingThreads);
  const Cta<kConfig> cta{p};
  cta.start();
  if (cta.warp < kConfig.consumer_warps()) return consume_swapped(cta);
  produce_swapped(cta, [&] {
    if (cta.warp == kConfig.consumer_warps()) {
      produce_weight(cta);
    } else if (p.quantization.x.type == Type::kBFloat16) {
      QuantizingLoader<kConfig, Type::kBFloat16>(cta, p).run();
    } else {
      QuantizingLoader<kConfig, Type::kFloat16>(cta, p).run();
    }
  });
}

// The lower tile comes first.
template <Type kFormat, Accumulation kAccumulation>
void add(std::vector<Instance>& list) {
  list.push_back(
      {kLinear<kFormat, kAccumulation, 1>, reinterpret_cast<const void*>(linear_swap_ab<kFormat, kAccumulation, 1>)});
  list.push_back(
      {kLinear<kFormat, kAccumulation, 2>, reinterpret_cast<const void*>(linear_swap_ab<kFormat, kAccumulation, 2>)});
}

}  // namespace

void add_linear(std::vector<Instance>& list) {
  add<Type::kFp8, Accumulation::kPromoted>(list);
  add<Type::kFp8, Accumulation::kBlockScaled>(list);
  add<Type::kInt8, Accumulation::kDirect>(list);
}

}  // namespace gemm8::impl::sm90
