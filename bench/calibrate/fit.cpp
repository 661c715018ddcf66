// Fits the constants of src/cuda/sm90/cost.hpp to samples, and reports what their choices lose.
#include <cmath>
#include <iomanip>
#include <list>
#include <map>
#include <numeric>
#include <random>

#include "problems.hpp"
#include "terms.hpp"

namespace calibrate {
namespace {

struct Timing {
  std::function<double()> estimate;  // by the model as it stands
  double log_time;
  double loss = 0;            // the logarithm of its time over the fastest kernel's
  std::vector<size_t> terms;  // that are being fitted, and that its estimate depends on
};

struct Case {
  Subject subject;
  std::string group;  // in a report
  std::vector<Timing> timings;

  std::vector<double> log_estimates() const {
    std::vector<double> values;
    values.reserve(timings.size());
    for (const Timing& timing : timings) values.push_back(std::log(timing.estimate()));
    return values;
  }
};

// It is empty for a kernel that no longer exists. A gate_up's name also has the GEMM after it, behind a plus sign.
std::function<double()> estimate_of(const std::string& name, const std::vector<Way>& ways, const Problem& problem,
                                    const Tables& tables, const Hardware& card) {
  const size_t plus = name.find('+');
  const auto way = std::ranges::find(ways, name.substr(0, plus), &Way::name);
  if (way == ways.end()) return {};
  if (plus == std::string::npos) return way->estimate;
  const std::vector<Way> downs = ways_of(down_after(problem, way->activates()), tables, card);
  const auto down = std::ranges::find(downs, name.substr(plus + 1), &Way::name);
  if (down == downs.end()) return {};
  return [first = way->estimate, second = down->estimate] { return first() + second(); };
}

std::vector<Case> read_cases(std::istream& in, const Tables& tables, std::list<Hardware>& cards) {
  std::vector<Case> cases;
  for (std::string text; std::getline(in, text);) {
    std::istringstream line(text);
    if (text.starts_with("card ")) {
      cards.push_back(read_card(line));
      continue;
    }
    Problem problem;
    if (!(line >> problem) || cards.empty()) throw std::runtime_error("this is not a sample: " + text);
    const char* size = problem.m <= 64 ? ", decode" : problem.m < 1024 ? ", batch" : ", prefill";
    Case entry{problem.subject(),
               cards.back().name + ", " + std::string(kRoles.at(static_cast<size_t>(problem.role))) + size,
               {}};
    const std::vector<Way> ways = ways_of(problem, tables, cards.back());
    std::string kernel;
    for (double time = 0; line >> kernel >> time;) {
      if (auto estimate = estimate_of(kernel, ways, problem, tables, cards.back())) {
        entry.timings.push_back({std::move(estimate), std::log(time), 0, {}});
      }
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
  std::vector<double> slopes;  // by each kernel's log estimate
};

// What a choice by these estimates loses, smoothed so that it has a slope, plus the estimates' own errors, which keep
// the model honest on kernels and shapes that were not timed.
Objective objective(const Case& entry, const std::vector<double>& estimates, double choice_weight = 1) {
  constexpr double kBlur = 0.015;  // estimates whose logarithms differ by this much are chosen at odds of e to 1
  constexpr double kErrorWeight = 0.2;
  constexpr double kOffsetWeight = 0.03;  // an error that all kernels share misleads no choice
  constexpr double kNear = 0.15;          // the loss at which a kernel's error counts half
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

// By the term's logarithm, from a finite difference.
double log_slope(const Timing& timing, double estimate, const Term& term) {
  constexpr double kNudge = 1e-5;
  const double value = std::exchange(*term.value, *term.value * (1 + kNudge));
  const double nudged = timing.estimate();
  *term.value = value;
  return (nudged / estimate - 1) / kNudge;
}

// Stochastic gradient descent with Adam's steps, which shrink to nothing. The errors alone guide the first ones.
void descend(const std::vector<Case>& cases, const std::vector<Term>& terms) {
  constexpr int kBatch = 64;
  constexpr double kRate = 0.05;
  constexpr int kSteps = 3000;
  std::vector<double> mean(terms.size());
  std::vector<double> square(terms.size());
  std::mt19937 random(1);
  for (int step = 1; step <= kSteps; ++step) {
    const double progress = 1.0 * step / kSteps;
    std::vector<double> gradient(terms.size());
    for (int i = 0; i < kBatch; ++i) {
      const Case& entry = cases[random() % cases.size()];
      const std::vector<double> estimates = entry.log_estimates();
      const std::vector<double> slopes = objective(entry, estimates, std::clamp(3 * progress - 1, 0.0, 1.0)).slopes;
      for (size_t kernel = 0; kernel < slopes.size(); ++kernel) {
        const Timing& timing = entry.timings[kernel];
        const double estimate = timing.estimate();
        for (const size_t term : timing.terms)
          gradient[term] += slopes[kernel] * log_slope(timing, estimate, terms[term]);
      }
    }
    for (size_t term = 0; term < terms.size(); ++term) {
      mean[term] = std::lerp(mean[term], gradient[term], std::max(0.1, 1.0 / step));
      square[term] = std::lerp(square[term], gradient[term] * gradient[term], std::max(0.01, 1.0 / step));
      *terms[term].value *=
          std::exp(-kRate * std::pow(1 - progress, 2) * mean[term] / (std::sqrt(square[term]) + 1e-6));
    }
  }
}

// Leaves out the terms that a family lacks, or that make no difference.
void prune(const std::vector<Case>& cases, const std::vector<Term>& terms) {
  constexpr double kNegligible = 2e-5;
  const auto mean_objective = [&] {
    double total = 0;
    for (const Case& entry : cases) total += objective(entry, entry.log_estimates()).value;
    return total / static_cast<double>(cases.size());
  };
  double value = mean_objective();
  for (const Term& term : terms) {
    const double fitted = std::exchange(*term.value, term.neutral);
    const double without = mean_objective();
    without < value + kNegligible ? value = without : * term.value = fitted;
  }
}

// A subject without samples keeps its constants.
void fit(const std::vector<Case>& all, const std::vector<Part>& parts) {
  for (const Subject subject : {Subject::kGemm, Subject::kLayer, Subject::kExperts}) {
    std::vector<Case> cases;
    std::ranges::copy_if(all, std::back_inserter(cases), [&](const Case& entry) { return entry.subject == subject; });
    if (cases.empty()) continue;
    std::vector<Term> terms;
    for (const Part& part : parts) {
      if (part.subject == subject) terms.insert(terms.end(), part.terms.begin(), part.terms.end());
    }
    for (const Term& term : terms) *term.value = term.start();
    for (Case& entry : cases) {
      for (Timing& timing : entry.timings) {
        const double estimate = timing.estimate();
        for (size_t term = 0; term < terms.size(); ++term) {
          if (log_slope(timing, estimate, terms[term]) != 0) timing.terms.push_back(term);
        }
      }
    }
    descend(cases, terms);
    prune(cases, terms);
  }
}

using Losses = std::map<std::string, std::vector<double>>;

void add_losses(Losses& losses, const std::vector<Case>& cases) {
  for (const Case& entry : cases) {
    const std::vector<double> estimates = entry.log_estimates();
    const double loss = entry.timings[std::ranges::min_element(estimates) - estimates.begin()].loss;
    losses[entry.group].push_back(loss);
    losses["all of " + std::string(kSubjects.at(static_cast<size_t>(entry.subject)))].push_back(loss);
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

void write_header(const std::vector<Part>& parts) {
  std::cout << "// The constants of cost.hpp. `make costs` replaces this file.\n#pragma once\n\n"
            << "#include \"cuda/sm90/cost.hpp\"\n\nnamespace gemm8::impl::sm90 {\n\n// clang-format off\n"
            << "inline constexpr CostModel kFittedCosts{\n";
  for (const Part& part : parts) {
    std::cout << "    " << part.type << "{  // " << part.name;
    for (size_t column = 120; const Term& term : part.terms) {
      if (*term.value == term.neutral) continue;
      std::ostringstream text;
      text << std::setprecision(3) << " ." << term.name << " = " << *term.value << ',';
      column += text.str().size();
      if (column > 116) {
        std::cout << "\n       ";
        column = 7 + text.str().size();
      }
      std::cout << text.str();
    }
    std::cout << "\n    },\n";
  }
  std::cout << "};\n// clang-format on\n\n}  // namespace gemm8::impl::sm90\n";
}

// Judges each quarter of the problems by a fit to the other three.
void cross_validate(Losses& losses, const std::vector<Case>& cases, const std::vector<Part>& parts) {
  constexpr size_t kFolds = 4;
  for (size_t fold = 0; fold < kFolds; ++fold) {
    std::vector<Case> seen;
    std::vector<Case> unseen;
    for (size_t i = 0; i < cases.size(); ++i) (i % kFolds == fold ? unseen : seen).push_back(cases[i]);
    fit(seen, parts);
    add_losses(losses, unseen);
  }
}

void run(const std::string& mode) {
  sm90::CostModel model = sm90::fitted_costs();
  const Tables tables(model);
  const std::vector<Part> parts = parts_of(model);
  std::list<Hardware> cards;
  const std::vector<Case> cases = read_cases(std::cin, tables, cards);
  Losses losses;
  if (mode == "fit") fit(cases, parts), write_header(parts);
  mode == "cross-validate" ? cross_validate(losses, cases, parts) : add_losses(losses, cases);
  report(losses);
}

}  // namespace
}  // namespace calibrate

int main(int argc, char** argv) try {
  const std::string mode = argc == 2 ? argv[1] : "";
  if (mode != "fit" && mode != "judge" && mode != "cross-validate") {
    std::cerr << "usage: " << argv[0] << " fit|judge|cross-validate < samples\n"
              << "  fit             prints src/cuda/sm90/cost_fitted.hpp\n"
              << "  judge           says what the present constants' choices lose\n"
              << "  cross-validate  says what fits lose on problems that they have not seen\n";
    return 2;
  }
  calibrate::run(mode);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
