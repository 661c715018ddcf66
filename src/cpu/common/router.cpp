// A router's logits, and the experts that they pick.
#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "cpu/common/experts.hpp"
#include "cpu/common/threads.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kPiece = 1024;  // of a row
constexpr int64_t kExpertsPerTask = 16;
constexpr int64_t kLanes = 16;
constexpr double kTermsPerMicrosecond = 2000;
constexpr double kLogitsPerMicrosecond = 100;

using PerExpert = std::array<float, kMostRoutedExperts>;

// Moves the `count` candidates with the highest keys to the front, in falling order.
void pick(std::span<int32_t> candidates, int64_t count, const float* keys) {
  std::ranges::partial_sort(candidates, candidates.begin() + count, [&](int32_t left, int32_t right) {
    if (std::isnan(keys[left]) != std::isnan(keys[right])) return std::isnan(keys[left]);
    return keys[left] > keys[right] || (!(keys[left] < keys[right]) && left < right);
  });
}

void score(const Router& router, std::span<const float> logits, PerExpert& scores) {
  if (router.scoring == Scoring::kSigmoid) {
    std::ranges::transform(logits, scores.begin(), [](float logit) { return 1 / (1 + std::exp(-logit)); });
    return;
  }
  const float highest = std::ranges::max(logits);
  float sum = 0;
  for (size_t expert = 0; expert < logits.size(); ++expert) sum += scores[expert] = std::exp(logits[expert] - highest);
  for (size_t expert = 0; expert < logits.size(); ++expert) scores[expert] /= sum;
}

// Moves the experts of the winning groups to the front, and returns them.
std::span<int32_t> pick_groups(const Router& router, std::span<int32_t> experts, const float* keys) {
  const int64_t size = router.experts() / router.groups;
  const bool by_two = router.correction_bias.type != Type::kAbsent;
  std::array<float, kMostExpertGroups> group_keys{};
  std::array<int32_t, kMostExpertGroups> groups{};
  for (int32_t group = 0; group < router.groups; ++group) {
    const std::span members = experts.subspan(group * size, size);
    pick(members, by_two ? 2 : 1, keys);
    group_keys[group] = keys[members[0]] + (by_two ? keys[members[1]] : 0);
    groups[group] = group;
  }
  pick(std::span(groups).first(router.groups), router.top_groups, group_keys.data());
  for (int64_t rank = 0; rank < router.top_groups; ++rank) {
    std::iota(&experts[rank * size], &experts[rank * size] + size, groups[rank] * size);
  }
  return experts.first(router.top_groups * size);
}

void route(const TopK& problem, int64_t token) {
  const Router& router = problem.router;
  const int64_t count = router.experts();
  PerExpert keys{};
  PerExpert scores;
  for (int64_t expert = 0; expert < count; ++expert) keys[expert] = router.logits.at(token, expert);
  score(router, std::span(keys).first(count), scores);
  if (router.correction_bias.type != Type::kAbsent) {
    for (int64_t expert = 0; expert < count; ++expert)
      keys[expert] = scores[expert] + router.correction_bias.at(expert);
  }

  std::array<int32_t, kMostRoutedExperts> ids;
  const std::span experts = std::span(ids).first(count);
  std::iota(experts.begin(), experts.end(), 0);
  pick(router.groups > 1 ? pick_groups(router, experts, keys.data()) : experts, router.top_k, keys.data());

  const bool padding = router.padding.type != Type::kAbsent && router.padding.at(token) != 0;
  float sum = 0;
  for (int64_t slot = 0; slot < router.top_k; ++slot) sum += scores[ids[slot]];
  for (int64_t slot = 0; slot < problem.ids.cols; ++slot) {
    const bool shared = slot >= router.top_k;
    static_cast<int32_t*>(problem.ids.data)[problem.ids.offset(token, slot)] =
        padding  ? -1
        : shared ? static_cast<int32_t>(count + slot - router.top_k)
                 : ids[slot];
    problem.weights.set(
        token, slot,
        shared ? 1 : scores[ids[slot]] / (router.renormalize ? sum + kLeastScoreSum : 1) * router.scaling_factor);
  }
}

}  // namespace

void router_logits(const RouterLogits& problem, const Spans& spans) {
  const bool normalizes = problem.input.norm.is_present();
  if (normalizes) quantize(problem.input, spans);
  const Matrix& x = normalizes ? problem.input.normalized : problem.input.x;
  const int64_t experts = problem.weight.rows;
  const int64_t tasks = ceil_div(experts, kExpertsPerTask);
  parallel_for(x.rows * tasks, static_cast<double>(x.rows * x.cols * experts) / kTermsPerMicrosecond,
               [&](int64_t task) {
                 const int64_t token = task / tasks;
                 const int64_t first = task % tasks * kExpertsPerTask;
                 const int64_t count = std::min(kExpertsPerTask, experts - first);
                 std::array<std::array<float, kLanes>, kExpertsPerTask> sums{};
                 for (int64_t col = 0; col < x.cols; col += kPiece) {
                   const int64_t length = std::min(kPiece, x.cols - col);
                   alignas(64) std::array<float, kPiece> values{};
                   alignas(64) std::array<float, kPiece> weights{};
                   spans.load(x, token, col, length, values.data());
                   for (int64_t expert = 0; expert < count; ++expert) {
                     spans.load(problem.weight, first + expert, col, length, weights.data());
                     for (int64_t i = 0; i < length; i += kLanes) {
                       for (int64_t lane = 0; lane < kLanes; ++lane)
                         sums[expert][lane] += values[i + lane] * weights[i + lane];
                     }
                   }
                 }
                 for (int64_t expert = 0; expert < count; ++expert) {
                   const float bias = problem.bias.type != Type::kAbsent ? problem.bias.at(first + expert) : 0;
                   problem.logits.set(token, first + expert,
                                      std::accumulate(sums[expert].begin(), sums[expert].end(), 0.0F) + bias);
                 }
               });
}

void top_k(const TopK& problem) {
  const Matrix& logits = problem.router.logits;
  parallel_for(logits.rows, static_cast<double>(logits.rows * logits.cols) / kLogitsPerMicrosecond,
               [&](int64_t token) { route(problem, token); });
}

}  // namespace gemm8::impl::cpu
