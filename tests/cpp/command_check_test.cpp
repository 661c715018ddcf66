// The command's own check must fail a wrong result, or its SUCCESS says nothing.
#include <gtest/gtest.h>

#include "../../cli/problem.hpp"
#include "../../cli/reference.hpp"

namespace gemm8::cli {
namespace {

class CommandCheck : public ::testing::TestWithParam<Problem> {};

TEST_P(CommandCheck, PassesTheLibraryAndFailsOneFlippedBit) {
  ProductArgs args = GetParam().args(cpu());
  Operands host(args);
  EXPECT_EQ(verify(host, args).mismatches, 5 * 33);  // nothing is written yet

  std::vector<std::byte> workspace(workspace_bytes(args));
  args.queue = {nullptr, workspace.data(), workspace.size()};
  args.a.data = host.a.bytes().data();
  args.w.data = host.w.bytes().data();
  args.scale_a.values.data = host.scale_a.bytes().data();
  args.scale_w.values.data = host.scale_w.bytes().data();
  args.bias.data = host.bias.bytes().data();
  args.out.data = host.out.bytes().data();
  scaled_mm(args);
  const Verdict right = verify(host, args);
  EXPECT_EQ(right.mismatches, 0) << right.first_mismatch;
  EXPECT_EQ(right.compared, 5 * 33);

  // The first output's last place where equality is demanded, else a bit of its exponent.
  host.out.bytes()[right.exact ? 0 : 1] ^= std::byte{1};
  const Verdict wrong = verify(host, args);
  EXPECT_EQ(wrong.mismatches, 1);
  EXPECT_TRUE(wrong.first_mismatch.starts_with("out[0, 0] is ")) << wrong.first_mismatch;
}

INSTANTIATE_TEST_SUITE_P(, CommandCheck,
                         ::testing::Values(Problem{5, 33, 300, "int8", "fp32", "token-channel", true},
                                           Problem{5, 33, 300, "int8", "fp16", "tensor", true},
                                           Problem{5, 33, 300, "int8", "bf16", "block", true},
                                           Problem{5, 33, 300, "fp8", "bf16", "channel", true}),
                         [](const auto& test) { return test.param.input + "_" + test.param.output; });

TEST(CommandLayerCheck, PassesTheLibraryAndFailsOtherRouting) {
  ExpertArgs args = Problem{.m = 5, .n = 48, .k = 64, .experts = 6, .top_k = 2}.layer_args(cpu());
  LayerOperands host(args);
  host.route(0);
  std::vector<std::byte> workspace(workspace_bytes(args));
  args.queue = {nullptr, workspace.data(), workspace.size()};
  for (const auto& [tensor, array] : {std::pair{&args.x, &host.x},
                                      {&args.w13, &host.w13},
                                      {&args.scale13.values, &host.scale13},
                                      {&args.w2, &host.w2},
                                      {&args.scale2.values, &host.scale2},
                                      {&args.topk_ids, &host.topk_ids},
                                      {&args.topk_weights, &host.topk_weights},
                                      {&args.out, &host.out}}) {
    tensor->data = array->bytes().data();
  }
  moe(args);
  EXPECT_EQ(verify(host, args).mismatches, 0);
  host.route(1);
  EXPECT_GE(verify(host, args).mismatches, 3);
}

}  // namespace
}  // namespace gemm8::cli
