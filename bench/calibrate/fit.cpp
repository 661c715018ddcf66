// Fits the constants of src/cuda/cost/model.cpp to samples, and reports what its choices lose.
#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <numeric>
#include <random>
#include <sstream>

#include "cuda/sm90/kernels.hpp"
#include "samples.hpp"
#include "terms.hpp"

namespace {

using namespace gemm8::impl;  // NOLINT(google-build-using-namespace)
using calibrate::kTerms;
using Model = std::array<sm90::Costs, sm90::kFamilies>;
using ByTerm = std::array<std::array<double, kTerms.size()>, sm90::kFamilies>;

struct Timing {
  sm90::Config config;
  sm90::Schedule schedule;
  double log_time;
  double loss = 0;  // the logarithm of its time over the fastest row's

  size_t family() const { return static_cast<size_t>(config.family); }
};

struct Case {
  GemmProblem gemm;
  Hardware card;
  std::vector<Timing> timings;

  double estimate(const Timing& timing, const sm90::Costs& costs) const {
    return microseconds(timing.config, timing.schedule, gemm, card, costs);
  }

  std::vector<double> log_estimates(const Model& model) const {
    std::vector<double> values;
    values.reserve(timings.size());
    for (const Timing& timing : timings) values.push_back(std::log(estimate(timing, model[timing.family()])));
    return values;
  }
};

// Kernels that no longer exist are passed over.
std::vector<Case> read_cases(std::istream& in) {
  const auto variants = sm90::variants();
  std::vector<Case> cases;
  Hardware card;
  for (std::string text; std::getline(in, text);) {
    std::istringstream line(text);
    if (text.starts_with("card ")) {
      card = calibrate::read_card(line);
      continue;
    }
    calibrate::Problem problem;
    if (!(line >> problem) || card.name.empty()) throw std::runtime_error("this is not a sample: " + text);
    Case entry{problem.gemm(), card, {}};
    std::string kernel;
    for (double time = 0; line >> kernel >> time;) {
      const auto row = variants.find(kernel);
      if (row == variants.end()) continue;
      entry.timings.push_back({row->second.config, schedule_for(row->second, entry.gemm, card), std::log(time)});
    }
    if (entry.timings.empty()) continue;
    const double best = std::ranges::min(entry.timings, {}, &Timing::log_time).log_time;
    for (Timing& timing : entry.timings) timing.loss = timing.log_time - best;
    cases.push_back(std::move(entry));
  }
  if (cases.empty()) throw std::runtime_error("standard input has no samples");
  return cases;
}

struct Objective {
  double value = 0;
  std::vector<double> slopes;  // by each row's log estimate
};

// What a choice by these estimates loses, smoothed so that it has a slope, plus the estimates' own errors, which keep
// the model honest on rows and shapes that were not timed.
Objective objective(const Case& entry, const std::vector<double>& estimates, double choice_weight = 1) {
  constexpr double kBlur = 0.015;  // estimates whose logarithms differ by this much are chosen at odds of e to 1
  constexpr double kErrorWeight = 0.2;
  constexpr double kOffsetWeight = 0.03;  // an error that all rows share misleads no choice
  constexpr double kNear = 0.15;          // the loss at which a row's error counts half
  constexpr double kOutlier = 0.03;       // the error from which it counts linearly
  constexpr double kSquare = 5;           // one large loss is worse than many small ones
  const std::vector<Timing>& rows = entry.timings;
  const auto sum = [&](const auto& part) {
    double total = 0;
    for (size_t i = 0; i < rows.size(); ++i) total += part(i);
    return total;
  };
  const double lowest = std::ranges::min(estimates);
  const auto odds = [&](size_t i) { return std::exp((lowest - estimates[i]) / kBlur); };
  const auto regret = [&](size_t i) { return rows[i].loss * (1 + kSquare * rows[i].loss); };
  const double all_odds = sum(odds);
  const double expected = sum([&](size_t i) { return odds(i) * regret(i); }) / all_odds;

  const auto weight = [&](size_t i) { return 1 / (1 + rows[i].loss / kNear); };
  const auto size = [](double error) { return std::hypot(error, kOutlier); };
  const double weights = sum(weight);
  const double offset = sum([&](size_t i) { return weight(i) * (estimates[i] - rows[i].log_time); }) / weights;
  const auto error = [&](size_t i) { return estimates[i] - rows[i].log_time - offset; };
  const auto pull = [&](size_t i) { return error(i) / size(error(i)); };
  const double mean_pull = sum([&](size_t i) { return weight(i) * pull(i); }) / weights;

  Objective result;
  result.value = choice_weight * expected + kOffsetWeight * size(offset) +
                 kErrorWeight * sum([&](size_t i) { return weight(i) * size(error(i)); }) / weights;
  for (size_t i = 0; i < rows.size(); ++i) {
    result.slopes.push_back(choice_weight * odds(i) / all_odds * (expected - regret(i)) / kBlur +
                            weight(i) / weights *
                                (kErrorWeight * (pull(i) - mean_pull) + kOffsetWeight * offset / size(offset)));
  }
  return result;
}

// By the logarithm of each constant, from finite differences.
void add_gradient(ByTerm& gradient, const Case& entry, const Model& model, double choice_weight) {
  constexpr double kNudge = 1e-5;
  const std::vector<double> slopes = objective(entry, entry.log_estimates(model), choice_weight).slopes;
  for (size_t row = 0; row < slopes.size(); ++row) {
    const Timing& timing = entry.timings[row];
    const double estimate = entry.estimate(timing, model[timing.family()]);
    for (size_t term = 0; term < kTerms.size(); ++term) {
      sm90::Costs nudged = model[timing.family()];
      nudged.*kTerms[term].member *= 1 + kNudge;
      gradient[timing.family()][term] += slopes[row] * (entry.estimate(timing, nudged) / estimate - 1) / kNudge;
    }
  }
}

// Stochastic gradient descent with Adam's steps, which shrink to nothing. The errors alone guide the first ones.
Model descend(const std::vector<Case>& cases) {
  constexpr int kSteps = 3000;
  constexpr int kBatch = 64;
  constexpr double kRate = 0.05;
  Model model;
  for (sm90::Costs& costs : model) {
    for (const calibrate::Term& term : kTerms) costs.*term.member = term.start();
  }
  ByTerm mean{};
  ByTerm square{};
  std::mt19937 random(1);
  for (int step = 1; step <= kSteps; ++step) {
    const double progress = 1.0 * step / kSteps;
    ByTerm gradient{};
    for (int i = 0; i < kBatch; ++i) {
      add_gradient(gradient, cases[random() % cases.size()], model, std::clamp(3 * progress - 1, 0.0, 1.0));
    }
    for (size_t family = 0; family < sm90::kFamilies; ++family) {
      for (size_t term = 0; term < kTerms.size(); ++term) {
        const double slope = gradient[family][term];
        mean[family][term] = std::lerp(mean[family][term], slope, std::max(0.1, 1.0 / step));
        square[family][term] = std::lerp(square[family][term], slope * slope, std::max(0.01, 1.0 / step));
        const double move = mean[family][term] / (std::sqrt(square[family][term]) + 1e-6);
        model[family].*kTerms[term].member *= std::exp(-kRate * std::pow(1 - progress, 2) * move);
      }
    }
  }
  return model;
}

// Leaves out the terms that a family lacks, or that make no difference.
Model pruned(const std::vector<Case>& cases, Model model) {
  constexpr double kNegligible = 2e-5;
  const auto value_of = [&](const Model& trial) {
    double total = 0;
    for (const Case& entry : cases) total += objective(entry, entry.log_estimates(trial)).value;
    return total / static_cast<double>(cases.size());
  };
  double value = value_of(model);
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    for (const calibrate::Term& term : kTerms) {
      Model trial = model;
      trial[family].*term.member = sm90::Costs{}.*term.member;
      if (const double without = value_of(trial); without < value + kNegligible) model = trial, value = without;
    }
  }
  return model;
}

Model fit(const std::vector<Case>& cases) { return pruned(cases, descend(cases)); }

Model present_model() {
  Model model;
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    model[family] = fitted_costs(static_cast<sm90::Family>(family));
  }
  return model;
}

using Losses = std::map<std::string, std::vector<double>>;  // by card and number of tokens

void add_losses(Losses& losses, const std::vector<Case>& cases, const Model& model) {
  for (const Case& entry : cases) {
    const std::vector<double> estimates = entry.log_estimates(model);
    const double loss = entry.timings[std::ranges::min_element(estimates) - estimates.begin()].loss;
    const int64_t m = entry.gemm.m();
    losses[entry.card.name + (m <= 64 ? ", decode" : m < 1024 ? ", batch" : ", prefill")].push_back(loss);
    losses["all"].push_back(loss);
  }
}

void report(const Losses& losses) {
  std::cerr << "The choice is slower than the fastest kernel by\n" << std::fixed << std::setprecision(2);
  for (const auto& [group, values] : losses) {
    const double mean = std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
    std::cerr << "  " << 100 * std::expm1(mean) << "% on average and " << 100 * std::expm1(std::ranges::max(values))
              << "% at worst, on " << values.size() << " problems: " << group << '\n';
  }
}

void write_header(const Model& model) {
  constexpr std::array<const char*, sm90::kFamilies> kNames{"SwapAB", "Cooperative", "Pingpong"};
  std::cout << "// The constants of model.cpp. `make costs` replaces this file.\n#pragma once\n\n"
            << "#include \"cuda/cost/model.hpp\"\n\nnamespace gemm8::impl::sm90 {\n"
            << std::setprecision(3);
  for (size_t family = 0; family < sm90::kFamilies; ++family) {
    std::cout << "\ninline constexpr Costs k" << kNames[family] << "Costs{\n";
    for (const auto& [name, member] : kTerms) {
      if (model[family].*member == sm90::Costs{}.*member) continue;
      std::cout << "    ." << name << " = " << model[family].*member << ",\n";
    }
    std::cout << "};\n";
  }
  std::cout << "\n}  // namespace gemm8::impl::sm90\n";
}

// Judges each quarter of the problems by a fit to the other three.
void cross_validate(Losses& losses, const std::vector<Case>& cases) {
  constexpr size_t kFolds = 4;
  for (size_t fold = 0; fold < kFolds; ++fold) {
    std::vector<Case> seen;
    std::vector<Case> unseen;
    for (size_t i = 0; i < cases.size(); ++i) (i % kFolds == fold ? unseen : seen).push_back(cases[i]);
    add_losses(losses, unseen, fit(seen));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc == 2 ? argv[1] : "";
  if (mode != "fit" && mode != "judge" && mode != "cross-validate") {
    std::cerr << "usage: " << argv[0] << " fit|judge|cross-validate < samples\n"
              << "  fit             prints src/cuda/cost/fitted.hpp\n"
              << "  judge           says what the present constants' choices lose\n"
              << "  cross-validate  says what fits lose on problems that they have not seen\n";
    return 2;
  }
  const std::vector<Case> cases = read_cases(std::cin);
  Losses losses;
  if (mode == "cross-validate") {
    cross_validate(losses, cases);
  } else {
    const Model model = mode == "fit" ? fit(cases) : present_model();
    if (mode == "fit") write_header(model);
    add_losses(losses, cases, model);
  }
  report(losses);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
