#include "cpu/x86/loops.hpp"

namespace gemm8::impl::cpu {
namespace {

// AVX2's own product of bytes saturates at 16 bits, so exact sums need the codes as int16.
struct Int8AsInt16 : PlainOperands {
  using Sum = Integers;
  static constexpr int kParts = 2;

  static Bits widen(const uint8_t* codes, int part) { return _mm256_cvtepi8_epi16(load<__m128i>(codes + part * 16)); }

  static Sum multiply_add(Sum sum, Bits weights, Bits tokens) {
    // In assembly, or compilers reorder the additions and run out of registers.
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(weights, tokens)));
    return sum;
  }
};

}  // namespace

constinit const Routines kAvx2Fp8 = Loops<Fp8AsFp32>::routines();
constinit const Routines kAvx2Int8 = Loops<Int8AsInt16>::routines();

}  // namespace gemm8::impl::cpu
