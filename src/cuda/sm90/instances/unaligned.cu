// The kernels for a weight whose rows start at any byte.
#include "cuda/sm90/instances/add.cuh"
#include "cuda/sm90/kernel/load_unaligned.cuh"

namespace gemm8::impl::sm90 {

// Shared memory's bandwidth bounds the tiles, so fast accumulation would gain nothing. One wgmma of 160 columns needs
// more registers than their threads start with, so only tiles that are promoted in halves can be that wide.
void add_unaligned(Instances& list) {
  constexpr Policies kPolicies{.weight = WeightLoader::kUnaligned};
  const Add<Type::kFp8, Accumulation::kPromoted, kPolicies> fp8{list};
  fp8.swap_ab<64, 16, 64>();
  fp8.cooperative<64, 80, 96, 128, 160>();

  const Add<Type::kInt8, Accumulation::kDirect, kPolicies> int8{list};
  int8.swap_ab<64, 16, 64>();
  int8.cooperative<64, 80, 96, 128>();

  const Add<Type::kFp8, Accumulation::kBlockScaled, kPolicies> fp8_blocks{list};
  fp8_blocks.swap_ab<64, 16, 64>();
  fp8_blocks.cooperative<64, 96, 128, 160>();

  const Add<Type::kInt8, Accumulation::kBlockScaled, kPolicies> int8_blocks{list};
  int8_blocks.swap_ab<64, 16, 64>();
  int8_blocks.cooperative<128>();
}

}  // namespace gemm8::impl::sm90
