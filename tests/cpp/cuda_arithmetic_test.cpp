// The shortcuts that the CUDA kernels take with numbers. They are plain C++, so no GPU is needed.
#include <gtest/gtest.h>

#include <cstdlib>

#include "cuda/device/widen.hpp"
#include "cuda/ops/quantize/quotient.hpp"
#include "numeric/divisor.hpp"
#include "support/formats.hpp"
#include "support/random.hpp"

namespace gemm8::test {
namespace {

using impl::bit_cast;
using impl::gpu::Quotient;

// A code changes only where the quotient passes an odd number up to 255, times a power of two. The correction is never
// off by more than one place, so the dividends within two places of those points are all that could go wrong.
TEST(CudaArithmetic, QuotientIsCorrectlyRoundedAtEveryTie) {
  // All 2^23 significands take too long for every run.
  const bool exhaustive = std::getenv("GEMM8_TEST_EXHAUSTIVE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  for (int fraction = (1 << 23) - 1; fraction >= 0; fraction -= exhaustive ? 1 : 601) {
    const auto scale = bit_cast<float>(0x3F800000 + fraction);
    const Quotient quotient(scale);
    for (int tie = 1; tie <= 255; tie += 2) {
      for (int places = -2; places <= 2; ++places) {
        const auto x = bit_cast<float>(bit_cast<int32_t>(static_cast<float>(tie) * scale) + places);
        if (quotient.of(x) != x / scale) FAIL() << std::hexfloat << x << " / " << scale;
      }
    }
  }
}

void expect_same_codes(float x, float scale) {
  const float got = Quotient(scale).of(x);
  const float wanted = x / scale;
  if (impl::to_fp8(got) != impl::to_fp8(wanted) || impl::to_int8(got) != impl::to_int8(wanted)) {
    FAIL() << std::hexfloat << x << " / " << scale << " gives " << got << ", not " << wanted;
  }
}

TEST(CudaArithmetic, QuotientGivesDivisionsCodesForSpecialValues) {
  std::vector<float> values;
  for (const float value : {0.0F, 0x1p-149F, 0x1.8p-148F, 0x1.fffffcp-127F, 0x1p-126F, 0x1.3p-100F, 0.001F, 1.0F, 1.9F,
                            448.0F, 4097.0F, 0x1.7p100F, 0x1p126F, 0x1p127F, 0x1.fffffep127F, INFINITY, NAN}) {
    values.insert(values.end(), {value, -value});
  }
  for (const float x : values) {
    for (const float scale : values) expect_same_codes(x, scale);
  }
}

TEST(CudaArithmetic, QuotientGivesDivisionsCodesAtEveryMagnitude) {
  Random random(1);
  for (int trial = 0; trial < 500'000 && !HasFailure(); ++trial) {
    const auto scale = bit_cast<float>(static_cast<uint32_t>(random.bits()) >> random.pick({0, 0, 0, 9, 20}));
    const double tie =
        std::ldexp(static_cast<double>(2 * random.between(-128, 127) + 1), random.pick({-10, -4, -1, 4}));
    expect_same_codes(static_cast<float>(tie * scale), scale);
    expect_same_codes(bit_cast<float>(static_cast<uint32_t>(random.bits())), scale);
  }
}

TEST(CudaArithmetic, WideningIsExactForEveryPairOfCodes) {
  for (uint32_t pair = 0; pair < 1 << 16; ++pair) {
    const uint32_t codes[2] = {pair % 256, pair / 256};
    const uint32_t halves = impl::gpu::shrunk_fp8_pair(codes[0] << 8 | codes[1] << 24 | 0x00FF00FF);
    for (const int i : {0, 1}) {
      const double got = decode(GEMM8_FLOAT16, halves >> 16 * i & 0xFFFF) * impl::gpu::kFp8Shrink;
      const double wanted = decode(GEMM8_FLOAT8_E4M3, codes[i]);
      ASSERT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted))) << pair;
    }
  }
}

TEST(CudaArithmetic, DivisorSplitsAtTheEdgesOfRows) {
  Random random(2);
  for (int trial = 0; trial < 100'000; ++trial) {
    const int64_t width = random.size_up_to(1 << 27);
    const int64_t row = random.size_up_to(std::min<int64_t>(INT32_MAX, (int64_t{1} << 36) / width)) - 1;
    for (const int64_t piece : {int64_t{0}, width / 2, width - 1}) {
      const impl::Place place = impl::Divisor(width).split(row * width + piece);
      ASSERT_TRUE(place.row == row && place.piece == piece) << row << " x " << width << " + " << piece;
    }
  }
}

}  // namespace
}  // namespace gemm8::test
