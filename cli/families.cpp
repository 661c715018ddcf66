#include "families.hpp"

namespace gemm8::cli {
namespace {

class Layers {
 public:
  explicit Layers(const Config& config)
      : config_(config), width_(config.size(config.first_of({"hidden_size", "n_embd"}))) {
    if (config.has("n_embd")) {
      add_gpt2();
      return;
    }
    add_attention();
    if (config.has("linear_num_value_heads")) add_gated_delta_net();
    add_mlps();
    add_experts();
    name_other_layers();
  }

  const ImpliedWeights& weights() const { return weights_; }

 private:
  int64_t size(const std::string& field, int64_t fallback = 0) const { return config_.size(field, fallback); }
  bool has_some(const std::string& field) const { return config_.has(field) && config_.text(field) != "0"; }

  // No field says whether an MLP has a gate. A few older families lack it, and so do those with a squared ReLU.
  bool is_gated() const {
    const std::string family = config_.text("model_type");
    if (family == "gpt_neox" || family == "phi" || family == "starcoder2") return false;
    return config_.text(config_.first_of({"mlp_hidden_act", "hidden_act"})) != "relu2";
  }

  void add(const std::string& module, std::vector<int64_t> sizes) {
    weights_.tensors.push_back({module + ".weight", std::move(sizes)});
  }

  // GPT-2 stores its weights as [K, N].
  void add_gpt2() {
    const int64_t inner = size("n_inner", 4 * width_);
    add("attn.c_attn", {width_, 3 * width_});
    add("attn.c_proj", {width_, width_});
    add("mlp.c_fc", {width_, inner});
    add("mlp.c_proj", {inner, width_});
  }

  void add_attention() {
    const int64_t heads = size("num_attention_heads");
    if (config_.has("kv_lora_rank")) {
      add_latent_attention(heads);
    } else if (config_.has("o_lora_rank")) {
      add_compressed_attention(heads);
    } else {
      add_grouped_query_attention(heads);
    }
    if (config_.has("index_n_heads") && config_.has("q_lora_rank")) {
      add("indexer.wq_b", {size("index_n_heads") * size("index_head_dim"), size("q_lora_rank")});
      if (config_.has("kv_lora_rank")) add("indexer.wk", {size("index_head_dim"), width_});
    }
  }

  void add_grouped_query_attention(int64_t heads) {
    const int64_t head_size = size("head_dim", width_ / heads);
    const int64_t keys = size("num_key_value_heads", heads) * head_size;
    // Qwen's hybrid models compute a gate for the attention's output along with the queries.
    const bool gate = config_.has("linear_num_value_heads") && config_.text("attn_output_gate") != "false";
    add("self_attn.q_proj", {(gate ? 2 : 1) * heads * head_size, width_});
    add("self_attn.k_proj", {keys, width_});
    add("self_attn.v_proj", {keys, width_});
    add("self_attn.o_proj", {width_, heads * head_size});
  }

  // DeepSeek-V2's, which V3, Kimi K2 and GLM-5 have too.
  void add_latent_attention(int64_t heads) {
    const int64_t rotary = has_some("qk_rope_head_dim") ? size("qk_rope_head_dim") : 0;
    const int64_t queries = heads * (size("qk_nope_head_dim") + rotary);
    if (config_.has("q_lora_rank")) {
      add("self_attn.q_a_proj", {size("q_lora_rank"), width_});
      add("self_attn.q_b_proj", {queries, size("q_lora_rank")});
    } else {
      add("self_attn.q_proj", {queries, width_});
    }
    add("self_attn.kv_a_proj_with_mqa", {size("kv_lora_rank") + rotary, width_});
    add("self_attn.kv_b_proj", {heads * (size("qk_nope_head_dim") + size("v_head_dim")), size("kv_lora_rank")});
    add("self_attn.o_proj", {width_, heads * size("v_head_dim")});
  }

  // DeepSeek-V4's.
  void add_compressed_attention(int64_t heads) {
    add("attn.wq_a", {size("q_lora_rank"), width_});
    add("attn.wq_b", {heads * size("head_dim"), size("q_lora_rank")});
    add("attn.wkv", {size("head_dim"), width_});
    add("attn.wo_a", {size("o_groups") * size("o_lora_rank"), heads * size("head_dim") / size("o_groups")});
    add("attn.wo_b", {width_, size("o_groups") * size("o_lora_rank")});
    weights_.unknown_layers.emplace_back("the attention's compressors");
  }

  // Qwen3-Next stores merged what its successors store apart.
  void add_gated_delta_net() {
    const int64_t heads = size("linear_num_value_heads");
    const int64_t keys = size("linear_num_key_heads") * size("linear_key_head_dim");
    const int64_t values = heads * size("linear_value_head_dim");
    if (config_.text("model_type") == "qwen3_next") {
      add("linear_attn.in_proj_qkvz", {2 * keys + 2 * values, width_});
      add("linear_attn.in_proj_ba", {2 * heads, width_});
    } else {
      add("linear_attn.in_proj_qkv", {2 * keys + values, width_});
      add("linear_attn.in_proj_z", {values, width_});
      add("linear_attn.in_proj_b", {heads, width_});
      add("linear_attn.in_proj_a", {heads, width_});
    }
    add("linear_attn.out_proj", {width_, values});
  }

  void add_mlp(const std::string& module, int64_t inner) {
    if (is_gated()) add(module + ".gate_proj", {inner, width_});
    add(module + ".up_proj", {inner, width_});
    add(module + ".down_proj", {width_, inner});
  }

  // No field says in every family whether any layer is dense, so "intermediate_size" always counts.
  void add_mlps() {
    if (config_.has("intermediate_size") || !config_.has("moe_intermediate_size")) {
      add_mlp("mlp", size("intermediate_size"));
    }
    const std::string dense = config_.first_of({"dense_intermediate_size", "intermediate_size_mlp"});
    if (has_some(dense)) add_mlp("dense_mlp", size(dense));

    const std::string shared = config_.first_of(
        {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"});
    const std::string count = config_.first_of({"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"});
    if (has_some(shared)) {
      add_mlp("shared_experts", size(shared));
    } else if (has_some(count)) {
      add_mlp("shared_experts", size(count) * expert_channels());
    }
  }

  int64_t expert_channels() const { return size(config_.first_of({"moe_intermediate_size", "intermediate_size"})); }

  void add_experts() {
    const std::string experts =
        config_.first_of({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"});
    if (!has_some(experts)) return;
    const int64_t width = size("moe_latent_size", width_);
    add("mlp.experts.up_proj", {size(experts), (is_gated() ? 2 : 1) * expert_channels(), width});
    add("mlp.experts.down_proj", {size(experts), width, expert_channels()});
    if (width == width_) return;
    add("mlp.fc1_latent_proj", {width, width_});
    add("mlp.fc2_latent_proj", {width_, width});
  }

  void name_other_layers() {
    if (config_.has(config_.first_of({"ssm_state_size", "mamba_d_state"}))) {
      weights_.unknown_layers.emplace_back("Mamba layers");
    }
    if (config_.has(config_.first_of({"linear_num_heads", "linear_attn_config"}))) {
      weights_.unknown_layers.emplace_back("linear attention");
    }
    if (config_.has("vision_config")) weights_.unknown_layers.emplace_back("the vision encoder");
  }

  const Config& config_;
  int64_t width_;
  ImpliedWeights weights_;
};

}  // namespace

ImpliedWeights implied_weights(const Config& config) { return Layers(config).weights(); }

}  // namespace gemm8::cli
