// Element-wise work in AVX2. It gives the portable code's bits, and leaves strided runs and ragged ends to it.
#include <immintrin.h>

#include "cpu/x86/routines.hpp"

namespace gemm8::impl::cpu {
namespace {

constexpr int64_t kLanes = 8;

using Integers [[gnu::vector_size(32)]] = int32_t;
using Words [[gnu::vector_size(32)]] = uint32_t;

template <class Value>
Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

Integers magnitudes(__m256 values) { return bit_cast<Integers>(values) & 0x7FFFFFFF; }
Integers is_nan(__m256 values) { return magnitudes(values) > 0x7F800000; }

__m256 from_fp8s(const char* from) {
  // A code's bits, moved into an fp16's places, are its value / 256. Only NaN's magnitude carries into bit 14.
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
  const __m128i halves = shifted ^ (_mm_add_epi16(shifted, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000));
  return _mm256_cvtph_ps(halves) * 256.0F;
}

Integers to_fp8s(__m256 values) {
  const auto clamped = bit_cast<Integers>(_mm256_min_ps(bit_cast<__m256>(magnitudes(values)), _mm256_set1_ps(kFp8Max)));
  // Adding this rounds a value to three bits of fraction, or to 2^-9 if it is subnormal, and leaves them last.
  const Integers least_normal = Integers{} + (121 << 23);
  const Integers pivot = ((clamped > least_normal ? clamped : least_normal) & 0x7F800000) + (20 << 23);
  const auto sum = bit_cast<Integers>(bit_cast<__m256>(clamped) + bit_cast<__m256>(pivot));
  const Integers codes = (sum & 0xFF) + (sum >> 20) - (141 << 3);
  return is_nan(values) ? Integers{} + 0x7F : codes | (bit_cast<Integers>(values) >> 24 & -0x80);
}

Integers to_int8s(__m256 values) {
  // Packing saturates, and what is too negative for an int32 becomes the least one.
  return bit_cast<Integers>(_mm256_cvtps_epi32(_mm256_min_ps(values, _mm256_set1_ps(kInt8Max)))) & ~is_nan(values);
}

__m128i to_bfloat16s(__m256 values) {
  const auto bits = bit_cast<Words>(values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const auto wide = bit_cast<__m256i>(is_nan(values) ? Words{} + 0x7FFF : rounded);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

__m128i to_float16s(__m256 values) {
  const Integers bits = is_nan(values) ? Integers{} + 0x7FFFFFFF : bit_cast<Integers>(values);
  return _mm256_cvtps_ph(bit_cast<__m256>(bits), _MM_FROUND_TO_NEAREST_INT);
}

// Calls step(the matrix's address, the index) for whole steps of a contiguous run. Returns how far that got.
template <int kElements = kLanes, class Step>
int64_t for_whole_steps(const Matrix& matrix, int64_t row, int64_t col, int64_t count, Step step) {
  const int64_t whole = matrix.col_stride == 1 ? count / kElements * kElements : 0;
  const int64_t bytes = bytes_of(matrix.type);
  char* const first = static_cast<char*>(matrix.data) + matrix.offset(row, col) * bytes;
  for (int64_t i = 0; i < whole; i += kElements) step(first + i * bytes, i);
  return whole;
}

void load(const Matrix& from, int64_t row, int64_t col, int64_t count, float* values) {
  const auto convert = [=, &from](auto widen) {
    const int64_t done =
        for_whole_steps(from, row, col, count, [=](char* at, int64_t i) { write(values + i, widen(at)); });
    if (done < count) kPortableSpans.load(from, row, col + done, count - done, values + done);
  };
  switch (from.type) {
    case Type::kFloat16: return convert([](char* at) { return _mm256_cvtph_ps(read<__m128i>(at)); });
    case Type::kBFloat16:
      return convert([](char* at) { return _mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(at)), 16); });
    case Type::kFp8: return convert([](char* at) { return from_fp8s(at); });
    case Type::kInt8:
      return convert([](char* at) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(at))); });
    default: return convert([](char* at) { return read<__m256>(at); });
  }
}

void store(const float* values, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  const auto convert = [=, &to](auto narrow) {
    const int64_t done =
        for_whole_steps(to, row, col, count, [=](char* at, int64_t i) { write(at, narrow(read<__m256>(values + i))); });
    if (done < count) kPortableSpans.store(values + done, to, row, col + done, count - done);
  };
  switch (to.type) {
    case Type::kFloat16: return convert([](__m256 wide) { return to_float16s(wide); });
    case Type::kBFloat16: return convert([](__m256 wide) { return to_bfloat16s(wide); });
    default: return convert([](__m256 wide) { return wide; });
  }
}

template <Integers (*kToCodes)(__m256)>
int64_t encode_as(const float* values, float scale, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  return for_whole_steps<4 * kLanes>(to, row, col, count, [=](char* at, int64_t i) {
    const auto codes = [=](int part) {
      return bit_cast<__m256i>(kToCodes(read<__m256>(values + i + part * kLanes) / scale));
    };
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(codes(0), codes(1)), _mm256_packs_epi32(codes(2), codes(3)));
    write(at, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  });
}

void encode(const float* values, float scale, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  const int64_t done =
      (to.type == Type::kFp8 ? encode_as<to_fp8s> : encode_as<to_int8s>)(values, scale, to, row, col, count);
  if (done < count) kPortableSpans.encode(values + done, scale, to, row, col + done, count - done);
}

// Compilers vectorize these four by themselves.

void scale(float* values, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

uint32_t largest(const float* values, int64_t count) {
  uint32_t bits = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) bits = magnitude_bits(values[i]) > bits ? magnitude_bits(values[i]) : bits;
  return bits;
}

ValueRange widen_range(ValueRange range, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) range.add(values[i]);
  return range;
}

void apply_map(const float* values, AffineMap map, int64_t count, float* codes) {
  for (int64_t i = 0; i < count; ++i) codes[i] = with_zero_point(values[i] / map.scale, map.zero_point);
}

// Four columns of eight rows become four rows.
void transpose_strip(const Word* from, int64_t from_stride, Word* to, int64_t to_stride) {
  const auto rows = [=](int row) {
    return _mm256_set_m128(read<__m128>(from + (row + 4) * from_stride), read<__m128>(from + row * from_stride));
  };
  const __m256 pairs[] = {_mm256_unpacklo_ps(rows(0), rows(1)), _mm256_unpacklo_ps(rows(2), rows(3)),
                          _mm256_unpackhi_ps(rows(0), rows(1)), _mm256_unpackhi_ps(rows(2), rows(3))};
  write(to, _mm256_shuffle_ps(pairs[0], pairs[1], 0x44));
  write(to + to_stride, _mm256_shuffle_ps(pairs[0], pairs[1], 0xEE));
  write(to + 2 * to_stride, _mm256_shuffle_ps(pairs[2], pairs[3], 0x44));
  write(to + 3 * to_stride, _mm256_shuffle_ps(pairs[2], pairs[3], 0xEE));
}

}  // namespace

constinit const Spans kAvx2Spans{load, store, encode, scale, largest, widen_range, apply_map};

void transpose(const Word* from, int64_t from_stride, int64_t rows, int64_t cols, Word* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t col = 0; col < cols; col += 4) {
      transpose_strip(from + row * from_stride + col, from_stride, to + col * to_stride + row, to_stride);
    }
  }
}

void apply_epilogue(const Word* totals, bool are_integers, TokenTerms token, ChannelArrays channels, int64_t count,
                    float* results) {
  const auto apply = [&]<class Sum>(Sum /*type*/) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      results[i] =
          epilogue(bit_cast<Sum>(totals[i]), token, {channels.scales[i], channels.biases[i], channels.weight_sums[i]});
    }
  };
  are_integers ? apply(int32_t{}) : apply(float{});
}

}  // namespace gemm8::impl::cpu
