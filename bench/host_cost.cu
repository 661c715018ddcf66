// How long a C call holds the host beyond its launches. A burst of calls into an idle stream is timed, in turns with a
// burst of as many launches of an empty kernel. Bursts are short, so that the driver's queue never fills.
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <gemm8/gemm8.hpp>

namespace {

constexpr int kBurst = 100;
constexpr int kRounds = 51;
constexpr int64_t kWidth = 4096;
constexpr size_t kWorkspaceBytes = size_t{64} << 20;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

// They live until the program ends.
gemm8_tensor zeros(gemm8_type type, int64_t rows, int64_t cols) {
  void* data = nullptr;
  check(cudaMalloc(&data, rows * cols * 4));
  check(cudaMemset(data, 0, rows * cols * 4));
  return gemm8::tensor(data, type, gemm8::cuda(), {rows, cols});
}

gemm8_scales row_scales(int64_t rows) { return {zeros(GEMM8_FLOAT32, rows, 1), 1, GEMM8_WHOLE, GEMM8_SCALES_STRIDED}; }

__global__ void nothing() {}

size_t launches_in(const std::function<void()>& call, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  size_t nodes = 0;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  call();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphGetNodes(graph, nullptr, &nodes));
  check(cudaGraphDestroy(graph));
  return nodes;
}

double burst_us(const std::function<void()>& call) {
  check(cudaDeviceSynchronize());
  const auto start = std::chrono::steady_clock::now();
  for (int index = 0; index < kBurst; ++index) call();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / kBurst;
}

double median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void report(const char* name, int64_t tokens, cudaStream_t stream, const std::function<void()>& call) {
  const size_t launches = launches_in(call, stream);
  const auto bare = [&] {
    for (size_t launch = 0; launch < launches; ++launch) nothing<<<1, 32, 0, stream>>>();
  };
  std::vector<double> ours;
  std::vector<double> floor;
  for (int round = 0; round < kRounds; ++round) {
    ours.push_back(burst_us(call));
    floor.push_back(burst_us(bare));
  }
  std::printf("%-18s %6ld %9zu %8.2f %8.2f %10.2f\n", name, tokens, launches, median(ours), median(floor),
              median(ours) - median(floor));
}

void measure(int64_t tokens, const gemm8_queue& queue) {
  auto* const stream = static_cast<cudaStream_t>(queue.stream);
  gemm8::QuantizeArgs quantization;
  quantization.queue = queue;
  quantization.x = zeros(GEMM8_BFLOAT16, tokens, kWidth);
  quantization.codes = zeros(GEMM8_FLOAT8_E4M3, tokens, kWidth);
  quantization.scales = row_scales(tokens);
  report("quantize", tokens, stream, [&] { gemm8::quantize(quantization); });

  gemm8::ProductArgs product;
  product.queue = queue;
  product.a = quantization.codes;
  product.scale_a = quantization.scales;
  product.w = zeros(GEMM8_FLOAT8_E4M3, kWidth, kWidth);
  product.scale_w = row_scales(kWidth);
  product.out = zeros(GEMM8_BFLOAT16, tokens, kWidth);
  report("scaled_mm", tokens, stream, [&] { gemm8::scaled_mm(product); });

  product.a = quantization.x;
  product.scale_a = {};
  report("linear", tokens, stream, [&] { gemm8::linear(product); });
  report("workspace query", tokens, stream, [&] { gemm8::workspace_bytes(product); });
  report("  of a new layout", tokens, stream, [&] {
    product.out.strides[0] += 8;
    gemm8::workspace_bytes(product);
  });

  gemm8::EmbeddingArgs lookup;
  lookup.queue = queue;
  lookup.ids = gemm8::tensor(zeros(GEMM8_INT32, 1, tokens).data, GEMM8_INT32, gemm8::cuda(), {tokens});
  lookup.table = product.w;
  lookup.scales = product.scale_w;
  lookup.out = quantization.x;
  report("embedding", tokens, stream, [&] { gemm8::embedding(lookup); });
}

}  // namespace

int main() try {
  cudaDeviceProp device{};
  cudaStream_t stream = nullptr;
  check(cudaGetDeviceProperties(&device, 0));
  check(cudaStreamCreate(&stream));
  const gemm8_queue queue{stream, zeros(GEMM8_FLOAT32, 1, kWorkspaceBytes / 4).data, kWorkspaceBytes};
  std::printf("%s, FP8, N = K = %ld; medians of %d bursts of %d calls\n", device.name, kWidth, kRounds, kBurst);
  std::printf("%-18s %6s %9s %8s %8s %10s\n", "call", "tokens", "launches", "call us", "bare us", "beyond us");
  for (const int64_t tokens : {1, 16, 256, 2048}) measure(tokens, queue);
  check(cudaDeviceSynchronize());
} catch (const std::exception& error) {
  std::fprintf(stderr, "host_cost: %s\n", error.what());
  return 1;
}
