// The gemm8 command's arguments. It exits with 0, with 1 after a wrong result or a failure, or with 2 for a bad
// argument.
#include <algorithm>
#include <array>
#include <cstdio>

#include "arguments.hpp"
#include "commands.hpp"
#include "scheme.hpp"

namespace gemm8::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadArgument = 2;

struct Command {
  std::string name;
  std::string summary;
  std::function<int()> action;
  std::vector<Argument> arguments{};

  void add(const Argument& argument) { arguments.push_back(argument); }
};

template <class Map>
std::vector<std::string> keys(const Map& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return names;
}

int print(const std::string& text, FILE* stream = stdout, int status = 0) {
  std::fputs(text.c_str(), stream);
  return status;
}

class CommandLine {
 public:
  CommandLine() {
    add_info();
    add_bench();
    add_int8_gemm_test();
    add_explain();
    add_tune();
    add("prefix", "Print the folder with the headers, the library and the CMake package", show_prefix);
  }

  int run(int argc, char** argv) {
    if (argc < 2) return print(help(), stderr, kBadArgument);
    const std::string name = argv[1];
    if (name == "-h" || name == "--help") return print(help());
    if (name == "--version") return print(std::string(version()) + "\n");
    const auto command = std::ranges::find(commands_, name, &Command::name);
    if (command == commands_.end()) throw UsageError("'" + name + "' is not a command");
    if (!parse(command->arguments, argc - 1, argv + 1)) {
      return print(command->summary + "\n" + usage("gemm8 " + name, command->arguments));
    }
    if (problem_.is_mxfp4() && given_.contains("--scales") && tune_.config.empty()) {
      throw UsageError("--scales is given, but mxfp4 has scales of its own, and activations by group");
    }
    return command->action();
  }

 private:
  std::string help() const {
    std::string text = "8-bit matrix products for LLM inference: out[M, N] = a[M, K] . w[N, K]^T\n";
    text += "Usage: gemm8 COMMAND [ARGUMENTS]\n\n";
    for (const Command& command : commands_) text += help_line(command.name, command.summary);
    return text + help_line("--version", "Print the version") +
           help_line("-h, --help", "Print this help, or after a command its own");
  }

  Command& add(const char* name, const char* summary, const std::function<int()>& action) {
    return commands_.emplace_back(Command{name, summary, action});
  }

  void add_sizes(Command& command) {
    command.add(whole_number("M", problem_.m, "Tokens").required());
    command.add(whole_number("N", problem_.n, "Output channels").required());
    command.add(whole_number("K", problem_.k, "Input channels").required());
  }

  void add_device(Command& command) {
    command.add(text("--device", "NAME", device_, "cpu, cuda or cuda:N; by default a GPU if there is one"));
  }

  Argument noted(Argument argument) {
    argument.store = [this, name = argument.name, store = argument.store](const std::string& value) {
      store(value);
      given_.insert(name);
    };
    return argument;
  }

  void add_kind(Command& command) {
    command.add(noted(
        choice("--input", keys(kInputs), problem_.input, "The operands' type; mxfp4 weights take fp8 activations")));
    command.add(noted(choice("--output", keys(kOutputs), problem_.output, "The result's type")));
    command.add(noted(choice("--scales", keys(kScales), problem_.scales, "The scales' granularity")));
    command.add(whole_number("--groups", problem_.groups, "A grouped product: the M rows are so many equal groups"));
    command.add(whole_number("--batch", problem_.batch, "A batched product, of so many entries"));
    command.add(
        whole_number("--experts", problem_.experts, "An expert layer, with K channels in and out, and N between"));
    command.add(
        whole_number("--top-k", problem_.top_k, "The experts that a token takes; by default 1").only_with("--experts"));
    command.add(flag("--mlp", problem_.mlp, "A gated MLP, with K channels in and out, and N between"));
    command.add(flag("--bias", problem_.bias, "Add a bias of the result's type"));
    command.add(flag("--fast-accum", problem_.fast_accum, "Allow the short FP8 accumulator over all of K"));
    command.add(flag("--constant-weight", problem_.constant_weight, "Let the weight be read early"));
    command.add(flag("--batch-invariant", problem_.batch_invariant, "Keep a row's bits independent of M"));
    add_device(command);
  }

  void add_float_input(Command& command) {
    command.add(flag("--linear", problem_.linear, "A linear layer, which quantizes floats of the result's type"));
    command.add(flag("--norm", problem_.norm, "A layer adds a residual and applies RMSNorm first"));
  }

  void add_one_product(Command& command) {
    add_sizes(command);
    add_kind(command);
    command.add(text("--kernel", "NAME", problem_.kernel, "Use this candidate"));
    command.add(text("--plan", "FILE", problem_.plan_path, "Use this plan"));
    command.add(flag("--json", bench_.json, "Print JSON"));
  }

  void add_info() {
    Command& command =
        add("info", "Show the build, the devices and their kernels", [this] { return show_info(bench_.json); });
    command.add(flag("--json", bench_.json, "Print JSON, with every kernel's name"));
  }

  void add_bench() {
    Command& command = add("bench", "Check and time one product or layer",
                           [this] { return bench(problem_, Device(device_), bench_); });
    add_one_product(command);
    command.add(whole_number("--iters", bench_.iterations, "Calls to time; by default 200 on a GPU, 10 on the CPU"));
    command.add(text("--dump", "FOLDER", bench_.dump, "Write the operands and the result there, as .npy"));
  }

  void add_int8_gemm_test() {
    Command& command =
        add("int8-gemm-test", "Check and time an INT8 product, with FasterTransformer's arguments", [this] {
          problem_.input = "int8";
          problem_.output = dtype_ == 0 ? "fp16" : "bf16";
          problem_.scales = std::array{"tensor", "token", "channel", "token-channel"}.at(mode_);
          return int8_gemm_test(problem_, Device(device_), bench_.iterations);
        });
    add_sizes(command);
    command.add(whole_number("dtype", dtype_, "The result's type: 0 fp16, 1 bf16", 0, 1).required());
    command.add(whole_number("mode", mode_, "Scales: 0 tensor, 1 token, 2 channel, 3 both", 0, 3).required());
    command.add(whole_number("iters", bench_.iterations, "Calls to time").required());
    add_device(command);
  }

  void add_explain() {
    Command& command = add("explain", "Show which kernel runs a product or layer, and why",
                           [this] { return explain(problem_, Device(device_), bench_.json); });
    add_one_product(command);
    add_float_input(command);
  }

  // An option that is given overrules the checkpoint. MXFP4 does so for its experts alone.
  Problem kind_to_tune() {
    if (tune_.config.empty()) return problem_;
    Problem usual = problem_;
    usual.input = Problem().input;
    const Scheme scheme = scheme_of(Config(tune_.config), usual);
    Problem kind = scheme.kind;
    if (scheme.experts_alone()) kind.scales = usual.scales;
    if (given_.contains("--input")) tune_.expert_input = problem_.input;
    if (given_.contains("--input") && !problem_.is_mxfp4()) kind.input = problem_.input;
    if (given_.contains("--output")) kind.output = problem_.output;
    if (given_.contains("--scales")) kind.scales = problem_.scales;
    if (kind.scales.empty()) {
      throw Error(GEMM8_BAD_VALUE, tune_.config + " has " +
                                       (scheme.lacking.empty() ? "" : scheme.lacking + " weights, ") +
                                       "a scheme that tune lacks: give --input and --scales");
    }
    return kind;
  }

  void add_tune() {
    Command& command = add("tune", "Find the fastest kernels, and save them as a plan", [this] {
      const Problem kind = kind_to_tune();
      return tune(kind, Device(device_), tune_);
    });
    command.add(list("shapes", tune_.shapes, "MxNxK, or NxK for each of --tokens"));
    command.add(text("--plan", "FILE", problem_.plan_path, "The plan, which is created or added to").required());
    command.add(text("--config", "PATH", tune_.config, "Take shapes, types and scales from a model's folder"));
    command.add(
        whole_number("--ranks", tune_.sharding.ranks, "The model's tensor-parallel size").only_with("--config"));
    command.add(
        whole_number("--expert-ranks", tune_.sharding.expert_ranks, "Its expert-parallel size").only_with("--config"));
    command.add(flag("--fused", tune_.sharding.fused, "Merge its weights as vLLM does, such as q, k and v")
                    .only_with("--config"));
    command.add(flag("--dry-run", tune_.dry_run, "List its shapes, and tune nothing").only_with("--config"));
    command.add(
        list("--tokens", tune_.tokens, "Counts and ranges, such as 1-64,256; by default powers of two to 4096"));
    command.add(seconds("--budget", tune_.budget_seconds, "Time for each problem; by default 0.25"));
    add_kind(command);
    add_float_input(command);
  }

  std::vector<Command> commands_;
  Problem problem_;
  std::set<std::string> given_;
  std::string device_;
  BenchOptions bench_;
  TuneOptions tune_;
  int64_t dtype_ = 0;
  int64_t mode_ = 0;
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
  } catch (const UsageError& error) {
    return complain((std::string(error.what()) + "\nTry --help.").c_str(), kBadArgument);
  } catch (const gemm8::Error& error) {
    return complain(error.what(), error.status() == GEMM8_BAD_VALUE ? kBadArgument : kFailed);
  } catch (const std::bad_alloc&) {
    return complain("out of host memory", kFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), kFailed);
  }
}
