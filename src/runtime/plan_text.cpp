#include "runtime/plan_text.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace gemm8::impl {
namespace {

using Json = nlohmann::json;

constexpr int kFormat = 1;
constexpr int kMaxDepth = 16;

template <class... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  throw DamagedPlan(concat(parts...));
}

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

// The parser has no limit on depth, and would take a zero byte for the end of the text.
// It would also refuse the comma that deleting a list's last line leaves, so the result has a space there.
std::string checked(std::string text, const std::string& source) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    damaged(source, ": line 1 starts with the byte-order mark of UTF-16: expected UTF-8");
  }
  int line = 1;
  int depth = 0;
  bool quoted = false;
  bool escaped = false;
  char* last = nullptr;  // outside strings, and no white space
  for (char& byte : text) {
    if (byte == '\n') ++line;
    if (byte == '\0') damaged(source, ": line ", line, " has a zero byte: expected UTF-8 text");
    if (byte == '"' && !escaped) quoted = !quoted;
    escaped = byte == '\\' && !escaped;
    if (quoted) continue;
    if (byte == ']' && last != nullptr && *last == ',') *last = ' ';
    if (static_cast<unsigned char>(byte) > ' ') last = &byte;
    if (byte == ']' || byte == '}') --depth;
    if ((byte == '[' || byte == '{') && ++depth > kMaxDepth) {
      damaged(source, ": line ", line, " is nested too deeply: expected a depth of at most ", kMaxDepth);
    }
  }
  return text;
}

Json parse_json(std::string_view text, const std::string& source) {
  try {
    return Json::parse(checked(std::string(text), source));
  } catch (const Json::exception& error) {
    // Between the parser's own error code and its quotation of the text, which may be long and need not be UTF-8.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    damaged(source, ": ", message.substr(0, std::min<size_t>(message.find("; last read"), 200)));
  }
}

// The members of one object, each of which is either what it should be, or named in an error.
class Fields {
 public:
  Fields(const Json& object, std::string place) : object_(object), place_(std::move(place)) {
    if (!object.is_object()) damaged(place_, " is ", excerpt(object), ": expected an object");
  }

  template <class Test>
  const Json& get(const char* name, const char* expected, Test is_valid) const {
    const auto member = object_.find(name);
    if (member == object_.end()) damaged(place_, " lacks \"", name, "\": expected ", expected);
    if (!std::invoke(is_valid, *member))
      damaged(place_, " has \"", name, "\": ", excerpt(*member), ": expected ", expected);
    return *member;
  }

  std::string text(const char* name) const { return get(name, "a string", &Json::is_string); }

  // Some tools write every number with a fraction.
  int64_t count(const char* name) const {
    const std::string expected = "a whole number from 1 to " + std::to_string(kMaxSide);
    return get(name, expected.c_str(), [](const Json& value) {
      return value.is_number() && value >= 1 && value <= kMaxSide && value == std::floor(value.get<double>());
    });
  }

  int64_t count_or_zero(const char* name) const { return object_.contains(name) ? count(name) : 0; }

  bool flag(const char* name) const { return get(name, "true or false", &Json::is_boolean); }
  bool flag_or_false(const char* name) const { return object_.contains(name) && flag(name); }

  std::set<std::string> names(const char* name) const {
    return get(name, "a list of strings", [](const Json& value) {
      return value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_string));
    });
  }

  double time(const char* name) const {
    return object_.contains(name) ? get(name, "a number", &Json::is_number).get<double>() : 0;
  }

 private:
  const Json& object_;
  std::string place_;
};

void read_entry(const Fields& fields, PlanEntries& entries) {
  PlanKey key;
  key.device = fields.text("device");
  key.input = fields.text("input");
  key.output = fields.text("output");
  key.scale_a = fields.text("scale_a");
  key.scale_w = fields.text("scale_w");
  key.options = fields.names("options");
  key.aligned = fields.flag("aligned");
  key.n = fields.count("n");
  key.k = fields.count("k");
  key.groups = fields.count_or_zero("groups");
  key.top_k = fields.count_or_zero("top_k");
  const int64_t m = fields.count("m");
  key.bucket = bucket_of(m);
  entries[key] = {fields.text("kernel"), m, fields.time("kernel_us"), fields.time("default_us"),
                  fields.flag_or_false("gemm_only")};
}

std::string print_entry(const PlanKey& key, const PlanEntry& entry) {
  nlohmann::ordered_json object{{"device", key.device},
                                {"input", key.input},
                                {"output", key.output},
                                {"scale_a", key.scale_a},
                                {"scale_w", key.scale_w},
                                {"options", key.options},
                                {"aligned", key.aligned},
                                {"groups", key.groups},
                                {"top_k", key.top_k},
                                {"n", key.n},
                                {"k", key.k},
                                {"m", entry.m},
                                {"kernel", entry.kernel},
                                {"kernel_us", entry.kernel_us},
                                {"default_us", entry.default_us}};
  if (key.groups == 0) object.erase("groups");
  if (key.top_k == 0) object.erase("top_k");
  if (entry.gemm_only) object["gemm_only"] = true;
  std::string line;
  for (const auto& [name, value] : object.items()) {
    line +=
        (line.empty() ? "{\"" : ", \"") + name + "\": " + value.dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return line + "}";
}

}  // namespace

PlanEntries parse_plan(std::string_view text, const std::string& source) {
  if (text.size() > kMaxPlanBytes) {
    fail(GEMM8_BAD_PLAN, source, " is too large: expected a plan of at most ", kMaxPlanBytes >> 20, " MiB");
  }
  const Json document = parse_json(text, source);
  if (!document.contains("gemm8_plan")) {
    fail(GEMM8_BAD_PLAN, source, " is JSON, but no plan: expected an object with \"gemm8_plan\": ", kFormat);
  }
  const Fields top(document, source);
  if (const int64_t format = top.count("gemm8_plan"); format > kFormat) {
    fail(GEMM8_BAD_PLAN, source, " has format ", format, ", but gemm8 " GEMM8_VERSION " reads up to ", kFormat,
         ": use a later release, or tune into another file");
  }
  PlanEntries entries;
  size_t index = 0;
  for (const Json& entry : top.get("entries", "a list", &Json::is_array)) {
    read_entry(Fields(entry, concat(source, ": entries[", index++, "]")), entries);
  }
  return entries;
}

// One entry a line, in a fixed order, so that plans can be searched and compared as text.
std::string print_plan(const PlanEntries& entries) {
  std::string text = concat("{\n  \"gemm8_plan\": ", kFormat, ",\n  \"entries\": [");
  const char* separator = "\n    ";
  for (const auto& [key, entry] : entries) text += std::exchange(separator, ",\n    ") + print_entry(key, entry);
  text += entries.empty() ? "]\n}\n" : "\n  ]\n}\n";
  if (text.size() > kMaxPlanBytes) {
    fail(GEMM8_BAD_PLAN, "the plan's ", entries.size(), " entries would not load again: expected at most ",
         kMaxPlanBytes >> 20, " MiB of text");
  }
  return text;
}

}  // namespace gemm8::impl
