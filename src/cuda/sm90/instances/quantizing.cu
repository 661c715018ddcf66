// The kernels for `linear` in one launch.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/load_quantize.cuh"

namespace gemm8::impl::sm90 {

template <Type kFormat, Accumulation kAccumulation>
static void add_heights(Instances& list) {
  const Add<kFormat, kAccumulation, Policies{.activation = ActivationLoader::kQuantize}> add{list};
  add.template swap_ab<64, 16>();
  add.template swap_ab<128, 16>();
}

void add_quantizing(Instances& list) {
  add_heights<Type::kFp8, Accumulation::kPromoted>(list);
  add_heights<Type::kFp8, Accumulation::kBlockScaled>(list);
  add_heights<Type::kInt8, Accumulation::kDirect>(list);
}

}  // namespace gemm8::impl::sm90
