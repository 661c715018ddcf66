// The arguments of an expert layer or a gated MLP, checked. The call's device is current for as long as the object
// lives.
#pragma once

#include "api/boundary.hpp"
#include "api/stacks.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl {

class ExpertCall {
 public:
  // Without `routed`, it is a gated MLP.
  ExpertCall(const gemm8_expert_args* args, bool routed, Purpose purpose);

  const Device& device() const { return device_; }
  const ExpertLayer& problem() const { return layer_; }
  const ExpertKernelTable& table() const { return device_.backend.expert_kernels(); }
  bool is_empty() const { return layer_.tokens() == 0 || layer_.hidden() == 0 || layer_.routing.experts == 0; }

  ChoiceFor<ExpertLayer> choose() const;
  size_t workspace_bytes(size_t kernel_bytes) const { return is_empty() ? 0 : with_alignment(kernel_bytes); }
  void run();

 private:
  gemm8_device read(bool routed);
  void read_experts(const NamedMatrix& x, bool routed);
  void read_input_scales(const NamedMatrix& x);
  void read_routing(const NamedMatrix& x);

  const gemm8_expert_args args_;
  Operands operands_;
  ExpertLayer layer_;
  Device device_;  // after the rest, which `read` fills in on its way to the device
  DeviceGuard guard_{device_};
};

}  // namespace gemm8::impl
