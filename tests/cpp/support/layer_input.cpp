#include "support/layer_input.hpp"

#include <array>

#include "support/stacks.hpp"

namespace gemm8::test {
namespace {

constexpr double kEpsilon = 0.05;  // so that a lost one shows

}  // namespace

std::string describe(const NormCase& norm) {
  static constexpr std::array kNames{"", " norm", " residual", " in-place"};
  return kNames.at(static_cast<size_t>(norm.start)) + std::string(norm.offset != 0 ? " offset" : "") +
         describe("norm", norm.layout);
}

Expected NormOperands::make(const NormCase& norm, const Tensor& x, uint64_t seed, int64_t first_token,
                            gemm8_norm& args) {
  start_ = norm.start;
  if (start_ == Start::kPlain) return Expected(x);
  const gemm8_device device = DeviceTest::device();
  weight_ = Tensor(x.type(), 1, x.cols(), norm.layout);
  weight_.fill([&](int64_t /*row*/, int64_t col) { return 1 - norm.offset + Random(~seed, 0, col).normal() / 3; });
  args = {as_vector(weight_.input_on(device)), {}, {}, kEpsilon, norm.offset};
  if (start_ == Start::kNorm) return expected_rms_norm(x, weight_, kEpsilon, norm.offset);

  // Rows differ in size, so that another token's norm shows.
  residual_ = Tensor(x.type(), x.rows(), x.cols(), norm.layout);
  residual_.fill([&](int64_t row, int64_t col) {
    const int64_t token = 1 + first_token + row;
    return Random(~seed, token, 1 + col).normal() * std::exp2(6 * Random(~seed, token).uniform() - 2);
  });
  h_ = Tensor(x.type(), x.rows(), x.cols());
  h_.fill([&](int64_t row, int64_t col) { return static_cast<float>(x.at(row, col) + residual_.at(row, col)); });
  if (start_ == Start::kInPlace) {
    args.sum = args.residual = residual_.result_on(device);
  } else {
    sum_ = Tensor(x.type(), x.rows(), x.cols(), norm.layout);
    args.residual = residual_.input_on(device);
    args.sum = sum_.result_on(device);
  }
  return expected_rms_norm(h_, weight_, kEpsilon, norm.offset);
}

void NormOperands::unfuse(gemm8_tensor& x, gemm8_scales& scales, gemm8_norm& norm, gemm8_type type, Cell cell) {
  const gemm8_device device = DeviceTest::device();
  codes_ = Tensor(type, x.sizes[0], x.sizes[1], Layout::kPadded);
  scales_ = Grid(cell, x.sizes[0], x.sizes[1], Layout::kTransposed);
  Tensor residual = residual_;
  QuantizeArgs args;
  args.x = x;
  x = args.codes = codes_.result_on(device);
  args.static_scales = scales.values.type != GEMM8_ABSENT ? 1 : 0;
  if (args.static_scales == 0) scales = scales_.described(scales_.values.result_on(device));
  args.scales = scales;
  if (start_ != Start::kPlain) {
    args.producer = GEMM8_PRODUCER_RMS_NORM;
    args.norm_weight = norm.weight;
    args.residual = residual.result_on(device);
    args.epsilon = norm.epsilon;
    args.norm_offset = norm.offset;
  }
  const Workspace workspace(device, workspace_bytes(args));
  args.queue = workspace.queue();
  quantize(args);
  codes_.download();  // which waits, before the residual's memory is given back
  norm = {};
}

void NormOperands::reset() {
  if (start_ == Start::kResidual) sum_.poison();
  if (start_ == Start::kInPlace) residual_.restore();
}

std::string NormOperands::mismatches() const {
  if (start_ < Start::kResidual) return {};
  Tensor residual = residual_;
  residual.download();
  if (start_ == Start::kResidual && residual.image() != residual_.image()) return "  the residual was written\n";
  Tensor sum = start_ == Start::kInPlace ? residual : sum_;
  if (start_ == Start::kResidual) sum.download();
  if (sum.image() == passed_) return {};
  if (const std::string wrong = Expected(h_).mismatches(sum); !wrong.empty()) return "  in the sum:\n" + wrong;
  passed_ = sum.image();
  return {};
}

LooseCodes::LooseCodes(const Expected& values, Grid& grid, bool dynamic, gemm8_type type, Layout layout)
    : codes(type, values.rows(), values.cols(), layout), radii(values.rows() * values.cols()) {
  Grid highest = grid;
  if (dynamic) {
    const Expected scales = expected_scales(values, grid, type, {});
    grid.values = highest.values = Tensor(GEMM8_FLOAT32, scales.rows(), scales.cols());
    grid.values.fill([&](int64_t row, int64_t col) { return scales.at(row, col).low; });
    highest.values.fill([&](int64_t row, int64_t col) { return scales.at(row, col).high; });
  }
  const Expected by_lowest = expected_codes(values, grid, type);
  const Expected by_highest = expected_codes(values, highest, type);
  codes.fill([&](int64_t row, int64_t col) {
    const float code = by_lowest.at(row, col).low;
    float radius = 0;
    for (const auto& [bounds, scale] : {std::pair{by_lowest.at(row, col), grid.over(row, col)},
                                        std::pair{by_highest.at(row, col), highest.over(row, col)}}) {
      for (const float other : {bounds.low, bounds.high}) {
        const float distance =
            std::fabs(other - code) * scale + std::fabs(code) * (highest.over(row, col) - grid.over(row, col));
        radius = std::fmax(radius, distance);
      }
    }
    radii[row * values.cols() + col] = radius;
    return code;
  });
}

}  // namespace gemm8::test
