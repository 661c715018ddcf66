// The compiled kernels. Each of these functions has a file of its own, so that they compile side by side.
#pragma once

#include <vector>

#include "cuda/sm90/kernel/config.hpp"

namespace gemm8::impl::sm90 {

struct Instance {
  Config config;
  const void* kernel;
  const void* twin = nullptr;  // for zero points, unless `kernel` takes them
};
using Instances = std::vector<Instance>;

void add_fp8(Instances& list);
void add_fp8_fast(Instances& list);
void add_int8(Instances& list);
void add_block_scaled(Instances& list);
void add_unaligned(Instances& list);
void add_quantizing(Instances& list);
void add_mlp_swap_ab(Instances& list);
void add_mlp_cooperative(Instances& list);
void add_grouped_swap_ab(Instances& list);
void add_experts(Instances& list);
void add_grouped(Instances& list);
void add_mxfp4(Instances& list);

inline Instances all_instances() {
  Instances list;
  for (const auto add :
       {add_fp8, add_fp8_fast, add_int8, add_block_scaled, add_unaligned, add_quantizing, add_mlp_swap_ab,
        add_mlp_cooperative, add_grouped_swap_ab, add_experts, add_grouped, add_mxfp4}) {
    add(list);
  }
  return list;
}

}  // namespace gemm8::impl::sm90
