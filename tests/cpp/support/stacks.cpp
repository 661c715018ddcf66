#include "support/stacks.hpp"

#include <algorithm>

namespace gemm8::test {

void Stack::fill(uint64_t seed, const std::function<double(Random&)>& value) {
  Random random(seed);
  std::vector<uint64_t> drawn(std::min<int64_t>(count_ * rows_ * cols(), 2048));
  for (uint64_t& bits : drawn) bits = encode(type(), value(random));
  const bool distinct = std::ssize(drawn) == count_ * rows_ * cols();  // two equal scales could be swapped unseen
  for (int64_t row = 0; row < count_ * rows_; ++row) {
    for (int64_t col = 0; col < cols(); ++col) {
      const uint64_t index = distinct ? row * cols() + col : (random.bits() >> 32) * drawn.size() >> 32;
      all_.set_bits(row / rows_ * pitch_ + row % rows_, col, drawn[index]);
    }
  }
}

gemm8_tensor Stack::input_on(gemm8_device device, bool stacked) {
  const gemm8_tensor matrix = all_.input_on(device);
  return stacked && type() != GEMM8_ABSENT ? as_stack(matrix, count_, rows_, pitch_) : matrix;
}

gemm8_tensor as_stack(gemm8_tensor matrix, int64_t count, int64_t rows, int64_t pitch) {
  return tensor(matrix.data, matrix.type, matrix.device, {count, rows, matrix.sizes[1]},
                {pitch * matrix.strides[0], matrix.strides[0], matrix.strides[1]});
}

std::string describe(const char* name, Layout layout) {
  return layout == Layout::kDense ? "" : std::string(" ") + name + ":" + name_of(layout);
}

std::string describe(const char* name, const WeightLayout& layout) {
  const std::string prefix = name;
  return describe(name, layout.codes) + describe((prefix + ".scales").c_str(), layout.scales) +
         describe((prefix + ".bias").c_str(), layout.bias) +
         (layout.gap > 0 ? " " + prefix + ".gap=" + std::to_string(layout.gap) : "");
}

std::string describe_options(uint64_t options) {
  return std::string((options & GEMM8_FAST_ACCUM) != 0 ? " fast_accum" : "") +
         ((options & GEMM8_CONSTANT_WEIGHT) != 0 ? " constant_weight" : "") +
         ((options & GEMM8_BATCH_INVARIANT) != 0 ? " batch_invariant" : "");
}

Weights::Weights(gemm8_type type, Cell cell, gemm8_type bias_type, int64_t count, int64_t rows, int64_t cols,
                 bool whole, const WeightLayout& layout, uint64_t seed)
    : cell(cell), codes(type, count, rows, type == kMxfp4 ? cols / 2 : cols, layout.codes, layout.gap) {
  const Tensor grid = Grid(cell, rows, cols).values;
  scales = Stack(is_mxfp4() ? GEMM8_UINT8 : GEMM8_FLOAT32, count, grid.rows(), grid.cols(), layout.scales, layout.gap);
  is_mxfp4() ? draw_mxfp4(whole, layout, seed) : draw_codes(whole, seed);
  if (bias_type == GEMM8_ABSENT) return;
  bias = Stack(bias_type, count, 1, rows, layout.bias, layout.gap);
  bias.fill(Random(seed, 2).bits(), [](Random& random) { return random.normal(); });
}

void Weights::draw_codes(bool whole, uint64_t seed) {
  const bool small = whole && codes.type() == GEMM8_FLOAT8_E4M3;
  const double deviation = small ? 2 : 48;
  codes.fill(Random(seed, 0).bits(), [&](Random& random) {
    return small ? static_cast<double>(random.between(-3, 3)) : deviation * random.normal();
  });
  // They differ by up to eight times, so that a misplaced one shows.
  scales.fill(Random(seed, 1).bits(), [&](Random& random) {
    return std::exp2(3 * random.uniform() - 1.5) / (deviation * std::sqrt(static_cast<double>(cols() + 1)));
  });
}

void Weights::draw_mxfp4(bool whole, const WeightLayout& layout, uint64_t seed) {
  codes.fill(Random(seed, 0).bits(), [](Random& random) { return static_cast<double>(random.between(0, 255)); });
  // Rows differ by up to four times, and so do most groups of a row. No group is so small that packing rounds it.
  const int64_t middle = 127 - std::lround(std::log2(2 * std::sqrt(static_cast<double>(cols() + 1))));
  Random random(seed, 1);
  for (int64_t row = 0; row < codes.count() * rows(); ++row) {
    const int64_t top = middle + random.between(-1, 1);
    for (int64_t group = 0; group < scales.cols(); ++group) {
      scales.set_bits(row / rows(), row % rows(), group, top - random.between(0, !whole && random.one_in(8) ? 11 : 2));
    }
  }
  packed = Stack(GEMM8_UINT8, codes.count(), (rows() + 31) / 32, 33 * cols() / 2,
                 layout.codes == Layout::kDense ? Layout::kDense : Layout::kPadded, layout.gap);
  packed_scales = Stack(GEMM8_FLOAT32, codes.count(), rows(), 1,
                        layout.scales == Layout::kOneRow ? Layout::kDense : layout.scales, layout.gap);
}

void Weights::upload(gemm8_device device, bool stacked, gemm8_tensor& to_codes, gemm8_scales& to_scales,
                     gemm8_tensor& to_bias) {
  to_codes = codes.input_on(device, stacked);
  to_scales = {scales.input_on(device, stacked), cell.rows, cell.cols};
  if (is_mxfp4()) {
    const gemm8_pack_args pack{
        sizeof pack, {}, to_codes, to_scales.values, packed.input_on(device), packed_scales.input_on(device)};
    pack_mxfp4(pack);
    // Waiting for the packing lets a call promise that its weights are constant.
    packed_scales.downloaded();
    to_codes = pack.w;
    to_scales = {pack.scale, kPerRow.rows, kPerRow.cols};
  }
  if (bias.type() == GEMM8_ABSENT) return;
  const gemm8_tensor rows = bias.input_on(device);
  to_bias = tensor(rows.data, rows.type, device, {rows.sizes[0], rows.sizes[2]}, {rows.strides[0], rows.strides[2]});
  if (!stacked) to_bias = as_vector(to_bias);
}

}  // namespace gemm8::test
