// Where templates and instruction sets end: each set's file defines constant tables of its inner loops, and the
// blocking and threads above them are compiled once, for any x86-64.
//
// A file that is compiled for a set must define nothing else with external linkage, not even an instance of std::min:
// the linker keeps one copy of such a function for all its callers, and may keep the one that an old processor lacks.
//
// The loops work on words. A word is 32 bits that hold what one lane multiplies at a time: one code as fp32, two as
// bf16 or int16, or four as they are. A cell's words may come in any order, so long as both operands' agree.
#pragma once

#include "cpu/common/spans.hpp"
#include "numeric/epilogue.hpp"

namespace gemm8::impl::cpu {

using Word = uint32_t;

// Totals are plain sums: int32 for INT8, else fp32. With group or block scales they are scaled fp32.

// Rows of the weight that a job should prefetch, a line of each for every line of K that it works through.
struct Upcoming {
  const uint8_t* codes;
  int64_t rows;
  int64_t row_stride;
};

// All of K for a few channels, read in place, and a few tokens.
struct StreamJob {
  static constexpr int kChannels = 4;
  static constexpr int kTokens = 4;

  const uint8_t* rows[kChannels];
  int64_t cells;
  int64_t whole_cells;
  const uint8_t* last_cells;  // [kChannels][kScaleBlock], padded with zeros, if the last cell is not whole
  // What to prefetch: further along the job's own rows, and from the code `turn` on, the next job's from their start.
  Upcoming further;
  int64_t turn;
  Upcoming upcoming;

  int tokens;
  const Word* words;  // of the first token
  int64_t words_per_token;

  const float* token_scales[kTokens];  // of the first cell; null unless block-scaled
  const float* channel_scales[kChannels];
  int64_t token_scale_step;
  int64_t channel_scale_step;

  Word* totals;  // [token][channel]; the caller corrects plain sums for offset weights
  int64_t totals_per_token;
};

// A panel is this many words of K for a few channels, and stays in the first-level cache.
inline constexpr int kPanelDepth = 512;
// The padding keeps a panel's rows in different sets of that cache.
inline constexpr int kPanelStride = kPanelDepth + kCacheLine / 4;
inline constexpr int kMostPanelCells = 4 * kPanelDepth / kScaleBlock;

// A raw panel is codes as they are stored. More rows, at a stride of 4 KB, would overfill a set of the cache.
inline constexpr int kRawPanelChannels = 6;

// A cell of packed tokens is a vector for each word, with a token in each lane, and then these two vectors.
enum PackedExtra : int { kPackedScale, kPackedStart, kPackedExtras };

// One panel by one or two vectors of tokens.
struct TileJob {
  const uint8_t* panel;       // [channel][kPanelStride] words, or for `tile_raw` rows of codes
  int64_t raw_stride;         // between those rows
  const float* panel_scales;  // [channel][kMostPanelCells]; null unless block-scaled
  int cells;

  int vectors;
  const Word* packed;  // the first vector's first cell
  int64_t words_per_vector;

  Word* totals;  // added to: [channel][token]
  int64_t totals_per_channel;

  Upcoming upcoming;
};

struct Routines {
  Type type;
  int lanes;
  int words_per_cell;
  int panel_channels;
  bool offset_weights;  // weights are widened to code + 128, so sums must start from -128 x the token's sum

  // These take whole, contiguous cells.
  void (*widen_tokens)(const uint8_t* codes, int64_t cells, Word* words);
  void (*widen_weights)(const uint8_t* codes, int64_t cells, Word* words);
  void (*stream)(const StreamJob& job);
  void (*tile)(const TileJob& job);
  void (*tile_raw)(const TileJob& job);  // with offset weights only: the tokens are offset in their stead
};

extern const Routines kAvx2Fp8;
extern const Routines kAvx2Int8;
extern const Routines kAvxVnniInt8;
extern const Routines kAvx512Fp8;
extern const Routines kAvx512Int8;
extern const Routines kAvx512Bf16Fp8;

// What follows needs only AVX2, and serves the wider sets too.

extern const Spans kAvx2Spans;

// Both sides are multiples of 8.
void transpose(const Word* from, int64_t from_stride, int64_t rows, int64_t cols, Word* to, int64_t to_stride);

// The members of ChannelTerms, each in an array of its own.
struct ChannelArrays {
  const float* scales;
  const float* biases;
  const int32_t* weight_sums;
};

// The epilogue of one token, compiled for vectors.
void apply_epilogue(const Word* totals, bool are_integers, TokenTerms token, ChannelArrays channels, int64_t count,
                    float* results);

}  // namespace gemm8::impl::cpu
