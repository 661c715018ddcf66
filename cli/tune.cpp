// gemm8 tune: times the candidates of many products, and merges the winners into a plan's file.
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <cmath>
#include <filesystem>

#include "commands.hpp"

namespace gemm8::cli {
namespace {

// The positive numbers between separators; none if the text is anything else.
std::vector<int64_t> numbers_in(const std::string& text, std::string_view separators) {
  std::vector<int64_t> numbers;
  const char* const end = text.data() + text.size();
  for (const char* next = text.data();;) {
    const auto [stop, error] = std::from_chars(next, end, numbers.emplace_back());
    if (error != std::errc{} || numbers.back() < 1) return {};
    if (stop == end) return numbers;
    if (separators.find(*stop) == std::string_view::npos) return {};
    next = stop + 1;
  }
}

struct Job {
  WeightShape weight;
  int64_t fewest_tokens;
  int64_t most_tokens;
};

std::vector<Job> jobs_of(const TuneOptions& options, const ModelShapes& model) {
  constexpr int64_t kLongestRange = 1 << 20;
  std::vector<Job> jobs;
  std::set<WeightShape> weights;
  for (const auto& entry : model.modules) weights.insert(entry.first);
  for (const std::string& shape : options.shapes) {
    const std::vector<int64_t> sizes = numbers_in(shape, "xX,");
    if (sizes.size() == 3) {
      jobs.push_back({{sizes[1], sizes[2]}, sizes[0], sizes[0]});
    } else if (sizes.size() == 2) {
      weights.insert({sizes[0], sizes[1]});
    } else {
      throw Error(GEMM8_BAD_VALUE, "a shape is '" + shape + "': expected MxNxK or NxK, such as 16x4096x4096");
    }
  }
  for (const WeightShape& weight : weights) {
    for (const std::string& tokens : options.tokens) {
      const std::vector<int64_t> ends = numbers_in(tokens, "-");
      if (ends.empty() || ends.size() > 2 || ends.front() > ends.back() || ends.back() - ends.front() > kLongestRange) {
        throw Error(GEMM8_BAD_VALUE, "--tokens has '" + tokens + "': expected a count, or a range such as 1-512");
      }
      jobs.push_back({weight, ends.front(), ends.back()});
    }
  }
  if (jobs.empty())
    throw Error(GEMM8_BAD_VALUE,
                "there is nothing to tune: expected shapes, or --config with weights that it does not leave out");
  return jobs;
}

// On a terminal, a bar below the table. A range's buckets widen with M, so its work goes by the logarithm.
class Progress {
 public:
  explicit Progress(const std::vector<Job>& jobs) {
    for (const Job& job : jobs) total_ += work(job.fewest_tokens, job.most_tokens);
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { hide(); }

  void show(const Job& job, int64_t tokens) const {
    if (!on_terminal_) return;
    constexpr int kWidth = 40;
    const double share = (done_ + work(tokens, job.most_tokens) - 1) / total_;
    std::fprintf(stderr, "\r[%-*s] %3.0f%%", kWidth, std::string(std::lround(share * kWidth), '#').c_str(),
                 100 * share);
  }

  void hide() const {
    if (on_terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void finish(const Job& job) { done_ += work(job.fewest_tokens, job.most_tokens); }

 private:
  static double work(int64_t fewest, int64_t most) { return 1 + 3 * (std::log2(most) - std::log2(fewest)); }

  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  double total_ = 0;
  double done_ = 0;
};

Problem sized(Problem problem, const TuneOptions& options, const Job& job, int64_t tokens) {
  problem.m = tokens;
  problem.n = job.weight.n;
  problem.k = job.weight.k;
  if (job.weight.experts > 0) {
    problem.linear = false;
    if (job.weight.mxfp4) problem.input = "mxfp4";
    if (!options.expert_input.empty()) problem.input = options.expert_input;
    problem.experts = job.weight.experts;
    problem.top_k = job.weight.top_k;
    problem.gated = job.weight.gated;
    problem.all_experts = job.weight.all_experts;
  }
  return problem;
}

}  // namespace

int tune(const Problem& kind, const Device& device, const TuneOptions& options) {
  // Whatever can be refused is refused before the first timing.
  if (!options.config.empty() && !kind.is_dense()) {
    throw Error(GEMM8_BAD_VALUE, "--config names its own operators: expected no --groups, --batch, --experts or --mlp");
  }
  ModelShapes model;
  if (!options.config.empty()) {
    model = shapes_of(Config(options.config), options.sharding);
    std::fputs(model.report().c_str(), stdout);
  }
  const std::vector<Job> jobs = jobs_of(options, model);
  std::set<std::string> kinds;
  for (const Job& job : jobs) {
    const Problem problem = sized(kind, options, job, job.most_tokens);
    problem.with_args(device.id(), [](const auto& args) { return workspace_bytes(args); });
    Problem typed = kind;
    typed.input = problem.input;
    kinds.insert(typed.summary());
  }
  for (const std::string& summary : kinds) std::printf("%s, on %s\n", summary.c_str(), device.name().c_str());
  if (options.dry_run) return 0;
  Plan plan = std::filesystem::exists(kind.plan_path) ? Plan::load(kind.plan_path) : Plan();
  plan.save(kind.plan_path);

  std::printf("\n%6s %7s %7s %11s %11s %6s %6s  %s\n", "M", "N", "K", "default us", "tuned us", "gain", "timed",
              "kernel");
  Progress progress(jobs);
  int tuned = 0;
  int rejected = 0;
  double log_gains = 0;
  for (const Job& job : jobs) {
    progress.show(job, job.most_tokens);
    // Downwards, so that each bucket is timed at its top. The plan then has the rest of that bucket.
    for (int64_t tokens = job.most_tokens; tokens >= job.fewest_tokens; --tokens) {
      const gemm8_tuning result = sized(kind, options, job, tokens).with_args(device.id(), [&](const auto& args) {
        return plan.tune(args, options.budget_seconds);
      });
      if (result.kernel == nullptr) continue;
      plan.save(kind.plan_path);  // an interrupted run loses nothing
      const double gain = result.default_us / result.kernel_us;
      progress.hide();
      std::printf("%6" PRId64 " %7" PRId64 " %7" PRId64 " %11.2f %11.2f %5.2fx %6d  %s\n", tokens, job.weight.n,
                  job.weight.k, result.default_us, result.kernel_us, gain, result.timed, result.kernel);
      std::fflush(stdout);
      progress.show(job, tokens);
      ++tuned;
      rejected += result.rejected;
      log_gains += std::log(gain);
    }
    progress.finish(job);
  }
  progress.hide();
  if (tuned == 0) {
    std::printf("\n%s already has every problem\n", kind.plan_path.c_str());
  } else {
    std::printf("\n%d entered in %s; geometric mean gain %.3fx\n", tuned, kind.plan_path.c_str(),
                std::exp(log_gains / tuned));
  }
  if (rejected > 0)
    std::fprintf(stderr, "gemm8: warning: %d candidates failed their check, and were left out\n", rejected);
  return 0;
}

}  // namespace gemm8::cli
