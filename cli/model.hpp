// The GEMMs and expert layers that one rank of a model runs, as vLLM shards and merges its weights.
#pragma once

#include <map>
#include <set>

#include "checkpoint.hpp"

namespace gemm8::cli {

struct WeightShape {
  int64_t n;
  int64_t k;
  int64_t experts = 0;  // if not zero, these are the sides of an expert layer, as Problem has them
  int64_t top_k = 0;
  int64_t all_experts = 0;
  bool gated = true;
  bool mxfp4 = false;

  auto operator<=>(const WeightShape&) const = default;
};

struct Sharding {
  int64_t ranks = 1;
  int64_t expert_ranks = 0;  // if not zero, whole experts are dealt out to so many ranks
  bool fused = false;        // weights that read the same input are merged
};

struct ModelShapes {
  std::string source;                                     // where the shapes come from
  std::map<WeightShape, std::set<std::string>> modules;   // the modules of each shape
  std::map<std::string, std::set<std::string>> left_out;  // for each reason, the modules that it applies to

  std::string report() const;
};

ModelShapes shapes_of(const Config& config, const Sharding& sharding);

}  // namespace gemm8::cli
