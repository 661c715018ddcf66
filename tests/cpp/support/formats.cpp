#include "support/formats.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

namespace gemm8::test {
namespace {

struct Format {
  const char* name;
  int bytes;
  int fraction_bits = 0;
  int least_exponent = 0;  // of a normal number
  double largest = 0;
};

const Format& format_of(gemm8_type type) {
  static constexpr std::array<Format, 9> kFormats{{{"none", 1},
                                                   {"fp32", 4},
                                                   {"fp16", 2, 10, -14, 65504},
                                                   {"bf16", 2, 7, -126, 0x1.FEp127},
                                                   {"fp8", 1, 3, -6, 448},
                                                   {"int8", 1},
                                                   {"int32", 4},
                                                   {"int64", 8},
                                                   {"mxfp4", 1}}};
  return kFormats.at(type);
}

std::vector<float> values_of(gemm8_type type) {
  const Format& format = format_of(type);
  const int sign = 1 << (8 * format.bytes - 1);
  const int one = 1 << format.fraction_bits;
  std::vector<float> values(2 * size_t(sign));
  for (int code = 0; code < sign; ++code) {
    const int exponent = code / one;
    double value = std::ldexp(code % one + (exponent > 0 ? one : 0),
                              std::max(exponent - 1, 0) + format.least_exponent - format.fraction_bits);
    if (value > format.largest) value = code % one == 0 ? INFINITY : NAN;
    values[code] = static_cast<float>(value);
    values[code + sign] = -values[code];
  }
  return values;
}

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

int exponent_in(const Format& format, double value) {
  return std::max(static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7FF) - 1023, format.least_exponent);
}

}  // namespace

int size_of(gemm8_type type) { return format_of(type).bytes; }
const char* name_of(gemm8_type type) { return format_of(type).name; }

double decode(gemm8_type type, uint64_t bits) {
  static const std::vector<float> kFp16 = values_of(GEMM8_FLOAT16);
  static const std::vector<float> kBf16 = values_of(GEMM8_BFLOAT16);
  static const std::vector<float> kFp8 = values_of(GEMM8_FLOAT8_E4M3);
  switch (type) {
    case GEMM8_FLOAT32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case GEMM8_FLOAT16: return kFp16[bits];
    case GEMM8_BFLOAT16: return kBf16[bits];
    case GEMM8_FLOAT8_E4M3: return kFp8[bits];
    case GEMM8_INT8: return static_cast<int8_t>(bits);
    case GEMM8_INT32: return static_cast<int32_t>(bits);
    default: return static_cast<double>(static_cast<int64_t>(bits));
  }
}

double decode_e2m1(uint64_t bits) {
  static constexpr std::array<double, 16> kValues{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return kValues[bits % 16];
}

double decode_e8m0(uint64_t bits) { return bits == 255 ? NAN : power_of_two(static_cast<int>(bits) - 127); }

double round_to(gemm8_type type, double value) {
  if (type == GEMM8_FLOAT32) return static_cast<float>(value);
  if (type == GEMM8_INT8) return std::isnan(value) ? 0 : std::rint(std::clamp(value, -128.0, 127.0)) + 0.0;
  if (type == GEMM8_INT32 || type == GEMM8_INT64 || type == GEMM8_UINT8 || std::isnan(value)) return value;
  const Format& format = format_of(type);
  const double step = power_of_two(exponent_in(format, value) - format.fraction_bits);
  const double rounded = std::rint(value / step) * step;
  if (std::fabs(rounded) <= format.largest) return rounded;
  return std::copysign(type == GEMM8_FLOAT8_E4M3 ? format.largest : INFINITY, value);
}

uint64_t encode(gemm8_type type, double value) {
  const Format& format = format_of(type);
  const uint64_t sign = uint64_t{1} << (8 * format.bytes - 1);
  value = round_to(type, value);
  if (type == GEMM8_FLOAT32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (format.fraction_bits == 0) return static_cast<int64_t>(value) & (2 * sign - 1);
  if (std::isnan(value)) return sign - 1;
  const uint64_t one = uint64_t{1} << format.fraction_bits;
  uint64_t magnitude = sign - one;
  if (std::isfinite(value)) {
    const int exponent = exponent_in(format, value);
    magnitude = (exponent - format.least_exponent) * one +
                static_cast<uint64_t>(std::fabs(value) / power_of_two(exponent - format.fraction_bits));
  }
  return (std::signbit(value) ? sign : 0) + magnitude;
}

}  // namespace gemm8::test
