"""gemm8 tune --config: which shapes it finds in a model, and what it says of the rest."""

import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
import transformers
from command_support import listing, run, shapes, tune, write

import gemm8

LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS = LLAMA | {"num_experts": 6, "num_experts_per_tok": 4, "moe_intermediate_size": 48}


# The default configurations have the sizes of DeepSeek-V3, GLM-5, Qwen3-Next-80B and Qwen3.5-35B.
@pytest.mark.parametrize(
    "family, dense, experts",
    [
        (
            "deepseek_v3",
            "2112x7168 3072x1536 4096x512 7168x2048 4608x7168 7168x2304 512x7168 7168x256",
            "256x7168: 256 of 256, top 8",
        ),
        (
            "glm_moe_dsa",
            "2624x6144 2048x2048 3584x512 6144x2048 4096x2048 128x6144 3072x6144 6144x1536 512x6144 6144x256",
            "256x6144: 256 of 256, top 8",
        ),
        ("qwen3_next", "1536x2048 8x2048 2048x512 128x2048 2048x64 1408x2048 2048x704", "64x2048: 512 of 512, top 10"),
        ("qwen3_5_moe", "1536x2048 8x2048 2048x512 128x2048 2048x64", "64x2048: 256 of 256, top 8"),
    ],
)
def test_a_config_alone_gives_the_shapes_of_one_of_eight_ranks(tmp_path, family, dense, experts):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert shapes(tmp_path, "--ranks", 8, "--fused") == {*dense.split(), experts}
    assert "layers of any other kind" in listing(tmp_path)


SMALL = {
    "vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 96,
    "num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 8, "q_lora_rank": 40, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
    "v_head_dim": 6, "n_routed_experts": 8, "moe_intermediate_size": 24, "n_shared_experts": 3, "n_group": 1,
    "topk_group": 1,
}  # fmt: skip
HYBRID = {
    "num_key_value_heads": 2, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 12,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_experts": 4, "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 96,
}  # fmt: skip


@pytest.mark.parametrize(
    "family, fields",
    [
        ("deepseek_v3", LATENT),
        ("qwen3_next", HYBRID),
        ("qwen3_5_moe_text", HYBRID),
        ("llama4_text", {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 96}),
        ("phi3", {"num_key_value_heads": 2}),
        ("gpt_neox", {}),
    ],
)
def test_a_saved_models_tensors_give_what_its_config_implies(tmp_path, family, fields):
    config = transformers.AutoConfig.for_model(family, **SMALL | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "whole", max_shard_size="200KB")
    (tmp_path / "alone").mkdir()
    shutil.copy(tmp_path / "whole/config.json", tmp_path / "alone")
    assert "from the checkpoint's tensors" in listing(tmp_path / "whole")
    options = "--ranks", 4, "--fused"
    assert shapes(tmp_path / "whole", *options) == shapes(tmp_path / "alone", *options)


def test_gpt2_is_stored_transposed_only_as_floats(tmp_path):
    released = Path(__file__).with_name("released_checkpoints") / "gpt2"
    transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1)).save_pretrained(tmp_path)
    for folder in (tmp_path, released):
        assert "from the checkpoint's tensors" in listing(folder)
        assert shapes(folder, "--ranks", 2) == {"24x16", "16x8", "32x16", "16x32"}


def test_every_weight_is_tuned_or_named(tmp_path):
    first = {
        "model.embed_tokens.weight": ("BF16", 100, 64),
        "model.layers.0.attn.q_proj.weight": ("F8_E4M3", 256, 64),
        "model.layers.0.attn.q_proj.weight_scale_inv": ("F32", 2, 1),
        "model.layers.0.attn.o_proj.weight": ("BF16", 64, 256),
        "model.layers.0.attn.novel.weight": ("F8_E4M3", 40, 64),
        "model.layers.0.mlp.gate.weight": ("BF16", 6, 64),
    }
    second = {
        "model.layers.0.mlp.experts.0.w1.weight": ("I8", 48, 32),
        "model.visual.blocks.0.fc1.weight": ("F8_E4M3", 30, 30),
    }
    write(tmp_path, EXPERTS | {"quantization_config": {"quant_method": "fp8"}}, first=first, second=second)
    assert shapes(tmp_path) == {"256x64", "40x64"}
    assert shapes(tmp_path, "--ranks", 2) == {"128x64"}
    assert listing(tmp_path, "--ranks", 2).split("Left out:\n")[1].split("\n\n")[0].splitlines() == [
        "  embed_tokens (embeddings and the LM head)",
        "  visual (outside the language model)",
        "  mlp.gate (routers)",
        "  attn.o_proj (stored as BF16)",
        "  experts (stored as I8)",
        "  attn.novel (tune does not know how they are sharded, so give their shapes as NxK)",
    ]


@pytest.mark.parametrize(
    "contents, words",
    [
        (None, "second.safetensors is missing"),
        (b"", "has no whole safetensors header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "has no whole safetensors header"),
        (struct.pack("<Q", 9) + b'{"w": []}', "has no type or shape for w"),
    ],
)
def test_an_incomplete_download_is_named_and_the_config_serves(tmp_path, contents, words):
    write(tmp_path, LLAMA, first={"q_proj.weight": ("F16", 5, 5)}, second={"o_proj.weight": ("F16", 7, 7)})
    (tmp_path / "second.safetensors").unlink()
    if contents is not None:
        (tmp_path / "second.safetensors").write_bytes(contents)
    assert words in listing(tmp_path)
    assert shapes(tmp_path) == {"64x64", "16x64", "96x64", "64x96"}


def test_expert_parallel_ranks_hold_whole_experts(tmp_path):
    write(tmp_path, EXPERTS)
    found = shapes(tmp_path, "--ranks", 2, "--expert-ranks", 4)
    assert {shape for shape in found if ":" in shape} == {"48x64: 1 of 6, top 4", "48x64: 2 of 6, top 4"}
    assert "expected at least --expert-ranks" in listing(tmp_path, "--expert-ranks", 7, status=2)
    assert "no 8-bit or MXFP4 experts" in listing(write(tmp_path, LLAMA), "--expert-ranks", 2, status=2)


def test_an_expert_parallel_plan_has_the_call_that_a_rank_makes(tmp_path):
    plan = tmp_path / "plan.json"
    entries = tune(plan, "--config", write(tmp_path, EXPERTS), "--expert-ranks", 3, "--tokens", 4, "--device", "cpu")
    w13, w2 = (torch.zeros(2, *sides).to(torch.float8_e4m3fn) for sides in ((96, 64), (64, 48)))
    weights = w13, torch.ones(2, 96, 1), w2, torch.ones(2, 64, 1)
    routing = {"topk_ids": torch.arange(4, dtype=torch.int32).repeat(4, 1), "topk_weights": torch.ones(4, 4)}

    def entries_after_a_call(tokens):
        x, shard = torch.ones(4, 64, dtype=torch.bfloat16), torch.tensor([-1, -1, 0, 1, -1, -1])
        with gemm8.autotune(path=plan):
            gemm8.moe(x[:tokens], *weights, **{name: t[:tokens] for name, t in routing.items()}, expert_map=shard)
        gemm8.use_plan(None)
        return len(json.loads(plan.read_text())["entries"])

    assert entries_after_a_call(4) == len(entries)
    assert entries_after_a_call(1) == len(entries) + 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_config_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert "as UTF-16 and UTF-32 do: save it as UTF-8" in listing(tmp_path, status=2)


def test_huge_and_deep_configs_are_refused(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"text_config": {"hidden_size": ' + "[" * 200_000 + "]" * 200_000 + "}}")
    assert 'has no number for "hidden_size"' in listing(tmp_path, status=2)
    with config.open("wb") as file:
        file.truncate(10**10)
    assert "has over 100 MB" in listing(tmp_path, status=2)


@pytest.mark.parametrize("activation, options, n", [("silu", ["moe"], 48), ("relu2", ["moe", "ungated"], 24)])
def test_tune_finds_a_models_expert_layer(tmp_path, activation, options, n):
    config = EXPERTS | {"mlp_hidden_act": activation}
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = tune(tmp_path / "plan.json", "--config", tmp_path, "--ranks", 2, "--tokens", 4, "--device", "cpu")
    [layer] = [entry for entry in entries if entry["options"] == options]
    assert [layer[field] for field in ("groups", "top_k", "n", "k")] == [6, 4, n, 64]


@pytest.mark.parametrize(
    "config, options, expected",
    [
        (LLAMA, [], {(64, 64), (16, 64), (96, 64), (64, 96)}),
        ({name: float(size) for name, size in LLAMA.items()}, [], {(64, 64), (16, 64), (96, 64), (64, 96)}),
        ({"text_config": LLAMA}, ["--ranks", 4, "--fused"], {(32, 64), (64, 16), (48, 64), (64, 24)}),
        ({"n_embd": 32, "n_head": 4, "n_inner": None}, ["--ranks", 2], {(48, 32), (32, 16), (64, 32), (32, 64)}),
    ],
)
def test_tune_reads_a_model(tmp_path, config, options, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = tune(tmp_path / "plan.json", "--config", tmp_path, *options, "--tokens", "2-9", "--device", "cpu")
    assert {(entry["m"], entry["n"], entry["k"]) for entry in entries} == {
        (m, *shape) for m in (2, 4, 8, 9) for shape in expected
    }


def compressed(kind, weights, inputs, bits=8):
    group = {
        "weights": {"num_bits": bits, "type": kind, "strategy": weights},
        "input_activations": {"strategy": inputs},
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"attention": {"weights": None}, "g": group}}


def quark(dtype, weights, inputs):
    layers = {"weight": {"dtype": dtype, "qscheme": weights}, "input_tensors": {"dtype": dtype, "qscheme": inputs}}
    return {"quant_method": "quark", "global_quant_config": layers}


@pytest.mark.parametrize(
    "scheme, options, words",
    [
        (None, [], "fp8 to float16, token-channel scales"),
        (compressed("int", "channel", "tensor"), [], "int8 to float16, channel scales"),
        (compressed("float", "block", "group"), ["--output", "fp32"], "fp8 to fp32, block scales"),
        (compressed("int", "group", None, 4), ["--scales", "token"], "fp8 to float16, token scales"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, [], "fp8 to float16, tensor scales"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, [], "fp8 to float16, block scales"),
        ({"quant_method": "blockwise_int8", "weight_block_size": [128, 128]}, [], "int8 to float16, block scales"),
        (quark("int8", "per_channel", "per_channel"), [], "int8 to float16, token-channel scales"),
        (quark("fp8_e4m3", "per_tensor", "per_tensor"), [], "fp8 to float16, tensor scales"),
        (quark("fp8_e4m3", "per_block", "per_group"), [], "fp8 to float16, block scales"),
    ],
)
def test_tune_takes_the_scheme_and_type_from_the_checkpoint(tmp_path, scheme, options, words):
    text = LLAMA | {"quantization_config": scheme, "time_step_limit": [0, float("inf")]}
    (tmp_path / "config.json").write_text(json.dumps({"dtype": "float16", "text_config": text}))
    arguments = "--config", tmp_path, "--tokens", 1, "--budget", 0.001, "--device", "cpu", *options
    assert words in run("tune", *arguments, "--plan", tmp_path / "plan.json").stdout


@pytest.mark.parametrize(
    "config, words",
    [
        (LLAMA, "8 attention heads: expected a multiple of --ranks, 3"),
        (LLAMA | {"hidden_size": "64", "num_attention_heads": 3}, "hidden_size"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "give --input and --scales"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, "give --input"),
    ],
)
def test_tune_names_what_is_wrong_with_a_model(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = "--config", tmp_path, "--ranks", 3, "--plan", tmp_path / "plan.json", "--device", "cpu"
    assert words in run("tune", *arguments, status=2).stderr
