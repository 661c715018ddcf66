// Each kernel runs behind one that lets it start at once, and only much later writes its inputs. The result must be
// what the same call gives alone, and nothing may be written before then.
#include "cuda/device/dependency.cuh"
#include "support/scene.cuh"
#include "support/stacks.hpp"

namespace gemm8::test {
namespace {

constexpr size_t kVectors = Scene::kRegionBytes / sizeof(uint4);

__device__ unsigned written_early;

// The workspace follows the results. Few blocks, so that the kernel under test has room.
__global__ void late_writer(uint4* inputs, const uint4* saved, const uint4* results) {
  impl::gpu::let_next_kernel_start();
  for (const long long start = clock64(); clock64() - start < 300'000;) __nanosleep(1000);
  const size_t first = blockIdx.x * blockDim.x + threadIdx.x;
  for (size_t i = first; i < 2 * kVectors; i += gridDim.x * blockDim.x) {
    const uint4 bits = __ldcv(results + i);
    if (~(bits.x & bits.y & bits.z & bits.w) != 0) written_early = 1;
  }
  for (size_t i = first; i < kVectors; i += gridDim.x * blockDim.x) inputs[i] = saved[i];
}

std::string run_behind_late_writer(const Scene& scene, const Scene::Call& call) {
  uint8_t* inputs = scene.start(Scene::kInputs);
  const auto copy_region = [&](uint8_t* to, const uint8_t* from) {
    require(cudaMemcpyAsync(to, from, Scene::kRegionBytes, cudaMemcpyDeviceToDevice, scene.stream()));
  };
  copy_region(scene.spare(), inputs);
  scene.poison();
  if (const gemm8_status status = call(scene.queue()); status != GEMM8_OK) return refusal(status);
  const Scene::Image alone = scene.download(Scene::kResults);
  if (std::ranges::all_of(alone, [](uint8_t byte) { return byte == kPoison; })) return "  it wrote nothing\n";

  void* flag = nullptr;
  require(cudaGetSymbolAddress(&flag, written_early));
  require(cudaMemsetAsync(flag, 0, sizeof(unsigned), scene.stream()));
  require(cudaMemsetAsync(inputs, 0x3B, Scene::kRegionBytes, scene.stream()));
  scene.poison();
  late_writer<<<16, 512, 0, scene.stream()>>>(reinterpret_cast<uint4*>(inputs), reinterpret_cast<uint4*>(scene.spare()),
                                              reinterpret_cast<uint4*>(scene.start(Scene::kResults)));
  std::string wrong = refusal(call(scene.queue()));
  if (scene.download(Scene::kResults) != alone) wrong += "  its result differs: it read an input early\n";
  unsigned early = 0;
  scene.transfer(&early, flag, sizeof early);
  return early != 0 ? wrong + "  it wrote its result or its workspace early\n" : wrong;
}

__global__ void impatient_kernel(const uint32_t* input, uint32_t* result) {
  *result = *input;
  impl::gpu::wait_for_earlier_kernels();
}

using Overlap = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, Overlap, ::testing::Values(GEMM8_CUDA), [](const auto&) { return "cuda"; });

TEST_P(Overlap, CatchesAKernelThatDoesNotWait) {
  int major = 0;
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  if (major < 9) GTEST_SKIP() << "launches overlap only from Hopper on";
  Scene scene;
  const auto* input = static_cast<uint32_t*>(scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, 1).data);
  auto* result = static_cast<uint32_t*>(scene.add(Scene::kResults, GEMM8_FLOAT32, 1, 1).data);
  scene.upload();
  const auto call = [&](gemm8_queue) {
    cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{1, 1, 0, scene.stream(), &dependent, 1};
    require(cudaLaunchKernelEx(&config, impatient_kernel, input, result));
    return GEMM8_OK;
  };
  std::string wrong;
  for (int attempt = 0; attempt < 10 && wrong.empty(); ++attempt) wrong = run_behind_late_writer(scene, call);
  EXPECT_NE(wrong.find("read an input early"), std::string::npos) << wrong;
  EXPECT_NE(wrong.find("wrote its result"), std::string::npos) << wrong;
}

void check_product(DeviceTest& test, const SceneProduct& product, bool every_kernel) {
  Scene scene;
  const gemm8_product_args args = product.add_to(scene);
  scene.upload();
  std::vector<const char*> kernels;
  const gemm8_candidate_visitor visit = [](const gemm8_candidate* candidate, void* names) {
    if (candidate->declined == nullptr) static_cast<std::vector<const char*>*>(names)->push_back(candidate->name);
  };
  ASSERT_EQ(gemm8_product_candidates(&args, visit, &kernels), GEMM8_OK) << gemm8_last_error();
  if (!every_kernel) kernels.resize(1);
  const std::string problem = "M=" + std::to_string(product.m) + " K=" + std::to_string(product.k) + " " +
                              name_of(args.a.type) + (product.block_scaled ? " block-scaled" : "") +
                              " options=" + std::to_string(product.options);
  for (const char* kernel : kernels) {
    if (!is_selected(kernel) || std::string_view(kernel).starts_with("cublaslt")) continue;  // which is not ours
    test.check(kernel, problem, [&] {
      return run_behind_late_writer(scene, [&](gemm8_queue queue) { return run_product(args, queue, kernel); });
    });
  }
}

TEST_P(Overlap, EveryProductKernelWaits) {
  for (const gemm8_type type : kCodeTypes) {
    for (const bool block_scaled : {false, true}) {
      for (const uint64_t options : {+GEMM8_FAST_ACCUM, GEMM8_FAST_ACCUM | GEMM8_CONSTANT_WEIGHT}) {
        check_product(*this, {12, 264, 2176, type, block_scaled, options}, true);
      }
    }
  }
}

TEST_P(Overlap, LinearAndRepackingWait) {
  for (const int64_t m : {1, 130}) {
    for (const int64_t k : {1024, 1003}) {
      for (const gemm8_type x : {GEMM8_ABSENT, GEMM8_BFLOAT16}) {
        for (const uint64_t options : {0, +GEMM8_CONSTANT_WEIGHT}) {
          check_product(*this, {m, 200, k, GEMM8_FLOAT8_E4M3, m > 1, options, x}, k % 16 != 0 && x == GEMM8_ABSENT);
        }
      }
    }
  }
}

void check_quantizer(DeviceTest& test, int64_t rows, int64_t cols, Cell cell, bool is_static, int32_t producer) {
  Scene scene;
  gemm8_quantize_args args{sizeof args};
  args.x = scene.add(Scene::kInputs, GEMM8_BFLOAT16, rows, cols);
  args.codes = scene.add(Scene::kResults, GEMM8_INT8, rows, cols);
  args.scales = scene.add_scales(is_static ? Scene::kInputs : Scene::kResults, cell, rows, cols);
  args.static_scales = is_static;
  args.producer = producer;
  if (!is_static) args.limits.amax_limit_tensor = scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, 1);
  if (producer == GEMM8_PRODUCER_SILU_MUL) args.up = scene.add(Scene::kInputs, GEMM8_BFLOAT16, rows, cols);
  if (producer == GEMM8_PRODUCER_RMS_NORM) {
    args.norm_weight = as_vector(scene.add(Scene::kInputs, GEMM8_BFLOAT16, 1, cols));
    args.residual = scene.add(Scene::kInputs, GEMM8_BFLOAT16, rows, cols);
  }
  scene.upload();
  const std::string problem = std::to_string(rows) + "x" + std::to_string(cols) + " " + cell.name +
                              (is_static ? " static" : "") + " producer=" + std::to_string(producer);
  test.check("quantize", problem, [&] {
    return run_behind_late_writer(scene, [&](gemm8_queue queue) {
      args.queue = queue;
      return gemm8_quantize(&args);
    });
  });
}

TEST_P(Overlap, QuantizersWait) {
  for (const auto& [rows, cols] : {std::pair{3, 4096}, {140, 256}, {5, 1001}, {40, 1001}}) {
    for (const Cell cell : kCells) check_quantizer(*this, rows, cols, cell, false, GEMM8_PRODUCER_NONE);
    for (const int32_t producer : {GEMM8_PRODUCER_RMS_NORM, GEMM8_PRODUCER_SILU_MUL}) {
      for (const Cell cell : {kPerRow, kPerGroup}) check_quantizer(*this, rows, cols, cell, false, producer);
    }
    check_quantizer(*this, rows, cols, kPerRow, true, GEMM8_PRODUCER_NONE);
    check_quantizer(*this, rows, cols, kPerTensor, true, GEMM8_PRODUCER_RMS_NORM);
  }
}

// Any bytes are packed weights.
void add_packed(Scene& scene, Scene::Region region, int64_t count, int64_t rows, int64_t cols, gemm8_tensor& w,
                gemm8_scales& scales) {
  w = as_stack(scene.add(region, kMxfp4, count * rows / 32, 33 * cols / 2), count, rows / 32, rows / 32);
  scales = scene.add_scales(region, kPerRow, count * rows, cols);
  scales.values = as_stack(scales.values, count, rows, rows);
}

template <class Args>
void check_kernels(DeviceTest& test, const Scene& scene, Args args, gemm8_status (*call)(const Args*),
                   const std::string& problem) {
  for (const gemm8_candidate& candidate : candidates(args)) {
    if (candidate.declined != nullptr || !is_selected(candidate.name)) continue;
    args.kernel = candidate.name;
    test.check(candidate.name, problem + " options=" + std::to_string(args.options), [&] {
      return run_behind_late_writer(scene, [&](gemm8_queue queue) { return args.queue = queue, call(&args); });
    });
  }
}

// A scene's ids and offsets are from 1 to 15.
TEST_P(Overlap, EveryMxfp4KernelWaits) {
  for (const uint64_t options : {0, +GEMM8_CONSTANT_WEIGHT}) {
    const Scene::Region weights = options != 0 ? Scene::kConstants : Scene::kInputs;
    Scene scene;
    ExpertArgs layer;
    layer.x = scene.add(Scene::kInputs, GEMM8_BFLOAT16, 6, 288);
    add_packed(scene, weights, 16, 320, 288, layer.w13, layer.scale13);
    add_packed(scene, weights, 16, 288, 160, layer.w2, layer.scale2);
    layer.topk_ids = scene.add(Scene::kInputs, GEMM8_INT64, 6, 2);
    layer.topk_weights = scene.add(Scene::kInputs, GEMM8_FLOAT32, 6, 2);
    layer.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, 6, 288);
    GroupedArgs grouped;
    grouped.a = scene.add(Scene::kInputs, GEMM8_FLOAT8_E4M3, 16, 288);
    grouped.scale_a = scene.add_scales(Scene::kInputs, kPerGroup, 16, 288);
    add_packed(scene, weights, 1, 320, 288, grouped.w, grouped.scale_w);
    grouped.offsets = as_vector(scene.add(Scene::kInputs, GEMM8_INT32, 1, 1));
    grouped.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, 16, 320);
    layer.options = grouped.options = options;
    scene.upload();
    check_kernels<gemm8_expert_args>(*this, scene, layer, gemm8_moe, "moe");
    check_kernels<gemm8_grouped_args>(*this, scene, grouped, gemm8_grouped_mm, "grouped_mm");
  }
}

// An activating epilogue runs once on nothing before its wait, and so does a norm of many tokens.
TEST_P(Overlap, EveryMlpKernelWaits) {
  for (const int64_t tokens : {3, 72}) {
    for (const bool is_static : {false, true}) {
      Scene scene;
      ExpertArgs layer;
      layer.x = scene.add(Scene::kInputs, GEMM8_BFLOAT16, tokens, 384);
      layer.norm.weight = as_vector(scene.add(Scene::kInputs, GEMM8_BFLOAT16, 1, 384));
      layer.norm.epsilon = 1e-6;
      layer.w13 = scene.add(Scene::kConstants, GEMM8_FLOAT8_E4M3, 512, 384);
      layer.scale13 = scene.add_scales(Scene::kConstants, kPerRow, 512, 384);
      layer.bias13 = as_vector(scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, 512));
      layer.w2 = scene.add(Scene::kConstants, GEMM8_FLOAT8_E4M3, 384, 256);
      layer.scale2 = scene.add_scales(Scene::kConstants, kPerRow, 384, 256);
      if (is_static) layer.scale_hidden = scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, 1);
      layer.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, tokens, 384);
      layer.options = GEMM8_CONSTANT_WEIGHT | GEMM8_FAST_ACCUM;
      scene.upload();
      check_kernels<gemm8_expert_args>(*this, scene, layer, gemm8_mlp,
                                       std::to_string(tokens) + (is_static ? " tokens, static" : " tokens"));
    }
  }
}

TEST_P(Overlap, EveryExpertKernelWaits) {
  for (const int64_t tokens : {3, 140}) {
    Scene scene;
    ExpertArgs layer;
    const auto add_stack = [&](int64_t rows, int64_t cols, gemm8_tensor& w, gemm8_scales& scales) {
      w = as_stack(scene.add(Scene::kConstants, GEMM8_FLOAT8_E4M3, 16 * rows, cols), 16, rows, rows);
      scales = scene.add_scales(Scene::kConstants, kPerRow, 16 * rows, cols);
      scales.values = as_stack(scales.values, 16, rows, rows);
    };
    layer.x = scene.add(Scene::kInputs, GEMM8_BFLOAT16, tokens, 256);
    add_stack(256, 256, layer.w13, layer.scale13);
    add_stack(256, 128, layer.w2, layer.scale2);
    layer.topk_ids = scene.add(Scene::kInputs, GEMM8_INT64, tokens, 2);
    layer.topk_weights = scene.add(Scene::kInputs, GEMM8_FLOAT32, tokens, 2);
    layer.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, tokens, 256);
    layer.options = GEMM8_CONSTANT_WEIGHT | GEMM8_FAST_ACCUM;
    scene.upload();
    check_kernels<gemm8_expert_args>(*this, scene, layer, gemm8_moe, std::to_string(tokens) + " tokens");
  }
}

// The kernels differ with the numbers of tokens and experts. No promise covers a router's weight.
TEST_P(Overlap, RoutersWait) {
  for (const auto& [tokens, experts] : {std::pair{2, 16}, {140, 16}, {800, 264}}) {
    for (const bool normalizes : {false, true}) {
      Scene scene;
      ExpertArgs layer;
      layer.x = scene.add(Scene::kInputs, GEMM8_BFLOAT16, tokens, 64);
      add_packed(scene, Scene::kConstants, experts, 64, 64, layer.w13, layer.scale13);
      add_packed(scene, Scene::kConstants, experts, 64, 32, layer.w2, layer.scale2);
      layer.router.weight = scene.add(Scene::kInputs, GEMM8_BFLOAT16, experts, 64);
      layer.router.bias = as_vector(scene.add(Scene::kInputs, GEMM8_FLOAT32, 1, experts));
      layer.router.top_k = 2;
      if (normalizes) {
        layer.norm.weight = as_vector(scene.add(Scene::kInputs, GEMM8_BFLOAT16, 1, 64));
        layer.norm.residual = scene.add(Scene::kInputs, GEMM8_BFLOAT16, tokens, 64);
        layer.norm.sum = scene.add(Scene::kResults, GEMM8_BFLOAT16, tokens, 64);
        layer.norm.epsilon = 1e-6;
      }
      layer.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, tokens, 64);
      layer.options = GEMM8_CONSTANT_WEIGHT;
      scene.upload();
      check_kernels<gemm8_expert_args>(*this, scene, layer, gemm8_moe,
                                       std::to_string(tokens) + (normalizes ? " tokens, norm" : " tokens"));
    }
  }
}

TEST_P(Overlap, PackingMxfp4Waits) {
  Scene scene;
  PackArgs args;
  args.blocks = as_stack(scene.add(Scene::kInputs, GEMM8_UINT8, 128, 144), 2, 64, 64);
  args.exponents = as_stack(scene.add(Scene::kInputs, GEMM8_UINT8, 128, 9), 2, 64, 64);
  gemm8_scales scales{};
  add_packed(scene, Scene::kResults, 2, 64, 288, args.w, scales);
  args.scale = scales.values;
  scene.upload();
  check("pack_mxfp4", "2x64x288", [&] {
    return run_behind_late_writer(scene,
                                  [&](gemm8_queue queue) { return args.queue = queue, gemm8_pack_mxfp4(&args); });
  });
}

TEST_P(Overlap, LookupsWait) {
  for (const int64_t cols : {512, 77}) {
    Scene scene;
    gemm8_embedding_args embedding{sizeof embedding, scene.queue()};
    embedding.ids = as_vector(scene.add(Scene::kInputs, GEMM8_INT64, 1, 16));
    embedding.table = scene.add(Scene::kInputs, GEMM8_FLOAT8_E4M3, 16, cols);
    embedding.scales = scene.add_scales(Scene::kInputs, kPerGroup, 16, cols);
    embedding.out = scene.add(Scene::kResults, GEMM8_BFLOAT16, 16, cols);
    const gemm8_dequantize_args dequantize{sizeof dequantize, scene.queue(), embedding.table, embedding.scales,
                                           embedding.out};
    scene.upload();
    check("embedding", std::to_string(cols) + " columns",
          [&] { return run_behind_late_writer(scene, [&](gemm8_queue) { return gemm8_embedding(&embedding); }); });
    check("dequantize", std::to_string(cols) + " columns",
          [&] { return run_behind_late_writer(scene, [&](gemm8_queue) { return gemm8_dequantize(&dequantize); }); });
  }
}

}  // namespace
}  // namespace gemm8::test
