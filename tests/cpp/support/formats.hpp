// The element types from their definitions, in double arithmetic. Nothing here is shared with the library.
#pragma once

#include <cstdint>

#include "gemm8/gemm8.h"

namespace gemm8::test {

inline constexpr gemm8_type kFloatTypes[] = {GEMM8_BFLOAT16, GEMM8_FLOAT16, GEMM8_FLOAT32};
inline constexpr gemm8_type kCodeTypes[] = {GEMM8_FLOAT8_E4M3, GEMM8_INT8};

int size_of(gemm8_type type);
const char* name_of(gemm8_type type);

double decode(gemm8_type type, uint64_t bits);

// The nearest value of the type, ties to even. Codes saturate, floats overflow to infinity, and an INT8 NaN is 0.
double round_to(gemm8_type type, double value);

// The bits of round_to(type, value).
uint64_t encode(gemm8_type type, double value);

}  // namespace gemm8::test
