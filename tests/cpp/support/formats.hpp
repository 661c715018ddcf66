// The element types from their definitions, in double arithmetic. Nothing here is shared with the library.
#pragma once

#include <cstdint>

#include "gemm8/gemm8.h"

namespace gemm8::test {

inline constexpr gemm8_type kFloatTypes[] = {GEMM8_BFLOAT16, GEMM8_FLOAT16, GEMM8_FLOAT32};
inline constexpr gemm8_type kCodeTypes[] = {GEMM8_FLOAT8_E4M3, GEMM8_INT8};

// As the type of a case's weights: bytes of two e2m1 values, which the library packs.
inline constexpr gemm8_type kMxfp4 = GEMM8_UINT8;

// The codes that weights of this type are multiplied by.
constexpr gemm8_type activations_for(gemm8_type weights) { return weights == kMxfp4 ? GEMM8_FLOAT8_E4M3 : weights; }

int size_of(gemm8_type type);
const char* name_of(gemm8_type type);

double decode(gemm8_type type, uint64_t bits);

// MXFP4's values, from the four low bits, and its exponents.
double decode_e2m1(uint64_t bits);
double decode_e8m0(uint64_t bits);

// The nearest value of the type, ties to even. Codes saturate, floats overflow to infinity, and an INT8 NaN is 0.
double round_to(gemm8_type type, double value);

// The bits of round_to(type, value).
uint64_t encode(gemm8_type type, double value);

}  // namespace gemm8::test
