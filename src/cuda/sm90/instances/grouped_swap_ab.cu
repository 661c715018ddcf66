// The kernels for groups of few tokens. Memory is their limit, so the block-scaled mainloop serves every kind of scale,
// but for exact INT8 GEMMs.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/epilogue_tokens.cuh"
#include "cuda/sm90/kernel/load_gather.cuh"

namespace gemm8::impl::sm90 {

void add_grouped_swap_ab(Instances& list) {
  constexpr Policies kFirst{Scheduler::kGrouped, ActivationLoader::kGather, WeightLoader::kTma, Epilogue::kActivate};
  constexpr Policies kSecond{Scheduler::kGrouped, ActivationLoader::kGather};
  Add<Type::kFp8, Accumulation::kBlockScaled, kFirst>{list}.swap_ab<128, 16, 32>();
  Add<Type::kFp8, Accumulation::kBlockScaled, kSecond>{list}.swap_ab<128, 16, 32>();
  Add<Type::kInt8, Accumulation::kBlockScaled, kFirst>{list}.swap_ab<128, 16, 32>();
  Add<Type::kInt8, Accumulation::kBlockScaled, kSecond>{list}.swap_ab<128, 16, 32>();
  Add<Type::kInt8, Accumulation::kDirect, kSecond>{list}.swap_ab<128, 16, 32>();
}

}  // namespace gemm8::impl::sm90
