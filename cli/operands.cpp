#include "operands.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>

#include "problem.hpp"

namespace gemm8::cli {
namespace {

int element_bytes(gemm8_type type) {
  if (type == GEMM8_ABSENT) return 0;
  return type == GEMM8_FLOAT32 || type == GEMM8_INT32 ? 4 : type == GEMM8_FLOAT16 || type == GEMM8_BFLOAT16 ? 2 : 1;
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
  if (array.bytes().empty()) return;
  const gemm8_type type = array.type();
  const size_t width = element_bytes(type);
  std::vector<uint32_t> pool(size_t{1} << 16);
  for (uint32_t& code : pool) {
    const float value = distribution(random);
    if (type == GEMM8_FLOAT32) {
      code = std::bit_cast<uint32_t>(value);
    } else if (type == GEMM8_INT8) {
      code = random() % 256;
    } else if (type == GEMM8_UINT8) {
      code = static_cast<uint32_t>(value);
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

// Draws weights whose sums over a row keep the size of their inputs, and packs them into `w` and `scales`.
Mxfp4 draw_mxfp4(Array& w, Array& scales, std::mt19937_64& random) {
  PackArgs args;
  args.w = w.as_stack();
  args.scale = scales.as_stack();
  const int64_t k = 2 * w.cols() / 33;
  const auto bytes = [&](int64_t cols) {
    return Array(tensor(nullptr, GEMM8_UINT8, cpu(), {args.scale.sizes[0], args.scale.sizes[1], cols}));
  };
  Mxfp4 weights{bytes(k / 2), bytes(k / kMxfp4Group)};
  constexpr float kDeviation = 1.7F;  // of e2m1 values under the exponents 124 to 127
  const float top = 127 - std::round(std::log2(kDeviation * std::sqrt(static_cast<float>(k))));
  fill(weights.blocks, std::uniform_real_distribution<float>(0, 256), random);
  fill(weights.exponents, std::uniform_real_distribution<float>(top - 3, top + 1), random);
  args.blocks = weights.blocks.as_stack();
  args.exponents = weights.exponents.as_stack();
  pack_mxfp4(args);
  return weights;
}

void save_weights(const std::filesystem::path& folder, const std::string& name, const std::string& scales_name,
                  const Array& w, const Array& scales, const Mxfp4& unpacked) {
  (unpacked.is_present() ? unpacked.blocks : w).save(folder / (name + ".npy"));
  (unpacked.is_present() ? unpacked.exponents : scales).save(folder / (scales_name + ".npy"));
}

void set_integer(Array& array, int64_t index, int64_t value) {
  const auto narrow = static_cast<int32_t>(value);
  std::memcpy(&array.bytes()[index * sizeof narrow], &narrow, sizeof narrow);
}

gemm8_product_args without_offsets(const gemm8_grouped_args& layout) {
  ProductArgs args;
  args.a = layout.a;
  args.w = layout.w;
  args.scale_a = layout.scale_a;
  args.scale_w = layout.scale_w;
  args.bias = layout.bias;
  args.out = layout.out;
  return args;
}

}  // namespace

Array::Array(const gemm8_tensor& like)
    : type_(like.type),
      shape_(like.sizes, like.sizes + like.rank),
      rows_(like.rank > 1 ? like.sizes[0] * (like.rank > 2 ? like.sizes[1] : 1) : 1),
      cols_(like.rank > 0 ? shape_.back() : 0),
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
  if (type_ == GEMM8_INT32 || type_ == GEMM8_UINT8) return static_cast<float>(bits);
  return type_ == GEMM8_FLOAT32 ? std::bit_cast<float>(bits) : values_of(type_)[bits];
}

Array Array::rows_from(int64_t first, int64_t count) const {
  Array copy(tensor(nullptr, type_, cpu(), {count, cols_}));
  std::copy_n(bytes_.begin() + first * cols_ * element_bytes(type_), copy.bytes_.size(), copy.bytes_.begin());
  return copy;
}

void Array::save(const std::filesystem::path& path) const {
  if (type_ == GEMM8_ABSENT) {
    std::filesystem::remove(path);
    return;
  }
  const bool widened = type_ == GEMM8_FLOAT8_E4M3 || type_ == GEMM8_BFLOAT16;
  const std::string type = type_ == GEMM8_INT8      ? "|i1"
                           : type_ == GEMM8_UINT8   ? "|u1"
                           : type_ == GEMM8_FLOAT16 ? "<f2"
                           : type_ == GEMM8_INT32   ? "<i4"
                                                    : "<f4";
  std::string shape;
  for (const int64_t size : shape_) shape += std::to_string(size) + ",";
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

float Mxfp4::at(int64_t row, int64_t col) const {
  static constexpr std::array<float, 8> kMagnitudes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const int bits = static_cast<int>(blocks.at(row, col / 2)) >> col % 2 * 4;
  const float magnitude =
      std::ldexp(kMagnitudes[bits % 8], static_cast<int>(exponents.at(row, col / kMxfp4Group)) - 127);
  return (bits & 8) != 0 ? -magnitude : magnitude;
}

Operands::Operands(const gemm8_product_args& layout)
    : a(layout.a),
      w(layout.w),
      scale_a(layout.scale_a.values),
      scale_w(layout.scale_w.values),
      bias(layout.bias),
      out(layout.out) {
  std::mt19937_64 random(a.bytes().size());
  const auto draw = [&](Array& codes, Array& scales) {
    fill(codes, std::normal_distribution<float>(0, 74), random);
    fill(scales, std::uniform_real_distribution<float>(0.005F, 0.02F), random);
  };
  draw(a, scale_a);
  if (w.type() == GEMM8_UINT8) {
    unpacked = draw_mxfp4(w, scale_w, random);
  } else {
    draw(w, scale_w);
  }
  fill(bias, std::normal_distribution<float>(0, unpacked.is_present() ? 1 : 16), random);
}

Operands::Operands(const gemm8_grouped_args& layout) : Operands(without_offsets(layout)) {
  offsets = Array(layout.offsets);
  for (int64_t group = 0; group < offsets.cols(); ++group)
    set_integer(offsets, group, (group + 1) * a.rows() / offsets.cols());
}

void Operands::save(const std::filesystem::path& folder) const {
  a.save(folder / "a.npy");
  scale_a.save(folder / "scale_a.npy");
  save_weights(folder, "w", "scale_w", w, scale_w, unpacked);
  bias.save(folder / "bias.npy");
  offsets.save(folder / "offsets.npy");
  out.save(folder / "out.npy");
}

LayerOperands::LayerOperands(const gemm8_expert_args& layout)
    : experts(layout.w13.rank == 3 ? layout.w13.sizes[0] : 1),
      x(layout.x),
      scale_x(layout.scale_x.values),
      w13(layout.w13),
      scale13(layout.scale13.values),
      bias13(layout.bias13),
      w2(layout.w2),
      scale2(layout.scale2.values),
      bias2(layout.bias2),
      topk_ids(layout.topk_ids),
      topk_weights(layout.topk_weights),
      out(layout.out) {
  constexpr float kCodeDeviation = 74;
  std::mt19937_64 random(x.bytes().size());
  for (Array* values : {&x, &bias13, &bias2}) fill(*values, std::normal_distribution<float>(), random);
  fill(scale_x, std::uniform_real_distribution<float>(0.03F, 0.04F), random);
  fill(topk_weights, std::uniform_real_distribution<float>(0.1F, 1), random);
  if (w13.type() == GEMM8_UINT8) {
    unpacked13 = draw_mxfp4(w13, scale13, random);
    unpacked2 = draw_mxfp4(w2, scale2, random);
    return;
  }
  for (const auto& [codes, scales] : {std::pair{&w13, &scale13}, {&w2, &scale2}}) {
    const float mean = 1 / (kCodeDeviation * std::sqrt(static_cast<float>(codes->cols())));
    fill(*codes, std::normal_distribution<float>(0, kCodeDeviation), random);
    fill(*scales, std::uniform_real_distribution<float>(mean / 2, mean * 1.5F), random);
  }
}

void LayerOperands::route(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t token = 0; token < topk_ids.rows(); ++token) {
    for (int64_t slot = 0; slot < topk_ids.cols(); ++slot) {
      std::swap(order[slot], order[std::uniform_int_distribution(slot, experts - 1)(random)]);
      set_integer(topk_ids, token * topk_ids.cols() + slot, order[slot]);
    }
  }
}

void LayerOperands::save(const std::filesystem::path& folder) const {
  x.save(folder / "x.npy");
  scale_x.save(folder / "scale_x.npy");
  save_weights(folder, "w13", "scale13", w13, scale13, unpacked13);
  bias13.save(folder / "bias13.npy");
  save_weights(folder, "w2", "scale2", w2, scale2, unpacked2);
  bias2.save(folder / "bias2.npy");
  topk_ids.save(folder / "topk_ids.npy");
  topk_weights.save(folder / "topk_weights.npy");
  out.save(folder / "out.npy");
}

}  // namespace gemm8::cli
