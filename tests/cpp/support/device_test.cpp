#include "support/device_test.hpp"

#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "core/backend.hpp"

namespace gemm8::test {
namespace {

constexpr int kPrintedInFull = 10;
constexpr int kPrintedForOneKernel = 4;
constexpr int kListed = 24;
constexpr std::string_view kQuantizing = ".quantizing";

std::array<char, 1024> running{};

void say_what_was_running(int signal) {
  std::ignore = write(STDERR_FILENO, running.data(), std::strlen(running.data()));
  _exit(128 + signal);
}

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no test writes these
  return value != nullptr ? value : otherwise;
}

}  // namespace

std::string why_unusable(gemm8_device device) {
  try {
    if (device.kind == GEMM8_CUDA) impl::cuda_backend().hardware(device.index);
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

bool is_selected(const std::string& kernel) {
  std::istringstream parts(setting("GEMM8_TEST_KERNELS", ""));
  bool restricted = false;
  bool named = false;
  for (std::string part; std::getline(parts, part, ',');) {
    if (!part.starts_with('-')) {
      restricted = true;
      named = named || kernel.find(part) != std::string::npos;
    } else if (kernel.find(part.substr(1)) != std::string::npos) {
      return false;
    }
  }
  return named || !restricted;
}

bool is_one_launch(const std::string& kernel) { return kernel.find(kQuantizing) != std::string::npos; }

std::string gemm_within(std::string kernel) {
  if (is_one_launch(kernel)) kernel.erase(kernel.find(kQuantizing), kQuantizing.size());
  return kernel;
}

std::string refusal(gemm8_status status) {
  return status == GEMM8_OK ? "" : "  status " + std::to_string(status) + ": " + gemm8_last_error() + "\n";
}

void for_random_seeds(double share, const std::function<void(uint64_t)>& problem) {
  const uint64_t first = std::stoull(setting("GEMM8_TEST_SEED", "1"));
  const double count = share * std::stod(setting("GEMM8_TEST_PROBLEMS", "200"));
  for (uint64_t index = 0; static_cast<double>(index) < count; ++index) problem(first + index);
}

bool DeviceTest::on_hopper() {
  if (!on_gpu()) return false;
  const impl::Hardware& hardware = impl::cuda_backend().hardware(0);
  return hardware.capability == 90 && hardware.tier == impl::Tier::kTuned;
}

void DeviceTest::SetUp() {
  if (const std::string reason = why_unusable(device()); !reason.empty()) GTEST_SKIP() << reason;
  std::ignore = std::signal(SIGTERM, say_what_was_running);
}

void DeviceTest::check(const std::string& kernel, const std::string& problem, const std::function<std::string()>& run) {
  std::ignore =
      std::snprintf(running.data(), running.size(), "\nEnded during %s on %s\n", kernel.c_str(), problem.c_str());
  std::string wrong;
  try {
    wrong = run();
  } catch (const std::exception& error) {
    // A GPU that has faulted refuses all later work, so the test ends here.
    throw std::runtime_error(kernel + " on " + problem + ": " + error.what());
  }
  running[0] = '\0';
  for (Tally* tally : {&kernels_[kernel], &problems_[problem]}) {
    ++tally->runs;
    tally->failures += wrong.empty() ? 0 : 1;
  }
  const bool is_news = kernels_[kernel].failures <= kPrintedForOneKernel && problems_[problem].failures <= 2;
  if (!wrong.empty() && is_news && ++printed_ <= kPrintedInFull) {
    ADD_FAILURE() << kernel << " on " << problem << "\n" << wrong;
  }
}

std::string DeviceTest::list_failures(const std::map<std::string, Tally>& tallies, const char* separator) {
  std::ostringstream text;
  int failed = 0;
  for (const auto& [name, tally] : tallies) {
    if (tally.failures > 0 && ++failed <= kListed) {
      text << separator << name << " (" << tally.failures << "/" << tally.runs << ")";
    }
  }
  return std::to_string(failed) + " of " + std::to_string(tallies.size()) + " failed:" + text.str();
}

void DeviceTest::TearDown() {
  if (printed_ == 0) return;
  ADD_FAILURE() << "Kernels, " << list_failures(kernels_, " ") << "\nProblems, " << list_failures(problems_, "\n  ");
}

}  // namespace gemm8::test
