// The first GEMMs of expert layers with many tokens. The block-scaled mainloop serves every kind of scale.
#include "cuda/sm90/grouped.hpp"
#include "cuda/sm90/kernel/epilogue_gated.cuh"

namespace gemm8::impl::sm90 {
namespace {

template <Type kFormat, Accumulation... kAccumulations>
void add(std::vector<Instance>& list) {
  (list.push_back({kCooperative<kFormat, kAccumulations, 2 * kScaleBlock, Form::kGated>,
                   reinterpret_cast<const void*>(gated_cooperative<kFormat, kAccumulations>)}),
   ...);
}

}  // namespace

void add_gated(std::vector<Instance>& list) {
  add<Type::kFp8, Accumulation::kBlockScaled, Accumulation::kDirect>(list);
  add<Type::kInt8, Accumulation::kBlockScaled, Accumulation::kDirect>(list);
}

}  // namespace gemm8::impl::sm90
