// The host's conversions against the formats' definitions. The operators' tests cover those of each back end.
#include "numeric/formats.hpp"

#include <gtest/gtest.h>

#include "support/formats.hpp"

namespace gemm8::test {
namespace {

constexpr gemm8_type kNarrowTypes[] = {GEMM8_FLOAT8_E4M3, GEMM8_INT8, GEMM8_FLOAT16, GEMM8_BFLOAT16};

uint32_t count_of(gemm8_type type) { return 1U << (8 * size_of(type)); }

void assert_narrows(gemm8_type type, float value) {
  uint16_t bits = 0;
  impl::store_from_float(&bits, static_cast<impl::Type>(type), 0, value);
  ASSERT_EQ(bits, encode(type, value)) << std::hexfloat << value << " to " << name_of(type);
}

TEST(Formats, TheOracleKnowsTheLandmarks) {
  EXPECT_EQ(decode(GEMM8_FLOAT8_E4M3, 0x7E), 448);
  EXPECT_EQ(decode(GEMM8_FLOAT8_E4M3, 0x81), -0x1p-9);
  EXPECT_TRUE(std::isnan(decode(GEMM8_FLOAT8_E4M3, 0xFF)));
  EXPECT_EQ(decode(GEMM8_FLOAT16, 0x3C00), 1);
  EXPECT_EQ(decode(GEMM8_BFLOAT16, 0xFF80), -INFINITY);
  EXPECT_EQ(round_to(GEMM8_FLOAT8_E4M3, 17), 16);
  EXPECT_EQ(round_to(GEMM8_FLOAT8_E4M3, 19), 20);
  EXPECT_EQ(round_to(GEMM8_FLOAT8_E4M3, -INFINITY), -448);
  EXPECT_EQ(round_to(GEMM8_FLOAT16, 65520), INFINITY);
}

TEST(Formats, WidensEveryCode) {
  for (const gemm8_type type : kNarrowTypes) {
    for (uint32_t code = 0; code < count_of(type); ++code) {
      const auto bits = static_cast<uint16_t>(code);
      const double got = impl::load_as_float(&bits, static_cast<impl::Type>(type), 0);
      const double wanted = decode(type, code);
      ASSERT_TRUE(std::isnan(wanted) ? std::isnan(got) : got == wanted && std::signbit(got) == std::signbit(wanted))
          << name_of(type) << " code " << code << " gives " << got;
    }
  }
}

TEST(Formats, NarrowsEverySixteenBitInput) {
  for (const gemm8_type from : {GEMM8_FLOAT16, GEMM8_BFLOAT16}) {
    for (const gemm8_type to : kNarrowTypes) {
      for (uint32_t code = 0; code < count_of(from) && !HasFailure(); ++code) {
        assert_narrows(to, static_cast<float>(decode(from, code)));
      }
    }
  }
}

TEST(Formats, NarrowsAtAndBesideEveryTie) {
  for (const gemm8_type type : kNarrowTypes) {
    for (uint32_t code = 0; code + 1 < count_of(type) && !HasFailure(); ++code) {
      const auto tie = static_cast<float>((decode(type, code) + decode(type, code + 1)) / 2);
      for (const float value : {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)}) {
        assert_narrows(type, value);
      }
    }
  }
}

}  // namespace
}  // namespace gemm8::test
