// A subcommand's arguments, read with getopt_long: the package indexes carry no C++ parser to build against.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace gemm8::cli {

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Argument {
  enum Count { kAtMostOnce, kOnce, kAny };

  std::string name;   // "M" is positional, "--bias" is an option
  std::string value;  // what the help shows after an option's name; a flag has none
  std::string help;
  std::function<void(const std::string&)> store;  // throws UsageError with what it expected
  Count count = kAtMostOnce;
  std::string needs{};  // another argument, without which this one means nothing

  Argument& required() {
    count = kOnce;
    return *this;
  }
  Argument& only_with(const char* other) {
    needs = other;
    return *this;
  }
};

// Each stores into `target`, which must outlive the argument.
Argument flag(const char* name, bool& target, const char* help);
Argument text(const char* name, const char* value, std::string& target, const char* help);
Argument choice(const char* name, const std::vector<std::string>& choices, std::string& target, const char* help);
Argument whole_number(const char* name, int64_t& target, const char* help, int64_t lowest = 1,
                      int64_t highest = INT32_MAX);
Argument seconds(const char* name, double& target, const char* help);
// May be repeated, and as an option also splits at commas. Any value replaces the default.
Argument list(const char* name, std::vector<std::string>& target, const char* help);

// `argv[0]` is the subcommand. Returns false if the help was asked for.
bool parse(const std::vector<Argument>& arguments, int argc, char** argv);

std::string usage(const std::string& command, const std::vector<Argument>& arguments);
std::string help_line(const std::string& term, const std::string& help);

}  // namespace gemm8::cli
