// The first GEMMs of MLPs with few tokens.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/epilogue_tokens.cuh"
#include "cuda/sm90/kernel/load_quantize.cuh"

namespace gemm8::impl::sm90 {

template <Type kFormat, Accumulation kAccumulation>
static void add_widths(Instances& list) {
  constexpr Policies kFromCodes{.epilogue = Epilogue::kActivate};
  constexpr Policies kFromFloats{.activation = ActivationLoader::kQuantize, .epilogue = Epilogue::kActivate};
  Add<kFormat, kAccumulation, kFromCodes>{list}.template swap_ab<128, 16, 32, 64>();
  Add<kFormat, kAccumulation, kFromFloats>{list}.template swap_ab<128, 16>();
}

void add_mlp_swap_ab(Instances& list) {
  add_widths<Type::kFp8, Accumulation::kPromoted>(list);
  add_widths<Type::kFp8, Accumulation::kBlockScaled>(list);
  add_widths<Type::kInt8, Accumulation::kDirect>(list);
}

}  // namespace gemm8::impl::sm90
