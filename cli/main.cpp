// The gemm8 command's arguments. It exits with 0, with 1 after a wrong result or a failure, or with 2 for a bad
// argument.
#include <CLI/CLI.hpp>
#include <array>
#include <charconv>
#include <cstdio>

#include "commands.hpp"

namespace gemm8::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadArgument = 2;

// Decimal only: left to itself, the parser reads 010 as eight.
CLI::Validator whole_number(int64_t lowest, int64_t highest) {
  const auto read = [=](std::string& text) -> std::string {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size() || value < lowest || value > highest) {
      return "got '" + text + "', expected a whole number from " + std::to_string(lowest) + " to " +
             std::to_string(highest);
    }
    text = std::to_string(value);
    return "";
  };
  return {read, ""};
}

CLI::Validator positive() { return whole_number(1, INT32_MAX); }

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", std::string(version()));
    app_.require_subcommand(0, 1);
    app_.failure_message([](const CLI::App*, const CLI::Error& error) {
      return std::string("gemm8: ") + error.what() + "\nTry --help.\n";
    });
    add_info();
    add_bench();
    add_int8_gemm_test();
    add_explain();
    add_tune();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kBadArgument;
    }
    if (action_) return action_();
    std::fputs(app_.help().c_str(), stderr);
    return kBadArgument;
  }

 private:
  CLI::App* add(const char* name, const char* description, const std::function<int()>& action) {
    return app_.add_subcommand(name, description)->callback([this, action] { action_ = action; });
  }

  void add_sizes(CLI::App* command) {
    command->add_option("M", problem_.m, "Tokens")->required()->transform(positive());
    command->add_option("N", problem_.n, "Output channels")->required()->transform(positive());
    command->add_option("K", problem_.k, "Input channels")->required()->transform(positive());
  }

  void add_device(CLI::App* command) {
    command->add_option("--device", device_, "cpu, cuda or cuda:N; by default a GPU if there is one");
  }

  void add_kind(CLI::App* command) {
    command->add_option("--input", problem_.input, "The codes' type")
        ->check(CLI::IsMember(kInputs))
        ->capture_default_str();
    command->add_option("--output", problem_.output, "The result's type")
        ->check(CLI::IsMember(kOutputs))
        ->capture_default_str();
    command->add_option("--scales", problem_.scales, "What has a scale of its own")
        ->check(CLI::IsMember(kScales))
        ->capture_default_str();
    command->add_flag("--bias", problem_.bias, "Add a bias of the result's type");
    command->add_flag("--fast-accum", problem_.fast_accum, "Allow the short FP8 accumulator over all of K");
    command->add_flag("--constant-weight", problem_.constant_weight, "Let the weight be read early");
    command->add_flag("--batch-invariant", problem_.batch_invariant, "Keep a row's bits independent of M");
    add_device(command);
  }

  void add_one_product(CLI::App* command) {
    add_sizes(command);
    add_kind(command);
    command->add_option("--kernel", problem_.kernel, "Use this candidate");
    command->add_option("--plan", problem_.plan_path, "Use this plan's file");
    command->add_flag("--json", bench_.json, "Print JSON");
  }

  void add_info() {
    add("info", "Show the build, the devices and their kernels", [this] {
      return show_info(bench_.json);
    })->add_flag("--json", bench_.json, "Print JSON, with every kernel's name");
  }

  void add_bench() {
    CLI::App* command =
        add("bench", "Check and time one product", [this] { return bench(problem_, Device(device_), bench_); });
    add_one_product(command);
    command->add_option("--iters", bench_.iterations, "Calls to time; by default 200 on a GPU, 10 on the CPU")
        ->transform(positive());
    command->add_option("--dump", bench_.dump, "Write the operands and the result to this folder, as .npy");
  }

  void add_int8_gemm_test() {
    CLI::App* command = add("int8-gemm-test", "The same for INT8, with FasterTransformer's arguments", [this] {
      problem_.input = "int8";
      problem_.output = dtype_ == 0 ? "fp16" : "bf16";
      problem_.scales = std::array{"tensor", "token", "channel", "token-channel"}.at(mode_);
      return int8_gemm_test(problem_, Device(device_), bench_.iterations);
    });
    add_sizes(command);
    command->add_option("dtype", dtype_, "The result's type: 0 fp16, 1 bf16")
        ->required()
        ->transform(whole_number(0, 1));
    command->add_option("mode", mode_, "Scales: 0 tensor, 1 token, 2 channel, 3 both")
        ->required()
        ->transform(whole_number(0, 3));
    command->add_option("iters", bench_.iterations, "Calls to time")->required()->transform(positive());
    add_device(command);
  }

  void add_explain() {
    add_one_product(add("explain", "Show which kernel runs a product, and why",
                        [this] { return explain(problem_, Device(device_), bench_.json); }));
  }

  void add_tune() {
    CLI::App* command = add("tune", "Find the fastest kernels, and save them as a plan",
                            [this] { return tune(problem_, Device(device_), tune_); });
    command->add_option("shapes", tune_.shapes, "MxNxK, or NxK for each of --tokens");
    command->add_option("--plan", problem_.plan_path, "The plan's file, which is created or added to")->required();
    CLI::Option* config = command->add_option("--config", tune_.config, "Take shapes from a model's config.json");
    command->add_option("--ranks", tune_.ranks, "Its tensor-parallel ranks")->transform(positive())->needs(config);
    command->add_flag("--fused", tune_.fused, "Its q, k and v are one weight, and so are gate and up")->needs(config);
    command
        ->add_option("--tokens", tune_.tokens, "Counts and ranges, such as 1-64,256; by default powers of two to 4096")
        ->delimiter(',')
        ->allow_extra_args(false);
    command->add_option("--budget", tune_.budget_seconds, "Seconds for each problem; by default 0.25")
        ->check(CLI::Range(1e-6, 3600.0));
    add_kind(command);
  }

  CLI::App app_{"8-bit matrix products for LLM inference: out[M, N] = a[M, K] . w[N, K]^T", "gemm8"};
  std::function<int()> action_;
  Problem problem_;
  std::string device_;
  BenchOptions bench_;
  TuneOptions tune_;
  int dtype_ = 0;
  int mode_ = 0;
};

int complain(const char* message, int status) {
  std::fprintf(stderr, "gemm8: %s\n", message);
  return status;
}

}  // namespace
}  // namespace gemm8::cli

int main(int argc, char** argv) {
  using namespace gemm8::cli;
  try {
    const int status = CommandLine().run(argc, argv);
    return std::fflush(stdout) == 0 && std::ferror(stdout) == 0 ? status : complain("cannot write the output", kFailed);
  } catch (const gemm8::Error& error) {
    return complain(error.what(), error.status() == GEMM8_BAD_VALUE ? kBadArgument : kFailed);
  } catch (const std::bad_alloc&) {
    return complain("out of host memory", kFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailed);
  }
}
