// The shapes and the kind of a transformer's projections, from its Hugging Face config.json.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "problem.hpp"

namespace gemm8::cli {

struct WeightShape {
  int64_t n;
  int64_t k;
  int64_t experts = 0;  // if not zero, these are the sides of an expert layer, as Problem has them
  int64_t top_k = 0;

  auto operator<=>(const WeightShape&) const = default;
};

// The projections and the expert layer of one rank under tensor parallelism.
// `fused` joins q, k and v, and gate and up, as serving engines do. `path` is the file, or its folder.
std::set<WeightShape> projections_of(const std::string& path, int64_t ranks, bool fused);

// `kind` with the codes, scales and result type that the checkpoint states. Of several schemes, the first counts.
// The scales are empty for a scheme that the command lacks.
Problem kind_of(const std::string& path, Problem kind);

}  // namespace gemm8::cli
