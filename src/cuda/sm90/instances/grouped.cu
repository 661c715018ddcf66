// The dense kernels for many tokens, on the grouped tile scheduler.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/tiles_grouped.cuh"

namespace gemm8::impl::sm90 {

void add_grouped(Instances& list) {
  constexpr Policies kPolicies{.scheduler = Scheduler::kGrouped};
  Add<Type::kFp8, Accumulation::kBlockScaled, kPolicies>{list}.cooperative<128, 192, 256>();
  Add<Type::kFp8, Accumulation::kGroupScaled, kPolicies>{list}.cooperative<192>();
  Add<Type::kFp8, Accumulation::kPromoted, kPolicies>{list}.cooperative<192, 256>();
  Add<Type::kFp8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
  Add<Type::kFp8, Accumulation::kDirect, kPolicies>{list}.pingpong<128, 192>();
  Add<Type::kInt8, Accumulation::kBlockScaled, kPolicies>{list}.cooperative<256>();
  Add<Type::kInt8, Accumulation::kDirect, kPolicies>{list}.cooperative<256>();
  Add<Type::kInt8, Accumulation::kDirect, kPolicies>{list}.pingpong<128, 192>();
}

}  // namespace gemm8::impl::sm90
