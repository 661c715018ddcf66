// The packed form of MXFP4 weights, and how it widens to FP8 codes.
//
// A weight is an e2m1 value times its group's power of two. Its row's largest power becomes the row's fp32 scale. What
// is left is the group's `level`, from 1 to 12: the FP8 exponent of e2m1's 0.5. So every widened code is a normal
// number.
//
// A `strip` is 32 rows, and holds one `patch` for each group of 32 columns: four words for each row, and then a nibble
// for each row's level. Nibble n of a word holds the magnitude of its weight n. The signs lie where the codes need
// them: the first four weights' at the top of bytes 0 to 3, and the others' four bits lower.
#pragma once

#include <array>

#include "numeric/formats.hpp"

namespace gemm8::impl::mxfp4 {

inline constexpr int kGroup = 32;
inline constexpr int kStripRows = 32;
inline constexpr int kLevelsOffset = kStripRows * kGroup / 2;
inline constexpr int kPatchBytes = kLevelsOffset + kStripRows / 2;
inline constexpr int kTopLevel = 12;

// Offsets within a patch, for a row of its strip. In this order, a warp whose lane l reads row 4 (l / 4) of patch l % 4
// meets no bank twice. Two rows share their levels' byte, the first in its low half.
GEMM8_HOST_DEVICE constexpr int words_offset(int row) { return 128 * (row % 4) + 64 * (row / 4 % 2) + 16 * (row / 8); }
GEMM8_HOST_DEVICE constexpr int level_offset(int row) { return kLevelsOffset + row / 2; }

// Each of the four low nibbles of `indices` picks one of the eight bytes.
GEMM8_HOST_DEVICE uint32_t look_up(uint32_t low, uint32_t high, uint32_t indices) {
  uint32_t picked = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(indices));
#else
  const uint64_t table = uint64_t{high} << 32 | low;
  for (int i = 0; i < 4; ++i) picked |= static_cast<uint32_t>(table >> 8 * (indices >> 4 * i & 7) & 255) << 8 * i;
#endif
  return picked;
}

// A word's two quads of codes. None is NaN, whatever the word and the level's nibble hold.
GEMM8_HOST_DEVICE std::array<uint32_t, 2> widen(uint32_t word, uint32_t level) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t low = level * 0x08080800 + 0x0C080000;  // the codes of 0, 0.5, 1 and 1.5
  const uint32_t high = level * 0x08080808 + 0x1C181410;
  const uint32_t magnitudes = word & 0x77777777;
#ifdef __CUDA_ARCH__
  const uint32_t later = __dp2a_lo(magnitudes, 0x100U, 0U);  // a shift, but on the less busy multiplier
#else
  const uint32_t later = magnitudes >> 16;
#endif
  return {look_up(low, high, magnitudes) | (word & kSigns), look_up(low, high, later) | (word * 16 & kSigns)};
}

// The 16 codes from column `col` on, which is a multiple of 16, of a row of the strip at `strip`.
GEMM8_HOST_DEVICE std::array<uint32_t, 4> widen_piece(const uint8_t* strip, int row, int64_t col) {
  const uint8_t* patch = strip + col / kGroup * kPatchBytes;
  const uint32_t level = patch[level_offset(row)] >> 4 * (row % 2) & 15;
  const auto* words = reinterpret_cast<const uint32_t*>(patch + words_offset(row) + col % kGroup / 2);
  const auto first = widen(words[0], level);
  const auto second = widen(words[1], level);
  return {first[0], first[1], second[0], second[1]};
}

// The word of eight weights that a checkpoint would store as `nibbles`, each divided by 2^shift and rounded.
GEMM8_HOST_DEVICE uint32_t packed_word(uint32_t nibbles, int shift) {
  uint32_t word = shift == 0 ? nibbles & 0x77777777 : 0;
  for (int n = 0; n < 8; ++n) word |= (nibbles >> (4 * n + 3) & 1) << (n < 4 ? 8 * n + 7 : 8 * n - 29);
  for (int n = 0; n < 8 && shift > 0 && shift < 5; ++n) {
    const uint32_t halves = 0xC8643210U >> 4 * (nibbles >> 4 * n & 7) & 15;
    const uint32_t rounded = (halves + (1U << (shift - 1)) - 1 + (halves >> shift & 1)) >> shift;  // 0 to 4, or 6
    word |= (rounded == 6 ? 5 : rounded) << 4 * n;
  }
  return word;
}

// A row's scale, given its largest exponent. At the top level, e2m1's 1 is the code of 64.
GEMM8_HOST_DEVICE float row_scale(int exponent) { return exponent == 255 ? NAN : ldexpf(1, exponent - 127 - 6); }

}  // namespace gemm8::impl::mxfp4
