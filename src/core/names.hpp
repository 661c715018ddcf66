// What messages and plans call types and granularities.
#pragma once

#include <array>

#include "core/problems.hpp"

namespace gemm8::impl {

inline constexpr std::array<const char*, 10> kTypeNames{"absent", "float32", "float16", "bfloat16", "float8_e4m3fn",
                                                        "int8",   "int32",   "int64",   "uint8",    "mxfp4"};
inline constexpr std::array<const char*, 4> kGranularityNames{"tensor", "row", "group", "block"};

inline const char* name_of(Type type) { return kTypeNames.at(static_cast<size_t>(type)); }
inline const char* name_of(Granularity granularity) { return kGranularityNames.at(static_cast<size_t>(granularity)); }

}  // namespace gemm8::impl
