// The fixture of tests that run on each device. Three variables of the environment steer them:
//   GEMM8_TEST_KERNELS   parts of kernel names, with commas between. Only those run; "-part" leaves some out.
//   GEMM8_TEST_PROBLEMS  how many random problems to try
//   GEMM8_TEST_SEED      where the random problems start
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>

#include "gemm8/gemm8.h"

namespace gemm8::test {

// Why the device cannot be used, or nothing.
std::string why_unusable(gemm8_device device);

bool is_selected(const std::string& kernel);

// Whether a kernel of gemm8_linear quantizes by itself; and the name of its GEMM, which any other has too.
bool is_one_launch(const std::string& kernel);
std::string gemm_within(std::string kernel);

// Empty for GEMM8_OK, else the library's message.
std::string refusal(gemm8_status status);

// Calls `problem` with `share` of the seeds that the environment asks for.
void for_random_seeds(double share, const std::function<void(uint64_t seed)>& problem);

class DeviceTest : public ::testing::TestWithParam<int32_t> {
 public:
  static gemm8_device device() { return {GetParam(), 0}; }
  static bool on_gpu() { return GetParam() == GEMM8_CUDA; }
  static bool on_hopper();  // with its own kernels as the default

  // `run` returns what is wrong, or nothing. A failure does not end the test, and only the first few are printed in
  // full. If the program is ended by SIGTERM meanwhile, as `timeout` ends a hang, it says what was running.
  void check(const std::string& kernel, const std::string& problem, const std::function<std::string()>& run);

 protected:
  void SetUp() override;
  void TearDown() override;

 private:
  struct Tally {
    int runs = 0;
    int failures = 0;
  };
  static std::string list_failures(const std::map<std::string, Tally>& tallies, const char* separator);

  std::map<std::string, Tally> kernels_;
  std::map<std::string, Tally> problems_;
  int printed_ = 0;
};

// The tests of `Suite` become Suite.Name/cpu and Suite.Name/cuda.
// NOLINTBEGIN(bugprone-macro-parentheses): it is a name
#define GEMM8_ON_EACH_DEVICE(Suite)                                           \
  using Suite = ::gemm8::test::DeviceTest;                                    \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(GEMM8_CPU, GEMM8_CUDA), \
                           [](const auto& test) { return test.param == GEMM8_CPU ? "cpu" : "cuda"; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace gemm8::test
