// Packing a stack of MXFP4 weights, once for all back ends. numeric/mxfp4.hpp has the layout.
#pragma once

#include <algorithm>

#include "core/problems.hpp"
#include "numeric/mxfp4.hpp"

namespace gemm8::impl {

// Each matrix is the first of `count`, which lie its stride apart. A task is two rows, since they share their levels'
// bytes. Any number of workers may share a task's groups.
struct Packing {
  Matrix blocks;     // [rows, K / 2] bytes
  Matrix exponents;  // [rows, K / 32] bytes
  Matrix packed;     // a row for each strip
  Matrix scales;     // [rows, 1]
  int64_t count = 0;
  int64_t blocks_stride = 0;
  int64_t exponents_stride = 0;
  int64_t packed_stride = 0;
  int64_t scales_stride = 0;

  GEMM8_HOST_DEVICE int64_t tasks() const { return count * packed.rows * mxfp4::kStripRows / 2; }

  // `largest_of_all` gives each worker the largest of what all of them pass to it.
  template <class Largest>
  GEMM8_HOST_DEVICE void run(int64_t task, int worker, int workers, const Largest& largest_of_all) const {
    const int64_t pairs = packed.rows * mxfp4::kStripRows / 2;
    const int64_t matrix = task / pairs;
    const int64_t first_row = task % pairs * 2;
    int tops[2]{};
    for (int i = 0; i < 2; ++i) {
      for (int64_t index = worker; index < exponents.cols; index += workers) {
        const Group group = read(matrix, first_row + i, index);
        if (group.counts()) tops[i] = std::max(tops[i], group.exponent);
      }
      tops[i] = largest_of_all(tops[i]);
      if (worker == 0 && first_row + i < blocks.rows) {
        static_cast<float*>(scales.data)[matrix * scales_stride + scales.offset(first_row + i, 0)] =
            mxfp4::row_scale(tops[i]);
      }
    }

    const auto row = static_cast<int>(first_row % mxfp4::kStripRows);
    auto* strip =
        static_cast<uint8_t*>(packed.data) + matrix * packed_stride + packed.offset(first_row / mxfp4::kStripRows, 0);
    for (int64_t index = worker; index < exponents.cols; index += workers) {
      uint8_t* patch = strip + index * mxfp4::kPatchBytes;
      int levels = 0;
      for (int i = 0; i < 2; ++i) {
        const Group group = read(matrix, first_row + i, index);
        const int level = mxfp4::kTopLevel - std::max(tops[i] - group.exponent, 0);
        levels |= std::max(level, 1) << 4 * i;
        auto* words = reinterpret_cast<uint32_t*>(patch + mxfp4::words_offset(row + i));
        for (int word = 0; word < 4; ++word)
          words[word] = mxfp4::packed_word(group.nibbles[word], std::max(1 - level, 0));
      }
      patch[mxfp4::level_offset(row)] = static_cast<uint8_t>(levels);
    }
  }

 private:
  struct Group {
    uint32_t nibbles[4];
    int exponent;

    // Quantizers give a group of zeros any exponent, which must not cost the others their bits.
    GEMM8_HOST_DEVICE bool counts() const {
      return exponent == 255 || ((nibbles[0] | nibbles[1] | nibbles[2] | nibbles[3]) & 0x77777777) != 0;
    }
  };

  // Rows past the last are zeros.
  GEMM8_HOST_DEVICE Group read(int64_t matrix, int64_t row, int64_t index) const {
    Group group{};
    if (row >= blocks.rows) return group;
    const auto* bytes =
        static_cast<const uint8_t*>(blocks.data) + matrix * blocks_stride + blocks.offset(row, 16 * index);
    for (int i = 0; i < 16; ++i) group.nibbles[i / 4] |= uint32_t{bytes[i * blocks.col_stride]} << 8 * (i % 4);
    group.exponent =
        static_cast<const uint8_t*>(exponents.data)[matrix * exponents_stride + exponents.offset(row, index)];
    return group;
  }
};

}  // namespace gemm8::impl
