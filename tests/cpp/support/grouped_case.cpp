#include "support/grouped_case.hpp"

#include <algorithm>
#include <sstream>

namespace gemm8::test {
namespace {

std::string describe(const GroupedCase& problem) {
  std::ostringstream text;
  text << "M=" << problem.m << " N=" << problem.n << " K=" << problem.k;
  if (problem.batch > 0) {
    text << " batch=" << problem.batch;
  } else {
    text << " groups=" << problem.ends.size() << " ends=";
    for (size_t group = 0; group < std::min<size_t>(problem.ends.size(), 12); ++group)
      text << problem.ends[group] << ",";
  }
  text << " " << name_of(problem.type) << "->" << name_of(problem.out) << " " << problem.cell_a.name << "x"
       << problem.cell_w.name;
  if (problem.bias != GEMM8_ABSENT) text << " bias=" << name_of(problem.bias);
  text << describe_options(problem.options) << describe("a", problem.layout_a) << describe("w", problem.layout_w)
       << describe("out", problem.layout_out) << describe("ends", problem.layout_ends)
       << (problem.whole ? " whole" : "") << " seed=" << problem.seed;
  return text.str();
}

double tolerance(const GroupedCase& problem) {
  if (problem.type == GEMM8_INT8 || problem.whole) return 0x1p-20;
  if (!DeviceTest::on_gpu()) return 0x1p-18;
  return (problem.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-7 : 0x1p-9;
}

// Rows of one matrix of a stack, as a dense product's operand. MXFP4's cells are finer than a product's, so it
// becomes its real values.
std::pair<Tensor, Grid> slice(const Weights& stack, int64_t index, int64_t first, int64_t rows) {
  const bool real = stack.is_mxfp4();
  Tensor codes(real ? GEMM8_FLOAT32 : stack.codes.type(), rows, stack.cols());
  codes.fill([&](int64_t row, int64_t col) {
    return stack.code(index, first + row, col) * (real ? stack.scale(index, first + row, col) : 1);
  });
  Grid grid(stack.cell.block_scaled() ? kPerGroup : kPerRow, rows, codes.cols());
  grid.values.fill([&](int64_t row, int64_t col) { return real ? 1 : stack.scale(index, first + row, col * 128); });
  return {std::move(codes), std::move(grid)};
}

}  // namespace

GroupedCase with_mxfp4(GroupedCase problem) {
  problem.type = kMxfp4, problem.cell_a = kPerGroup, problem.cell_w = kPerExponent;
  return problem;
}

GroupedRun::GroupedRun(DeviceTest& test, const GroupedCase& problem)
    : StackRun(test, describe(problem), problem.batch > 0 ? gemm8_batched_mm : gemm8_grouped_mm,
               Tensor(problem.out, std::max<int64_t>(problem.batch, 1) * problem.m, problem.n, problem.layout_out)),
      expected_(out_.rows(), out_.cols()) {
  const gemm8_device device = DeviceTest::device();
  const bool batched = problem.batch > 0;
  const int64_t groups = batched ? problem.batch : std::ssize(problem.ends);
  a_ = Weights(activations_for(problem.type), problem.cell_a, GEMM8_ABSENT, batched ? groups : 1, problem.m, problem.k,
               problem.whole, problem.layout_a, 2 * problem.seed);
  w_ = Weights(problem.type, problem.cell_w, problem.bias, groups, problem.n, problem.k, problem.whole,
               problem.layout_w, 2 * problem.seed + 1);
  a_.upload(device, batched, args.a, args.scale_a, args.bias);
  w_.upload(device, true, args.w, args.scale_w, args.bias);
  args.options = problem.options;
  args.out = out_.result_on(device);
  if (batched) {
    args.out = as_stack(args.out, groups, problem.m, problem.m);
    for (int64_t group = 0; group < groups; ++group) expect_group(problem, group, 0, problem.m);
    return;
  }

  ends_ = Tensor(GEMM8_INT32, 1, groups, problem.layout_ends);
  for (int64_t group = 0; group < groups; ++group) ends_.set_bits(0, group, problem.ends[group]);
  args.offsets = as_vector(ends_.input_on(device));
  const bool valid = std::ranges::is_sorted(problem.ends) &&
                     std::ranges::all_of(problem.ends, [&](int32_t end) { return end >= 0 && end <= problem.m; });
  if (!valid && !DeviceTest::on_gpu()) refusal_ = "offsets has ";
  // Rows past the last end keep their poison, which is a NaN.
  for (int64_t index = 0; index < problem.m * problem.n; ++index) {
    expected_.at(index / problem.n, index % problem.n) = {NAN, valid ? NAN : 0};
  }
  for (int64_t group = 0; group < groups && valid; ++group) {
    expect_group(problem, group, group > 0 ? problem.ends[group - 1] : 0, problem.ends[group]);
  }
}

void GroupedRun::expect_group(const GroupedCase& problem, int64_t group, int64_t first, int64_t end) {
  if (first == end) return;
  const int64_t entry = problem.batch > 0 ? group : 0;
  Operands operands;
  std::tie(operands.a, operands.scale_a) = slice(a_, entry, first, end - first);
  std::tie(operands.w, operands.scale_w) = slice(w_, group, 0, problem.n);
  if (problem.bias != GEMM8_ABSENT) {
    operands.bias = Tensor(problem.bias, 1, problem.n);
    operands.bias.fill([&](int64_t /*row*/, int64_t col) { return w_.bias_at(group, col); });
  }
  const Expected part = expected_product(operands, problem.out, tolerance(problem));
  for (int64_t row = first; row < end; ++row) {
    for (int64_t col = 0; col < problem.n; ++col)
      expected_.at(entry * problem.m + row, col) = part.at(row - first, col);
  }
}

}  // namespace gemm8::test
