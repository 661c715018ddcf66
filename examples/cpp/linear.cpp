// A linear layer in FP8 from C++: the weight is quantized once, and the activation within each call.
#include <cstdio>

#include "common.hpp"

int main() try {
  constexpr int64_t kTokens = 16;
  constexpr int64_t kOutputs = 512;
  constexpr int64_t kInputs = 1024;
  Memory memory;
  const float* x = memory.random_floats(kTokens * kInputs);
  const float* dense = memory.random_floats(kOutputs * kInputs);
  auto* out = memory.allocate<float>(kTokens * kOutputs);
  const Quantized weight = quantize_rows(dense, kOutputs, kInputs, memory);

  gemm8::ProductArgs args;
  args.a = gemm8::tensor(x, GEMM8_FLOAT32, memory.device(), {kTokens, kInputs});
  args.w = weight.codes;
  args.scale_w = weight.scales;
  args.out = gemm8::tensor(out, GEMM8_FLOAT32, memory.device(), {kTokens, kOutputs});
  args.queue = memory.queue(gemm8::workspace_bytes(args));
  gemm8::linear(args);
  memory.wait();

  const double error = relative_error(out, x, dense, kTokens, kOutputs, kInputs);
  std::printf("%s: %.1f%% from the dense layer\n", gemm8::candidates(args).front().name, 100 * error);
  return error < 0.05 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
