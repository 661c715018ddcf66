// gemm8 bench and gemm8 int8-gemm-test: one call, checked and timed.
#include <cinttypes>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "measurement.hpp"

namespace gemm8::cli {
namespace {

std::string described(const Verdict& verdict, const Problem& problem) {
  if (verdict.mismatches > 0) return std::to_string(verdict.mismatches) + " wrong; " + verdict.first_mismatch;
  return std::to_string(verdict.compared) + " of " + std::to_string(problem.outputs()) + " outputs compared, " +
         (verdict.exact ? "all exact" : "all within the bound");
}

}  // namespace

int bench(const Problem& problem, const Device& device, const BenchOptions& options) {
  const int64_t usual = device.id().kind == GEMM8_CUDA ? 200 : 10;
  const Measurement result =
      measure(problem, device, options.iterations > 0 ? options.iterations : usual, options.dump);
  const bool correct = result.verdict.mismatches == 0;
  const double tops = 2e-6 * problem.multiply_adds() / result.us;
  const double gb_per_s = 1e-3 * result.bytes / result.us;
  if (options.json) {
    nlohmann::ordered_json report{{"operator", problem.operator_name()},
                                  {"m", problem.m},
                                  {"n", problem.n},
                                  {"k", problem.k},
                                  {"input", problem.input},
                                  {"output", problem.output},
                                  {"scales", problem.scales_name()},
                                  {"bias", problem.bias},
                                  {"fast_accum", problem.fast_accum},
                                  {"constant_weight", problem.constant_weight},
                                  {"batch_invariant", problem.batch_invariant},
                                  {"device", device.name()},
                                  {"kernel", result.kernel},
                                  {"iters", result.calls},
                                  {"us", result.us},
                                  {"tops", tops},
                                  {"gb_per_s", gb_per_s},
                                  {"correct", correct},
                                  {"compared", result.verdict.compared},
                                  {"mismatches", result.verdict.mismatches}};
    if (problem.groups > 0) report["groups"] = problem.groups;
    if (problem.batch > 0) report["batch"] = problem.batch;
    if (problem.experts > 0) report.update({{"experts", problem.experts}, {"top_k", problem.top_k}});
    std::puts(report.dump().c_str());
    if (!correct) std::fprintf(stderr, "gemm8: %s\n", described(result.verdict, problem).c_str());
  } else {
    std::printf("problem  %s, %s\n", problem.shape().c_str(), problem.summary().c_str());
    std::printf("device   %s\nkernel   %s\n", device.name().c_str(), result.kernel.c_str());
    std::printf("check    %s: %s\n", correct ? "passed" : "FAILED", described(result.verdict, problem).c_str());
    std::printf("time     %.2f us a call, over %" PRId64 " calls\n", result.us, result.calls);
    std::printf("speed    %.4g TOPS, %.1f GB/s\n", tops, gb_per_s);
  }
  return correct ? 0 : 1;
}

int int8_gemm_test(const Problem& problem, const Device& device, int64_t iterations) {
  const Measurement result = measure(problem, device, iterations, "");
  const bool correct = result.verdict.mismatches == 0;
  std::printf("%s, %s, by %s on %s\n", problem.shape().c_str(), problem.summary().c_str(), result.kernel.c_str(),
              device.name().c_str());
  std::printf("%s: %s\n", correct ? "SUCCESS" : "FAILED", described(result.verdict, problem).c_str());
  std::printf("%.6f ms a call\n", result.us / 1000);
  return correct ? 0 : 1;
}

}  // namespace gemm8::cli
