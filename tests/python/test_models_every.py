"""Builds each causal language model of transformers tiny, and takes it through quantize_, save and load."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from model_support import typical_error
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gemm8.models import load, quantize_, save

pytestmark = pytest.mark.filterwarnings("ignore:left in float", "ignore:transformers cannot load")

# The others are marked slow.
SAMPLE = [
    *("bert", "bloom", "falcon", "gemma3_text", "gpt2", "gpt_neox", "mamba", "opt", "phi3", "rwkv"),
    *("dbrx", "deepseek_v3", "gpt_oss", "granitemoe", "jamba", "llama4_text", "mixtral", "nemotron_h", "qwen3_next"),
]
# Built as this file builds them, these do not run in float.
LEFT_OUT = {
    *("bailing_hybrid", "cohere_compass_text", "dory", "dots3_note", "dots3_note_text", "kolibri1_1", "zamba"),  # sizes
    *("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"),  # other inputs than a text
    "blt",  # stays large
    "gemma3n",  # needs timm
}
KINDS = [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in LEFT_OUT]
IDS = torch.randint(3, 90, (2, 16), generator=torch.Generator().manual_seed(0))

# Each size, under the names that configs have for it.
SIZES = {
    r"(num|n)_\w*layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"num_\w*(key_value|kv)_heads|num_kv_heads|kv_n_heads|\w*query_groups": 4,
    r"(\w*_)?(num|n)_\w*heads?|\w*coder_attention_heads|\w*num_attention_heads": 4,
    r"(\w*_)?(head_dim|head_size|d_head|d_kv|dim_head|kv_channels|rotary_dim|lora_rank|state_size|d_state)": 16,
    r"(\w*_)?(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|embed_proj_dim|lru_width)\w*": 64,
    r"(\w*_)?(intermediate_size|ffn_dim|d_inner|n_inner|dff|d_ff|feed_forward_size|d_ssm)\w*": 128,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|num_group|topk_group|n_shared_experts|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
    r"\w*vocab_size\w*": 96,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 64,
    r"(mamba_)?chunk_size": 16,
}
QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
PARTICULAR = {
    "bamba": {"mamba_d_head": 32, "attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_head": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"mamba_d_head": 32, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": QWEN4,
    "qwen4_exp_text": QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(fields):
    """The fields of a default config that must change for it to be tiny."""
    changes = {}
    layers = next((fields[key] for key in ("num_hidden_layers", "num_layers") if fields.get(key)), None)
    for key, value in fields.items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)]
        if isinstance(value, dict) and key.endswith("_config"):
            changes[key] = {"model_type": value["model_type"]} if value.get("model_type") else {}
            changes[key] |= shrunk(value)
        elif sizes and (
            type(value) is int or (value is None and re.search("experts|topk|n_group|value_heads|^head_dim", key))
        ):
            changes[key] = sizes[-1] if value != 0 else 0
        elif key.endswith("token_id") and type(value) is int and value > 2:
            changes[key] = 0 if key.startswith("pad") else 90 + len(changes) % 6
        elif isinstance(value, list) and (len(value) == layers or re.search("layers?_(block_)?types?$", key)):
            other = next((each for each in value if each != value[0]), value[0])
            changes[key] = sizes[-1:] * 2 or [value[0], other]
    if "qk_rope_head_dim" in fields:
        changes |= {"qk_head_dim": 32} if "qk_head_dim" in fields else {}
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    return changes


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits.float()


def tiny(kind):
    """Its matrices keep their input's magnitude, so that every layer counts in the result."""
    architecture = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    config_class = architecture.config_class
    config = config_class(**shrunk(config_class().to_dict()) | PARTICULAR.get(kind, {}))
    with torch.device("meta"):
        if sum(each.numel() for each in architecture(config).state_dict().values()) > 20e6:
            raise MemoryError("it is not tiny")
    model = architecture(config).eval().requires_grad_(False)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Embedding):
                weight.normal_(std=0.5)
            elif (
                weight.ndim in (2, 3)
                and re.fullmatch(r"weight|\w*_proj", name)
                and not isinstance(module, torch.nn.Conv1d)
            ):
                weight.normal_(std=0.7 * weight.shape[-1] ** -0.5)
    return model


def test_the_manual_counts_these_models():
    manual = " ".join((Path(__file__).parents[2] / "docs" / "models.md").read_text().split())
    total, version, count = re.search(r"Of the (\d+) in transformers (\d+\.\d+), (\d+) run in float", manual).groups()
    if not transformers.__version__.startswith(f"{version}."):
        pytest.skip(f"the manual counts the models of transformers {version}")
    assert (int(total), int(count)) == (len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), len(KINDS))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in SAMPLE else pytest.mark.slow) for kind in KINDS]
)
def test_a_causal_model_is_right_after_quantizing_saving_and_loading(kind, tmp_path):
    dense = logits(model := tiny(kind))
    assert quantize_(model, "int8")
    quantized = logits(model)
    assert 0 < typical_error(quantized, dense) < 0.08
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert {name: each.dtype for name, each in loaded.state_dict().items()} == {
        name: each.dtype for name, each in model.state_dict().items()
    }
    assert typical_error(logits(loaded), quantized) < 1e-5
