// Times Hopper's kernels on drawn problems, and prints the samples that fit.cpp reads.
#include <chrono>
#include <iomanip>
#include <numeric>

#include "draw.hpp"
#include "problems.hpp"

namespace calibrate {

void attend(void* cache, int64_t bytes, void* stream);

namespace {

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
  const Hardware& card = cuda_backend().hardware(0);

  // Back to back, on enough weights that none stays in L2.
  void measure(const Problem& problem) {
    const bool stacked = problem.subject() == Subject::kExperts;
    const int64_t matrix = round_up(problem.n * problem.k * (problem.role == Role::kMoe ? 3 : 1), 512);
    const int64_t bytes = stacked ? matrix * problem.experts : matrix;
    const int64_t touched = stacked ? std::min(bytes, matrix * problem.m * problem.slots) : bytes;
    const int64_t room = (kPoolBytes - problem.m * round_up(problem.k, 16)) / bytes;
    const int64_t fewest = problem.m > 512 ? 2 : stacked ? 8 : 12;  // launches overlap only within a graph
    const int64_t calls = std::min({std::max(fewest, ceil_div(kColdBytes, touched)), int64_t{48}, stacked ? 16 : room});
    const int64_t ids = stacked ? route(problem, calls) : 0;
    const std::vector<Way> ways = plausible(problem);
    std::vector<std::function<double()>> watches;
    watches.reserve(ways.size());
    for (const Way& way : ways) {
      watches.push_back(cuda_backend().stopwatch(nullptr, [&](void* stream) {
        for (int64_t call = 0; call < calls; ++call) {
          Memory memory = memory_of(problem, call % room * bytes, 0);
          memory.codes = pool_of(problem) + std::min(calls, room) * bytes;
          memory.ids = ids_.get() + call * ids;
          // A GEMM's costs serve `scaled_mm` and a `linear` with no norm, so it is timed for both.
          if (problem.role == Role::kGemm && problem.m <= 128 && 2 * call >= calls) {
            const GemmProblem gemm = gemm_of(problem, memory);
            Quantization input;
            input.x = {memory.floats, Type::kBFloat16, problem.m, problem.k, gemm.a.row_stride, 1};
            input.codes = gemm.a;
            input.scales = gemm.scale_a;
            cuda_backend().quantize(input, context_of(stream));
          }
          way.launch(memory, context_of(stream));
        }
      }));
    }
    std::vector<double> times = race(watches);
    for (double& time : times) time /= static_cast<double>(calls);
    print(problem, ways, times);
  }

  // Each step's ways in turn, between the other steps' best so far. A way's time is what it adds to the layer's, over
  // the best way's estimate.
  void measure(std::array<Problem, 4> steps, bool gate_up_only) {
    std::array<Way, 4> chain;
    const auto take = [&](size_t step, const Way& way) {
      chain.at(step) = way;
      if (step != 2) return;
      steps[3] = down_after(steps[2], way.activates());
      chain[3] = sorted(steps[3]).front();
    };
    for (size_t step = 0; step < 3; ++step) take(step, sorted(steps.at(step)).front());
    for (const size_t step : {2, 0, 1, 3}) {
      std::vector<Way> ways = plausible(steps.at(step));
      std::vector<double> estimates;
      std::vector<std::function<double()>> watches;
      for (Way& way : ways) {
        take(step, way);
        watches.push_back(cuda_backend().stopwatch(nullptr, [&](void* stream) { run(steps, chain, stream); }));
        estimates.push_back(way.estimate() + (step == 2 ? chain[3].estimate() : 0));
      }
      std::vector<double> times = race(watches);
      const auto best = static_cast<size_t>(std::ranges::min_element(times) - times.begin());
      const double least = times[best];
      std::vector<Way> named = ways;
      for (size_t i = 0; i < ways.size(); ++i) {
        times[i] = (times[i] - least) / kLayers + std::ranges::min(estimates);
        if (step == 2) named[i].name += "+" + sorted(down_after(steps[2], ways[i].activates())).front().name;
      }
      take(step, ways[best]);
      print(steps.at(step), named, times);
      if (gate_up_only) return;
    }
  }

 private:
  static constexpr int kLayers = 6;

  std::byte* pool_of(const Problem& problem) const { return (problem.kind.starts_with("int8") ? int8_ : fp8_).get(); }
  Context context_of(void* stream) const { return {card, stream, results_.get() + kPoolBytes / 4}; }

  Memory memory_of(const Problem& problem, int64_t weight, int64_t turn) const {
    return {pool_of(problem) + weight,
            pool_of(problem) + kPoolBytes / 8 * 7,
            scales_.get() + turn * (1 << 20),
            floats_.get(),
            nullptr,
            results_.get(),
            results_.get() + kPoolBytes / 8};
  }

  void run(const std::array<Problem, 4>& steps, const std::array<Way, 4>& chain, void* stream) const {
    int64_t weight = 0;
    for (int turn = 0; turn < 4 * kLayers; ++turn) {
      const Problem& problem = steps.at(turn % 4);
      const int64_t cache = std::min<int64_t>(4 * problem.m, 48) << 20;
      if (problem.role == Role::kOutput) attend(floats_.get() + turn / 4 * cache, cache, stream);
      chain.at(turn % 4).launch(memory_of(problem, weight, turn), context_of(stream));
      weight = (weight + problem.n * problem.k * (problem.role == Role::kGateUp ? 2 : 1)) % (kPoolBytes / 2);
    }
  }

  // Gives each call uniform ids or offsets of its own, and says how many bytes apart they are.
  int64_t route(const Problem& problem, int64_t calls) {
    std::vector<int32_t> experts(problem.experts);
    std::iota(experts.begin(), experts.end(), 0);
    std::vector<int32_t> all;
    for (int64_t call = 0; call < calls; ++call) {
      std::vector<int32_t> counts(problem.experts);
      for (int64_t slot = 0; slot < problem.m * problem.slots; ++slot) {
        const int64_t place = slot % problem.slots;
        std::swap(experts[place], experts[place + random_() % (problem.experts - place)]);
        ++counts[experts[place]];
        if (problem.role == Role::kMoe) all.push_back(experts[place]);
      }
      if (problem.role == Role::kGrouped) std::partial_sum(counts.begin(), counts.end(), std::back_inserter(all));
    }
    cuda_backend().copy(ids_.get(), all.data(), all.size() * sizeof(int32_t), nullptr);
    return std::ssize(all) / calls * int64_t{sizeof(int32_t)};
  }

  std::vector<Way> sorted(const Problem& problem) const {
    std::vector<Way> ways = ways_of(problem, tables_, card);
    std::vector<std::pair<double, size_t>> order;
    order.reserve(ways.size());
    for (size_t i = 0; i < ways.size(); ++i) order.emplace_back(ways[i].estimate(), i);
    std::ranges::sort(order);
    std::vector<Way> result;
    result.reserve(ways.size());
    for (const auto& [estimate, i] : order) result.push_back(std::move(ways[i]));
    return result;
  }

  // The ways with the lowest estimates, and a few of the next ones in case the estimates are far off. Their order is
  // random.
  std::vector<Way> plausible(const Problem& problem) {
    constexpr std::ptrdiff_t kOutsiders = 4;
    std::vector<Way> ways = sorted(problem);
    const auto within = [&, least = ways.at(0).estimate()](double ratio) {
      return std::ranges::count_if(ways, [&](const Way& way) { return way.estimate() <= ratio * least; });
    };
    const auto favourites =
        std::min<std::ptrdiff_t>(within(problem.m <= 512 ? 1.35 : 1.15), problem.role == Role::kGemm ? 16 : 11);
    ways.resize(within(problem.subject() == Subject::kLayer ? 1.6 : 2));
    std::shuffle(ways.begin() + favourites, ways.end(), random_);
    ways.resize(std::min(std::ssize(ways), favourites + kOutsiders));
    std::ranges::shuffle(ways, random_);
    return ways;
  }

  static void print(const Problem& problem, const std::vector<Way>& ways, const std::vector<double>& times) {
    std::cout << problem << std::setprecision(4);
    for (size_t i = 0; i < ways.size(); ++i) std::cout << ' ' << ways[i].name << ' ' << times[i];
    std::cout << '\n' << std::flush;
  }

  Tables tables_{sm90::fitted_costs()};
  std::mt19937 random_{1};
  Buffer fp8_ = random_values(Type::kFp8, kPoolBytes, 0, 115);
  Buffer int8_ = random_values(Type::kInt8, kPoolBytes, 0, 33);
  Buffer scales_ = random_values(Type::kFloat32, 64 << 20, 1e-3F, 1e-4F);
  Buffer floats_ = random_values(Type::kBFloat16, 512 << 20, 0, 1);
  Buffer results_ = random_values(Type::kBFloat16, kPoolBytes, 0, 1);  // and the workspace
  Buffer ids_ = cuda_backend().allocate(16 << 20);
};

}  // namespace
}  // namespace calibrate

int main(int argc, char** argv) try {
  using calibrate::kSubjects;
  const std::string_view subject = argc == 4 ? argv[1] : "";
  if (std::ranges::count(kSubjects, subject) == 0 && subject != "mlp" && subject != "mxfp4") {
    std::cerr << "usage: " << argv[0] << " gemm|layer|mlp|experts|mxfp4 SECONDS SEED > samples\n";
    return 2;
  }
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(std::stod(argv[2]));
  calibrate::Draw draw(std::stoul(argv[3]));
  calibrate::Bench bench;
  if (bench.card.capability != 90) throw std::runtime_error(bench.card.name + " is not a Hopper card");
  calibrate::write_card(std::cout, bench.card);
  while (std::chrono::steady_clock::now() < end) {
    if (subject == "layer" || subject == "mlp") bench.measure(draw.layer(subject == "mlp"), subject == "mlp");
    if (subject == "layer") bench.measure(draw.linear());
    if (subject == "gemm") bench.measure(draw.gemm());
    if (subject == "experts" || subject == "mxfp4") bench.measure(draw.experts(subject == "mxfp4"));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
