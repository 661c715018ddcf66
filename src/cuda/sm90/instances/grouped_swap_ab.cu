// The kernels for groups of few tokens. Memory is their limit, so the block-scaled mainloop serves every kind of scale,
// but for exact INT8 GEMMs.
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernel/epilogue_tokens.cuh"

namespace gemm8::impl::sm90 {
namespace {

template <Type kFormat, Accumulation kAccumulation, Form kForm, int... kTokens>
void add(std::vector<Instance>& list) {
  (list.push_back({{Family::kSwapAB, kFormat, kAccumulation, 2, kTokens, kForm},
                   reinterpret_cast<const void*>(grouped_swap_ab<kFormat, kAccumulation, kTokens, kForm>)}),
   ...);
}

}  // namespace

void add_grouped_swap_ab(std::vector<Instance>& list) {
  add<Type::kFp8, Accumulation::kBlockScaled, Form::kGated, 16, 32>(list);
  add<Type::kFp8, Accumulation::kBlockScaled, Form::kGrouped, 16, 32>(list);
  add<Type::kInt8, Accumulation::kBlockScaled, Form::kGated, 16, 32>(list);
  add<Type::kInt8, Accumulation::kBlockScaled, Form::kGrouped, 16, 32>(list);
  add<Type::kInt8, Accumulation::kDirect, Form::kGrouped, 16, 32>(list);
}

}  // namespace gemm8::impl::sm90
