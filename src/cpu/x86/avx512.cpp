#include "cpu/x86/loops.hpp"

namespace gemm8::impl::cpu {
namespace {

struct Vnni : OffsetWeights {
  static Sum multiply_add(Sum sum, Bits weights, Bits tokens) {
    // In assembly, or GCC 12 copies every sum before and after.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(tokens));
    return sum;
  }

  static Sum add_raw(Sum sum, Bits offset_tokens, const uint8_t* codes) {
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(sum)
        : "v"(offset_tokens), "m"(*reinterpret_cast<const uint8_t(*)[4]>(codes)));
    return sum;
  }
};

}  // namespace

constinit const Routines kAvx512Fp8 = Loops<Fp8AsFp32>::routines();
constinit const Routines kAvx512Int8 = Loops<Vnni>::routines();

}  // namespace gemm8::impl::cpu
