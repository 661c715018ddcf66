// The first GEMMs of expert layers with many tokens. The block-scaled mainloop also serves scales by
// row.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/epilogue_gated.cuh"
#include "cuda/sm90/kernel/load_gather.cuh"

namespace gemm8::impl::sm90 {

void add_experts(Instances& list) {
  constexpr Policies kPolicies{Scheduler::kGrouped, ActivationLoader::kGather, WeightLoader::kTma, Epilogue::kActivate};
  Add<Type::kFp8, Accumulation::kBlockScaled, kPolicies>{list}.cooperative<256>();
  Add<Type::kFp8, Accumulation::kGroupScaled, kPolicies>{list}.cooperative<256>();
  Add<Type::kFp8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
  Add<Type::kInt8, Accumulation::kBlockScaled, kPolicies>{list}.cooperative<256>();
  Add<Type::kInt8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
}

}  // namespace gemm8::impl::sm90
