// Draws the problems that the cost model is fitted on.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "samples.hpp"

namespace calibrate {

// N and K of every GEMM that is benchmarked. None is drawn, so that no benchmark measures what the model was fitted on.
inline constexpr auto kBenchmarkSides = std::to_array<std::pair<int64_t, int64_t>>(
    {{6144, 4096},  {4096, 4096},  {28672, 4096}, {4096, 14336}, {1280, 8192},  {8192, 1024}, {7168, 8192},
     {8192, 3584},  {1536, 512},   {2048, 512},   {1024, 1024},  {1024, 512},   {128, 64},    {128, 96},
     {256, 128},    {256, 256},    {4608, 3584},  {3584, 18944}, {3584, 14336}, {2112, 7168}, {7168, 2048},
     {14336, 4096}, {50257, 1024}, {50304, 1024}, {13653, 5120}, {13696, 5120}, {4096, 4099}, {5120, 13653},
     {5120, 13696}, {1536, 2048},  {2048, 768},   {768, 4096},   {4096, 384},   {512, 7168},  {7168, 256},
     {4096, 7168},  {4096, 12288}, {24576, 4096}, {5120, 2048},  {2048, 4096}});

class Draw {
 public:
  explicit Draw(uint32_t seed) : random_(seed) {}

  Problem gemm() {
    while (true) {
      Problem problem{Role::kGemm, pick(kKinds), tokens(), side(1024, 32768, 65536), side(1024, 16384, 32768)};
      if (problem.kind == "int8" && chance(0.25)) problem.kind = "int8-asymmetric";
      if (chance(0.05)) problem.n += 1;
      if (chance(0.08) && problem.m <= 512) problem.k += 5;  // with more tokens, a copy of the weight pays
      const bool slow = problem.m * problem.n * problem.k > int64_t{1} << 38 ||
                        std::max(problem.m, problem.k) * problem.n > 200 << 20;
      if (!slow && !is_benchmarked(problem.n, problem.k)) return problem;
    }
  }

  // A decoder layer's steps, whole or as one rank of several holds it.
  std::array<Problem, 4> layer(bool many_tokens) {
    while (true) {
      const std::string kind =
          pick(std::array{"fp8", "fp8", "fp8-block", "fp8-block", "fp8-static", "int8", "fp8-fast"});
      const double tokens = many_tokens ? log_uniform(80, chance(0.8) ? 300 : 4096) : log_uniform(1.5, 256);
      const int64_t m = !many_tokens && chance(0.15) ? 1 : served(tokens);
      const int64_t hidden = multiple(log_uniform(chance(0.7) ? 3000 : 1400, chance(0.7) ? 5500 : 8400), 512);
      const double ranks = chance(hidden > 6000 ? 0.2 : 0.8) ? 1 : pick(std::array{2, 4, 8});
      const auto share = [&](double low, double high) {
        return static_cast<double>(hidden) * log_uniform(low, high) / ranks;
      };
      const int64_t heads = multiple(chance(0.7) ? share(1, 1) : share(0.8, 2), 128);
      const int64_t qkv = heads + multiple(share(0.2, 0.7), 256);
      const int64_t inner = multiple(share(2.5, 4.5), pick(std::array{128, 256, 512, 1024}));
      if (m * hidden * inner > int64_t{1} << 38) continue;
      if (is_benchmarked(qkv, hidden) || is_benchmarked(hidden, heads) || is_benchmarked(hidden, inner)) continue;
      return {{{Role::kQkv, kind, m, qkv, hidden},
               {Role::kOutput, kind, m, hidden, heads},
               {Role::kGateUp, kind, m, inner, hidden},
               {Role::kDown, kind, m, hidden, inner}}};
    }
  }

  // Where `linear` may be one launch, and its weight is small.
  Problem linear() {
    while (true) {
      Problem problem{Role::kLinear, pick(kKinds), served(log_uniform(1, 256)), side(128, 4096, 4096),
                      side(128, 2048, 4096)};
      if (!is_benchmarked(problem.n, problem.k)) return problem;
    }
  }

  Problem experts(bool packed) {
    while (true) {
      const int64_t count = multiple(log_uniform(6, 300), 4);
      const int64_t slots = std::min<int64_t>(pick(std::array{2, 4, 6, 8, 8}), count / 2);
      const int64_t m = served(chance(0.4) ? log_uniform(1, 24) : log_uniform(24, 6000));
      Problem problem{Role::kMoe,
                      packed ? "mxfp4" : pick(kKinds),
                      m,
                      multiple(log_uniform(200, 6000), 128),
                      multiple(log_uniform(1400, 8000), 256),
                      count,
                      slots};
      const int64_t weights = problem.n * problem.k;
      if (3 * weights * count > 1 << 30 || weights * m * slots > int64_t{1} << 37 ||
          is_benchmarked(problem.k, problem.n))
        continue;
      if (chance(0.7)) return problem;
      problem.role = Role::kGrouped;
      problem.m *= std::exchange(problem.slots, 1);
      if (chance(0.5)) std::swap(problem.n, problem.k);
      return problem;
    }
  }

 private:
  static constexpr std::array kKinds{"fp8", "fp8-fast", "fp8-block", "int8"};

  static bool is_benchmarked(int64_t n, int64_t k) { return std::ranges::count(kBenchmarkSides, std::pair(n, k)) > 0; }
  static int64_t multiple(double length, int step) { return std::max(std::lround(length / step), 1L) * step; }

  double uniform() { return std::ldexp(static_cast<double>(random_()), -32); }
  bool chance(double probability) { return uniform() < probability; }
  double log_uniform(double low, double high) { return low * std::pow(high / low, uniform()); }

  template <class Value, size_t kCount>
  Value pick(const std::array<Value, kCount>& values) {
    return values[random_() % kCount];
  }

  int64_t tokens() {
    return served(chance(0.7) ? log_uniform(16, 1024) : chance(0.3) ? log_uniform(1, 16) : log_uniform(1024, 8192));
  }

  // Servers capture graphs for powers of two, and for multiples of 8 between them.
  int64_t served(double count) {
    if (chance(0.6)) return int64_t{1} << std::lround(std::log2(count));
    return round_up(std::lround(count), chance(0.7) ? 8 : 1);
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
