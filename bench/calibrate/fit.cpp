// Fits the constants of src/cuda/sm90/cost.cpp to files of timings, and reports what its choices lose.
#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <map>
#include <numeric>
#include <random>

#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/kernels.hpp"
#include "samples.hpp"

namespace {

using namespace gemm8::impl;  // NOLINT(google-build-using-namespace)

constexpr size_t kCount = sizeof(sm90::Costs) / sizeof(double);
using Constants = std::array<std::array<double, kCount>, sm90::kFamilies>;

struct Timing {
  std::string kernel;
  sm90::Config config;
  sm90::Schedule schedule;
  double log_loss;  // beside the problem's fastest row
  double log_time;
  std::array<double, 2> log_estimate{};  // under the present constants, and under those on trial
};

struct Case {
  calibrate::Problem problem;
  Product product;
  Hardware card;
  std::vector<Timing> timings;
};

std::vector<Case> read_cases(const std::vector<std::string>& paths) {
  const auto variants = sm90::variants();
  std::vector<Case> cases;
  for (const std::string& path : paths) {
    std::ifstream file(path);
    const Hardware card = calibrate::read_card(file);
    if (!file) throw std::runtime_error("cannot read " + path);
    calibrate::Problem problem;
    std::string kernel;
    for (double time = 0; file >> problem >> kernel >> time;) {
      if (!variants.contains(kernel)) continue;
      if (cases.empty() || cases.back().problem != problem) cases.push_back({problem, problem.product(), card, {}});
      const sm90::Variant& variant = variants.at(kernel);
      cases.back().timings.push_back(
          {kernel, variant.config, schedule_for(variant, cases.back().product, card), 0, std::log(time)});
    }
  }
  for (Case& entry : cases) {
    const double best = std::ranges::min(entry.timings, {}, &Timing::log_time).log_time;
    for (Timing& timing : entry.timings) timing.log_loss = timing.log_time - best;
    std::erase_if(entry.timings, [](const Timing& timing) { return timing.log_loss > 0.45; });
  }
  return cases;
}

void estimate(std::vector<Case>& cases, const Constants& constants, size_t family) {
  const auto costs = std::bit_cast<sm90::Costs>(constants[family]);
  for (Case& entry : cases) {
    for (Timing& timing : entry.timings) {
      timing.log_estimate[1] =
          static_cast<size_t>(timing.config.family) != family
              ? timing.log_estimate[0]
              : std::log(microseconds(timing.config, timing.schedule, entry.product, entry.card, costs));
    }
  }
}

void accept(std::vector<Case>& cases) {
  for (Case& entry : cases) {
    for (Timing& timing : entry.timings) timing.log_estimate[0] = timing.log_estimate[1];
  }
}

// What a choice made by the trial estimates loses, smoothed so that it has a slope. The estimates' own errors count
// too, which keeps the model honest on rows and shapes that were not timed.
double badness(const std::vector<Case>& cases) {
  constexpr double kBlur = 0.015;
  double total = 0;
  for (const Case& entry : cases) {
    const auto trial = [](const Timing& timing) { return timing.log_estimate[1]; };
    const double lowest = trial(std::ranges::min(entry.timings, {}, trial));
    const auto count = static_cast<double>(entry.timings.size());
    double weights = 0;
    double loss = 0;
    double offset = 0;
    double error = 0;
    for (const Timing& timing : entry.timings) {
      const double weight = std::exp((lowest - trial(timing)) / kBlur);
      weights += weight;
      loss += weight * timing.log_loss * (1 + 10 * timing.log_loss);
      offset += (trial(timing) - timing.log_time) / count;
      error += std::pow(trial(timing) - timing.log_time, 2) / count;
    }
    total += loss / weights + 2 * error - 1.5 * offset * offset;  // an error that all rows share misleads no choice
  }
  return total / static_cast<double>(cases.size());
}

// Scales a few constants at a time, and keeps what helps.
Constants fit(std::vector<Case>& cases, Constants constants, int trials) {
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    estimate(cases, constants, family);
    accept(cases);
  }
  double best = badness(cases);
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  for (int trial = 0; trial < trials; ++trial) {
    const size_t family = trial % sm90::kFamilies;
    const double reach = std::array{0.01, 0.04, 0.15, 0.5}[random() % 4];
    Constants changed = constants;
    for (auto count = 1 + random() % 3; count > 0; --count)
      changed[family][random() % kCount] *= std::exp(reach * normal(random));
    estimate(cases, changed, family);
    if (const double value = badness(cases); value < best) {
      best = value;
      constants = changed;
      accept(cases);
    }
  }
  return constants;
}

void report(const std::vector<Case>& cases) {
  std::map<std::string, std::vector<double>> losses;
  for (const Case& entry : cases) {
    const Timing chosen =
        std::ranges::min(entry.timings, {}, [](const Timing& timing) { return timing.log_estimate[0]; });
    const int64_t m = entry.problem.m;
    losses[entry.card.name + (m <= 64 ? ", decode" : m < 1024 ? ", batch" : ", prefill")].push_back(chosen.log_loss);
    if (chosen.log_loss < 0.07) continue;
    std::cerr << entry.problem << ": " << chosen.kernel << " takes " << std::exp(chosen.log_loss) << " of "
              << std::ranges::min(entry.timings, {}, &Timing::log_loss).kernel << '\n';
  }
  for (const auto& [group, values] : losses) {
    const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
    std::cerr << group << ": over " << values.size() << " problems the choice takes " << std::exp(mean)
              << " of the fastest row's time, and at worst " << std::exp(std::ranges::max(values)) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " TRIALS TIMINGS...\nWith 0 trials, it only judges the present constants.\n";
    return 2;
  }
  std::vector<Case> cases = read_cases({argv + 2, argv + argc});
  Constants constants;
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    constants[family] = std::bit_cast<Constants::value_type>(fitted_costs(static_cast<sm90::Family>(family)));
  }
  constants = fit(cases, constants, std::stoi(argv[1]));
  std::cerr << std::setprecision(4);
  report(cases);
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    std::cout << '{' << std::setprecision(3);
    for (size_t i = 0; i < kCount; ++i)
      std::cout << (constants[family][i] > 0 ? std::max(constants[family][i], 1e-3) : 0)
                << (i + 1 < kCount ? ", " : "},\n");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
