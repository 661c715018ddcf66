// The tests that walk the kernel table check cuBLASLt's results. Here it is first asked for inside a graph capture,
// which any allocation or wait would end.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "support/device_test.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

// These are all the reasons to skip: whatever else stops the call is a failure.
std::string why_not(const std::string& kernel, gemm8_type type) {
  if (const std::string reason = why_unusable(cuda()); !reason.empty()) return reason;
  if (info().find('"' + kernel + '"') == std::string::npos) return "built without cuBLASLt's header";
  const std::string library = "libcublasLt.so." + std::to_string(CUDART_VERSION / 1000);
  if (dlopen(library.c_str(), RTLD_LAZY) == nullptr) return library + " is not installed";
  cudaDeviceProp card{};
  cudaGetDeviceProperties(&card, 0);
  if (type == GEMM8_FLOAT8_E4M3 && 10 * card.major + card.minor < 89) return "the card has no FP8";
  return kernel == "cublaslt.epilogue" && gpu_tier() == "tuned" ? "it needs GEMM8_TIER=library on this card" : "";
}

void check_under_capture(const char* kernel, gemm8_type type) {
  if (const std::string reason = why_not(kernel, type); !reason.empty()) GTEST_SKIP() << reason;
  SmallProduct product(cuda(), 64, 256, 512, type);
  Tensor bias = filled(GEMM8_BFLOAT16, 1, 256, 1);
  Tensor out(GEMM8_BFLOAT16, 64, 256);
  ProductArgs& args = product.args;
  for (gemm8_scales* scale : {&args.scale_a, &args.scale_w}) {
    scale->values.sizes[0] = 1;
    scale->cell_rows = GEMM8_WHOLE;
  }
  args.bias = as_vector(bias.input_on(cuda()));
  args.out = out.result_on(cuda());
  args.kernel = kernel;
  const size_t bytes = workspace_bound(args);
  const auto workspace = allocate(cuda(), bytes);

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  args.queue = {stream, workspace.get(), bytes};
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  const gemm8_status status = gemm8_scaled_mm(&args);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess) << refusal(status);
  ASSERT_EQ(refusal(status), "");

  cudaGraphExec_t replay = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&replay, graph), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(replay, stream), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  out.download();
  EXPECT_TRUE(out.image() == filled(GEMM8_BFLOAT16, 64, 256, 385).image());
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

TEST(CublasLt, PlainInt8ProductUnderCapture) { check_under_capture("cublaslt.epilogue", GEMM8_INT8); }
TEST(CublasLt, PlainFp8ProductUnderCapture) { check_under_capture("cublaslt.epilogue", GEMM8_FLOAT8_E4M3); }
TEST(CublasLt, ScaledProductUnderCapture) { check_under_capture("cublaslt", GEMM8_FLOAT8_E4M3); }

}  // namespace
}  // namespace gemm8::test
