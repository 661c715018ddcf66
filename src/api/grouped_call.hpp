// The arguments of a grouped or batched product, checked. The call's device is current for as long as the object lives.
#pragma once

#include "api/boundary.hpp"
#include "api/stacks.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl {

class GroupedCall {
 public:
  GroupedCall(const gemm8_grouped_args* args, bool batched, Purpose purpose);

  const Device& device() const { return device_; }
  const GroupedGemm& problem() const { return problem_; }
  const GroupedKernelTable& table() const { return device_.backend.grouped_kernels(); }
  bool is_empty() const { return problem_.groups == 0 || problem_.first.m() == 0 || problem_.first.n() == 0; }

  ChoiceFor<GroupedGemm> choose() const;
  size_t workspace_bytes(size_t kernel_bytes) const { return is_empty() ? 0 : with_alignment(kernel_bytes); }
  void run();

 private:
  gemm8_device read(bool batched);

  const gemm8_grouped_args args_;
  Operands operands_;
  GroupedGemm problem_;
  Device device_;  // after the rest, which `read` fills in on its way to the device
  DeviceGuard guard_{device_};
};

}  // namespace gemm8::impl
