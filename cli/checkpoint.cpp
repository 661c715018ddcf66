#include "checkpoint.hpp"

#include <fstream>
#include <gemm8/gemm8.hpp>
#include <nlohmann/json.hpp>
#include <set>

namespace gemm8::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr uint64_t kLongestJson = 100'000'000;  // safetensors' own limit on a header

[[noreturn]] void refuse_file(const fs::path& path, const std::string& fault) {
  throw Error(GEMM8_BAD_VALUE, path.string() + " " + fault);
}

std::string read_bytes(const fs::path& path, uint64_t offset, uint64_t bytes) {
  std::string text(bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(static_cast<std::streamoff>(offset)).read(text.data(), static_cast<std::streamsize>(bytes))) {
    refuse_file(path, "cannot be read");
  }
  return text;
}

json parse(const fs::path& path, const std::string& text) {
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    refuse_file(path, std::string("is not JSON: ") + error.what());
  }
}

json read_json(const fs::path& path) {
  if (fs::file_size(path) > kLongestJson) refuse_file(path, "has over 100 MB: expected a model's JSON file");
  std::string text = read_bytes(path, 0, fs::file_size(path));
  if (text.find('\0') < 4) refuse_file(path, "has zero bytes, as UTF-16 and UTF-32 do: save it as UTF-8");
  for (const std::string_view word : {"Infinity", "NaN"}) {  // Python writes these, which JSON lacks
    for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at)) {
      text.replace(at, word.size(), "0.5" + std::string(word.size() - 3, '0'));
    }
  }
  return parse(path, text);
}

// Some tools write 8 as 8.0.
bool is_size(const json& value, int64_t lowest, int64_t highest) {
  return value.is_number() && value >= lowest && value <= highest && value == value.get<int64_t>();
}

// The file starts with the header's length, as 8 little-endian bytes.
json read_header(const fs::path& path) {
  if (!fs::is_regular_file(path)) refuse_file(path, "is missing");
  uint64_t length = 0;
  if (fs::file_size(path) > sizeof length) read_bytes(path, 0, sizeof length).copy(reinterpret_cast<char*>(&length), 8);
  if (length == 0 || length > std::min(kLongestJson, fs::file_size(path) - sizeof length)) {
    refuse_file(path, "has no whole safetensors header");
  }
  return parse(path, read_bytes(path, sizeof length, length));
}

std::set<fs::path> shards_in(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  if (fs::exists(folder / "model.safetensors") || !fs::exists(index)) return {folder / "model.safetensors"};
  const json fields = read_json(index);
  if (!fields.contains("weight_map")) refuse_file(index, "has no weight_map");
  std::set<std::string> names;
  for (const json& name : fields["weight_map"]) {
    if (!name.is_string()) refuse_file(index, "has something other than a file's name in its weight_map");
    names.insert(name.get<std::string>());
  }
  std::set<fs::path> shards;
  for (const std::string& name : names) shards.insert(folder / name);
  return shards;
}

}  // namespace

Config::Config(const fs::path& path) : path_(fs::is_directory(path) ? path / "config.json" : path) {
  if (!fs::is_regular_file(path_)) refuse("is not a file: expected a model's config.json");
  fields_ = std::make_shared<const json>(read_json(path_));
}

const json& Config::at(const std::string& field) const {
  static const json absent;
  for (const char* root : {"/text_config/", "/"}) {
    const json::json_pointer place(root + field);
    if (fields_->contains(place) && !fields_->at(place).is_null()) return fields_->at(place);
  }
  return absent;
}

bool Config::has(const std::string& field) const { return !at(field).is_null(); }

std::string Config::first_of(std::initializer_list<const char*> fields) const {
  for (const char* field : fields) {
    if (has(field)) return field;
  }
  return *fields.begin();
}

std::string Config::text(const std::string& field) const {
  const json& value = at(field);
  if (value.is_string()) return value.get<std::string>();
  if (is_size(value, 0, INT32_MAX)) return std::to_string(value.get<int64_t>());
  return value.is_number() || value.is_boolean() ? value.dump() : "";
}

std::vector<std::string> Config::elements(const std::string& field) const {
  std::vector<std::string> paths;
  if (!at(field).is_structured()) return paths;
  for (const auto& item : at(field).items()) paths.push_back(field + (json::json_pointer() / item.key()).to_string());
  return paths;
}

int64_t Config::size(const std::string& field, int64_t fallback) const {
  const json& value = at(field);
  if (value.is_null() && fallback > 0) return fallback;
  if (!is_size(value, 1, 1 << 24)) {
    refuse("has " + (value.is_null() || value.is_structured() ? "no number" : value.dump()) + " for \"" + field +
           "\": expected a whole number from 1 to 2^24; for other kinds of model, give shapes as NxK");
  }
  return value;
}

void Config::refuse(const std::string& fault) const { refuse_file(path_, fault); }

std::vector<StoredTensor> stored_tensors(const fs::path& folder) {
  std::vector<StoredTensor> tensors;
  for (const fs::path& shard : shards_in(folder)) {
    const json header = read_header(shard);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto is_side = [](const json& size) { return is_size(size, 0, INT32_MAX); };
      if (!entry.contains("dtype") || !entry["dtype"].is_string() || !entry.contains("shape") ||
          !entry["shape"].is_array() || !std::all_of(entry["shape"].begin(), entry["shape"].end(), is_side)) {
        refuse_file(shard, "has no type or shape for " + name);
      }
      tensors.push_back({name, entry["shape"].get<std::vector<int64_t>>(), entry["dtype"].get<std::string>()});
    }
  }
  return tensors;
}

}  // namespace gemm8::cli
