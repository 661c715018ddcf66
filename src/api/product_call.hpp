// The arguments of a product, checked. For gemm8_linear that is two problems, with the workspace between them.
// The call's device is current for as long as the object lives.
#pragma once

#include <optional>

#include "api/boundary.hpp"
#include "api/operands.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl {

class ProductCall {
 public:
  // `a_types` says which operator is meant: codes for scaled_mm, floats for linear, or either.
  ProductCall(const gemm8_product_args* args, TypeSet a_types, Purpose purpose);

  const Device& device() const { return device_; }
  bool is_empty() const { return gemm_.m() == 0 || gemm_.n() == 0; }

  // For linear, the pointers into the workspace are null until `run`.
  const GemmProblem& problem() const { return gemm_; }
  const KernelTable& table() const { return device_.backend.kernels(); }

  Choice choose() const;

  // All that the call needs, given what its kernel does.
  size_t workspace_bytes(size_t kernel_bytes) const { return is_empty() ? 0 : with_alignment(offset_ + kernel_bytes); }

  // Enough for this call, and for any that differs only by fewer tokens.
  size_t workspace_bound() const;

  void run();

 private:
  gemm8_device read(TypeSet a_types);
  void read_activation(const NamedMatrix& a);
  void read_asymmetry(const NamedMatrix& a, const NamedMatrix& w);
  void read_options();
  const Plan* plan() const;

  const gemm8_product_args args_;
  Operands operands_;
  GemmProblem gemm_;
  std::optional<Quantization> quantization_;
  // The workspace holds the codes, their scales and zero points, the quantizer's scratch, and from `offset_` on the
  // kernel's.
  size_t scales_offset_ = 0;
  size_t zero_points_offset_ = 0;
  size_t scratch_offset_ = 0;
  size_t offset_ = 0;
  Device device_;  // after the rest, which `read` fills in on its way to the device
  DeviceGuard guard_{device_};
};

}  // namespace gemm8::impl
