// Two stages. The heats check and time candidates once each, the best estimates first. The fastest of many noisy times
// is partly luck, so a final then times the best few and the default in turns, and the default wins a near tie.
#include "runtime/tuner.hpp"

#include <algorithm>
#include <chrono>

#include "core/error.hpp"
#include "runtime/problem_kinds.hpp"
#include "runtime/selection.hpp"
#include "runtime/trial.hpp"

namespace gemm8::impl {
namespace {

constexpr double kHeatsShare = 0.6;  // of the budget
constexpr double kHopeless = 4;      // times the default's estimate
constexpr double kMargin = 0.98;     // of the default's time, which a winner must be under
constexpr double kTimingUs = 400;    // long enough for a clock's resolution, and for launches to overlap
constexpr int kMaxCalls = 128;       // in one timing
constexpr int kTimingsPerBudget = 50;
constexpr size_t kChallengers = 3;
constexpr int kRounds = 9;

std::mutex track;  // two races at once would spoil each other's times

class Budget {
 public:
  explicit Budget(double seconds) : seconds_(seconds) {}

  double share_spent() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count() / seconds_;
  }

 private:
  double seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

template <class Problem>
struct Runner {
  const KernelFor<Problem>* kernel;
  std::function<double()> stopwatch;
  double us;
};

// The default comes first. Kernels without an estimate follow it, or no budget would ever reach them.
template <class Problem>
std::vector<CandidateFor<Problem>> line_up(const Problem& problem, const TableFor<Problem>& table,
                                           const Hardware& hardware) {
  std::vector<CandidateFor<Problem>> rows = rank(problem, table, hardware);
  const auto best =
      std::ranges::find_if(rows, [](const CandidateFor<Problem>& row) { return row.estimate < INFINITY; });
  const double lowest = best != rows.end() ? best->estimate : INFINITY;
  if (std::isinf(lowest)) fail(GEMM8_UNSUPPORTED, "this build has no kernel for the call on ", hardware.name);
  const auto unestimated = [](const CandidateFor<Problem>& row) { return std::isinf(row.estimate); };
  std::erase_if(rows, [&](const CandidateFor<Problem>& row) {
    return row.declined != nullptr || (!unestimated(row) && row.estimate > kHopeless * lowest);
  });
  std::stable_partition(rows.begin() + 1, rows.end(), unestimated);
  return rows;
}

template <class Problem>
Runner<Problem> run_heat(const KernelFor<Problem>& kernel, const Trial<Problem>& trial) {
  Runner<Problem> runner{&kernel, trial.stopwatch(kernel), 0};
  runner.us = runner.stopwatch();
  return runner;
}

template <class Problem>
bool passes(const KernelFor<Problem>& kernel, const Trial<Problem>& trial) {
  try {
    return trial.is_right(kernel);
  } catch (const Error&) {
    return false;
  }
}

// Replaces each runner's time with its median. Taking turns gives all of them the same clock speed and heat.
template <class Problem>
void run_final(std::vector<Runner<Problem>>& runners, const Budget& budget) {
  std::vector<std::vector<double>> times(runners.size());
  double round_share = 0;
  for (int round = 0; round < kRounds && (round == 0 || budget.share_spent() + round_share < 1); ++round) {
    const double before = budget.share_spent();
    for (size_t turn = 0; turn < runners.size(); ++turn) {
      const size_t index = (turn + round) % runners.size();
      times[index].push_back(runners[index].stopwatch());
    }
    round_share = budget.share_spent() - before;
  }
  for (size_t index = 0; index < runners.size(); ++index) {
    std::ranges::sort(times[index]);
    runners[index].us = times[index][(times[index].size() - 1) / 2];
  }
}

template <class Problem>
TuningFor<Problem> race(const Problem& problem, const TableFor<Problem>& table, const Backend& backend,
                        const Context& context, double seconds) {
  const Hardware& hardware = context.hardware;
  const std::vector<CandidateFor<Problem>> rows = line_up(problem, table, hardware);
  const Budget budget(seconds);
  Trial<Problem> trial(problem, std::ranges::max(rows, {}, &CandidateFor<Problem>::workspace_bytes).workspace_bytes,
                       backend, context);
  const KernelFor<Problem>& usual = *rows.front().kernel;
  if (!trial.is_right(usual)) {
    const PlanKey key = key_of(problem, hardware);
    fail(GEMM8_INTERNAL_ERROR, "kernel '", usual.name(), "' gave a wrong result for M = ", tokens_of(problem),
         ", N = ", key.n, ", K = ", key.k, " on ", hardware.name);
  }
  const double call_us = std::max(run_heat(usual, trial).us, 1e-3);
  const auto calls_in = [&](double us) { return static_cast<int>(std::clamp<double>(us / call_us, 1, kMaxCalls)); };
  trial.lengthen(calls_in(kTimingUs), calls_in(1e6 * seconds / kTimingsPerBudget));

  std::vector<Runner<Problem>> runners{run_heat(usual, trial)};
  int timed = 1;
  int rejected = 0;
  for (auto row = rows.begin() + 1; row != rows.end() && budget.share_spent() < kHeatsShare; ++row) {
    if (!passes(*row->kernel, trial)) {
      ++rejected;
      continue;
    }
    ++timed;
    runners.push_back(run_heat(*row->kernel, trial));
    std::ranges::sort(runners.begin() + 1, runners.end(), {}, &Runner<Problem>::us);
    if (runners.size() > 1 + kChallengers) runners.pop_back();
  }

  run_final(runners, budget);
  const Runner<Problem>& fastest = *std::ranges::min_element(runners, {}, &Runner<Problem>::us);
  const Runner<Problem>& winner = fastest.us < kMargin * runners.front().us ? fastest : runners.front();
  return {winner.kernel, winner.us, &usual, runners.front().us, timed, rejected};
}

template <class Problem>
bool is_covered(const Problem& problem, const Hardware& hardware, const Plan& plan) {
  if constexpr (std::is_same_v<Problem, LinearProblem>) {
    const auto shared = plan.find(key_of(problem.gemm, hardware));
    if (shared && !shared->gemm_only) return true;
  }
  return plan.find(key_of(problem, hardware)).has_value();
}

}  // namespace

template <class Problem>
std::optional<TuningFor<Problem>> tune(const Problem& problem, const TableFor<Problem>& table, const Backend& backend,
                                       const Hardware& hardware, void* stream, double budget_seconds,
                                       gemm8_plan& plan) {
  const PlanKey key = key_of(problem, hardware);
  if (key.k == 0 || is_covered(problem, hardware, plan) || backend.is_capturing(stream)) return std::nullopt;

  // The race that this one waits for may be for this very problem.
  const std::lock_guard lock(track);
  if (is_covered(problem, hardware, plan)) return std::nullopt;

  const TuningFor<Problem> tuning = race(problem, table, backend, {hardware, stream, nullptr, &plan}, budget_seconds);
  const auto rounded = [](double us) { return std::round(us * 100) / 100; };
  plan.merge({{key,
               {tuning.kernel->name(), tokens_of(problem), rounded(tuning.kernel_us), rounded(tuning.default_us),
                std::is_same_v<Problem, GemmProblem>}}});
  return tuning;
}

#define GEMM8_TUNE_FOR(Problem)                                                                             \
  template std::optional<TuningFor<Problem>> tune(const Problem&, const TableFor<Problem>&, const Backend&, \
                                                  const Hardware&, void*, double, gemm8_plan&)

GEMM8_TUNE_FOR(GemmProblem);
GEMM8_TUNE_FOR(LinearProblem);
GEMM8_TUNE_FOR(GroupedGemm);
GEMM8_TUNE_FOR(ExpertLayer);

}  // namespace gemm8::impl
