// What the CUDA back end is made of, beside the tensor-core families.
#pragma once

#include "core/kernel.hpp"
#include "core/packing.hpp"

namespace gemm8::impl::gpu {

// Adds the GEMM kernel that takes whatever the entries already in the table decline.
void add_general_kernel(KernelTable& table);

size_t quantize_workspace_bytes(const Quantization& problem);
void quantize(const Quantization& problem, const Context& context);

void router_logits(const RouterLogits& problem, const Context& context);
void top_k(const TopK& problem, const Context& context);

void look_up(const Lookup& problem, const Context& context);
void pack(const Packing& problem, const Context& context);

// `to` has aligned rows, which are filled up to a multiple of 16 bytes.
void copy_codes(const Matrix& from, const Matrix& to, const Context& context);

}  // namespace gemm8::impl::gpu
