// Two stages. The heats check and time candidates once each, the best estimates first. The fastest of many noisy times
// is partly luck, so a final then times the best few and the default in turns, and the default wins a near tie.
#include "runtime/tuner.hpp"

#include <algorithm>
#include <chrono>

#include "core/error.hpp"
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

struct Runner {
  const Kernel* kernel;
  std::function<double()> stopwatch;
  double us;
};

// The default comes first. Kernels without an estimate follow it, or no budget would ever reach them.
std::vector<Candidate> line_up(const Product& product, const Backend& backend, const Hardware& hardware) {
  std::vector<Candidate> rows = rank(product, backend.kernels(), hardware);
  const double lowest = rows.empty() ? INFINITY : rows.front().estimate;
  if (std::isinf(lowest)) fail(GEMM8_UNSUPPORTED, "this build has no kernel for the call on ", hardware.name);
  const auto unestimated = [](const Candidate& row) { return std::isinf(row.estimate); };
  std::erase_if(rows, [&](const Candidate& row) {
    return row.declined != nullptr || (!unestimated(row) && row.estimate > kHopeless * lowest);
  });
  std::stable_partition(rows.begin() + 1, rows.end(), unestimated);
  return rows;
}

Runner run_heat(const Kernel& kernel, const Trial& trial) {
  Runner runner{&kernel, trial.stopwatch(kernel), 0};
  runner.us = runner.stopwatch();
  return runner;
}

bool passes(const Kernel& kernel, const Trial& trial) {
  try {
    return trial.is_right(kernel);
  } catch (const Error&) {
    return false;
  }
}

// Replaces each runner's time with its median. Taking turns gives all of them the same clock speed and heat.
void run_final(std::vector<Runner>& runners, const Budget& budget) {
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

Tuning race(const Product& product, const Backend& backend, const Hardware& hardware, void* stream, double seconds) {
  const std::vector<Candidate> rows = line_up(product, backend, hardware);
  const Budget budget(seconds);
  Trial trial(product, std::ranges::max(rows, {}, &Candidate::workspace_bytes).workspace_bytes, backend, hardware,
              stream);
  const Kernel& usual = *rows.front().kernel;
  if (!trial.is_right(usual)) {
    fail(GEMM8_INTERNAL_ERROR, "kernel '", usual.name(), "' gave a wrong result for M = ", product.m(),
         ", N = ", product.n(), ", K = ", product.k(), " on ", hardware.name);
  }
  const double call_us = std::max(run_heat(usual, trial).us, 1e-3);
  const auto calls_in = [&](double us) { return static_cast<int>(std::clamp<double>(us / call_us, 1, kMaxCalls)); };
  trial.lengthen(calls_in(kTimingUs), calls_in(1e6 * seconds / kTimingsPerBudget));

  std::vector<Runner> runners{run_heat(usual, trial)};
  int timed = 1;
  int rejected = 0;
  for (auto row = rows.begin() + 1; row != rows.end() && budget.share_spent() < kHeatsShare; ++row) {
    if (!passes(*row->kernel, trial)) {
      ++rejected;
      continue;
    }
    ++timed;
    runners.push_back(run_heat(*row->kernel, trial));
    std::ranges::sort(runners.begin() + 1, runners.end(), {}, &Runner::us);
    if (runners.size() > 1 + kChallengers) runners.pop_back();
  }

  run_final(runners, budget);
  const Runner& fastest = *std::ranges::min_element(runners, {}, &Runner::us);
  const Runner& winner = fastest.us < kMargin * runners.front().us ? fastest : runners.front();
  return {winner.kernel, winner.us, &usual, runners.front().us, timed, rejected};
}

}  // namespace

std::optional<Tuning> tune(const Product& product, const Backend& backend, const Hardware& hardware, void* stream,
                           double budget_seconds, Plan& plan) {
  const PlanKey key = key_of(product, hardware);
  if (plan.find(key) || backend.is_capturing(stream)) return std::nullopt;

  // Two races at once would spoil each other's times, and the other may be for this very problem.
  static std::mutex track;
  const std::lock_guard lock(track);
  if (plan.find(key)) return std::nullopt;

  const Tuning tuning = race(product, backend, hardware, stream, budget_seconds);
  const auto rounded = [](double us) { return std::round(us * 100) / 100; };
  plan.merge({{key, {tuning.kernel->name(), product.m(), rounded(tuning.kernel_us), rounded(tuning.default_us)}}});
  return tuning;
}

}  // namespace gemm8::impl
