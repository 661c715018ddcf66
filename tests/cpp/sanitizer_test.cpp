// A few small launches of each kernel, for tools that slow a GPU a thousandfold:
//   compute-sanitizer --tool racecheck gemm8_tests --gtest_filter='Sanitizer.*/cuda'
#include <set>

#include "support/elementwise_case.hpp"
#include "support/expert_case.hpp"
#include "support/grouped_case.hpp"
#include "support/linear_case.hpp"
#include "support/product_case.hpp"

namespace gemm8::test {
namespace {

// Rows that differ only in how many ways they split K are one compiled kernel.
std::string compiled_kernel(std::string row) {
  const size_t split = row.find("split");
  if (split == std::string::npos) return row;
  const size_t ways = split + 5;
  const size_t digits = std::min(row.find_first_not_of("0123456789", ways), row.size()) - ways;
  return row.substr(ways, digits) == "1" ? row : row.erase(ways, digits);
}

GEMM8_ON_EACH_DEVICE(Sanitizer);

// Each runs on the first problem that it accepts. The default runs on more, for what is launched ahead of a kernel.
TEST_P(Sanitizer, Products) {
  const ExactAllocations exact;
  std::set<std::string> seen;
  for (const int64_t m : {5, 13, 29, 61, 130}) {
    for (const gemm8_type type : kCodeTypes) {
      const ProductCase plain{.m = m, .n = 136, .k = 1296, .type = type, .bias = GEMM8_BFLOAT16};
      std::vector<ProductCase> problems(5, plain);
      problems[1].options = GEMM8_FAST_ACCUM | GEMM8_CONSTANT_WEIGHT;
      problems[2].cell_a = kPerGroup, problems[2].cell_w = kPerBlock;
      problems[3].n = 67, problems[3].k = 141, problems[3].x = m == 5 ? GEMM8_FLOAT16 : GEMM8_ABSENT;
      problems[4] = problems[2], problems[4].n = 139, problems[4].k = 269;
      for (const ProductCase& problem : problems) {
        ProductRun run(*this, problem);
        for (const std::string& kernel : run.kernels()) {
          if (seen.insert(compiled_kernel(kernel)).second) run.check(kernel);
        }
        if (is_selected("default") && (m == 5 || m == 130)) run.check({});
      }
    }
  }
}

// Hopper quantizes these in the GEMM's own launch.
TEST_P(Sanitizer, SmallLinearLayers) {
  const ExactAllocations exact;
  std::set<std::string> seen;
  for (const auto& [m, n] : {std::pair{1, 136}, {7, 136}, {29, 8400}}) {
    for (const NormCase& norm : {NormCase{}, {Start::kResidual}, {Start::kInPlace, 1}}) {
      for (const LinearCase& layer : in_each_linear_scheme({.m = m, .n = n, .k = 272, .norm = norm})) {
        LinearRun run(*this, layer);
        const std::string scheme = describe(norm) + layer.cell_x.name;
        for (const std::string& kernel : run.kernels()) {
          if (is_one_launch(kernel) && seen.insert(compiled_kernel(kernel) + scheme).second) run.check(kernel, false);
        }
        if (is_selected("default") && m == 7) run.check({}, false);
      }
    }
  }
}

// Only from its second tile on does a Hopper block pass results and staging space between its warps.
TEST_P(Sanitizer, BlocksOfSeveralTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has blocks";
  const ExactAllocations exact;
  for (const auto& [n, k] : {std::pair{8520, 144}, {8521, 141}}) {
    ProductRun run(*this, {.m = 260, .n = n, .k = k, .bias = GEMM8_BFLOAT16, .options = GEMM8_FAST_ACCUM});
    for (const std::string& kernel : run.kernels()) {
      if (kernel.find("128x96") != std::string::npos && kernel.find("split") == std::string::npos) run.check(kernel);
    }
    if (is_selected("default")) run.check({});
  }
}

// Each kernel runs once for each scheme, on the first problem that it accepts.
template <class Run>
void check_unseen(Run&& run, const std::string& scheme, std::set<std::string>& seen) {
  for (const std::string& kernel : run.kernels()) {
    if (seen.insert(compiled_kernel(kernel) + scheme).second) run.check(kernel, false);
  }
  if (is_selected("default")) run.check({}, false);
}

TEST_P(Sanitizer, ExpertLayers) {
  const ExactAllocations exact;
  std::set<std::string> seen;
  const ExpertCase few{.tokens = 5,
                       .experts = 3,
                       .top_k = 2,
                       .hidden = 384,
                       .inner = 256,
                       .options = GEMM8_CONSTANT_WEIGHT,
                       .ids = Ids::kGarbage};
  const ExpertCase many{.tokens = 150,
                        .experts = 2,
                        .top_k = 2,
                        .hidden = 272,
                        .inner = 144,
                        .options = GEMM8_FAST_ACCUM,
                        .ids = Ids::kSkewed};
  const ExpertCase odd{
      .tokens = 9, .top_k = 0, .hidden = 141, .inner = 67, .bias13 = GEMM8_BFLOAT16, .bias2 = GEMM8_FLOAT32};
  const ExpertCase mlp{.tokens = 150, .top_k = 0, .hidden = 272, .inner = 256, .options = GEMM8_FAST_ACCUM};
  for (const ExpertCase& plain : {few, many, odd, mlp}) {
    for (const ExpertCase& layer : in_each_scheme(plain)) {
      if (layer.cell13.rows == GEMM8_WHOLE) continue;
      check_unseen(ExpertRun(*this, layer), std::string(name_of(layer.type)) + layer.cell13.name, seen);
    }
  }
}

TEST_P(Sanitizer, FusedLayers) {
  const ExactAllocations exact;
  const RouterCase grouped{.logits = Logits::kFromWeight,
                           .type = GEMM8_BFLOAT16,
                           .bias = GEMM8_FLOAT32,
                           .correction_bias = GEMM8_FLOAT32,
                           .sigmoid = true,
                           .groups = 3,
                           .top_groups = 2,
                           .shared_experts = 1,
                           .padding = true};
  const Formula interleaved{.gating = GEMM8_GATE_INTERLEAVED, .limit = 1, .beta = 1};
  const Formula ungated{.function = GEMM8_RELU2, .gating = GEMM8_UNGATED};
  for (const int64_t top_k : {0, 2}) {
    std::set<std::string> seen;
    for (const int64_t tokens : {3, 20, 150}) {
      std::vector<ExpertCase> layers(3, {.tokens = tokens, .experts = 7, .top_k = top_k, .hidden = 272, .inner = 144});
      layers[0].norm = {Start::kResidual}, layers[0].router = grouped;
      layers[1].formula = interleaved, layers[1].router = {Logits::kWithNan}, layers[1].type = GEMM8_INT8;
      layers[1].scale_hidden = top_k == 0;
      layers[2].formula = ungated, layers[2].norm = {Start::kInPlace, 1}, layers[2].router = {Logits::kFromWeight};
      layers[2] = in_each_scheme(layers[2])[0];
      for (size_t index = 0; index < layers.size(); ++index) {
        check_unseen(ExpertRun(*this, layers[index]), std::to_string(index), seen);
      }
    }
  }
}

TEST_P(Sanitizer, RoutersOfManyTokens) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has kernels for them";
  const ExactAllocations exact;
  for (const auto& [tokens, hidden, experts, start] : {std::tuple{2100, 72, 19, Start::kResidual},
                                                       {67, 2056, 19, Start::kResidual},
                                                       {1300, 72, 19, Start::kPlain},
                                                       {700, 584, 301, Start::kPlain}}) {
    ExpertRun(*this, {.tokens = tokens,
                      .experts = 19,
                      .top_k = 8,
                      .hidden = hidden,
                      .inner = 16,
                      .norm = {start},
                      .router = {.logits = Logits::kFromWeight, .experts = experts, .type = GEMM8_BFLOAT16}})
        .check({});
  }
}

TEST_P(Sanitizer, GroupedProducts) {
  const ExactAllocations exact;
  std::set<std::string> seen;
  for (GroupedCase problem :
       std::vector<GroupedCase>{{.m = 200, .n = 136, .k = 272, .ends = {0, 3, 150, 200}, .bias = GEMM8_BFLOAT16},
                                {.m = 20, .n = 128, .k = 256, .ends = {15, -3, 1000, 7}, .options = GEMM8_FAST_ACCUM},
                                {.m = 13, .n = 136, .k = 144, .batch = 2},
                                {.m = 13, .n = 67, .k = 141, .ends = {4, 13}}}) {
    check_unseen(GroupedRun(*this, problem), "fp8", seen);
    problem.cell_a = kPerGroup, problem.cell_w = kPerBlock;
    check_unseen(GroupedRun(*this, problem), "block", seen);
    problem.type = GEMM8_INT8, problem.cell_a = problem.cell_w = kPerRow;
    check_unseen(GroupedRun(*this, problem), "int8", seen);
  }
}

// Their weights are packed on the device too.
TEST_P(Sanitizer, Mxfp4Layers) {
  const ExactAllocations exact;
  const ExpertCase few{.tokens = 3,
                       .experts = 3,
                       .top_k = 2,
                       .hidden = 288,
                       .inner = 160,
                       .options = GEMM8_CONSTANT_WEIGHT,
                       .ids = Ids::kGarbage};
  std::vector<ExpertCase> layers(4, with_mxfp4(few));
  layers[1].tokens = 150, layers[1].experts = 2, layers[1].ids = Ids::kSkewed;
  layers[2].formula.gating = GEMM8_GATE_INTERLEAVED, layers[2].bias13 = layers[2].bias2 = GEMM8_BFLOAT16;
  layers[2].norm = {Start::kResidual}, layers[2].router = {Logits::kFromWeight};
  layers[3].formula.gating = GEMM8_UNGATED, layers[3].hidden = layers[3].inner = 32, layers[3].input = Input::kCodes;
  for (const ExpertCase& layer : layers) {
    std::set<std::string> seen;
    check_unseen(ExpertRun(*this, layer), "", seen);
  }
}

TEST_P(Sanitizer, Mxfp4GroupedProducts) {
  const ExactAllocations exact;
  for (const GroupedCase& problem :
       std::vector<GroupedCase>{{.m = 200, .n = 300, .k = 288, .ends = {0, 3, 150, 200}, .bias = GEMM8_BFLOAT16},
                                {.m = 20, .n = 4, .k = 32, .ends = {15, -3, 1000, 7}},
                                {.m = 13, .n = 67, .k = 160, .ends = {4, 13}}}) {
    std::set<std::string> seen;
    check_unseen(GroupedRun(*this, with_mxfp4(problem)), "", seen);
  }
}

TEST_P(Sanitizer, Mxfp4BlocksOfSeveralTiles) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has blocks";
  const ExactAllocations exact;
  std::set<std::string> seen;
  check_unseen(ExpertRun(*this, with_mxfp4({.tokens = 300, .experts = 400, .top_k = 2, .hidden = 32, .inner = 32})), "",
               seen);
}

TEST_P(Sanitizer, Quantizers) {
  const ExactAllocations exact;
  for (const int64_t cols : {131, 4104, 40008}) {
    for (const Cell cell : kCells) {
      QuantizeCase problem{.rows = cols < 200 ? 130 : 2, .cols = cols, .cell = cell};
      check_quantize(*this, problem);
      problem.rows = 2, problem.codes = GEMM8_INT8, problem.static_scales = cell.rows != 1;
      for (const int32_t producer : {GEMM8_PRODUCER_SILU_MUL, GEMM8_PRODUCER_RMS_NORM}) {
        problem.producer = producer, problem.residual = producer == GEMM8_PRODUCER_RMS_NORM;
        check_quantize(*this, problem);
      }
    }
  }
}

TEST_P(Sanitizer, Lookups) {
  const ExactAllocations exact;
  for (const int64_t cols : {131, 1040}) {
    check_lookup(*this, {.rows = 9, .cols = cols, .cell = kPerGroup});
    for (const gemm8_type table : {GEMM8_INT8, GEMM8_BFLOAT16, GEMM8_FLOAT32}) {
      check_lookup(*this, {.rows = 9, .cols = cols, .table = table, .ids = GEMM8_INT64, .tokens = 20});
    }
  }
}

}  // namespace
}  // namespace gemm8::test
