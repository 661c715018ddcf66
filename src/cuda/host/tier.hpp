// Which tier a card is in.
#pragma once

#include <string_view>

#include "core/error.hpp"
#include "core/kernel.hpp"

namespace gemm8::impl::gpu {

// `forced` is the environment's GEMM8_TIER, or null. No setting can give a card tuned kernels, or take them away.
inline Tier tier_of(int capability, const char* forced) {
  const bool tuned = capability == 90;
  const std::string_view name = forced != nullptr ? forced : "";
  if (name.empty()) return tuned ? Tier::kTuned : Tier::kLibrary;
  if (name == "library") return Tier::kLibrary;
  if (name == "portable") return tuned ? Tier::kTuned : Tier::kPortable;
  fail(GEMM8_BAD_VALUE, "GEMM8_TIER is '", name, "': expected library or portable");
}

}  // namespace gemm8::impl::gpu
