// Reads a Hugging Face checkpoint's config.json, and the headers of its safetensors files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace gemm8::cli {

// A field is a path such as "quantization_config/quant_method". The fields of "text_config", the language part of a
// multimodal model, take precedence.
class Config {
 public:
  // `path` is the file, or its folder.
  explicit Config(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  bool has(const std::string& field) const;
  // The first of these synonyms that is present, or else the first of all.
  std::string first_of(std::initializer_list<const char*> fields) const;

  // A string, number or boolean as text. Anything else gives an empty text.
  std::string text(const std::string& field) const;
  // The paths of an object's or an array's elements.
  std::vector<std::string> elements(const std::string& field) const;
  // Without a fallback the field must be there.
  int64_t size(const std::string& field, int64_t fallback = 0) const;

  [[noreturn]] void refuse(const std::string& fault) const;

 private:
  const nlohmann::json& at(const std::string& field) const;

  std::filesystem::path path_;
  std::shared_ptr<const nlohmann::json> fields_;
};

struct StoredTensor {
  std::string name;
  std::vector<int64_t> sizes;
  std::string type = "BF16";  // as safetensors names it
};

// The tensors in the folder's safetensors files, whose values are not read. Throws if a file is missing or damaged.
std::vector<StoredTensor> stored_tensors(const std::filesystem::path& folder);

}  // namespace gemm8::cli
