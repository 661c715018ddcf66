// Tensor-core kernels load 16 bytes at a time. This base lets them take operands of any strides and alignment.
#pragma once

#include "core/kernel.hpp"

namespace gemm8::impl::gpu {

// The part of a GEMM that makes `count` channels, or tokens, from `first` on. It must not straddle a block of scales
// that it does not start.
GemmProblem slice_channels(GemmProblem gemm, int64_t first, int64_t count);
GemmProblem slice_tokens(GemmProblem gemm, int64_t first, int64_t count);

// An operand without aligned rows is copied into the workspace first: the activation whole, the weight a panel of
// channels at a time, so that there is never a second copy of it.
//
// A subclass sees only GEMMs with K > 0 whose `a` and `w` have aligned rows. K need not be a multiple of 16, and
// the bytes between a row's end and the next row are not zero, and may not be mapped after the last row.
class AlignedKernel : public Kernel {
 public:
  using Kernel::Kernel;

  const char* declines(const GemmProblem& gemm, const Hardware& hardware) const final;
  double estimate(const GemmProblem& gemm, const Hardware& hardware) const final;
  size_t workspace_bytes(const GemmProblem& gemm, const Hardware& hardware) const final;
  size_t workspace_bound(const GemmProblem& gemm, const Hardware& hardware) const final;
  void launch(const GemmProblem& gemm, const Context& context) const final;

 protected:
  // If true, a weight is passed on as it is wherever its rows are contiguous.
  virtual bool realigns_weight() const { return false; }

  // Whatever accepts a panel must accept a shorter one.
  virtual const char* declines_aligned(const GemmProblem& gemm, const Hardware& hardware) const = 0;
  virtual double estimate_aligned(const GemmProblem& gemm, const Hardware& hardware) const = 0;
  virtual size_t workspace_bytes_aligned(const GemmProblem& /*gemm*/, const Hardware& /*hardware*/) const { return 0; }
  // For any panel of the GEMM's channels, with any number of tokens up to its own.
  virtual size_t workspace_bound_aligned(const GemmProblem& /*gemm*/) const { return 0; }
  virtual void launch_aligned(const GemmProblem& gemm, const Context& context) const = 0;
};

}  // namespace gemm8::impl::gpu
