#include "arguments.hpp"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <sstream>
#include <utility>

namespace gemm8::cli {
namespace {

bool is_option(const Argument& argument) { return argument.name.starts_with("--"); }

template <class Number>
auto number_into(Number& target, Number lowest, Number highest, const std::string& expected) {
  return [=, &target](const std::string& word) {
    const char* last = word.data() + word.size();
    const auto [end, error] = std::from_chars(word.data(), last, target);
    if (error != std::errc{} || end != last || !(target >= lowest && target <= highest)) throw UsageError(expected);
  };
}

// Hands each word to its argument, and keeps count.
class Reader {
 public:
  explicit Reader(const std::vector<Argument>& arguments) : arguments_(arguments) {}

  void read(const Argument& argument, const std::string& word) {
    if (!given_.insert(argument.name).second && argument.count != Argument::kAny) {
      throw UsageError(argument.name + " is given twice: expected it once");
    }
    try {
      argument.store(word);
    } catch (const UsageError& expected) {
      throw UsageError(argument.name + ": got '" + word + "', expected " + expected.what());
    }
  }

  void read_positional(const std::string& word) {
    const auto next = std::ranges::find_if(arguments_, [&](const Argument& argument) {
      return !is_option(argument) && (argument.count == Argument::kAny || !given_.contains(argument.name));
    });
    if (next == arguments_.end()) throw UsageError("'" + word + "' is one argument too many");
    read(*next, word);
  }

  void check_complete() const {
    for (const Argument& argument : arguments_) {
      const bool given = given_.contains(argument.name);
      if (!given && argument.count == Argument::kOnce) throw UsageError(argument.name + " is required");
      if (given && !argument.needs.empty() && !given_.contains(argument.needs)) {
        throw UsageError(argument.name + " requires " + argument.needs);
      }
    }
  }

 private:
  const std::vector<Argument>& arguments_;
  std::set<std::string> given_;
};

}  // namespace

Argument flag(const char* name, bool& target, const char* help) {
  const auto store = [&target](const std::string& word) {
    const std::map<std::string, bool> meanings{{"", true},    {"true", true}, {"1", true},
                                               {"yes", true}, {"on", true},   {"false", false},
                                               {"0", false},  {"no", false},  {"off", false}};
    if (!meanings.contains(word)) throw UsageError("no value, true or false");
    target = meanings.at(word);
  };
  return {name, "", help, store, Argument::kAny};
}

Argument text(const char* name, const char* value, std::string& target, const char* help) {
  return {name, value, help, [&target](const std::string& word) { target = word; }};
}

Argument choice(const char* name, const std::vector<std::string>& choices, std::string& target, const char* help) {
  std::string listed;
  for (const std::string& one : choices) listed += (listed.empty() ? "" : ", ") + one;
  const auto store = [=, &target](const std::string& word) {
    if (std::ranges::find(choices, word) == choices.end()) throw UsageError("one of " + listed);
    target = word;
  };
  return {name, "NAME", help + (": " + listed + "; by default " + target), store};
}

Argument whole_number(const char* name, int64_t& target, const char* help, int64_t lowest, int64_t highest) {
  const std::string expected = "a whole number from " + std::to_string(lowest) + " to " + std::to_string(highest);
  return {name, "N", help, number_into(target, lowest, highest, expected)};
}

Argument seconds(const char* name, double& target, const char* help) {
  return {name, "SECONDS", help, number_into(target, 1e-6, 3600.0, "a number from 0.000001 to 3600")};
}

Argument list(const char* name, std::vector<std::string>& target, const char* help) {
  Argument argument{name, "LIST", help, {}, Argument::kAny};
  argument.store = [&target, separator = is_option(argument) ? ',' : '\0',
                    first = true](const std::string& word) mutable {
    if (std::exchange(first, false)) target.clear();
    std::istringstream items(word + separator);
    for (std::string item; std::getline(items, item, separator);) target.push_back(item);
  };
  return argument;
}

bool parse(const std::vector<Argument>& arguments, int argc, char** argv) {
  constexpr int kPositional = 1;
  constexpr int kFirstOption = 256;  // past every short option
  std::vector<option> options{{"help", no_argument, nullptr, 'h'}};
  for (int code = kFirstOption; const Argument& argument : arguments) {
    const int value = argument.value.empty() ? optional_argument : required_argument;
    if (is_option(argument)) options.push_back({argument.name.c_str() + 2, value, nullptr, code});
    ++code;
  }
  options.emplace_back();

  Reader reader(arguments);
  while (true) {
    // The words come in order. The digits are options only so that -5 arrives whole, and is refused as a number.
    const std::string word = optind < argc ? argv[optind] : "";
    const int code = getopt_long(argc, argv, "-:h0::1::2::3::4::5::6::7::8::9::", options.data(), nullptr);
    if (code == -1) break;
    if (code == 'h') return false;
    if (code == ':') throw UsageError(word + " needs a value");
    if (code == '?') throw UsageError(std::string(argv[0]) + " has no option " + word);
    if (code == kPositional || (code >= '0' && code <= '9')) {
      reader.read_positional(word);
    } else {
      reader.read(arguments[code - kFirstOption], optarg != nullptr ? optarg : "");
    }
  }
  for (; optind < argc; ++optind) reader.read_positional(argv[optind]);  // after --
  reader.check_complete();
  return true;
}

std::string usage(const std::string& command, const std::vector<Argument>& arguments) {
  std::string line = "Usage: " + command + " [OPTIONS]";
  std::string positionals;
  std::string options;
  for (const Argument& argument : arguments) {
    if (is_option(argument)) {
      const std::string term = argument.name + " " + argument.value;
      if (argument.count == Argument::kOnce) line += " " + term;
      options += help_line(term, argument.help);
    } else {
      line += argument.count == Argument::kAny ? " [" + argument.name + "...]" : " " + argument.name;
      positionals += help_line(argument.name, argument.help);
    }
  }
  return line + "\n\n" + positionals + options + help_line("-h, --help", "Print this help");
}

std::string help_line(const std::string& term, const std::string& help) {
  constexpr size_t kWidth = 22;
  return "  " + term + std::string(kWidth - std::min(term.size(), kWidth - 1), ' ') + help + "\n";
}

}  // namespace gemm8::cli
