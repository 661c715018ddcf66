// TensorRT-LLM's flow (build an engine, serialize it, load it elsewhere, run it) with a plan in the engine's place.
// The network is an embedding and a row-wise FP8 product.
//
//   trtllm_flow build plan.json
//   trtllm_flow run plan.json
#include <cstdio>

#include "common.hpp"

namespace {

constexpr int64_t kVocabulary = 1000;
constexpr int64_t kWidth = 512;
constexpr int64_t kOutputs = 1536;
constexpr int64_t kMaxTokens = 16;

// The network's definition: types and shapes, with no data yet. An embedding has one kernel, so no plan describes it.
gemm8::ProductArgs define_product(gemm8_device device, int64_t tokens) {
  gemm8::ProductArgs args;
  args.a = gemm8::tensor(nullptr, GEMM8_FLOAT8_E4M3, device, {tokens, kWidth});
  args.w = gemm8::tensor(nullptr, GEMM8_FLOAT8_E4M3, device, {kOutputs, kWidth});
  args.scale_a = gemm8::scales(nullptr, gemm8::kRow, args.a);
  args.scale_w = gemm8::scales(nullptr, gemm8::kRow, args.w);
  args.out = gemm8::tensor(nullptr, GEMM8_FLOAT32, device, {tokens, kOutputs});
  return args;
}

// The builder's profile is a range of token counts. Only the first of each bucket is timed.
int build(const char* path) {
  const gemm8_device device = Memory().device();
  gemm8::Plan plan;
  for (int64_t tokens = kMaxTokens; tokens >= 1; --tokens) {
    const gemm8_tuning tuning = plan.tune(define_product(device, tokens));
    if (tuning.kernel != nullptr) std::printf("up to %d tokens: %s\n", static_cast<int>(tokens), tuning.kernel);
  }
  plan.save(path);  // or plan.serialize(), to keep it inside a file of your own
  return 0;
}

// Unlike an engine, a plan holds no weights, and a shape outside its profile still runs.
int run(const char* path) {
  constexpr int64_t kTokens = kMaxTokens;
  const gemm8::Plan plan = gemm8::Plan::load(path);
  Memory memory;
  const float* table = memory.random_floats(kVocabulary * kWidth);
  const float* dense = memory.random_floats(kOutputs * kWidth);
  const Quantized weight = quantize_rows(dense, kOutputs, kWidth, memory);
  auto* ids = memory.allocate<int32_t>(kTokens);
  auto* hidden = memory.allocate<float>(kTokens * kWidth);
  auto* out = memory.allocate<float>(kTokens * kOutputs);
  for (int32_t token = 0; token < kTokens; ++token) ids[token] = 61 * token;

  gemm8::EmbeddingArgs lookup;
  lookup.ids = gemm8::tensor(ids, GEMM8_INT32, memory.device(), {kTokens});
  lookup.table = gemm8::tensor(table, GEMM8_FLOAT32, memory.device(), {kVocabulary, kWidth});
  lookup.out = gemm8::tensor(hidden, GEMM8_FLOAT32, memory.device(), {kTokens, kWidth});
  gemm8::embedding(lookup);
  const Quantized activation = quantize_rows(hidden, kTokens, kWidth, memory);

  gemm8::ProductArgs product = define_product(memory.device(), kTokens);
  product.a = activation.codes;
  product.scale_a = activation.scales;
  product.w = weight.codes;
  product.scale_w = weight.scales;
  product.out.data = out;
  product.plan = plan.get();
  product.queue = memory.queue(gemm8::workspace_bytes(product));
  gemm8::scaled_mm(product);
  memory.wait();

  bool found = true;
  for (int64_t token = 0; token < kTokens; ++token) {
    found = found && std::equal(hidden + token * kWidth, hidden + (token + 1) * kWidth, table + ids[token] * kWidth);
  }
  const double error = relative_error(out, hidden, dense, kTokens, kOutputs, kWidth);
  const gemm8_candidate kernel = gemm8::candidates(product).front();
  std::printf("embedding: %s\nproduct: %s, chosen by %s; %.1f%% from the dense layer\n", found ? "exact" : "WRONG",
              kernel.name, kernel.chosen == GEMM8_CHOSEN_BY_PLAN ? "the plan" : "estimate", 100 * error);
  return found && error < 0.05 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view step = argc == 3 ? argv[1] : "";
  if (step == "build") return build(argv[2]);
  if (step == "run") return run(argv[2]);
  std::fputs("usage: trtllm_flow build|run PLAN\n", stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
