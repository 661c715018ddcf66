// The grouped kernels for MXFP4 weights.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/epilogue_mxfp4.cuh"

namespace gemm8::impl::sm90 {

void add_mxfp4(Instances& list) {
  constexpr Policies kFirst{Scheduler::kGrouped, ActivationLoader::kGather, WeightLoader::kMxfp4, Epilogue::kActivate};
  constexpr Policies kSecond{Scheduler::kGrouped, ActivationLoader::kGather, WeightLoader::kMxfp4};
  constexpr Policies kTallSecond{Scheduler::kGrouped, ActivationLoader::kTma, WeightLoader::kMxfp4};
  Add<Type::kMxfp4, Accumulation::kBlockScaled, kFirst>{list}.swap_ab<256, 16, 32, 64, 96, 128>();
  Add<Type::kMxfp4, Accumulation::kBlockScaled, kSecond>{list}.swap_ab<256, 16, 32, 64, 96>();
  Add<Type::kMxfp4, Accumulation::kBlockScaled, kTallSecond>{list}.swap_ab<256, 128>();
}

}  // namespace gemm8::impl::sm90
