#include "model.hpp"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "families.hpp"
#include "scheme.hpp"

namespace gemm8::cli {
namespace {

// How tensor parallelism divides a weight of [N, K]. Key-value heads are copied where there are more ranks than heads.
enum class Split { kUnknown, kNone, kN, kK, kKeyValueHeads, kQueriesKeysValues };

struct Rule {
  Split split;
  std::string_view modules;
  std::string_view merged_into{};
};

constexpr Rule kRules[] = {
    {Split::kN, "q_proj", "qkv"},
    {Split::kKeyValueHeads, "k_proj v_proj", "qkv"},
    {Split::kQueriesKeysValues, "qkv_proj"},
    {Split::kN, "gate_proj up_proj w1 w3", "gate_up"},
    {Split::kN, "in_proj_qkv in_proj_z", "qkvz"},
    {Split::kN, "in_proj_b in_proj_a", "ba"},
    {Split::kNone, "q_a_proj kv_a_proj_with_mqa wq_a wkv", "qkv_a"},
    {Split::kN, "gate_up_proj q_b_proj kv_b_proj wq_b in_proj in_proj_qkvz in_proj_ba b_proj f_b_proj g_b_proj g_proj"},
    {Split::kN, "c_attn c_fc query_key_value dense_h_to_4h fc1 input_linear"},
    {Split::kK, "o_proj out_proj wo_b down_proj w2 c_proj dense dense_4h_to_h fc2 output_linear"},
    {Split::kNone, "f_a_proj g_a_proj fc1_latent_proj fc2_latent_proj eh_proj"},
};

bool has_word(std::string_view words, std::string_view word) {
  return (" " + std::string(words) + " ").find(" " + std::string(word) + " ") != std::string::npos;
}

// A weight's dotted name, taken apart.
struct Module {
  explicit Module(const std::string& name) {
    for (const auto part : std::views::split(name, '.')) parts.emplace_back(part.begin(), part.end());
    if (parts.size() > 1 && has_word("weight weight_packed qweight", parts.back())) parts.pop_back();
    if (parts.back().ends_with("_proj_blocks")) parts.back().erase(parts.back().rfind('_'));
    for (size_t i = 0; i + 1 < parts.size(); ++i) {
      if (i > 0 && parts[i - 1] == "experts" && is_number(parts[i])) {
        std::from_chars(parts[i].data(), parts[i].data() + parts[i].size(), expert);
      } else {
        parent += parts[i] + ".";
        if (!is_number(parts[i])) owner = parts[i];
      }
    }
  }

  static bool is_number(const std::string& part) { return part.find_first_not_of("0123456789") == std::string::npos; }

  const std::string& leaf() const { return parts.back(); }
  std::string label() const { return owner.empty() ? leaf() : owner + "." + leaf(); }

  // The first part that holds one of these, or null.
  const std::string* part_with(std::initializer_list<const char*> texts) const {
    for (const std::string& part : parts) {
      for (const char* text : texts) {
        if (part.find(text) != std::string::npos) return &part;
      }
    }
    return nullptr;
  }

  Rule rule() const {
    if (part_with({"indexer", "compressor"}) != nullptr) return {Split::kNone, ""};
    const Rule* found = std::ranges::find_if(kRules, [&](const Rule& rule) { return has_word(rule.modules, leaf()); });
    return found == std::end(kRules) ? Rule{Split::kUnknown, ""} : *found;
  }

  std::vector<std::string> parts;
  std::string parent;  // without an expert's number, so that a layer's experts share it
  std::string owner;   // the parent's last part that is no number
  int expert = -1;
};

// A matrix or a stack of them, as opposed to a scale, a bias or a convolution's kernel.
bool is_weight(const StoredTensor& tensor) {
  if (tensor.sizes.size() < 2 || std::ranges::count(tensor.sizes, 0) > 0) return false;
  if (tensor.name.find("conv") != std::string::npos) return false;
  return std::ranges::any_of(std::initializer_list<const char*>{"weight", "weight_packed", "_proj", "_blocks"},
                             [&](const char* end) { return tensor.name.ends_with(end); });
}

bool is_float(const StoredTensor& tensor) { return has_word("BF16 F16 F32", tensor.type); }

// The weights that an MXFP4 tensor stands for. gpt-oss gives the 16 bytes of a group a dimension of their own.
std::vector<int64_t> unpacked_sizes(const StoredTensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes;
  if (sizes.size() == 4 && sizes.back() == kMxfp4Group / 2) {
    sizes.pop_back();
    sizes.back() *= kMxfp4Group;
  } else {
    sizes.back() *= 2;
  }
  return sizes;
}

class Sharder {
 public:
  Sharder(const Config& config, const Sharding& sharding)
      : config_(config), sharding_(sharding), scheme_(scheme_of(config, Problem())) {
    if (config.has(heads_field_)) share(config.size(heads_field_), "attention heads");
    const std::vector<StoredTensor> tensors = find_tensors();
    for (const StoredTensor& tensor : tensors) {
      if (is_weight(tensor)) add(tensor);
    }
    for (const auto& [place, dense] : dense_) result_.modules[{dense.n, dense.k}].insert(dense.label);
    for (const auto& [place, experts] : experts_) finish(experts);
    if (sharding.expert_ranks > 0 && experts_.empty())
      config.refuse("has no 8-bit or MXFP4 experts for --expert-ranks");
  }

  const ModelShapes& result() const { return result_; }

 private:
  struct Dense {
    std::string label;
    int64_t n = 0;
    int64_t k = 0;
  };

  struct Experts {
    std::string label;
    int64_t count = 0;
    int64_t width = 0;
    int64_t inner = 0;
    double first_elements = 0;  // of one expert's gate and up projections
    bool mxfp4 = false;
  };

  std::vector<StoredTensor> find_tensors() {
    const Problem& stated = scheme_.kind;
    try {
      // Another scheme's tensors may be packed, so that their sizes are not the weights'.
      if (stated.scales.empty() && !scheme_.mxfp4_experts)
        throw Error(GEMM8_BAD_VALUE, "its scheme is not one of gemm8's");
      if (config_.path().filename() != "config.json") throw Error(GEMM8_BAD_VALUE, "it is not named config.json");
      std::vector<StoredTensor> tensors = stored_tensors(config_.path().parent_path());
      const std::string codes = stated.input == "fp8" ? "F8_E4M3" : "I8";
      if (std::ranges::find(tensors, codes, &StoredTensor::type) != tensors.end()) codes_ = codes;
      result_.source = "the checkpoint's tensors";
      stored_ = true;
      return tensors;
    } catch (const Error& error) {
      result_.source = config_.path().string() + " alone, since " + error.what();
    }
    ImpliedWeights implied = implied_weights(config_);
    std::set<std::string>& unknown = result_.left_out["only the checkpoint's tensors show them"];
    unknown.insert(implied.unknown_layers.begin(), implied.unknown_layers.end());
    unknown.insert("layers of any other kind");
    result_.left_out[kEmbeddings].insert("lm_head");
    return std::move(implied.tensors);
  }

  void add(const StoredTensor& tensor) {
    const Module module(tensor.name);
    const bool is_expert = module.expert >= 0 || tensor.sizes.size() > 2;
    const bool mxfp4 = is_expert && scheme_.mxfp4_experts && (!stored_ || has_word("U8 I8", tensor.type));
    const std::vector<int64_t> sizes = mxfp4 && stored_ ? unpacked_sizes(tensor) : tensor.sizes;
    const auto leave_out = [&](const std::string& reason) {
      result_.left_out[reason].insert(is_expert ? module.owner : module.label());
    };
    if (const std::string* encoder = module.part_with({"visual", "vision", "audio", "projector"})) {
      result_.left_out["outside the language model"].insert(*encoder);
    } else if (module.part_with({"embed", "lm_head"}) != nullptr || has_word("wte wpe head", module.leaf())) {
      result_.left_out[kEmbeddings].insert(module.leaf());
    } else if (module.part_with({"router"}) != nullptr || has_word("gate shared_expert_gate", module.leaf())) {
      leave_out("routers");
    } else if (!mxfp4 && scheme_.experts_alone()) {
      leave_out("only the experts have a scheme that tune knows");
    } else if (!mxfp4 && (codes_.empty() ? !is_float(tensor) : tensor.type != codes_)) {
      leave_out("stored as " + tensor.type);
    } else if (module.leaf() == "wo_a" || sizes.size() > 3 ||
               (is_expert && module.rule().split != Split::kN && module.rule().split != Split::kK)) {
      leave_out(kUnknownKind);
    } else if (is_expert) {
      add_expert(module, sizes, mxfp4);
    } else if (module.rule().split == Split::kUnknown && sharding_.ranks > 1) {
      leave_out("tune does not know how they are sharded, so give their shapes as NxK");
    } else {
      const bool transposed = config_.has("n_embd") && module.leaf().starts_with("c_") && is_float(tensor) &&
                              config_.text("model_type") != "gpt_bigcode";  // GPT-2's Conv1D
      add_dense(module, tensor.sizes[transposed ? 1 : 0], tensor.sizes[transposed ? 0 : 1]);
    }
  }

  void add_dense(const Module& module, int64_t n, int64_t k) {
    const Rule rule = module.rule();
    const std::string channels = "channels in " + module.label();
    if (rule.split == Split::kN) n = share(n, channels);
    if (rule.split == Split::kK) k = share(k, channels);
    if (rule.split == Split::kKeyValueHeads || rule.split == Split::kQueriesKeysValues) n = share_heads(n, rule.split);

    const std::string name(sharding_.fused && !rule.merged_into.empty() ? rule.merged_into : module.leaf());
    Dense& dense = dense_[{module.parent + name, k}];
    dense = {dense.label.empty() ? module.label() : dense.label + "+" + module.leaf(), dense.n + n, k};
  }

  int64_t share_heads(int64_t n, Split split) const {
    if (sharding_.ranks == 1) return n;
    const int64_t heads = config_.size(heads_field_);
    const int64_t key_heads = config_.size("num_key_value_heads", heads);
    const int64_t held = share(std::max(key_heads, sharding_.ranks), "key-value heads");
    if (split == Split::kKeyValueHeads) return n / key_heads * held;
    return n / (heads + 2 * key_heads) * (heads / sharding_.ranks + 2 * held);
  }

  // An expert's weight comes alone or in a stack. Some families store their stacks transposed, though not in MXFP4.
  void add_expert(const Module& module, const std::vector<int64_t>& sizes, bool mxfp4) {
    Experts& experts = experts_[module.parent];
    int64_t n = sizes[sizes.size() - 2];
    int64_t k = sizes.back();
    experts.label = module.owner;
    experts.mxfp4 = mxfp4;
    experts.count = std::max(experts.count, sizes.size() == 3 ? sizes[0] : int64_t{module.expert} + 1);
    if (module.expert > 0) return;
    if (module.rule().split == Split::kN) {
      experts.first_elements += static_cast<double>(n) * static_cast<double>(k);
      return;
    }
    if (sizes.size() == 3 && !mxfp4 && k == config_.size("moe_latent_size", config_.size("hidden_size")))
      std::swap(n, k);
    experts.width = n;
    experts.inner = k;
  }

  void finish(const Experts& experts) {
    const double second_elements = static_cast<double>(experts.width) * static_cast<double>(experts.inner);
    const bool gated = experts.first_elements == 2 * second_elements;
    if (experts.inner == 0 || (!gated && experts.first_elements != second_elements)) {
      result_.left_out[kUnknownKind].insert(experts.label);
      return;
    }
    const int64_t top_k = config_.size(
        config_.first_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_k"}));
    if (top_k > experts.count || sharding_.expert_ranks > experts.count) {
      config_.refuse(
          "has " + std::to_string(experts.count) + " experts: expected at least " +
          (top_k > experts.count ? "the " + std::to_string(top_k) + " that a token takes" : "--expert-ranks"));
    }
    const int64_t ranks = std::max<int64_t>(sharding_.expert_ranks, 1);
    const int64_t inner = sharding_.expert_ranks > 0 ? experts.inner : share(experts.inner, "channels in an expert");
    if (experts.mxfp4 && inner != experts.inner && inner % kMxfp4Group != 0) {
      config_.refuse("has MXFP4 experts, of whose channels a rank would hold " + std::to_string(inner) +
                     ": expected a multiple of 32, or --expert-ranks");
    }
    // Where the experts do not divide evenly, some ranks hold one more.
    for (const int64_t held : {experts.count / ranks, (experts.count + ranks - 1) / ranks}) {
      result_.modules[{inner, experts.width, held, top_k, experts.count, gated, experts.mxfp4}].insert(experts.label);
    }
  }

  int64_t share(int64_t total, const std::string& what) const {
    if (total % sharding_.ranks == 0) return total / sharding_.ranks;
    config_.refuse("has " + std::to_string(total) + " " + what + ": expected a multiple of --ranks, " +
                   std::to_string(sharding_.ranks));
  }

  static constexpr const char* kEmbeddings = "embeddings and the LM head";
  static constexpr const char* kUnknownKind = "neither a GEMM nor an expert layer that tune knows";

  const Config& config_;
  Sharding sharding_;
  Scheme scheme_;
  bool stored_ = false;  // the tensors are the checkpoint's, and not those that its config implies
  std::string heads_field_ = config_.first_of({"num_attention_heads", "n_head"});
  std::string codes_;  // the type of the 8-bit weights; empty in a float checkpoint, whose weights may all become so
  std::map<std::pair<std::string, int64_t>, Dense> dense_;
  std::map<std::string, Experts> experts_;
  ModelShapes result_;
};

std::string joined(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

}  // namespace

std::string ModelShapes::report() const {
  std::string text = "One rank's weights, as NxK, from " + source + ":\n";
  for (const auto& [shape, names] : modules) {
    std::string sides = std::to_string(shape.n) + "x" + std::to_string(shape.k);
    sides.resize(std::max<size_t>(sides.size(), 12), ' ');
    text += "  " + sides + " " + joined(names);
    if (shape.experts > 0) {
      text += ": " + std::to_string(shape.experts) + " of " + std::to_string(shape.all_experts) + ", top " +
              std::to_string(shape.top_k) + (shape.gated ? "" : ", ungated") + (shape.mxfp4 ? ", MXFP4" : "");
    }
    text += "\n";
  }
  if (!left_out.empty()) text += "Left out:\n";
  for (const auto& [reason, names] : left_out) text += "  " + joined(names) + " (" + reason + ")\n";
  return text + "\n";
}

ModelShapes shapes_of(const Config& config, const Sharding& sharding) { return Sharder(config, sharding).result(); }

}  // namespace gemm8::cli
