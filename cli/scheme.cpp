#include "scheme.hpp"

namespace gemm8::cli {
namespace {

std::string block_scales(const Config& config, const std::string& sides) {
  const bool other = config.has(sides) && (config.text(sides + "/0") != "128" || config.text(sides + "/1") != "128");
  return other ? "" : "block";
}

// The name in kScales of a compressed-tensors group's scales.
std::string scales_of(const Config& config, const std::string& group) {
  const std::string weights = config.text(group + "/weights/strategy");
  std::string inputs = config.text(group + "/input_activations/strategy");
  if (config.text(group + "/weights/num_bits") != "8") return "";
  if (weights == "block" && inputs == "group") return block_scales(config, group + "/weights/block_structure");
  if (weights == "tensor" && (inputs == "tensor" || inputs == "token")) return inputs;
  if (weights == "channel" && inputs == "tensor") return "channel";
  return weights == "channel" && inputs == "token" ? "token-channel" : "";
}

std::string modelopt_scales(const std::string& algorithm) {
  if (algorithm == "FP8") return "tensor";
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return "token-channel";
  return algorithm == "FP8_PB_WO" || algorithm == "fp8_pb_wo" ? "block" : "";
}

}  // namespace

Problem kind_of(const Config& config, Problem kind) {
  const std::string type = config.text(config.first_of({"dtype", "torch_dtype"}));
  if (kOutputs.contains(type)) kind.output = type;
  const std::string scheme = config.first_of({"quantization_config", "compression_config"});
  const std::string method = config.text(scheme + "/quant_method");
  if (const auto modelopt = config.path().parent_path() / "hf_quant_config.json"; std::filesystem::exists(modelopt)) {
    kind.scales = modelopt_scales(Config(modelopt).text("quantization/quant_algo"));
  } else if (method == "modelopt") {
    kind.scales = modelopt_scales(config.text(scheme + "/quant_algo"));
  } else if (method == "fp8" && config.has(scheme + "/weight_block_size")) {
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

}  // namespace gemm8::cli
