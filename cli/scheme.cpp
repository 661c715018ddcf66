#include "scheme.hpp"

namespace gemm8::cli {
namespace {

std::string block_scales(const Config& config, const std::string& sides) {
  const bool other = config.has(sides) && (config.text(sides + "/0") != "128" || config.text(sides + "/1") != "128");
  return other ? "" : "block";
}

// The name in kScales of two strategies, as compressed-tensors calls them. `sides` is the field with a block's sides.
std::string scales_named(const Config& config, const std::string& weights, const std::string& inputs,
                         const std::string& sides) {
  if (weights == "block" && inputs == "group") return block_scales(config, sides);
  if (weights == "tensor" && (inputs == "tensor" || inputs == "token")) return inputs;
  if (weights == "channel" && inputs == "tensor") return "channel";
  return weights == "channel" && inputs == "token" ? "token-channel" : "";
}

std::string scales_of(const Config& config, const std::string& group) {
  if (config.text(group + "/weights/num_bits") != "8") return "";
  return scales_named(config, config.text(group + "/weights/strategy"),
                      config.text(group + "/input_activations/strategy"), group + "/weights/block_structure");
}

// Quark says "per_tensor" for "tensor", and calls a token a channel of the input.
std::string quark_scales(const Config& config, const std::string& layers) {
  const auto strategy = [&](const char* operand) { return config.text(layers + operand + "/qscheme").erase(0, 4); };
  const std::string inputs = strategy("/input_tensors");
  return scales_named(config, strategy("/weight"), inputs == "channel" ? "token" : inputs,
                      layers + "/weight/block_size");
}

std::optional<std::string> modelopt_algorithm(const Config& config, const std::string& scheme) {
  if (const auto file = config.path().parent_path() / "hf_quant_config.json"; std::filesystem::exists(file)) {
    return Config(file).text("quantization/quant_algo");
  }
  if (config.text(scheme + "/quant_method") != "modelopt") return std::nullopt;
  return config.text(scheme + "/quant_algo");
}

std::string modelopt_scales(const std::string& algorithm) {
  if (algorithm == "FP8") return "tensor";
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return "token-channel";
  return algorithm == "FP8_PB_WO" || algorithm == "fp8_pb_wo" ? "block" : "";
}

Problem kind_of(const Config& config, const std::string& scheme, Problem kind) {
  const std::string type = config.text(config.first_of({"dtype", "torch_dtype"}));
  if (kOutputs.contains(type)) kind.output = type;
  const std::string method = config.text(scheme + "/quant_method");
  if (const std::optional<std::string> algorithm = modelopt_algorithm(config, scheme)) {
    kind.scales = modelopt_scales(*algorithm);
  } else if (method == "quark") {
    const std::string layers = scheme + "/global_quant_config";
    const std::string codes = config.text(layers + "/weight/dtype");
    kind.scales = codes == "fp8_e4m3" || codes == "int8" ? quark_scales(config, layers) : "";
    if (!kind.scales.empty()) kind.input = codes == "int8" ? "int8" : "fp8";
  } else if (method == "blockwise_int8" || (method == "fp8" && config.has(scheme + "/weight_block_size"))) {
    if (method != "fp8") kind.input = "int8";
    kind.scales = block_scales(config, scheme + "/weight_block_size");
  } else if (method == "fp8") {
    kind.scales = config.text(scheme + "/activation_scheme") == "static" ? "tensor" : "token";
  } else if (!method.empty() && method != "fbgemm_fp8") {
    kind.scales = "";
    for (const std::string& group : config.elements(scheme + "/config_groups")) {
      if (kind.scales = scales_of(config, group); kind.scales.empty()) continue;
      kind.input = config.text(group + "/weights/type") == "float" ? "fp8" : "int8";
      break;
    }
  }
  return kind;
}

// "MXFP4", "NVFP4" or "INT4"; or nothing, if the checkpoint states no weights of those.
std::string four_bit_format(const Config& config, const std::string& scheme) {
  const std::string algorithm = modelopt_algorithm(config, scheme).value_or("");
  for (const char* format : {"NVFP4", "INT4"}) {
    if (algorithm.find(format) != std::string::npos) return format;
  }
  const std::string method = config.text(scheme + "/quant_method");
  if ((method == "awq" || method == "gptq") && config.text(scheme + "/bits") == "4") return "INT4";
  const auto fp4_format = [&](const std::string& weights) {
    return config.text(weights + "/group_size") == std::to_string(kMxfp4Group) ? "MXFP4" : "NVFP4";
  };
  for (const std::string& group : config.elements(scheme + "/config_groups")) {
    if (config.text(group + "/weights/num_bits") != "4") continue;
    return config.text(group + "/weights/type") == "float" ? fp4_format(group + "/weights") : "INT4";
  }
  const std::string quark = scheme + "/global_quant_config/weight";
  if (config.text(quark + "/dtype") == "fp4") return fp4_format(quark);
  if (config.text(quark + "/dtype").ends_with("int4")) return "INT4";
  const bool fp4_experts = config.text("expert_dtype") == "fp4" || config.text(scheme + "/expert_dtype") == "fp4" ||
                           config.text(scheme + "/store_dtype") == "mxfp4";
  return method == "mxfp4" || (method == "fp8" && fp4_experts) ? "MXFP4" : "";
}

}  // namespace

Scheme scheme_of(const Config& config, Problem kind) {
  const std::string field = config.first_of({"quantization_config", "compression_config"});
  Scheme scheme{kind_of(config, field, std::move(kind))};
  const std::string format = four_bit_format(config, field);
  scheme.mxfp4_experts = format == "MXFP4";
  if (!scheme.mxfp4_experts) scheme.lacking = format;
  return scheme;
}

}  // namespace gemm8::cli
