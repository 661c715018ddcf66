// One call of an operator that has a table of kernels: its arguments are checked, and a kernel is selected and
// launched.
#pragma once

#include "api/boundary.hpp"
#include "api/operands.hpp"
#include "runtime/plan_file.hpp"
#include "runtime/selection.hpp"

namespace gemm8::impl {

// The call's device is current for as long as the object lives.
template <class Problem>
class Call {
 public:
  // read(args, operands) checks the tensors, and gives their problem.
  template <class Args, class Read>
  Call(const Args& args, Purpose purpose, const Read& read)
      : queue_(args.queue),
        kernel_(args.kernel),
        plan_(args.plan != nullptr ? args.plan : startup_plan()),
        operands_(purpose),
        problem_(read(args, operands_)),
        device_(operands_.device()) {}

  void run();

  void workspace(size_t* bytes) const;
  void workspace_bound(size_t* bytes) const;
  void candidates(gemm8_candidate_visitor visit, void* user) const;
  void tune(gemm8_plan* plan, gemm8_tuning* tuning) const;

 private:
  ChoiceFor<Problem> choose() const;
  size_t needed_bytes(size_t kernel_bytes) const;

  gemm8_queue queue_;
  const char* kernel_;
  const gemm8_plan* plan_;
  Operands operands_;
  Problem problem_;
  Device device_;
  DeviceGuard guard_{device_};
};

// Hands body(call) the call that `read` makes of the arguments.
template <class Args, class Read, class Body>
gemm8_status with_call(const char* operation, const Args* args, Purpose purpose, const Read& read, const Body& body) {
  return guarded(operation, [&] {
    Call<std::invoke_result_t<Read, Args, Operands&>> call(size_checked("args", args), purpose, read);
    body(call);
  });
}

template <class Args, class Read>
gemm8_status run_call(const char* operation, const Args* args, const Read& read) {
  return with_call(operation, args, Purpose::kRun, read, [](auto& call) { call.run(); });
}

}  // namespace gemm8::impl
