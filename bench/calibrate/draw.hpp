// Draws the problems that the cost model is fitted on.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>

#include "samples.hpp"

namespace calibrate {

// N and K of every product in bench/gpu. None is drawn, so that no benchmark measures what the model was fitted on.
inline constexpr auto kBenchmarkSides = std::to_array<std::pair<int64_t, int64_t>>(
    {{6144, 4096},  {4096, 4096},  {28672, 4096}, {4096, 14336}, {1280, 8192},  {8192, 1024},
     {7168, 8192},  {8192, 3584},  {1536, 512},   {2048, 512},   {1024, 1024},  {1024, 512},
     {128, 64},     {128, 96},     {256, 128},    {256, 256},    {4608, 3584},  {3584, 18944},
     {3584, 14336}, {2112, 7168},  {7168, 2048},  {14336, 4096}, {50257, 1024}, {50304, 1024},
     {13653, 5120}, {13696, 5120}, {4096, 4099},  {5120, 13653}, {5120, 13696}, {1536, 2048},
     {2048, 768},   {768, 4096},   {4096, 384},   {512, 7168},   {7168, 256},   {4096, 7168}});

class Draw {
 public:
  explicit Draw(uint32_t seed) : random_(seed) {}

  Problem operator()() {
    while (true) {
      Problem problem{pick(kKinds), tokens(), side(1024, 32768, 65536), side(1024, 16384, 32768)};
      if (problem.kind == "int8" && chance(0.25)) problem.kind = "int8-asymmetric";
      if (chance(0.05)) problem.n += 1;
      if (chance(0.08) && problem.m <= 512) problem.k += 5;  // with more tokens, a copy of the weight pays
      const bool slow = problem.m * problem.n * problem.k > int64_t{1} << 38 ||
                        std::max(problem.m, problem.k) * problem.n > 200 << 20;
      if (!slow && std::ranges::count(kBenchmarkSides, std::pair(problem.n, problem.k)) == 0) return problem;
    }
  }

 private:
  double uniform() { return std::ldexp(static_cast<double>(random_()), -32); }
  bool chance(double probability) { return uniform() < probability; }
  double log_uniform(double low, double high) { return low * std::pow(high / low, uniform()); }

  template <class Value, size_t kCount>
  Value pick(const std::array<Value, kCount>& values) {
    return values[random_() % kCount];
  }

  // Servers capture graphs for powers of two, and for multiples of 8 between them.
  int64_t tokens() {
    const double count = chance(0.7)   ? log_uniform(16, 1024)
                         : chance(0.3) ? log_uniform(1, 16)
                                       : log_uniform(1024, 8192);
    if (chance(0.6)) return int64_t{1} << std::lround(std::log2(count));
    return gemm8::impl::round_up(std::lround(count), chance(0.7) ? 8 : 1);
  }

  // Most layers' sides lie in the usual range, and are multiples of some larger power of two.
  int64_t side(double usual_low, double usual_high, double most) {
    const double length = chance(0.85) ? log_uniform(usual_low, usual_high) : log_uniform(64, most);
    const double granule = std::min(pick(std::array{64.0, 128.0, 256.0, 512.0, 1024.0}), std::exp2(std::ilogb(length)));
    return std::lround(std::round(length / granule) * granule);
  }

  std::mt19937 random_;
};

}  // namespace calibrate
