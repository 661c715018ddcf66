// One workspace, sized once, must serve every smaller M. cuda_selection_test.cpp checks the same on described cards.
#include "support/device_test.hpp"
#include "support/small_product.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(WorkspaceBound);

ProductArgs query(gemm8_device device, gemm8_type a_type, gemm8_type w_type, int64_t m, int64_t n, int64_t k) {
  ProductArgs args;
  args.a = tensor(nullptr, a_type, device, {m, k});
  args.w = tensor(nullptr, w_type, device, {n, k});
  if (a_type == w_type) args.scale_a = scales(nullptr, kRow, args.a);
  args.scale_w = scales(nullptr, kRow, args.w);
  args.out = tensor(nullptr, GEMM8_BFLOAT16, device, {m, n});
  return args;
}

TEST_P(WorkspaceBound, CoversEveryCandidateAtEverySmallerM) {
  const Plan plan;
  for (const auto& [a_type, w_type] : {std::pair{GEMM8_INT8, GEMM8_INT8}, {GEMM8_FLOAT16, GEMM8_FLOAT8_E4M3}}) {
    for (const int64_t k : {256, 4099, 70000}) {
      size_t most = 0;
      for (int64_t m = 1; m < 1500; m += 1 + m / 8) {
        ProductArgs args = query(device(), a_type, w_type, m, 512, k);
        args.plan = plan.get();
        for (const gemm8_candidate& candidate : candidates(args)) most = std::max(most, candidate.workspace_bytes);
        const size_t bound = workspace_bound(args);
        ASSERT_GE(bound, most) << "M = " << m << ", K = " << k;
        ASSERT_LE(bound, 2 * most + (on_gpu() ? 160 << 20 : 0)) << "M = " << m << ", K = " << k;
      }
    }
  }
}

TEST_P(WorkspaceBound, IsRefusedAsItsOperatorIs) {
  ProductArgs args = query(device(), GEMM8_INT8, GEMM8_INT8, 8, 16, 32);
  EXPECT_TRUE(refused(gemm8_product_workspace_bound(&args, nullptr), GEMM8_BAD_VALUE, "scaled_mm: bytes is null"));
  size_t bytes = 0;
  args.w.sizes[1] = 33;
  EXPECT_TRUE(refused(gemm8_product_workspace_bound(&args, &bytes), GEMM8_BAD_VALUE, "scaled_mm: a is [8, 32]"));
}

}  // namespace
}  // namespace gemm8::test
