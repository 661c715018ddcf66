#include "cpu/x86/loops.hpp"

namespace gemm8::impl::cpu {
namespace {

struct Vnni : OffsetWeights {
  static Sum multiply_add(Sum sum, Bits weights, Bits tokens) {
    // In assembly, or GCC 12 copies every sum before and after.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(tokens));
    return sum;
  }
};

}  // namespace

constinit const Routines kAvxVnniInt8 = Loops<Vnni>::routines();

}  // namespace gemm8::impl::cpu
