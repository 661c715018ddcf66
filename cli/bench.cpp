// gemm8 bench and gemm8 int8-gemm-test: one product, checked and timed.
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "reference.hpp"

namespace gemm8::cli {
namespace {

constexpr int64_t kMaxCallsInARow = 256;
constexpr int64_t kMaxColdBytes = int64_t{256} << 20;

struct Measurement {
  std::string kernel;
  Verdict verdict;
  int64_t calls;
  double us;
  double bytes;  // of all operands and the result
};

// Refused here, or the kernel's out-of-memory killer would end the process without a word.
void expect_room(double bytes) {
  const double installed = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (bytes <= installed) return;
  const auto gigabytes = [](double count) { return std::to_string(std::llround(count / 1e9)) + " GB"; };
  throw Error(GEMM8_OUT_OF_MEMORY,
              "the operands need " + gigabytes(bytes) + ", but this host has " + gigabytes(installed));
}

Measurement measure(const Problem& problem, const Device& device, int64_t iterations, const std::string& dump) {
  ProductArgs args = problem.args(device.id());
  const std::optional<Plan> plan = problem.load_plan();
  if (plan) args.plan = plan->get();
  args.queue.workspace_bytes = workspace_bytes(args);
  if (!dump.empty()) std::filesystem::create_directories(dump);

  const std::array tensors{&args.a, &args.w, &args.scale_a.values, &args.scale_w.values, &args.bias, &args.out};
  double bytes = 0;
  for (const gemm8_tensor* tensor : tensors) bytes += Array::bytes_of(*tensor);
  expect_room(device.id().kind == GEMM8_CPU ? 2 * bytes : bytes);
  Operands host(args);

  std::vector<Memory> held{device.allocate(args.queue.workspace_bytes)};
  args.queue.workspace = held.back().get();
  const auto upload = [&](const Array& array) -> void* {
    if (array.bytes().empty()) return nullptr;
    held.push_back(device.allocate(array.bytes().size()));
    device.copy(held.back().get(), array.bytes().data(), array.bytes().size());
    return held.back().get();
  };
  const std::array arrays{&host.a, &host.w, &host.scale_a, &host.scale_w, &host.bias, &host.out};
  for (size_t index = 0; index < arrays.size(); ++index) tensors.at(index)->data = upload(*arrays.at(index));

  // As in a model, each call's weight has left the cache since it was last used.
  const int64_t rounds = (iterations - 1) / kMaxCallsInARow + 1;
  const int64_t in_a_row = (iterations - 1) / rounds + 1;
  const int64_t copies =
      std::min(std::min(2 * device.cache_bytes(), kMaxColdBytes) / std::ssize(host.w.bytes()) + 1, in_a_row);
  std::vector<void*> weights{args.w.data};
  while (std::ssize(weights) < copies) weights.push_back(upload(host.w));
  const auto calls = [&](void* stream) {
    args.queue.stream = stream;
    for (int64_t call = 0; call < in_a_row; ++call) {
      args.w.data = weights[call % copies];
      scaled_mm(args);
    }
  };
  const double us = device.time(calls, rounds) / static_cast<double>(in_a_row);

  device.copy(host.out.bytes().data(), args.out.data, host.out.bytes().size());
  if (!dump.empty()) host.save(dump);
  return {candidates(args).front().name, verify(host, args), rounds * in_a_row, us, bytes};
}

std::string described(const Verdict& verdict, const Problem& problem) {
  if (verdict.mismatches > 0) return std::to_string(verdict.mismatches) + " wrong; " + verdict.first_mismatch;
  return std::to_string(verdict.compared) + " of " + std::to_string(problem.m * problem.n) + " outputs compared, " +
         (verdict.exact ? "all exact" : "all within the bound");
}

}  // namespace

int bench(const Problem& problem, const Device& device, const BenchOptions& options) {
  const int64_t usual = device.id().kind == GEMM8_CUDA ? 200 : 10;
  const Measurement result =
      measure(problem, device, options.iterations > 0 ? options.iterations : usual, options.dump);
  const bool correct = result.verdict.mismatches == 0;
  const double tops = 2e-6 * static_cast<double>(problem.m * problem.n) * static_cast<double>(problem.k) / result.us;
  const double gb_per_s = 1e-3 * result.bytes / result.us;
  if (options.json) {
    const nlohmann::ordered_json report{{"m", problem.m},
                                        {"n", problem.n},
                                        {"k", problem.k},
                                        {"input", problem.input},
                                        {"output", problem.output},
                                        {"scales", problem.scales},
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
