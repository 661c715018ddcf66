#include "cpu/x86/operands.hpp"

#include <algorithm>

#include "core/epilogue_terms.hpp"

namespace gemm8::impl::cpu {

void gather_cell(const Matrix& matrix, int64_t row, int64_t cell, uint8_t* codes) {
  const uint8_t* from = codes_at(matrix, row, cell * kScaleBlock);
  const int64_t stride = matrix.col_stride;
  const int64_t count = std::min<int64_t>(kScaleBlock, matrix.cols - cell * kScaleBlock);
  for (int64_t i = 0; i < count; ++i) codes[i] = from[i * stride];
  std::fill(codes + count, codes + kScaleBlock, 0);
}

void widen_row(const Routines& routines, Operand operand, const Matrix& matrix, int64_t row, int64_t first_cell,
               int64_t cells, Word* words) {
  const auto widen = operand == Operand::kTokens ? routines.widen_tokens : routines.widen_weights;
  const int64_t in_place = matrix.col_stride == 1 ? std::min(cells, matrix.cols / kScaleBlock - first_cell) : 0;
  if (in_place > 0) widen(codes_at(matrix, row, first_cell * kScaleBlock), in_place, words);
  for (int64_t cell = in_place; cell < cells; ++cell) {
    std::array<uint8_t, kScaleBlock> codes;
    gather_cell(matrix, row, first_cell + cell, codes.data());
    widen(codes.data(), 1, words + cell * routines.words_per_cell);
  }
}

Epilogue::Epilogue(const GemmProblem& gemm, int64_t first_channel, int64_t channels)
    : gemm_(gemm), first_channel_(first_channel), channels_(channels) {
  for (int64_t i = 0; i < channels; ++i) {
    const ChannelTerms terms = channel_terms(gemm, first_channel + i);
    scales_[i] = terms.scale;
    biases_[i] = terms.bias;
    weight_sums_[i] = terms.weight_sum;
  }
}

void Epilogue::write(int64_t token, const Word* totals) const {
  std::array<float, kBlockChannels> results;
  apply_epilogue(totals, !gemm_.block_scaled() && gemm_.w.type == Type::kInt8, token_terms(gemm_, token),
                 {scales_.data(), biases_.data(), weight_sums_.data()}, channels_, results.data());
  kAvx2Spans.store(results.data(), gemm_.out, token, first_channel_, channels_);
}

}  // namespace gemm8::impl::cpu
