// What the host hands to a Hopper kernel.
#pragma once

#include <cuda.h>

#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/schedule.hpp"

namespace gemm8::impl::sm90 {

// What `createpolicy` gives for these priorities of eviction from L2.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

struct Parameters {
  CUtensorMap activation;
  CUtensorMap weight;
  CUtensorMap slab;  // of the result, with `stores_by_tma` or shifting
  union {
    CUtensorMap last_slab;          // the same, for what a tile's width leaves over
    CUtensorMap spread_activation;  // for a shifting kernel, whose width leaves nothing
  };
  Schedule schedule;
  Layout layout;
  Tiling tiling;
  Shares depth_shares;  // of K's stages, among the blocks of a split
  Shares token_shares;  // of a tile's results
  bool stores_by_tma;
  bool stores_quads;       // four channels of a token can be written at once
  uint64_t weight_policy;  // for L2's evictions
  Product product;
  Shifting shifting;
};

struct Instance {
  Shape shape;
  void (*kernel)(Parameters);
};

// Each of these is compiled in a file of its own.
void add_fp8(std::vector<Instance>& list);
void add_fp8_fast(std::vector<Instance>& list);
void add_int8(std::vector<Instance>& list);
void add_grouped(std::vector<Instance>& list);
void add_unaligned(std::vector<Instance>& list);
void add_shifted(std::vector<Instance>& list);

void launch(const Instance& instance, const Schedule& schedule, const Product& product, const Context& context);

}  // namespace gemm8::impl::sm90
