// The subcommands, once their arguments are parsed. Each returns the exit status, or throws.
#pragma once

#include "device.hpp"
#include "model.hpp"
#include "problem.hpp"

namespace gemm8::cli {

int show_info(bool json);
int show_prefix();
int explain(const Problem& problem, const Device& device, bool json);

struct BenchOptions {
  int64_t iterations = 0;  // 0: suited to the device
  bool json = false;
  std::string dump;
};

int bench(const Problem& problem, const Device& device, const BenchOptions& options);
int int8_gemm_test(const Problem& problem, const Device& device, int64_t iterations);

struct TuneOptions {
  std::vector<std::string> shapes;
  std::string config;
  Sharding sharding;
  std::string expert_input;  // if not empty, it overrules the type that the checkpoint's experts have
  bool dry_run = false;
  std::vector<std::string> tokens{"1", "2", "4", "8", "16", "32", "64", "128", "256", "512", "1024", "2048", "4096"};
  double budget_seconds = 0;
};

// `kind` has everything but the sizes.
int tune(const Problem& kind, const Device& device, const TuneOptions& options);

}  // namespace gemm8::cli
