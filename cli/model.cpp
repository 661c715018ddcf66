#include "model.hpp"

#include <filesystem>
#include <fstream>
#include <gemm8/gemm8.hpp>
#include <nlohmann/json.hpp>
#include <regex>

namespace gemm8::cli {
namespace {

class Config {
 public:
  explicit Config(const std::filesystem::path& path)
      : path_(std::filesystem::is_directory(path) ? path / "config.json" : path) {
    if (!std::filesystem::is_regular_file(path_)) refuse("is not a file: expected a model's config.json");
    try {
      const std::string text(std::istreambuf_iterator<char>(std::ifstream(path_).rdbuf()), {});
      fields_ = nlohmann::json::parse(std::regex_replace(text, std::regex("-?Infinity|NaN"), "null"));  // Python's
    } catch (const nlohmann::json::exception& error) {
      refuse(std::string("is not JSON: ") + error.what());
    }
    if (has("text_config")) fields_.merge_patch(nlohmann::json(fields_["text_config"]));  // the language part
  }

  // What a JSON pointer names, or null.
  nlohmann::json at(const std::string& pointer) const {
    const nlohmann::json::json_pointer place(pointer);
    return fields_.contains(place) ? fields_[place] : nlohmann::json();
  }

  std::filesystem::path beside(const char* name) const { return path_.parent_path() / name; }

  bool has(const char* name) const { return fields_.contains(name) && !fields_[name].is_null(); }

  // Without a fallback the field must be there.
  int64_t size(const char* name, int64_t fallback = 0) const {
    if (!has(name) && fallback > 0) return fallback;
    if (!has(name) || !fields_[name].is_number_integer() || fields_[name] < 1 || fields_[name] > 1 << 24) {
      const bool shown = has(name) && fields_[name].is_primitive();
      refuse(std::string("has ") + (shown ? fields_[name].dump() : "no number") + " for \"" + name +
             "\": expected a whole number from 1 to 2^24; for other kinds of model, give shapes as MxNxK");
    }
    return fields_[name];
  }

  int64_t share(int64_t total, const char* what, int64_t ranks) const {
    if (total % ranks == 0) return total / ranks;
    refuse("has " + std::to_string(total) + " " + what + ": expected a multiple of --ranks, " + std::to_string(ranks));
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    throw Error(GEMM8_BAD_VALUE, path_.string() + " " + fault);
  }

 private:
  std::filesystem::path path_;
  nlohmann::json fields_;
};

std::set<WeightShape> gpt2_projections(const Config& config, int64_t ranks) {
  const int64_t width = config.size("n_embd");
  const int64_t heads = config.size("n_head");
  const int64_t attention = config.share(heads, "attention heads", ranks) * (width / heads);
  const int64_t inner = config.share(config.size("n_inner", 4 * width), "inner channels", ranks);
  return {{3 * attention, width}, {width, attention}, {inner, width}, {width, inner}};
}

// The name in kScales of a compressed-tensors group's scales.
std::string scales_of(const Config& config, const std::string& group) {
  const nlohmann::json weights = config.at(group + "/weights/strategy");
  const nlohmann::json inputs = config.at(group + "/input_activations/strategy");
  if (config.at(group + "/weights/num_bits") != 8) return "";
  if (weights == "block" && inputs == "group") return "block";
  if (weights == "tensor" && (inputs == "tensor" || inputs == "token")) return inputs;
  if (weights == "channel" && inputs == "tensor") return "channel";
  return weights == "channel" && inputs == "token" ? "token-channel" : "";
}

std::string modelopt_scales(const nlohmann::json& algorithm) {
  if (algorithm == "FP8") return "tensor";
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return "token-channel";
  return algorithm == "FP8_PB_WO" || algorithm == "fp8_pb_wo" ? "block" : "";
}

}  // namespace

Problem kind_of(const std::string& path, Problem kind) {
  const Config config(path);
  for (const nlohmann::json& type : {config.at("/torch_dtype"), config.at("/dtype")}) {
    if (type.is_string() && kOutputs.contains(type)) kind.output = type;
  }
  const std::string scheme = config.has("quantization_config") ? "/quantization_config" : "/compression_config";
  const nlohmann::json method = config.at(scheme + "/quant_method");
  if (const auto modelopt = config.beside("hf_quant_config.json"); std::filesystem::exists(modelopt)) {
    kind.scales = modelopt_scales(Config(modelopt).at("/quantization/quant_algo"));
  } else if (method == "modelopt") {
    kind.scales = modelopt_scales(config.at(scheme + "/quant_algo"));
  } else if (method == "fp8") {
    const bool is_static = config.at(scheme + "/activation_scheme") == "static";
    kind.scales = config.at(scheme + "/weight_block_size").is_array() ? "block" : is_static ? "tensor" : "token";
  } else if (!method.is_null() && method != "fbgemm_fp8") {
    kind.scales = "";
    const nlohmann::json groups = config.at(scheme + "/config_groups");
    for (const auto& item : groups.items()) {
      const std::string group = (nlohmann::json::json_pointer(scheme) / "config_groups" / item.key()).to_string();
      if (kind.scales = scales_of(config, group); kind.scales.empty()) continue;
      kind.input = config.at(group + "/weights/type") == "float" ? "fp8" : "int8";
      break;
    }
  }
  return kind;
}

std::set<WeightShape> projections_of(const std::string& path, int64_t ranks, bool fused) {
  const Config config(path);
  if (config.has("n_embd")) return gpt2_projections(config, ranks);
  if (config.has("kv_lora_rank"))
    config.refuse("describes latent attention, whose shapes vary by engine: give them as MxNxK");

  const int64_t width = config.size("hidden_size");
  const int64_t heads = config.size("num_attention_heads");
  const int64_t head_size = config.size("head_dim", width / heads);
  const int64_t key_heads = config.size("num_key_value_heads", heads);
  const int64_t queries = config.share(heads, "attention heads", ranks) * head_size;
  // With fewer key heads than ranks, each rank has a copy of one.
  const int64_t keys = config.share(std::max(key_heads, ranks), "key-value heads", ranks) * head_size;

  std::set<WeightShape> shapes{{width, queries}, {fused ? queries + 2 * keys : queries, width}};
  if (!fused) shapes.insert({keys, width});
  const auto add_mlp = [&](const char* field) {
    const int64_t inner = config.share(config.size(field), "inner channels", ranks);
    shapes.insert({{fused ? 2 * inner : inner, width}, {width, inner}});
  };
  add_mlp("intermediate_size");
  if (config.has("moe_intermediate_size")) add_mlp("moe_intermediate_size");
  for (const char* field : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (!config.has(field) || !config.has("num_experts_per_tok")) continue;
    const int64_t inner = config.size("moe_intermediate_size", config.size("intermediate_size"));
    shapes.insert(
        {config.share(inner, "inner channels", ranks), width, config.size(field), config.size("num_experts_per_tok")});
  }
  return shapes;
}

}  // namespace gemm8::cli
