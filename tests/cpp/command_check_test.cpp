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

void expect_only_its_own_routing_to_pass(const Problem& problem) {
  ExpertArgs args = problem.layer_args(cpu());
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

TEST(CommandLayerCheck, PassesTheLibraryAndFailsOtherRouting) {
  expect_only_its_own_routing_to_pass({.m = 5, .n = 48, .k = 64, .experts = 6, .top_k = 2});
  expect_only_its_own_routing_to_pass({.m = 5, .n = 96, .k = 64, .input = "mxfp4", .experts = 6, .top_k = 2});
}

TEST(CommandMxfp4Check, PassesTheLibraryAndFailsOneOtherExponent) {
  GroupedArgs args = Problem{.m = 6, .n = 33, .k = 96, .input = "mxfp4", .groups = 2}.grouped_args(cpu());
  Operands host(args);
  std::vector<std::byte> workspace(workspace_bytes(args));
  args.queue = {nullptr, workspace.data(), workspace.size()};
  for (const auto& [tensor, array] : {std::pair{&args.a, &host.a},
                                      {&args.w, &host.w},
                                      {&args.scale_a.values, &host.scale_a},
                                      {&args.scale_w.values, &host.scale_w},
                                      {&args.offsets, &host.offsets},
                                      {&args.out, &host.out}}) {
    tensor->data = array->bytes().data();
  }
  grouped_mm(args);
  EXPECT_EQ(verify(host, args).mismatches, 0);
  host.unpacked.exponents.bytes().back() = std::byte{127};
  const Verdict wrong = verify(host, args);
  EXPECT_EQ(wrong.mismatches, 3);
  EXPECT_TRUE(wrong.first_mismatch.starts_with("out[3, 32] is ")) << wrong.first_mismatch;
}

}  // namespace
}  // namespace gemm8::cli
