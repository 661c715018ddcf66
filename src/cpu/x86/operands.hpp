// What the two ways to multiply share: widening rows of any layout, and turning totals into results.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/x86/routines.hpp"

namespace gemm8::impl::cpu {

// The most channels that a task takes.
inline constexpr int64_t kBlockChannels = 192;

inline const uint8_t* codes_at(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<const uint8_t*>(matrix.data) + matrix.offset(row, col);
}

inline int64_t cells_of(const GemmProblem& gemm) { return ceil_div(gemm.k(), kScaleBlock); }

// Copies one cell of a row. Past the row's end it writes zeros.
void gather_cell(const Matrix& matrix, int64_t row, int64_t cell, uint8_t* codes);

// One of `jobs` equal shares of prefetching `rows` rows of the weight, from `row` and `col` on.
inline Upcoming share_of_upcoming(const Matrix& w, int64_t row, int64_t col, int64_t rows, int64_t job, int64_t jobs) {
  const int64_t first = row + ceil_div(job * rows, jobs);
  const int64_t end = std::min(row + ceil_div((job + 1) * rows, jobs), w.rows);
  return first < end && w.col_stride == 1 ? Upcoming{codes_at(w, first, col), end - first, w.row_stride} : Upcoming{};
}

// Where a sum over offset weights starts, so that it ends as the true sum. For VNNI, a token's words are its codes.
inline Word start_of_sum(const Word* token, int64_t cells) {
  const auto* codes = reinterpret_cast<const int8_t*>(token);
  Word sum = 0;
  for (int64_t cell = 0; cell < cells; ++cell, codes += kScaleBlock)
    sum += std::accumulate(codes, codes + kScaleBlock, int16_t{0});
  return 0 - 128 * sum;
}

enum class Operand { kTokens, kWeights };

void widen_row(const Routines& routines, Operand operand, const Matrix& matrix, int64_t row, int64_t first_cell,
               int64_t cells, Word* words);

// Holds the terms of up to kBlockChannels channels, for any number of tokens.
class Epilogue {
 public:
  Epilogue(const GemmProblem& gemm, int64_t first_channel, int64_t channels);

  void write(int64_t token, const Word* totals) const;

 private:
  const GemmProblem& gemm_;
  int64_t first_channel_;
  int64_t channels_;
  std::array<float, kBlockChannels> scales_{};
  std::array<float, kBlockChannels> biases_{};
  std::array<int32_t, kBlockChannels> weight_sums_{};
};

}  // namespace gemm8::impl::cpu
