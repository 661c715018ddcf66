#include "support/product_case.hpp"

#include <array>
#include <sstream>

#include "support/random.hpp"

namespace gemm8::test {
namespace {

enum Stream : uint64_t { kA, kW, kScaleA, kScaleW, kBias, kStreams };

Random random_at(const ProductCase& problem, Stream stream, int64_t row, int64_t col) {
  return Random(problem.seed * kStreams + stream, row, col);
}

double code_at(const ProductCase& problem, Stream stream, int64_t row, int64_t col) {
  Random random = random_at(problem, stream, row, col);
  if (problem.codes == Codes::kConstant) return problem.type == GEMM8_INT8 ? -128 : 1;
  if (problem.type == GEMM8_INT8) return static_cast<double>(random.between(-128, 127));
  if (problem.codes == Codes::kWhole) return static_cast<double>(random.between(-3, 3));
  if (problem.codes == Codes::kAny) return decode(problem.type, random.between(0, 126) + 128 * random.between(0, 1));
  if (problem.codes == Codes::kWithNan && random.one_in(8 * problem.k)) return NAN;
  return 32 * random.normal();
}

Grid make_scales(const ProductCase& problem, Stream stream, Cell cell, int64_t rows, Layout layout) {
  const int64_t first = stream == kScaleA && cell.rows == 1 ? problem.first_row : 0;
  Grid grid(cell, rows, problem.k, layout);
  grid.values.fill(
      [&](int64_t row, int64_t col) { return (0.25 + random_at(problem, stream, first + row, col).uniform()) / 32; });
  return grid;
}

Tensor lower_bounds(const Expected& expected, gemm8_type type, Layout layout = Layout::kDense) {
  Tensor tensor(type, expected.rows(), expected.cols(), layout);
  return tensor.fill([&](int64_t row, int64_t col) { return expected.at(row, col).low; });
}

double tolerance(const ProductCase& problem, bool on_gpu) {
  const bool whole = problem.x == GEMM8_ABSENT && (problem.codes == Codes::kWhole || problem.codes == Codes::kConstant);
  if (problem.type == GEMM8_INT8 || whole) return 0x1p-20;
  if (!on_gpu) return 0x1p-18;
  if (problem.codes == Codes::kAny) return 0x1p-5;
  return (problem.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-7 : 0x1p-9;
}

}  // namespace

std::string describe(const ProductCase& problem) {
  static constexpr std::array kCodeNames{"ordinary", "whole", "any", "with-nan", "constant"};
  std::ostringstream text;
  text << "M=" << problem.m << " N=" << problem.n << " K=" << problem.k << " " << name_of(problem.type) << "->"
       << name_of(problem.out) << " " << problem.cell_a.name << "x" << problem.cell_w.name;
  if (problem.bias != GEMM8_ABSENT) text << " bias=" << name_of(problem.bias);
  if (problem.x != GEMM8_ABSENT) text << " linear=" << name_of(problem.x) << (problem.static_scales ? ",static" : "");
  if (std::isfinite(problem.limits.amax)) text << " limited";
  if ((problem.options & GEMM8_FAST_ACCUM) != 0) text << " fast_accum";
  if ((problem.options & GEMM8_CONSTANT_WEIGHT) != 0) text << " constant_weight";
  if ((problem.options & GEMM8_BATCH_INVARIANT) != 0) text << " batch_invariant";
  for (const auto& [name, layout] : {std::pair{"a", problem.layout_a},
                                     {"w", problem.layout_w},
                                     {"out", problem.layout_out},
                                     {"scale_a", problem.layout_scale_a},
                                     {"scale_w", problem.layout_scale_w},
                                     {"bias", problem.layout_bias}}) {
    if (layout != Layout::kDense) text << " " << name << ":" << name_of(layout);
  }
  text << " codes=" << kCodeNames.at(static_cast<size_t>(problem.codes)) << " seed=" << problem.seed;
  return text.str();
}

ProductRun::ProductRun(DeviceTest& test, const ProductCase& problem)
    : test_(test), description_(describe(problem)), out_(problem.out, problem.m, problem.n, problem.layout_out) {
  const gemm8_device device = DeviceTest::device();
  auto& [a, w, scale_a, scale_w, bias] = operands_;
  w = Tensor(problem.type, problem.n, problem.k, problem.layout_w);
  w.fill([&](int64_t row, int64_t col) { return code_at(problem, kW, row, col); });
  scale_a = make_scales(problem, kScaleA, problem.cell_a, problem.m, problem.layout_scale_a);
  scale_w = make_scales(problem, kScaleW, problem.cell_w, problem.n, problem.layout_scale_w);
  if (problem.bias != GEMM8_ABSENT) {
    bias = Tensor(problem.bias, 1, problem.n, problem.layout_bias);
    bias.fill([&](int64_t row, int64_t col) { return random_at(problem, kBias, row, col).normal(); });
  }
  args_.size = sizeof args_;
  args_.options = problem.options;
  args_.w = w.input_on(device);
  args_.scale_w = scale_w.described(scale_w.values.input_on(device));
  args_.bias = as_vector(bias.input_on(device));
  args_.out = out_.result_on(device);

  if (problem.x == GEMM8_ABSENT) {
    a = Tensor(problem.type, problem.m, problem.k, problem.layout_a);
    a.fill([&](int64_t row, int64_t col) { return code_at(problem, kA, problem.first_row + row, col); });
    use_codes();
  } else {
    x_ = Tensor(problem.x, problem.m, problem.k, problem.layout_a);
    x_.fill([&](int64_t row, int64_t col) {
      const int64_t token = problem.first_row + row;
      return random_at(problem, kA, token, col).normal() *
             (0.5 + random_at(problem, kScaleA, token, col / 128).uniform());
    });
    const Expected values(x_);
    args_.a = x_.input_on(device);
    args_.scale_a = scale_a.described(problem.static_scales ? scale_a.values.input_on(device) : gemm8_tensor{});
    if (!problem.static_scales) {
      scale_a.values = lower_bounds(expected_scales(values, scale_a, problem.type, problem.limits), GEMM8_FLOAT32);
      if (std::isfinite(problem.limits.amax)) args_.limits = {problem.limits.amax, problem.limits.min_scale};
    }
    a = lower_bounds(expected_codes(values, scale_a, problem.type), problem.type);
    find_kernels();
  }
  expected_ = expected_product(operands_, problem.out, tolerance(problem, DeviceTest::on_gpu()));
}

void ProductRun::use_codes() {
  args_.a = operands_.a.input_on(DeviceTest::device());
  args_.scale_a = operands_.scale_a.described(operands_.scale_a.values.input_on(DeviceTest::device()));
  args_.limits = {};
  find_kernels();
}

void ProductRun::find_kernels() {
  kernels_.clear();
  const gemm8_candidate_visitor visit = [](const gemm8_candidate* candidate, void* names) {
    if (candidate->declined == nullptr) static_cast<std::vector<std::string>*>(names)->emplace_back(candidate->name);
  };
  test_.check("candidates", description_, [&] {
    const std::string refused = refusal(gemm8_product_candidates(&args_, visit, &kernels_));
    return refused.empty() && kernels_.empty() && out_.rows() * out_.cols() > 0 ? "  no kernel accepts\n" : refused;
  });
  std::erase_if(kernels_, [](const std::string& name) { return !is_selected(name); });
}

std::string ProductRun::run(const std::string& kernel) {
  gemm8_product_args args = args_;
  args.kernel = kernel.empty() ? nullptr : kernel.c_str();
  size_t bytes = 0;
  if (const gemm8_status status = gemm8_product_workspace(&args, &bytes); status != GEMM8_OK) return refusal(status);
  const Workspace workspace(DeviceTest::device(), bytes);
  args.queue = workspace.queue();
  out_.poison();

  const gemm8_status status = args.a.type == args.w.type ? gemm8_scaled_mm(&args) : gemm8_linear(&args);
  if (status != GEMM8_OK) return refusal(status);
  out_.download();
  if (!workspace.guards_are_intact()) return "  bytes outside the workspace were written\n";
  if (out_.image() == passed_) return {};
  std::string wrong = expected_.mismatches(out_);
  if (wrong.empty()) passed_ = out_.image();
  return wrong;
}

void ProductRun::check(const std::string& kernel) {
  test_.check(kernel.empty() ? "default" : kernel, description_, [&] { return run(kernel); });
}

void ProductRun::check_all() {
  for (const std::string& kernel : kernels_) check(kernel);
  if (is_selected("default")) check({});
}

}  // namespace gemm8::test
