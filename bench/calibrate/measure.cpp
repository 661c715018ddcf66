// Times the Hopper kernels on many shapes, and prints what fit.cpp reads: a line for the card, then one for each
// timing.
#include <algorithm>
#include <iostream>
#include <random>

#include "core/backend.hpp"
#include "runtime/selection.hpp"
#include "samples.hpp"

namespace {

using namespace gemm8::impl;  // NOLINT(google-build-using-namespace)

constexpr int64_t kColdBytes = 200 << 20;
constexpr int64_t kPoolBytes = int64_t{4} << 30;

// Sides of real layers: Llama, Qwen, Gemma, Mistral and DeepSeek, whole and sharded.
constexpr std::array kChannels{512,  768,  1024, 1280, 1536,  2048,  2112,  2560,  3072,  3584,  4096,  4608,
                               5120, 6144, 7168, 8192, 10240, 12288, 14336, 18944, 24576, 28672, 37888, 51200};
constexpr std::array kDepths{128, 512, 1024, 1536, 2048, 2560, 3584, 4096, 4096, 5120, 7168, 8192, 8192, 14336, 18944};
constexpr std::array kTokens{1,   4,   16,  16,  24,  32,  48,  64,   64,   96,   128,  128,  160,  192,
                             256, 256, 320, 384, 512, 512, 700, 1024, 1024, 1500, 2048, 3000, 4096, 8192};

// Device memory that holds normally distributed values: what the bits are decides the power drawn, and so the clock.
Buffer random_values(Type type, int64_t bytes, float mean, float deviation) {
  std::vector<std::byte> pattern(32 << 20);
  std::mt19937 random(1);
  std::normal_distribution<float> normal(mean, deviation);
  for (size_t i = 0; i < pattern.size() / bytes_of(type); ++i) {
    store_from_float(pattern.data(), type, static_cast<int64_t>(i), normal(random));
  }
  Buffer buffer = cuda_backend().allocate(bytes);
  cuda_backend().copy(buffer.get(), pattern.data(), pattern.size(), nullptr);
  for (auto filled = static_cast<int64_t>(pattern.size()); filled < bytes; filled *= 2) {
    cuda_backend().copy(buffer.get() + filled, buffer.get(), std::min(filled, bytes - filled), nullptr);
  }
  return buffer;
}

class Bench {
 public:
  const Hardware& hardware = cuda_backend().hardware(0);

  void measure(const calibrate::Problem& problem) const {
    Product product = problem.product();
    std::byte* codes = product.w.type == Type::kFp8 ? fp8_.get() : int8_.get();
    const int64_t weight_bytes = round_up(problem.n * product.w.row_stride, 512);
    const int64_t room = (kPoolBytes - problem.m * problem.k) / weight_bytes;
    const int64_t fewest = problem.m <= 512 ? 16 : 2;  // launches overlap only within a graph
    const int64_t calls = std::min({std::max(fewest, ceil_div(kColdBytes, weight_bytes)), int64_t{48}, room});
    product.a.data = codes + calls * weight_bytes;
    product.out.data = out_.get();
    product.scale_w.data = reinterpret_cast<float*>(scales_.get());
    product.scale_a.data = product.scale_w.data + (4 << 20);
    if (product.bias.type != Type::kAbsent) product.bias.data = scales_.get();

    const Quantization quantization{.x = {floats_.get(), Type::kBFloat16, problem.m, problem.k, problem.k, 1},
                                    .codes = product.a,
                                    .scales = product.scale_a};

    std::vector<Candidate> rows = rank(product, cuda_backend().kernels(), hardware);
    const double limit = rows.front().estimate * (problem.m <= 512 ? 1.6 : 1.25);
    std::erase_if(rows, [&](const Candidate& row) {
      return row.estimate > limit || row.workspace_bytes > 0 || !row.kernel->name().starts_with("sm90.");
    });
    rows.resize(std::min<size_t>(rows.size(), 36));
    std::ranges::shuffle(rows, std::mt19937(problem.m));

    std::vector<std::function<double()>> watches;
    watches.reserve(rows.size());
    for (const Candidate& row : rows) {
      watches.push_back(cuda_backend().stopwatch(nullptr, [&](void* stream) {
        for (int64_t call = 0; call < calls; ++call) {
          // One choice serves `linear` and `scaled_mm`, so that they give the same bits. It is timed for both.
          product.follows_quantizer = problem.m <= 128 && 2 * call >= calls;
          if (product.follows_quantizer) cuda_backend().quantize(quantization, {hardware, stream, nullptr});
          product.w.data = codes + call * weight_bytes;
          row.kernel->launch(product, {hardware, stream, nullptr});
        }
      }));
    }
    // Forward and then backward, so that a drifting clock favours no row.
    std::vector<double> times(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) times[i] += watches[i]();
    for (size_t i = rows.size(); i-- > 0;) times[i] += watches[i]();
    for (size_t i = 0; i < rows.size(); ++i) {
      std::cout << problem << ' ' << rows[i].kernel->name() << ' ' << times[i] / 2 / static_cast<double>(calls) << '\n';
    }
    std::cout.flush();
  }

 private:
  Buffer fp8_ = random_values(Type::kFp8, kPoolBytes, 0, 115);
  Buffer int8_ = random_values(Type::kInt8, kPoolBytes, 0, 33);
  Buffer scales_ = random_values(Type::kFloat32, 32 << 20, 1e-3F, 1e-4F);
  Buffer floats_ = random_values(Type::kBFloat16, 32 << 20, 0, 1);
  Buffer out_ = cuda_backend().allocate(int64_t{1} << 30);
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " PROBLEMS SEED > timings\n"
              << "With 0 problems, they are read from standard input: a line of `KIND M N K` each, such as `fp8 16 "
                 "4096 4096`.\n";
    return 2;
  }
  const int count = std::stoi(argv[1]);
  std::mt19937 random(std::stoul(argv[2]));
  const auto pick = [&](const auto& values) { return values[random() % values.size()]; };
  const Bench bench;
  calibrate::write_card(std::cout, bench.hardware);
  for (calibrate::Problem problem; count == 0 && std::cin >> problem;) bench.measure(problem);
  for (int done = 0; done < count;) {
    const calibrate::Problem problem{pick(calibrate::kKinds), pick(kTokens), pick(kChannels), pick(kDepths)};
    const bool too_slow = problem.m * problem.n * problem.k > int64_t{1} << 38 || problem.n * problem.k > 240 << 20;
    if (too_slow) continue;
    if (problem.kind == "fp8-unaligned" && problem.m > 400) continue;  // with so many tokens, a copy pays
    bench.measure(problem);
    ++done;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
