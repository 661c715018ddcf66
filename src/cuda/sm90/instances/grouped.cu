// The dense kernels for many tokens, on the grouped tile scheduler.
#include "cuda/sm90/instances/instances.cuh"
#include "cuda/sm90/kernel/tiles_grouped.cuh"

namespace gemm8::impl::sm90 {

void add_grouped(std::vector<Instance>& list) {
  Instances<Type::kFp8, Accumulation::kBlockScaled, Form::kGrouped>{list}.cooperative<128, 192, 256>();
  Instances<Type::kFp8, Accumulation::kPromoted, Form::kGrouped>{list}.cooperative<192, 256>();
  Instances<Type::kFp8, Accumulation::kDirect, Form::kGrouped>{list}.cooperative<256>();
  Instances<Type::kFp8, Accumulation::kDirect, Form::kGrouped>{list}.pingpong<128, 192>();
  Instances<Type::kInt8, Accumulation::kBlockScaled, Form::kGrouped>{list}.cooperative<256>();
  Instances<Type::kInt8, Accumulation::kDirect, Form::kGrouped>{list}.cooperative<256>();
  Instances<Type::kInt8, Accumulation::kDirect, Form::kGrouped>{list}.pingpong<128, 192>();
}

}  // namespace gemm8::impl::sm90
