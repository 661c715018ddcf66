// The product's inner loops, for whichever vector width the including file is compiled for. An arithmetic gives:
//   Sum               Integers or Floats
//   kParts            how many vectors of words one vector of codes becomes
//   widen(codes, i)   the i-th of them
//   multiply_add(sum, weights, tokens)
//   add_raw(sum, offset tokens, address of four codes)    if one instruction can broadcast them and multiply
#pragma once

#include <immintrin.h>

#include <type_traits>

#include "cpu/x86/routines.hpp"

#define GEMM8_UNROLL _Pragma("GCC unroll 16")

namespace gemm8::impl::cpu {
namespace {  // each instruction set needs a copy of its own

#ifdef __AVX512F__
using Bits = __m512i;
using Floats = __m512;
constexpr int kPanelChannels = 12;  // by two vectors of tokens, the sums take three quarters of the registers
inline Floats fused(Floats a, Floats b, Floats addend) { return _mm512_fmadd_ps(a, b, addend); }
#else
using Bits = __m256i;
using Floats = __m256;
constexpr int kPanelChannels = 6;
inline Floats fused(Floats a, Floats b, Floats addend) { return _mm256_fmadd_ps(a, b, addend); }
#endif

constexpr int kVectorBytes = sizeof(Bits);
constexpr int kLanes = kVectorBytes / sizeof(Word);

// Unsigned, because sums of offset weights may wrap on their way to a total that fits.
using Integers [[gnu::vector_size(kVectorBytes)]] = uint32_t;
using SignedIntegers [[gnu::vector_size(kVectorBytes)]] = int32_t;
using Halves [[gnu::vector_size(kVectorBytes)]] = uint16_t;

template <class Value>
GEMM8_HOST_DEVICE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
GEMM8_HOST_DEVICE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

inline Bits splat(Word word) { return bit_cast<Bits>(Integers{} + word); }
inline Floats as_floats(Floats sum) { return sum; }
inline Floats as_floats(Integers sum) { return __builtin_convertvector(bit_cast<SignedIntegers>(sum), Floats); }

template <class Sum>
GEMM8_HOST_DEVICE Word add_lanes(Sum sum) {
  if constexpr (sizeof(Sum) == 4 * sizeof(Word)) {
    return bit_cast<Word>((sum[0] + sum[2]) + (sum[1] + sum[3]));
  } else {
    using Half [[gnu::vector_size(sizeof(Sum) / 2)]] = decltype(sum[0] + sum[0]);
    return add_lanes(load<Half>(&sum) + load<Half>(reinterpret_cast<const char*>(&sum) + sizeof(Half)));
  }
}

// The lines may lie outside any array, so their addresses are reckoned as numbers.
template <int kLines, int kCacheLevel>
GEMM8_HOST_DEVICE void prefetch(const Upcoming& upcoming, int64_t code) {
  uintptr_t address = reinterpret_cast<uintptr_t>(upcoming.codes) + code;
  for (int64_t row = 0; row < upcoming.rows; ++row, address += upcoming.row_stride) {
    GEMM8_UNROLL for (uintptr_t line = 0; line < kLines; ++line) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine), 0, 4 - kCacheLevel);
    }
  }
}

// What an arithmetic may change in one operand after widening it.
struct PlainOperands {
  static constexpr bool kOffsetWeights = false;
  static Bits for_tokens(Bits words) { return words; }
  static Bits for_weights(Bits words) { return words; }
};

// VNNI multiplies unsigned bytes by signed ones.
struct OffsetWeights : PlainOperands {
  using Sum = Integers;
  static constexpr int kParts = 1;
  static constexpr bool kOffsetWeights = true;
  static Bits widen(const uint8_t* codes, int /*part*/) { return load<Bits>(codes); }
  static Bits for_weights(Bits words) { return words ^ splat(0x80808080); }
};

// FP8 by way of fp16. A code's bits, moved into place, are its value / 256, subnormals included.
struct Fp8AsFp32 : PlainOperands {
  using Sum = Floats;
  static constexpr int kParts = 4;

  // From sign-extended codes. The shift leaves a copy of the sign in the exponent's top bit, which should be set for
  // NaN alone: only NaN's magnitude carries into it.
  static Bits as_fp16(Bits codes) {
    const Halves shifted = bit_cast<Halves>(codes) << 7;
    return bit_cast<Bits>(shifted ^ ((shifted + 0x80) & 0x4000));
  }

  static Bits widen(const uint8_t* codes, int part) {
#ifdef __AVX512F__
    const Bits halves = as_fp16(_mm512_cvtepi8_epi16(load<__m256i>(codes + part / 2 * 32)));
    // With a mask, GCC 12 does not warn of its own header.
    const __m256i half = part % 2 == 0 ? load<__m256i>(&halves) : _mm512_maskz_extracti64x4_epi64(0xFF, halves, 1);
    return bit_cast<Bits>(_mm512_maskz_cvtph_ps(0xFFFF, half));
#else
    const Bits halves = as_fp16(_mm256_cvtepi8_epi16(load<__m128i>(codes + part / 2 * 16)));
    const __m128i half = part % 2 == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1);
    return bit_cast<Bits>(_mm256_cvtph_ps(half));
#endif
  }

  static Bits for_tokens(Bits words) { return bit_cast<Bits>(bit_cast<Floats>(words) * 65536.0F); }

  static Sum multiply_add(Sum sum, Bits weights, Bits tokens) {
    return fused(bit_cast<Floats>(weights), bit_cast<Floats>(tokens), sum);
  }
};

template <class Arithmetic>
class Loops {
  using Sum = typename Arithmetic::Sum;
  static constexpr int kParts = Arithmetic::kParts;
  static constexpr int kWordsPerCell = kScaleBlock * kParts / 4;

  template <Bits (*kAdjust)(Bits)>
  static void widen(const uint8_t* codes, int64_t cells, Word* words) {
    for (const uint8_t* end = codes + cells * kScaleBlock; codes < end;
         codes += kVectorBytes, words += kParts * kLanes) {
      Bits parts[kParts];
      GEMM8_UNROLL for (int part = 0; part < kParts; ++part) parts[part] = kAdjust(Arithmetic::widen(codes, part));
      GEMM8_UNROLL for (int part = 0; part < kParts; ++part) store(words + part * kLanes, parts[part]);
    }
  }

  // Lanes run along K. Scaling would magnify what offset weights add to a lane, so block-scaled sums have one more
  // channel, of zeros, to take it away first.
  template <int kChannels, int kTokens, bool kBlockScaled>
  struct Streamer {
    static constexpr bool kHasZeros = kBlockScaled && Arithmetic::kOffsetWeights;
    static constexpr int kRows = kHasZeros ? kChannels + 1 : kChannels;
    Sum sums[kRows][kTokens] = {};
    Floats totals[kChannels][kTokens] = {};

    GEMM8_HOST_DEVICE void add_vector(const uint8_t* const* rows, int64_t code, const Word* words, int64_t stride) {
      GEMM8_UNROLL for (int channel = 0; channel < kRows; ++channel) {
        GEMM8_UNROLL for (int part = 0; part < kParts; ++part) {
          const Bits weights =
              Arithmetic::for_weights(channel < kChannels ? Arithmetic::widen(rows[channel] + code, part) : Bits{});
          GEMM8_UNROLL for (int token = 0; token < kTokens; ++token) {
            const auto tokens = load<Bits>(words + token * stride + part * kLanes);
            sums[channel][token] = Arithmetic::multiply_add(sums[channel][token], weights, tokens);
          }
        }
      }
    }

    GEMM8_HOST_DEVICE void scale_cell(const StreamJob& job, int first, int64_t cell) {
      GEMM8_UNROLL for (int token = 0; token < kTokens; ++token) {
        GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
          const float scale = job.token_scales[token][cell * job.token_scale_step] *
                              job.channel_scales[first + channel][cell * job.channel_scale_step];
          Sum sum = sums[channel][token];
          if constexpr (kHasZeros) sum -= sums[kChannels][token];
          totals[channel][token] =
              fused(as_floats(sum), bit_cast<Floats>(splat(bit_cast<Word>(scale))), totals[channel][token]);
          sums[channel][token] = Sum{};
        }
        if constexpr (kHasZeros) sums[kChannels][token] = Sum{};
      }
    }

    // Takes the job's channels from `first` on.
    static void run(const StreamJob& job, int first) {
      Streamer self;
      const uint8_t* rows[kChannels];
      GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) rows[channel] = job.rows[first + channel];
      const Word* words = job.words;
      for (int64_t cell = 0, code = 0; cell < job.cells; ++cell) {
        if (cell == job.whole_cells) {
          code = 0;
          GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
            rows[channel] = job.last_cells + int64_t{first + channel} * kScaleBlock;
          }
        }
        if (first == 0 && code < job.turn) prefetch<kScaleBlock / kCacheLine, 1>(job.further, code);
        if (first == 0 && code >= job.turn) prefetch<kScaleBlock / kCacheLine, 1>(job.upcoming, code - job.turn);
        _Pragma("GCC unroll 2") for (int turn = 0; turn < kScaleBlock / kVectorBytes; ++turn, code += kVectorBytes) {
          self.add_vector(rows, code, words, job.words_per_token);
          words += kParts * kLanes;
        }
        if (kBlockScaled) self.scale_cell(job, first, cell);
      }
      GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
        GEMM8_UNROLL for (int token = 0; token < kTokens; ++token) {
          job.totals[token * job.totals_per_token + first + channel] =
              kBlockScaled ? add_lanes(self.totals[channel][token]) : add_lanes(self.sums[channel][token]);
        }
      }
    }
  };

  template <int kTokens = StreamJob::kTokens>
  static void stream(const StreamJob& job) {
    if constexpr (kTokens > 1) {
      if (job.tokens < kTokens) return stream<kTokens - 1>(job);
    }
    // Sixteen registers hold the sums of fewer channels.
    constexpr int kChannels = kVectorBytes == 32 && kTokens > 2 ? 2 : StreamJob::kChannels;
    for (int first = 0; first < StreamJob::kChannels; first += kChannels) {
      job.token_scales[0] != nullptr ? Streamer<kChannels, kTokens, true>::run(job, first)
                                     : Streamer<kChannels, kTokens, false>::run(job, first);
    }
  }

  // What offset tokens add to each lane's sum over these codes.
  GEMM8_HOST_DEVICE static Word excess(const uint8_t* codes, const uint8_t* end) {
    Sum sums[2] = {};
    _Pragma("GCC unroll 1") while (codes < end) {
      GEMM8_UNROLL for (Sum& sum : sums) {
        sum = Arithmetic::multiply_add(sum, Arithmetic::for_weights(Bits{}), load<Bits>(codes));
        codes += kVectorBytes;
      }
    }
    return add_lanes(sums[0] + sums[1]);
  }

  template <int kVectors, bool kRaw>
  GEMM8_HOST_DEVICE static void add_word(Sum* sums, const uint8_t* word, const Word* tokens, int64_t stride) {
    if constexpr (kRaw && kVectors == 1 && requires { &Arithmetic::add_raw; }) {
      sums[0] = Arithmetic::add_raw(sums[0], load<Bits>(tokens), word);
    } else {
      const Bits weight = splat(load<Word>(word));
      GEMM8_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const auto words = load<Bits>(tokens + vector * stride);
        sums[vector] = Arithmetic::multiply_add(sums[vector], kRaw ? words : weight, kRaw ? weight : words);
      }
    }
  }

  // Lanes run along the tokens, and each weight is broadcast. So the weight is never transposed, and every sum takes
  // its terms in one order whatever M is.
  template <int kVectors, bool kRaw>
  GEMM8_HOST_DEVICE static void add_cells(const TileJob& job, int first, int end) {
    constexpr int kChannels = kRaw ? kRawPanelChannels : kPanelChannels;
    constexpr int kWordsPerTurn = kRaw && kVectors == 1 ? 2 : 1;  // six products are too few for a turn
    constexpr int kPackedCell = (kWordsPerCell + kPackedExtras) * kLanes;
    constexpr int kWordsPerLine = kWordsPerCell * kCacheLine / kScaleBlock;
    const int64_t stride = kRaw ? job.raw_stride : kPanelStride * int64_t{sizeof(Word)};
    const auto packed = [&](int vector, int cell, int word) {
      return job.packed + vector * job.words_per_vector + cell * kPackedCell + word * kLanes;
    };

    Sum sums[kChannels][kVectors];
    GEMM8_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      Sum start{};
      for (int cell = first; Arithmetic::kOffsetWeights && !kRaw && cell < end; ++cell) {
        start += load<Sum>(packed(vector, cell, kWordsPerCell + kPackedStart));
      }
      GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) sums[channel][vector] = start;
    }

    for (int line = 2 * first; line < 2 * end; ++line) {
      prefetch<1, 2>(job.upcoming, line * kCacheLine);
      const uint8_t* weights = job.panel + sizeof(Word) * line * kWordsPerLine;
      const Word* tokens = packed(0, line / 2, line % 2 * kWordsPerLine);
      _Pragma("GCC unroll 1") for (int turn = 0; turn < kWordsPerLine / kWordsPerTurn; ++turn) {
        GEMM8_UNROLL for (int word = 0; word < kWordsPerTurn; ++word, weights += sizeof(Word), tokens += kLanes) {
          GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
            add_word<kVectors, kRaw>(sums[channel], weights + channel * stride, tokens, job.words_per_vector);
          }
        }
      }
    }
    if constexpr (kRaw) {
      GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
        const uint8_t* row = job.panel + channel * stride;
        const Word added = excess(row + first * kScaleBlock, row + end * kScaleBlock);
        GEMM8_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[channel][vector] -= added;
      }
    }

    Word* const totals = job.totals;
    const int64_t totals_per_channel = job.totals_per_channel;
    const float* const panel_scales = job.panel_scales;
    GEMM8_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const auto token_scales = load<Floats>(packed(vector, first, kWordsPerCell + kPackedScale));
      GEMM8_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
        Word* total = totals + channel * totals_per_channel + vector * kLanes;
        if (panel_scales == nullptr) {
          store(total, load<Sum>(total) + sums[channel][vector]);
        } else {
          const Floats scales = token_scales * panel_scales[channel * kMostPanelCells + first];
          store(total, fused(as_floats(sums[channel][vector]), scales, load<Floats>(total)));
        }
      }
    }
  }

  template <bool kRaw>
  static void tile(const TileJob& job) {
    const int step = job.panel_scales != nullptr ? 1 : job.cells;
    for (int cell = 0; cell < job.cells; cell += step) {
      job.vectors == 2 ? add_cells<2, kRaw>(job, cell, cell + step) : add_cells<1, kRaw>(job, cell, cell + step);
    }
  }

 public:
  static constexpr Routines routines() noexcept {
    return {.type = std::is_same_v<decltype(Sum{}[0] + 0), float> ? Type::kFp8 : Type::kInt8,
            .lanes = kLanes,
            .words_per_cell = kWordsPerCell,
            .panel_channels = kPanelChannels,
            .offset_weights = Arithmetic::kOffsetWeights,
            .widen_tokens = widen<Arithmetic::for_tokens>,
            .widen_weights = widen<Arithmetic::for_weights>,
            .stream = stream<>,
            .tile = tile<false>,
            .tile_raw = tile<Arithmetic::kOffsetWeights>};
  }
};

}  // namespace
}  // namespace gemm8::impl::cpu
