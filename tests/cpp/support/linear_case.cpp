#include "support/linear_case.hpp"

#include <algorithm>
#include <sstream>

namespace gemm8::test {
namespace {

std::string describe(const LinearCase& layer) {
  std::ostringstream text;
  text << "M=" << layer.m << " N=" << layer.n << " K=" << layer.k << " " << name_of(layer.x) << "->"
       << name_of(layer.type) << "->" << name_of(layer.out) << " " << layer.cell_x.name << "x" << layer.cell_w.name
       << (layer.static_scales ? " static" : "") << describe(layer.norm) << (layer.bias != GEMM8_ABSENT ? " bias" : "")
       << describe_options(layer.options) << describe("x", layer.layout) << " seed=" << layer.seed;
  return text.str();
}

double tolerance(const LinearCase& layer) {
  if (layer.type == GEMM8_INT8) return 0x1p-20;
  if (!DeviceTest::on_gpu()) return 0x1p-18;
  return (layer.options & GEMM8_FAST_ACCUM) != 0 ? 0x1p-7 : 0x1p-9;
}

// Moves the bounds of a float32 result apart by what the loose codes may add, and rounds them to `out`.
void widen(Expected& expected, const Operands& operands, const std::vector<float>& radii, gemm8_type out) {
  const int64_t depth = operands.w.cols();
#pragma omp parallel for
  for (int64_t row = 0; row < expected.rows(); ++row) {
    std::vector<double> slack(expected.cols());
    for (int64_t k = 0; k < depth; ++k) {
      const double radius = radii[row * depth + k];
      for (int64_t col = 0; radius > 0 && col < expected.cols(); ++col) {
        slack[col] += radius * std::fabs(operands.w.at(col, k)) * operands.scale_w.over(col, k);
      }
    }
    for (int64_t col = 0; col < expected.cols(); ++col) {
      auto& [low, high] = expected.at(row, col);
      const double reach = slack[col] > 0 ? 1.01 * slack[col] + 0x1p-20 * (1 + std::fabs(low)) : 0;
      if (reach > 0) low -= static_cast<float>(reach), high += static_cast<float>(reach);
      low = static_cast<float>(round_to(out, low)), high = static_cast<float>(round_to(out, high));
    }
  }
}

}  // namespace

std::vector<LinearCase> in_each_linear_scheme(const LinearCase& layer) {
  std::vector<LinearCase> layers(5, layer);
  layers[1].cell_x = kPerGroup, layers[1].cell_w = kPerBlock;
  layers[2].cell_x = layers[2].cell_w = layers[4].cell_x = kPerTensor;
  layers[2].static_scales = layers[4].static_scales = true;
  layers[3].type = layers[4].type = GEMM8_INT8;
  return layers;
}

LinearRun::LinearRun(DeviceTest& test, const LinearCase& layer)
    : StackRun(test, describe(layer), gemm8_linear, Tensor(layer.out, layer.m, layer.n, layer.layout)),
      layer_(layer),
      x_(layer.x, layer.m, layer.k, layer.layout),
      w_(layer.type, layer.cell_w, layer.bias, 1, layer.n, layer.k, false, {}, layer.seed),
      expected_(0, 0) {
  const gemm8_device device = DeviceTest::device();
  x_.fill([&](int64_t row, int64_t col) {
    return Random(layer.seed, 1 + row, col).normal() * (0.5 + Random(~layer.seed, row, ~(col / 128)).uniform());
  });
  args.a = x_.input_on(device);
  w_.upload(device, false, args.w, args.scale_w, args.bias);
  args.out = out_.result_on(device);
  args.options = layer.options;
  const Expected values = norm_.make(layer.norm, x_, layer.seed, 0, args.norm);

  // The largest values saturate under a static scale.
  auto& [a, w, scale_a, scale_w, bias] = operands_;
  scale_a = Grid(layer.cell_x, layer.m, layer.k);
  scale_a.values.fill([&](int64_t row, int64_t col) {
    return (2.5 + Random(layer.seed, ~row, col).uniform()) / (layer.type == GEMM8_INT8 ? 127 : 448);
  });
  args.scale_a = scale_a.described(layer.static_scales ? scale_a.values.input_on(device) : gemm8_tensor{});
  const LooseCodes loose(values, scale_a, !layer.static_scales, layer.type);
  a = loose.codes;
  w = Tensor(layer.type, layer.n, layer.k);
  w.fill([&](int64_t row, int64_t col) { return w_.codes.at(0, row, col); });
  scale_w = Grid(layer.cell_w, layer.n, layer.k);
  scale_w.values.fill([&](int64_t row, int64_t col) { return w_.scales.at(0, row, col); });
  if (layer.bias != GEMM8_ABSENT) {
    bias = Tensor(layer.bias, 1, layer.n);
    bias.fill([&](int64_t /*row*/, int64_t col) { return w_.bias_at(0, col); });
  }
  expected_ = expected_product(operands_, GEMM8_FLOAT32, tolerance(layer));
  widen(expected_, operands_, loose.radii, layer.out);
}

void LinearRun::check_all_and_unfused() {
  gemm8_product_args second = args;
  norm_.unfuse(second.a, second.scale_a, second.norm, layer_.type, layer_.cell_x);
  std::vector<std::string> gemms;
  for (const gemm8_candidate& candidate : candidates(second)) {
    if (candidate.declined == nullptr) gemms.emplace_back(candidate.name);
  }
  for (const std::string& kernel : kernels()) {
    check(kernel, is_one_launch(kernel));
    const bool has_twin = std::ranges::count(gemms, gemm_within(kernel)) > 0;
    const std::string gemm = has_twin ? gemm_within(kernel) : gemms.at(0);
    second.kernel = gemm.c_str();
    // A kernel that normalizes by itself may sum the squares in another order, and so tip a few codes or a scale.
    const bool same_codes = !is_one_launch(kernel) || layer_.norm.start == Start::kPlain;
    check_against(kernel, second, gemm8_scaled_mm, has_twin && same_codes ? 0 : 0.04);
  }
  if (is_selected("default")) check({}, false);
}

}  // namespace gemm8::test
