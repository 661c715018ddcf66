#include "support/router_case.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <sstream>

#include "support/stacks.hpp"

namespace gemm8::test {
namespace {

// A value that the library knows to within `error`. Given logits have none, and equal ones give equal scores.
struct Key {
  double value;
  double error;
};

// The `count` best of the candidates, in falling order.
std::vector<int64_t> best(std::vector<int64_t> candidates, int64_t count, const std::vector<Key>& keys, bool exact_ties,
                          bool& certain) {
  const auto standing = [&](int64_t id) {
    const double value = keys[id].value;
    return std::tuple(!std::isnan(value), std::isnan(value) ? 0 : -value, id);
  };
  std::ranges::sort(candidates, {}, standing);
  for (int64_t winner = 0; winner < count; ++winner) {
    for (size_t loser = count; loser < candidates.size(); ++loser) {
      const Key& high = keys[candidates[winner]];
      const Key& low = keys[candidates[loser]];
      if (high.value - low.value < high.error + low.error && !(exact_ties && high.value == low.value)) certain = false;
    }
  }
  candidates.resize(count);
  return candidates;
}

std::vector<int64_t> counted(int64_t first, int64_t count) {
  std::vector<int64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

std::vector<double> scores_of(const std::vector<Key>& logits, bool sigmoid) {
  std::vector<double> scores;
  scores.reserve(logits.size());
  for (const Key& logit : logits) scores.push_back(sigmoid ? 1 / (1 + std::exp(-logit.value)) : std::exp(logit.value));
  const double sum = sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= sum;
  return scores;
}

Picks route(const RouterCase& router, int64_t top_k, const std::vector<Key>& logits, const Tensor& correction_bias) {
  const bool corrected = router.correction_bias != GEMM8_ABSENT;
  const bool exact_ties = router.logits != Logits::kFromWeight;
  const std::vector<double> scores = scores_of(logits, router.sigmoid);
  const double worst = std::ranges::max(logits, {}, &Key::error).error;
  std::vector<Key> keys = logits;
  for (int64_t id = 0; corrected && id < router.experts; ++id) {
    const double key = scores[id] + correction_bias.at(0, id);
    keys[id] = {key, scores[id] * (2 * worst + 0x1p-18) + 0x1p-22 * std::fabs(key)};
  }

  Picks picks;
  std::vector<int64_t> candidates = counted(0, router.experts);
  if (router.groups > 1) {
    const int64_t size = router.experts / router.groups;
    std::vector<Key> group_keys(router.groups, {0, 0});
    for (int64_t group = 0; group < router.groups; ++group) {
      bool irrelevant = true;  // which of two near values is taken
      for (const int64_t id : best(counted(group * size, size), corrected ? 2 : 1, keys, true, irrelevant)) {
        group_keys[group].value += keys[id].value;
        group_keys[group].error += 2 * keys[id].error;
      }
    }
    candidates.clear();
    for (const int64_t group :
         best(counted(0, router.groups), router.top_groups, group_keys, exact_ties, picks.certain)) {
      for (const int64_t id : counted(group * size, size)) candidates.push_back(id);
    }
  }
  const std::vector<int64_t> ids = best(candidates, top_k, keys, exact_ties, picks.certain);
  double sum = 0;
  for (const int64_t id : ids) sum += scores[id];
  for (const int64_t id : ids) {
    picks.winners.emplace_back(id, router.scaling_factor * scores[id] / (router.renormalize ? sum + 1e-20 : 1));
  }
  for (const int64_t id : counted(router.experts, router.shared_experts)) picks.winners.emplace_back(id, 1);
  return picks;
}

double draw_logit(const RouterCase& router, Random random) {
  if (router.logits == Logits::kTied) return random.one_in(10) ? -INFINITY : static_cast<double>(random.between(-2, 1));
  return router.logits == Logits::kWithNan && random.one_in(4 * router.experts) ? NAN : random.normal();
}

Tensor draw_vector(gemm8_type type, const RouterCase& router, uint64_t seed, double size) {
  if (type == GEMM8_ABSENT) return {};
  return Tensor(type, 1, router.experts, router.layout).fill([&](int64_t /*row*/, int64_t id) {
    Random random(seed, id);
    return size * (router.logits == Logits::kTied ? static_cast<double>(random.between(-1, 0)) : random.normal());
  });
}

}  // namespace

std::string describe(const RouterCase& router) {
  static constexpr std::array kNames{"", "logits", "tied", "with-nan", "weight"};
  std::ostringstream text;
  text << " router=" << kNames.at(static_cast<size_t>(router.logits)) << "," << name_of(router.type)
       << (router.sigmoid ? ",sigmoid" : ",softmax") << (router.renormalize ? ",renormalized" : "")
       << (router.bias != GEMM8_ABSENT ? ",bias" : "") << (router.correction_bias != GEMM8_ABSENT ? ",corrected" : "")
       << (router.padding ? ",padding" : "") << " groups=" << router.top_groups << "/" << router.groups
       << " shared=" << router.shared_experts << describe("router", router.layout);
  if (router.experts > 0) text << " of " << router.experts;
  return text.str();
}

std::vector<Picks> RouterOperands::make(const RouterCase& router, int64_t top_k, const Expected& x, uint64_t seed,
                                        int64_t first_token, gemm8_router& args) {
  const gemm8_device device = DeviceTest::device();
  const bool weighted = router.logits == Logits::kFromWeight;
  const int64_t hidden = x.cols();
  values_ = weighted ? Tensor(router.type, router.experts, hidden, router.layout)
                     : Tensor(router.type, x.rows(), router.experts, router.layout);
  values_.fill([&](int64_t row, int64_t col) {
    if (weighted) return Random(seed, row, col).normal() / std::sqrt(static_cast<double>(hidden));
    return draw_logit(router, Random(seed, first_token + row, col));
  });
  bias_ = draw_vector(router.bias, router, seed + 1, 0.5);
  correction_bias_ = draw_vector(router.correction_bias, router, seed + 2,
                                 router.sigmoid ? 0.125 : 1 / static_cast<double>(router.experts));
  if (router.padding) {
    padding_ = Tensor(GEMM8_INT8, 1, x.rows(), router.layout);
    padding_.fill([&](int64_t /*row*/, int64_t token) { return Random(seed + 3, first_token + token).one_in(3); });
  }
  (weighted ? args.weight : args.logits) = values_.input_on(device);
  args.bias = as_vector(bias_.input_on(device));
  args.correction_bias = as_vector(correction_bias_.input_on(device));
  args.padding = as_vector(padding_.input_on(device));
  args.top_k = top_k;
  args.groups = router.groups;
  args.top_groups = router.top_groups;
  args.shared_experts = router.shared_experts;
  args.scoring = router.sigmoid ? GEMM8_SIGMOID : GEMM8_SOFTMAX;
  args.renormalize = router.renormalize ? 1 : 0;
  args.scaling_factor = router.scaling_factor;

  const Expected values(values_);
  std::vector<Picks> picks(x.rows());
#pragma omp parallel for
  for (int64_t token = 0; token < x.rows(); ++token) {
    if (router.padding && padding_.at(0, token) != 0) continue;
    std::vector<Key> logits(router.experts);
    for (int64_t id = 0; id < router.experts; ++id) {
      Key& logit = logits[id];
      logit = {!weighted ? values_.at(token, id) : router.bias != GEMM8_ABSENT ? bias_.at(0, id) : 0, 0};
      for (int64_t col = 0; weighted && col < hidden; ++col) {
        const auto [low, high] = x.at(token, col);
        const double weight = values.at(id, col).low;
        logit.value += low * weight;
        logit.error += (high - low + 0x1p-18 * std::fabs(low)) * std::fabs(weight);
      }
    }
    picks[token] = route(router, top_k, logits, correction_bias_);
  }
  return picks;
}

}  // namespace gemm8::test
