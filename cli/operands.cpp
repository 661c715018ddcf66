#include "operands.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <random>

namespace gemm8::cli {
namespace {

int element_bytes(gemm8_type type) {
  if (type == GEMM8_ABSENT) return 0;
  return type == GEMM8_FLOAT32 ? 4 : type == GEMM8_FLOAT16 || type == GEMM8_BFLOAT16 ? 2 : 1;
}

struct Format {
  int exponent_bits;
  int fraction_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

Format format_of(gemm8_type type) {
  return type == GEMM8_FLOAT8_E4M3 ? Format{4, 3} : type == GEMM8_FLOAT16 ? Format{5, 10} : Format{8, 7};
}

float decode(gemm8_type type, int bits) {
  if (type == GEMM8_INT8) return static_cast<float>(bits < 128 ? bits : bits - 256);
  const Format format = format_of(type);
  const int one = 1 << format.fraction_bits;
  const int top = (1 << format.exponent_bits) - 1;
  const int fraction = bits % one;
  const int exponent = bits / one & top;
  float magnitude = std::ldexp(static_cast<float>(exponent > 0 ? one + fraction : fraction),
                               std::max(exponent, 1) - format.bias() - format.fraction_bits);
  if (exponent == top && type != GEMM8_FLOAT8_E4M3) magnitude = fraction == 0 ? INFINITY : NAN;
  if (exponent == top && fraction == one - 1) magnitude = NAN;  // e4m3 has no infinity, and only this NaN
  return bits / one > top ? -magnitude : magnitude;
}

// The value of each code of a type narrower than float32.
const std::vector<float>& values_of(gemm8_type type) {
  static std::array<std::vector<float>, GEMM8_INT8 + 1> tables;
  std::vector<float>& table = tables.at(type);
  if (table.empty()) {
    for (int bits = 0; bits < 1 << 8 * element_bytes(type); ++bits) table.push_back(decode(type, bits));
  }
  return table;
}

// Draws each element from a pool of codes, because there may be a billion of them.
template <class Distribution>
void fill(Array& array, Distribution distribution, std::mt19937_64& random) {
  const gemm8_type type = array.type();
  const size_t width = element_bytes(type);
  std::vector<uint32_t> pool(size_t{1} << 16);
  for (uint32_t& code : pool) {
    const float value = distribution(random);
    if (type == GEMM8_FLOAT32) {
      code = std::bit_cast<uint32_t>(value);
    } else if (type == GEMM8_INT8) {
      code = random() % 256;
    } else {  // the codes of finite magnitudes ascend
      const std::vector<float>& values = values_of(type);
      const uint32_t sign = values.size() / 2;
      const auto above = std::partition_point(values.begin(), values.begin() + sign,
                                              [&](float known) { return known <= std::abs(value); });
      code = static_cast<uint32_t>(above - values.begin() - 1) + (value < 0 ? sign : 0);
    }
  }
  std::vector<std::byte>& bytes = array.bytes();
  for (size_t next = 0; next < bytes.size();) {
    for (uint64_t draws = random(), left = 4; left > 0 && next < bytes.size(); --left, draws >>= 16) {
      for (size_t byte = 0; byte < width; ++byte)
        bytes[next++] = static_cast<std::byte>(pool[draws & 0xFFFF] >> 8 * byte);
    }
  }
}

}  // namespace

Array::Array(const gemm8_tensor& like)
    : type_(like.type),
      rank_(like.rank),
      rows_(rank_ == 2 ? like.sizes[0] : 1),
      cols_(like.sizes[rank_ == 2 ? 1 : 0]),
      bytes_(static_cast<size_t>(bytes_of(like)), std::byte{0xFF}) {}

double Array::bytes_of(const gemm8_tensor& tensor) {
  double bytes = element_bytes(tensor.type);
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= static_cast<double>(tensor.sizes[axis]);
  return bytes;
}

float Array::at(int64_t row, int64_t col) const {
  const int width = element_bytes(type_);
  const std::byte* element = &bytes_[(row * cols_ + col) * width];
  uint32_t bits = 0;
  for (int byte = 0; byte < width; ++byte) bits |= std::to_integer<uint32_t>(element[byte]) << 8 * byte;
  return type_ == GEMM8_FLOAT32 ? std::bit_cast<float>(bits) : values_of(type_)[bits];
}

void Array::save(const std::filesystem::path& path) const {
  const bool widened = type_ == GEMM8_FLOAT8_E4M3 || type_ == GEMM8_BFLOAT16;
  const std::string type = type_ == GEMM8_INT8 ? "|i1" : type_ == GEMM8_FLOAT16 ? "<f2" : "<f4";
  const std::string shape =
      rank_ == 2 ? std::to_string(rows_) + ", " + std::to_string(cols_) : std::to_string(cols_) + ",";
  // The magic, version 1.0, and the length of a description that is padded to end at byte 128.
  std::string header("\x93NUMPY\x01\x00\x76\x00", 10);
  header += "{'descr': '" + type + "', 'fortran_order': False, 'shape': (" + shape + ")}";
  header.resize(127, ' ');

  const std::filesystem::path draft = path.string() + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file << header << '\n';
  if (!widened) file.write(reinterpret_cast<const char*>(bytes_.data()), std::ssize(bytes_));
  std::vector<float> line(cols_);
  for (int64_t row = 0; widened && row < rows_; ++row) {
    for (int64_t col = 0; col < cols_; ++col) line[col] = at(row, col);
    file.write(reinterpret_cast<const char*>(line.data()), cols_ * 4);
  }
  file.close();
  if (!file) {
    const std::string reason = std::generic_category().message(errno);
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
    throw Error(GEMM8_FILE_ERROR, "cannot write " + path.string() + ": " + reason);
  }
  std::filesystem::rename(draft, path);
}

float rounded_to(gemm8_type type, float value) {
  if (type == GEMM8_FLOAT32 || value == 0 || !std::isfinite(value)) return value;
  const Format format = format_of(type);
  const int last_place = std::max(std::ilogb(value), 1 - format.bias()) - format.fraction_bits;
  const float rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return rounded != 0 && std::ilogb(rounded) > format.bias() ? value * INFINITY : rounded;
}

Operands::Operands(const gemm8_product_args& layout)
    : a(layout.a),
      w(layout.w),
      scale_a(layout.scale_a.values),
      scale_w(layout.scale_w.values),
      bias(layout.bias),
      out(layout.out) {
  std::mt19937_64 random(a.bytes().size());
  for (Array* codes : {&a, &w}) fill(*codes, std::normal_distribution<float>(0, 74), random);
  for (Array* scale : {&scale_a, &scale_w}) fill(*scale, std::uniform_real_distribution<float>(0.005F, 0.02F), random);
  if (!bias.bytes().empty()) fill(bias, std::normal_distribution<float>(0, 16), random);
}

void Operands::save(const std::filesystem::path& folder) const {
  a.save(folder / "a.npy");
  w.save(folder / "w.npy");
  scale_a.save(folder / "scale_a.npy");
  scale_w.save(folder / "scale_w.npy");
  if (!bias.bytes().empty()) {
    bias.save(folder / "bias.npy");
  } else {
    std::filesystem::remove(folder / "bias.npy");  // an earlier dump's would pass for this one's
  }
  out.save(folder / "out.npy");
}

}  // namespace gemm8::cli
