#include "cpu/x86/loops.hpp"

namespace gemm8::impl::cpu {
namespace {

// The two bytes of each FP8 magnitude as a bf16, which holds it exactly.
struct Bf16Bytes {
  alignas(kVectorBytes) uint8_t low[128] = {};
  alignas(kVectorBytes) uint8_t high[128] = {};

  consteval Bf16Bytes() {
    for (int code = 1; code < 128; ++code) {
      const int shift = code >= 8 ? 0 : code >= 4 ? 1 : code >= 2 ? 2 : 3;  // that makes a subnormal normal
      const int bits = code == 0x7F ? 0x7FC0 : (code << shift << 4) + ((127 - 7 - shift) << 7);
      low[code] = static_cast<uint8_t>(bits);
      high[code] = static_cast<uint8_t>(bits >> 8);
    }
  }
};
constexpr Bf16Bytes kBf16Bytes;

struct Fp8AsBf16 : PlainOperands {
  using Sum = Floats;
  static constexpr int kParts = 2;

  static Bits look_up(const uint8_t* table, Bits codes) {
    // Hides the contents: in one instance of the loops, GCC 12.2 folded the table's first half to zeros.
    asm("" : "+r"(table));
    return _mm512_permutex2var_epi8(load<Bits>(table), codes, load<Bits>(table + kVectorBytes));
  }

  static Bits widen(const uint8_t* from, int part) {
    const auto codes = load<Bits>(from);
    const Bits low = look_up(kBf16Bytes.low, codes);
    const Bits high = look_up(kBf16Bytes.high, codes) | (codes & splat(0x80808080));
    return part == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high);
  }

  static Sum multiply_add(Sum sum, Bits weights, Bits tokens) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(weights), bit_cast<__m512bh>(tokens));
  }
};

}  // namespace

constinit const Routines kAvx512Bf16Fp8 = Loops<Fp8AsBf16>::routines();

}  // namespace gemm8::impl::cpu
