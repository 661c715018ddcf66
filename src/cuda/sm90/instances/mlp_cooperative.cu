// The first GEMMs of MLPs with many tokens. Under multicast, each CTA loads one half of the tile's rows.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/epilogue_gated.cuh"

namespace gemm8::impl::sm90 {

void add_mlp_cooperative(Instances& list) {
  constexpr Policies kPolicies{.epilogue = Epilogue::kActivate};
  Add<Type::kFp8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
  Add<Type::kFp8, Accumulation::kPromoted, kPolicies>{list}.cooperative<256>();
  Add<Type::kFp8, Accumulation::kBlockScaled, kPolicies>{list}.cooperative<256>();
  Add<Type::kInt8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
}

}  // namespace gemm8::impl::sm90
