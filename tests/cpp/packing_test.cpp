// Packing MXFP4 weights: what values they keep, from any layout and on any device.
#include <algorithm>

#include "support/small_product.hpp"
#include "support/stacks.hpp"

namespace gemm8::test {
namespace {

GEMM8_ON_EACH_DEVICE(Mxfp4Packing);

constexpr int64_t kGroup = kPerExponent.cols;

// Two experts' random bytes, with the given exponents.
Weights checkpoint(int64_t rows, int64_t cols, const std::function<int64_t(int64_t row, int64_t group)>& exponent,
                   const WeightLayout& layout = {}) {
  Weights weights(kMxfp4, kPerExponent, GEMM8_ABSENT, 2, rows, cols, false, layout, 1);
  for (int64_t row = 0; row < 2 * rows; ++row) {
    for (int64_t group = 0; group < cols / kGroup; ++group) {
      weights.scales.set_bits(row / rows, row % rows, group, exponent(row, group));
    }
  }
  return weights;
}

// Each row has `span` + 1 successive exponents, if it is long enough.
auto spanning(int64_t span) {
  return [span](int64_t row, int64_t group) { return 100 + row % 50 - (row + group) % (span + 1); };
}

// Multiplies an identity matrix by each expert, which gives its weights as every kernel sees them.
class ReadBack : public StackRun<gemm8_grouped_args> {
 public:
  ReadBack(DeviceTest& test, Weights weights)
      : StackRun(test, "the identity by " + std::to_string(weights.rows()) + "x" + std::to_string(weights.cols()),
                 gemm8_grouped_mm, Tensor(GEMM8_FLOAT32, 2 * weights.cols(), weights.rows())),
        weights_(std::move(weights)),
        expected_(out_.rows(), out_.cols()) {
    const gemm8_device device = DeviceTest::device();
    const int64_t k = weights_.cols();
    identity_ = Tensor(GEMM8_FLOAT8_E4M3, 2 * k, k);
    identity_.fill([&](int64_t row, int64_t col) { return row % k == col ? 1 : 0; });
    ones_ = filled(GEMM8_FLOAT32, 2 * k, (k + 127) / 128, 1);
    ends_.fill([&](int64_t /*row*/, int64_t col) { return static_cast<double>((col + 1) * k); });
    args.a = identity_.input_on(device);
    args.scale_a = {ones_.input_on(device), kPerGroup.rows, kPerGroup.cols};
    args.offsets = as_vector(ends_.input_on(device));
    args.out = out_.result_on(device);
    weights_.upload(device, true, args.w, args.scale_w, args.bias);
    for (int64_t row = 0; row < 2 * weights_.rows(); ++row) expect_row(row / weights_.rows(), row % weights_.rows());
  }

 private:
  void expect_row(int64_t expert, int64_t row) {
    double largest = 0;  // of the scales of weights other than zero
    bool has_nan = false;
    for (int64_t col = 0; col < weights_.cols(); ++col) {
      has_nan = has_nan || std::isnan(weights_.scale(expert, row, col));
      if (weights_.code(expert, row, col) != 0) largest = std::max(largest, weights_.scale(expert, row, col));
    }
    for (int64_t col = 0; col < weights_.cols(); ++col) {
      const double scale = weights_.scale(expert, row, col);
      const double value = has_nan ? NAN : weights_.code(expert, row, col) * scale;
      const double error = scale >= 0x1p-11 * largest ? 0 : 0x1.FFp-13 * 6 * largest;
      expected_.at(expert * weights_.cols() + col, row) =
          value == 0 ? Bounds{-0.0F, 0.0F}
                     : Bounds{static_cast<float>(value - error), static_cast<float>(value + error)};
    }
  }

  std::string mismatches() const override { return expected_.mismatches(out_); }

  Weights weights_;
  Tensor identity_;
  Tensor ones_;
  Tensor ends_{GEMM8_INT32, 1, 2};
  Expected expected_;
};

TEST_P(Mxfp4Packing, WeightsWithinElevenExponentsKeepTheirValues) {
  for (const auto& [rows, cols] : {std::pair{300, 416}, {37, 384}, {1, 32}}) {
    ReadBack(*this, checkpoint(rows, cols, spanning(11))).check_all();
  }
}

TEST_P(Mxfp4Packing, SmallerWeightsStayWithinTheBound) {
  ReadBack(*this, checkpoint(72, 672, spanning(20))).check_all();
  ReadBack(*this, checkpoint(8, 64, [](int64_t row, int64_t group) { return (row + group) % 2 * 200; })).check_all();
}

// The least of these weights are subnormal in fp32, and the largest are near its limit.
TEST_P(Mxfp4Packing, ExponentsMayBeVerySmallOrVeryLarge) {
  const auto exponent = [](int64_t row, int64_t group) { return (row < 16 ? row : 218 + row) + 3 - group; };
  ReadBack(*this, checkpoint(16, 128, exponent)).check_all();
}

void set_group(Weights& weights, int64_t row, int64_t group, uint8_t byte, uint8_t exponent) {
  for (int64_t col = 0; col < kGroup / 2; ++col) weights.codes.set_bits(1, row, group * kGroup / 2 + col, byte);
  weights.scales.set_bits(1, row, group, exponent);
}

TEST_P(Mxfp4Packing, AnExponentOf255MakesItsRowAloneNan) {
  Weights weights = checkpoint(68, 160, spanning(11));
  set_group(weights, 0, 0, 0x21, 255);
  set_group(weights, 35, 2, 0x00, 255);
  set_group(weights, 67, 4, 0xF7, 255);
  ReadBack(*this, std::move(weights)).check_all();
}

TEST_P(Mxfp4Packing, AGroupOfZerosCostsTheOthersNothing) {
  Weights weights = checkpoint(36, 416, spanning(11));
  set_group(weights, 2, 0, 0x00, 254);
  set_group(weights, 33, 12, 0x80, 200);
  for (int64_t group = 0; group < 13; ++group) set_group(weights, 7, group, 0x00, 20 * group);
  ReadBack(*this, std::move(weights)).check_all();
}

gemm8_pack_args args_on(gemm8_device device, Weights& weights) {
  return {sizeof(gemm8_pack_args),          {},
          weights.codes.input_on(device),   weights.scales.input_on(device),
          weights.packed.result_on(device), weights.packed_scales.result_on(device)};
}

// The CPU's bytes from dense inputs are the measure, on either device.
TEST_P(Mxfp4Packing, EveryLayoutAndDeviceGivesTheSameBytesAndWritesNoOthers) {
  for (const auto& [rows, cols] : {std::pair{1, 32}, {64, 288}, {45, 2880}}) {
    Weights dense = checkpoint(rows, cols, spanning(20));
    pack_mxfp4(args_on(cpu(), dense));
    for (const Layout layout : kResultLayouts) {
      SCOPED_TRACE(std::to_string(rows) + "x" + std::to_string(cols) + " " + name_of(layout));
      Weights strided = checkpoint(rows, cols, spanning(20), {layout, layout});
      pack_mxfp4(args_on(device(), strided));
      for (Stack Weights::*result : {&Weights::packed, &Weights::packed_scales}) {
        const Tensor& got = (strided.*result).downloaded();
        EXPECT_EQ(differences(got, (dense.*result).downloaded()), "");
        EXPECT_EQ(got.stray_bytes(), 0);
      }
    }
  }
}

TEST_P(Mxfp4Packing, WritesEveryByteOfItsResult) {
  Weights poisoned = checkpoint(33, 96, spanning(20));
  Weights cleared = checkpoint(33, 96, spanning(20));
  cleared.packed.fill(0, [](Random& /*random*/) { return 0; });
  pack_mxfp4(args_on(device(), poisoned));
  pack_mxfp4(args_on(device(), cleared));
  EXPECT_EQ(differences(poisoned.packed.downloaded(), cleared.packed.downloaded()), "");
}

TEST_P(Mxfp4Packing, Refuses) {
  Weights weights = checkpoint(40, 64, spanning(1));
  const std::string misaligned = "w is [2, 2, 1056] of packed weights: expected its rows to be contiguous";
  expect_refusals<gemm8_pack_args>(
      "pack_mxfp4", gemm8_pack_mxfp4, args_on(device(), weights),
      {{[](auto& p) { p.blocks.type = GEMM8_INT8; }, GEMM8_BAD_TYPE, "blocks has type int8: expected uint8"},
       {[](auto& p) { p.blocks.rank = 2; }, GEMM8_BAD_VALUE, "blocks has rank 2: expected 3"},
       {[](auto& p) { p.blocks.sizes[2] = 24; }, GEMM8_BAD_VALUE,
        "blocks is [2, 40, 24]: expected [E, R, K / 2], with K a multiple of 32"},
       {[](auto& p) { p.exponents = {}; }, GEMM8_BAD_TYPE, "exponents is absent"},
       {[](auto& p) { p.exponents.sizes[2] = 1; }, GEMM8_BAD_VALUE,
        "exponents is [2, 40, 1], but blocks is [2, 40, 32]: expected [2, 40, 2]"},
       {[](auto& p) { p.w.sizes[1] = 1; }, GEMM8_BAD_VALUE,
        "w is [2, 1, 1056], but blocks is [2, 40, 32]: expected [2, 2, 1056]"},
       {[](auto& p) { p.w.data = static_cast<char*>(p.w.data) + 8; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.strides[0] += 8; }, GEMM8_BAD_VALUE, misaligned},
       {[](auto& p) { p.w.data = p.blocks.data; }, GEMM8_BAD_VALUE, "w overlaps blocks"},
       {[](auto& p) { p.scale.type = GEMM8_BFLOAT16; }, GEMM8_BAD_TYPE, "scale has type bfloat16: expected float32"},
       {[](auto& p) { p.scale.sizes[1] = 32; }, GEMM8_BAD_VALUE,
        "scale is [2, 32, 1], but blocks is [2, 40, 32]: expected [2, 40, 1]"}});
  for (Stack* result : {&weights.packed, &weights.packed_scales}) {
    const Tensor& got = result->downloaded();
    EXPECT_EQ(got.image(), Tensor(got.type(), got.rows(), got.cols()).image());
  }
}

}  // namespace
}  // namespace gemm8::test
