// A valid product with a known result, for tests of what surrounds the kernels.
#pragma once

#include <gtest/gtest.h>

#include "gemm8/gemm8.hpp"
#include "support/tensor.hpp"

namespace gemm8::test {

inline Tensor filled(gemm8_type type, int64_t rows, int64_t cols, double value) {
  Tensor tensor(type, rows, cols);
  tensor.fill([=](int64_t, int64_t) { return value; });
  return tensor;
}

// Codes of 2 and 3, row scales of 1/2 and 1/4, and a bias of 1, to a poisoned float32 result.
class SmallProduct {
 public:
  SmallProduct(gemm8_device device, int64_t m, int64_t n, int64_t k, gemm8_type type = GEMM8_INT8)
      : a_(filled(type, m, k, 2)),
        w_(filled(type, n, k, 3)),
        scale_a_(filled(GEMM8_FLOAT32, m, 1, 0.5)),
        scale_w_(filled(GEMM8_FLOAT32, n, 1, 0.25)),
        bias_(filled(GEMM8_FLOAT32, 1, n, 1)),
        out_(GEMM8_FLOAT32, m, n),
        workspace_(allocate(device, kWorkspaceBytes)) {
    args.a = a_.input_on(device);
    args.w = w_.input_on(device);
    args.scale_a = {scale_a_.input_on(device), 1, GEMM8_WHOLE};
    args.scale_w = {scale_w_.input_on(device), 1, GEMM8_WHOLE};
    args.bias = as_vector(bias_.input_on(device));
    args.out = out_.result_on(device);
    args.queue = {nullptr, workspace_.get(), kWorkspaceBytes};
  }

  bool is_untouched() {
    out_.download();
    return out_.image() == Tensor(out_.type(), out_.rows(), out_.cols()).image();
  }

  bool is_right() {
    out_.download();
    return out_.image() ==
           filled(out_.type(), out_.rows(), out_.cols(), 0.75 * static_cast<double>(a_.cols()) + 1).image();
  }

  ProductArgs args;

 private:
  static constexpr size_t kWorkspaceBytes = size_t{8} << 20;

  Tensor a_, w_, scale_a_, scale_w_, bias_, out_;
  std::shared_ptr<std::byte> workspace_;
};

// Whether a call gave the status, with a message that starts with `message`.
inline ::testing::AssertionResult refused(gemm8_status got, gemm8_status status, std::string_view message) {
  if (got == status && std::string_view(gemm8_last_error()).starts_with(message)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "expected status " << status << ", " << message << "\n     got status " << got
                                       << ", " << (got != GEMM8_OK ? gemm8_last_error() : "");
}

template <class Args>
struct Mistake {
  void (*make)(Args&);
  gemm8_status status;
  std::string message;
};

template <class Args>
void expect_refusals(const std::string& name, gemm8_status (*call)(const Args*), const Args& valid,
                     const std::vector<Mistake<Args>>& mistakes) {
  EXPECT_TRUE(refused(call(nullptr), GEMM8_BAD_VALUE, name + ": args is null"));
  for (const Mistake<Args>& mistake : mistakes) {
    Args args = valid;
    mistake.make(args);
    EXPECT_TRUE(refused(call(&args), mistake.status, name + ": " + mistake.message));
  }
}

}  // namespace gemm8::test
