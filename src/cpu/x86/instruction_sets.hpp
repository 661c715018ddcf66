#pragma once

#include "core/kernel.hpp"
#include "cpu/common/spans.hpp"

namespace gemm8::impl::cpu {

// Adds a row for each instruction set, type and method. Those that the processor lacks, or that GEMM8_CPU_ISA rules
// out, decline. Returns the vector spans, or null if no row can run.
const Spans* add_x86_kernels(KernelTable& table);

}  // namespace gemm8::impl::cpu
