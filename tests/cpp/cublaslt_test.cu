// The tests that walk the kernel table check cuBLASLt's results. Here it is first asked for inside a graph capture, as
// happens when a server loads a plan that names it.
#include <cuda_runtime.h>

#include "support/device_test.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

TEST(CublasLt, SetsItselfUpDuringACapture) {
  if (const std::string reason = why_unusable(cuda()); !reason.empty()) GTEST_SKIP() << reason;
  SmallProduct product(cuda(), 64, 256, 512, GEMM8_FLOAT8_E4M3);
  Tensor bias = filled(GEMM8_BFLOAT16, 1, 256, 1);
  Tensor out(GEMM8_BFLOAT16, 64, 256);
  product.args.bias = as_vector(bias.input_on(cuda()));
  product.args.out = out.result_on(cuda());
  product.args.kernel = "cublaslt";

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  product.args.queue.stream = stream;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  const gemm8_status status = gemm8_scaled_mm(&product.args);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess) << refusal(status);
  if (status == GEMM8_BAD_VALUE) GTEST_SKIP() << refusal(status);  // the library, or the card, cannot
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

}  // namespace
}  // namespace gemm8::test
