// What the two ways to multiply share: widening rows of any layout, and turning totals into results.
#pragma once

#include <array>

#include "cpu/x86/routines.hpp"

namespace gemm8::impl::cpu {

// The most channels that a task takes.
inline constexpr int64_t kBlockChannels = 96;

inline const uint8_t* codes_at(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<const uint8_t*>(matrix.data) + matrix.offset(row, col);
}

inline int64_t cells_of(const Product& product) { return ceil_div(product.k(), kCell); }

// Copies one cell of a row. Past the row's end it writes zeros.
void gather_cell(const Matrix& matrix, int64_t row, int64_t cell, uint8_t* codes);

enum class Operand { kTokens, kWeights };

void widen_row(const Routines& routines, Operand operand, const Matrix& matrix, int64_t row, int64_t first_cell,
               int64_t cells, Word* words);

// The scales and biases of up to kBlockChannels channels.
class Epilogue {
 public:
  Epilogue(const Product& product, int64_t first_channel, int64_t channels);

  // Reads `totals` up to the next multiple of 8 channels.
  void write(int64_t token, const Word* totals) const;

 private:
  const Product& product_;
  int64_t first_channel_;
  int64_t channels_;
  std::array<float, kBlockChannels> scales_{};
  std::array<float, kBlockChannels> biases_{};
};

}  // namespace gemm8::impl::cpu
