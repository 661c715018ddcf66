// Times Hopper's dense kernels on drawn problems, and prints the samples that fit.cpp reads.
#include <chrono>
#include <iomanip>

#include "core/backend.hpp"
#include "draw.hpp"
#include "runtime/selection.hpp"

namespace {

using namespace gemm8::impl;  // NOLINT(google-build-using-namespace)

constexpr int64_t kColdBytes = 200 << 20;
constexpr int64_t kPoolBytes = int64_t{4} << 30;

// Device memory that holds normally distributed values: what the bits are decides the power drawn, and so the clock.
Buffer random_values(Type type, int64_t bytes, float mean, float deviation) {
  std::vector<std::byte> pattern(1 << 20);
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

// The rows with the lowest estimates, and a few of the next ones in case the estimates are far off. Their order is
// random.
std::vector<Candidate> rows_to_time(const GemmProblem& gemm, const Hardware& hardware) {
  constexpr std::ptrdiff_t kOutsiders = 4;
  std::vector<Candidate> rows = rank(gemm, cuda_backend().kernels(), hardware);
  std::erase_if(rows, [](const Candidate& row) {
    return row.declined != nullptr || row.workspace_bytes > 0 || !row.kernel->name().starts_with("sm90.");
  });
  const auto within = [&](double ratio) {
    return std::ranges::count_if(rows, [&](const Candidate& row) { return row.estimate <= ratio * rows[0].estimate; });
  };
  const auto favourites = std::min<std::ptrdiff_t>(within(gemm.m() <= 512 ? 1.35 : 1.15), 16);
  std::mt19937 random(gemm.m() * gemm.n() + gemm.k());
  rows.resize(within(2));
  std::shuffle(rows.begin() + favourites, rows.end(), random);
  rows.resize(std::min(std::ssize(rows), favourites + kOutsiders));
  std::ranges::shuffle(rows, random);
  return rows;
}

// Those near the fastest are timed three times: forward, backward and forward, so that a drifting clock favours none.
std::vector<double> race(const std::vector<std::function<double()>>& watches) {
  std::vector<double> first(watches.size());
  std::ranges::transform(watches, first.begin(), [](const auto& watch) { return watch(); });
  const auto again = [&](size_t i) { return first[i] < 1.15 * std::ranges::min(first) ? watches[i]() : first[i]; };
  std::vector<double> times(watches.size());
  for (size_t i = watches.size(); i-- > 0;) times[i] = again(i);
  for (size_t i = 0; i < watches.size(); ++i) {
    const double third = again(i);
    times[i] = std::clamp(third, std::min(first[i], times[i]), std::max(first[i], times[i]));  // the median
  }
  return times;
}

class Bench {
 public:
  const Hardware& hardware = cuda_backend().hardware(0);

  void measure(const calibrate::Problem& problem) const {
    GemmProblem gemm = problem.gemm();
    std::byte* codes = gemm.w.type == Type::kFp8 ? fp8_.get() : int8_.get();
    const int64_t weight_bytes = round_up(problem.n * gemm.w.row_stride, 512);
    const int64_t room = (kPoolBytes - problem.m * gemm.a.row_stride) / weight_bytes;
    const int64_t fewest = problem.m <= 512 ? 12 : 2;  // launches overlap only within a graph
    const int64_t calls = std::min({std::max(fewest, ceil_div(kColdBytes, weight_bytes)), int64_t{48}, room});
    gemm.a.data = codes + calls * weight_bytes;
    gemm.out.data = out_.get();
    gemm.scale_w.data = reinterpret_cast<float*>(scales_.get());
    gemm.scale_a.data = gemm.scale_w.data + (4 << 20);
    if (gemm.bias.type != Type::kAbsent) gemm.bias.data = scales_.get();
    if (gemm.has_zero_points()) gemm.zero_points.data = gemm.weight_sums.data = int8_.get();

    const Quantization quantization{.x = {floats_.get(), Type::kBFloat16, problem.m, problem.k, gemm.a.row_stride, 1},
                                    .codes = gemm.a,
                                    .scales = gemm.scale_a};

    const std::vector<Candidate> rows = rows_to_time(gemm, hardware);
    std::vector<std::function<double()>> watches;
    watches.reserve(rows.size());
    for (const Candidate& row : rows) {
      watches.push_back(cuda_backend().stopwatch(nullptr, [&](void* stream) {
        for (int64_t call = 0; call < calls; ++call) {
          // One choice serves `linear` and `scaled_mm`, so that they give the same bits. It is timed for both.
          gemm.follows_quantizer = problem.m <= 128 && 2 * call >= calls;
          if (gemm.follows_quantizer) cuda_backend().quantize(quantization, {hardware, stream, nullptr});
          gemm.w.data = codes + call * weight_bytes;
          row.kernel->launch(gemm, {hardware, stream, nullptr});
        }
      }));
    }
    const std::vector<double> times = race(watches);
    std::cout << problem << std::setprecision(4);
    for (size_t i = 0; i < rows.size(); ++i) {
      std::cout << ' ' << rows[i].kernel->name() << ' ' << times[i] / static_cast<double>(calls);
    }
    std::cout << '\n' << std::flush;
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
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: " << argv[0] << " SECONDS [SEED] > samples\n"
              << "Without a seed nothing is drawn: standard input gives lines of KIND M N K, such as fp8 16 512 512.\n";
    return 2;
  }
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(std::stod(argv[1]));
  const bool drawn = argc == 3;
  calibrate::Draw draw(drawn ? std::stoul(argv[2]) : 0);
  const Bench bench;
  if (bench.hardware.capability != 90) throw std::runtime_error(bench.hardware.name + " is not a Hopper card");
  calibrate::write_card(std::cout, bench.hardware);
  for (calibrate::Problem problem; std::chrono::steady_clock::now() < end && (drawn || std::cin >> problem);) {
    bench.measure(drawn ? draw() : problem);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
