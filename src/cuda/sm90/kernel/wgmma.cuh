// The warpgroup matrix instruction for 8-bit operands: 64 rows by `width` columns by 32 of K.
//
// A thread holds width / 2 sums. Sum i is at row 16 * warp + lane / 4 + 8 * (i / 2 % 2), and at column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <cstdint>
#include <type_traits>

namespace gemm8::impl::sm90 {

// An asm statement cannot take a parameter pack, so the preprocessor spells out its operands. The descriptors and the
// flag are listed as outputs, only so that they come first and have the same numbers for every width.
#define GEMM8_SLOTS_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define GEMM8_SLOTS_32 GEMM8_SLOTS_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define GEMM8_SLOTS_48 GEMM8_SLOTS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define GEMM8_SLOTS_64 GEMM8_SLOTS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define GEMM8_SLOTS_80 GEMM8_SLOTS_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define GEMM8_SLOTS_96 GEMM8_SLOTS_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define GEMM8_SLOTS_112 GEMM8_SLOTS_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define GEMM8_SLOTS_128 GEMM8_SLOTS_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define GEMM8_SLOTS_144 GEMM8_SLOTS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define GEMM8_SLOTS_160 GEMM8_SLOTS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define GEMM8_SLOTS_176 GEMM8_SLOTS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define GEMM8_SLOTS_192 GEMM8_SLOTS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define GEMM8_SLOTS_208 GEMM8_SLOTS_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define GEMM8_SLOTS_224 GEMM8_SLOTS_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define GEMM8_SLOTS_240 GEMM8_SLOTS_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define GEMM8_SLOTS_256 GEMM8_SLOTS_240 ",%123,%124,%125,%126,%127,%128,%129,%130"

#define GEMM8_EIGHT(c, i) \
  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define GEMM8_SUMS_16(c) GEMM8_EIGHT(c, 0)
#define GEMM8_SUMS_32(c) GEMM8_SUMS_16(c), GEMM8_EIGHT(c, 8)
#define GEMM8_SUMS_48(c) GEMM8_SUMS_32(c), GEMM8_EIGHT(c, 16)
#define GEMM8_SUMS_64(c) GEMM8_SUMS_48(c), GEMM8_EIGHT(c, 24)
#define GEMM8_SUMS_80(c) GEMM8_SUMS_64(c), GEMM8_EIGHT(c, 32)
#define GEMM8_SUMS_96(c) GEMM8_SUMS_80(c), GEMM8_EIGHT(c, 40)
#define GEMM8_SUMS_112(c) GEMM8_SUMS_96(c), GEMM8_EIGHT(c, 48)
#define GEMM8_SUMS_128(c) GEMM8_SUMS_112(c), GEMM8_EIGHT(c, 56)
#define GEMM8_SUMS_144(c) GEMM8_SUMS_128(c), GEMM8_EIGHT(c, 64)
#define GEMM8_SUMS_160(c) GEMM8_SUMS_144(c), GEMM8_EIGHT(c, 72)
#define GEMM8_SUMS_176(c) GEMM8_SUMS_160(c), GEMM8_EIGHT(c, 80)
#define GEMM8_SUMS_192(c) GEMM8_SUMS_176(c), GEMM8_EIGHT(c, 88)
#define GEMM8_SUMS_208(c) GEMM8_SUMS_192(c), GEMM8_EIGHT(c, 96)
#define GEMM8_SUMS_224(c) GEMM8_SUMS_208(c), GEMM8_EIGHT(c, 104)
#define GEMM8_SUMS_240(c) GEMM8_SUMS_224(c), GEMM8_EIGHT(c, 112)
#define GEMM8_SUMS_256(c) GEMM8_SUMS_240(c), GEMM8_EIGHT(c, 120)

// clang-format off
#define GEMM8_WGMMA_OF(width, Sum, constraint, types, signs)                                               \
  __device__ __forceinline__ void wgmma(Sum (&d)[width / 2], uint64_t rows, uint64_t cols, int add) {      \
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0;\n"                                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32." types                                   \
                 " {" GEMM8_SLOTS_##width "}, %0, %1, p" signs "; }"                                       \
                 : "+l"(rows), "+l"(cols), "+r"(add), GEMM8_SUMS_##width(constraint));                     \
  }
#define GEMM8_WGMMA(width)                                      \
  GEMM8_WGMMA_OF(width, float, "+f", "f32.e4m3.e4m3", ", 1, 1") \
  GEMM8_WGMMA_OF(width, int32_t, "+r", "s32.s8.s8", "")
// clang-format on

GEMM8_WGMMA(16)
GEMM8_WGMMA(32)
GEMM8_WGMMA(48)
GEMM8_WGMMA(64)
GEMM8_WGMMA(80)
GEMM8_WGMMA(96)
GEMM8_WGMMA(112)
GEMM8_WGMMA(128)
GEMM8_WGMMA(144)
GEMM8_WGMMA(160)
GEMM8_WGMMA(176)
GEMM8_WGMMA(192)
GEMM8_WGMMA(224)
GEMM8_WGMMA(256)

// The same for FP8 rows in registers: a thread has four codes of each of its two rows, and then the four that lie 16
// later. The first operand is unused, and keeps the sums' numbers.
#define GEMM8_SLOTS_8 "%3,%4,%5,%6"
#define GEMM8_SUMS_8(c) c(d[0]), c(d[1]), c(d[2]), c(d[3])
// clang-format off
#define GEMM8_WGMMA_FROM_REGISTERS(width, slots)                                                                  \
  __device__ __forceinline__ void wgmma(float (&d)[width / 2], const uint32_t (&rows)[4], uint64_t cols, int add) { \
    [[maybe_unused]] int unused;                                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0;\n"                                                        \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3"                                   \
                 " {" GEMM8_SLOTS_##width "}, {" slots "}, %1, p, 1, 1; }"                                        \
                 : "=r"(unused), "+l"(cols), "+r"(add), GEMM8_SUMS_##width("+f")                                  \
                 : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));                                       \
  }
// clang-format on

GEMM8_WGMMA_FROM_REGISTERS(8, "%7,%8,%9,%10")
GEMM8_WGMMA_FROM_REGISTERS(16, "%11,%12,%13,%14")
GEMM8_WGMMA_FROM_REGISTERS(32, "%19,%20,%21,%22")

// Describes rows of 128 swizzled bytes at a 1024-byte boundary, given their address over 16.
__device__ __forceinline__ uint64_t descriptor(uint32_t address_over_16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowsApart | address_over_16;
}

// Starts multiplying 128 of K, as one group. Unless `add`, the sums start from zero.
template <class Sum, int kCount, class Halfway>
__device__ __forceinline__ void start_wgmma(Sum (&sums)[kCount], uint32_t rows_over_16, uint32_t cols_over_16, bool add,
                                            const Halfway& halfway) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    if (step == 2) halfway();
    wgmma(sums, descriptor(rows_over_16 + 2 * step), descriptor(cols_over_16 + 2 * step), add || step > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler believes that wgmma wrote its sums at once. This keeps it from reading them before the wait.
// As a range loop it sends some kernels' sums to local memory, which ptxas does not report as a spill.
template <class Sum, int kCount>
__device__ __forceinline__ void fence_operands(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

}  // namespace gemm8::impl::sm90
