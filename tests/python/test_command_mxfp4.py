"""The gemm8 command on MXFP4 experts, from its arguments and from checkpoints."""

import json

import numpy as np
import pytest
import torch
from command_support import listing, report, run, shapes, tune, write
from reference import mxfp4_values

import gemm8

MODEL = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 192, "num_experts_per_tok": 2}
GPT_OSS = MODEL | {"num_local_experts": 4, "quantization_config": {"quant_method": "mxfp4"}}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
DEEPSEEK_V4 = MODEL | {"n_routed_experts": 4, "expert_dtype": "fp4", "quantization_config": FP8_BLOCKS}
LAYER = "192x64: 4 of 4, top 2, MXFP4"


def compressed(kind, group_size):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": group_size}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return MODEL | {"num_experts": 4, "quantization_config": scheme}


def quark(dtype, group_size):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": group_size}
    scheme = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    return MODEL | {"num_experts": 4, "quantization_config": scheme}


def each_expert(kind, names, weight, scale):
    tensors = {}
    for expert in range(4):
        for name, (n, k) in zip(names, [(192, 64), (192, 64), (64, 192)], strict=True):
            tensors[f"layers.0.ffn.experts.{expert}.{name}.{weight}"] = kind, n, k // 2
            tensors[f"layers.0.ffn.experts.{expert}.{name}.{scale}"] = "U8", n, k // 32
    return tensors


# Each has its config, its tensors, and the shapes of its dense 8-bit weights.
CHECKPOINTS = {
    "gpt-oss": (
        GPT_OSS,
        {
            "model.layers.0.self_attn.q_proj.weight": ("BF16", 64, 64),
            "model.layers.0.mlp.experts.gate_up_proj_blocks": ("U8", 4, 384, 2, 16),
            "model.layers.0.mlp.experts.gate_up_proj_scales": ("U8", 4, 384, 2),
            "model.layers.0.mlp.experts.gate_up_proj_bias": ("BF16", 4, 384),
            "model.layers.0.mlp.experts.down_proj_blocks": ("U8", 4, 64, 6, 16),
            "model.layers.0.mlp.experts.down_proj_scales": ("U8", 4, 64, 6),
        },
        set(),
    ),
    "deepseek-v4": (
        DEEPSEEK_V4,
        {"layers.0.attn.wq_b.weight": ("F8_E4M3", 64, 64)} | each_expert("I8", ("w1", "w3", "w2"), "weight", "scale"),
        {"64x64"},
    ),
    "compressed-tensors": (
        compressed("float", 32),
        {"layers.0.attn.q_proj.weight_packed": ("U8", 64, 32)}
        | each_expert("U8", ("gate_proj", "up_proj", "down_proj"), "weight_packed", "weight_scale"),
        set(),
    ),
    "quark": (
        quark("fp4", 32),
        {"layers.0.attn.q_proj.weight": ("BF16", 64, 64)}
        | each_expert("U8", ("gate_proj", "up_proj", "down_proj"), "weight", "weight_scale"),
        set(),
    ),
}


@pytest.mark.parametrize(
    "operator, arguments, n, outputs",
    [("grouped_mm", "--groups 3", 130, 7 * 130), ("moe", "--experts 4 --top-k 2", 96, 7 * 288)],
)
def test_bench_tune_and_explain(device, tmp_path, operator, arguments, n, outputs):
    kind = *arguments.split(), "--input", "mxfp4", "--bias", "--device", device
    result = report("bench", 7, n, 288, *kind, "--iters", 3)
    assert (result["operator"], result["input"], result["scales"]) == (operator, "mxfp4", "group")
    assert (result["correct"], result["compared"]) == (True, outputs)
    [entry] = tune(tmp_path / "plan.json", f"7x{n}x288", *kind)
    assert (entry["input"].split(" x ")[1], entry["options"], entry["k"]) == ("mxfp4", [operator], 288)
    choice = report("explain", 7, n, 288, *kind, "--plan", tmp_path / "plan.json")
    assert (choice["kernel"], choice["chosen_by"]) == (entry["kernel"], "plan")


def test_bench_dumps_a_checkpoints_bytes(device, tmp_path):
    kind = "--groups", 1, "--input", "mxfp4", "--output", "fp32", "--device", device
    run("bench", 5, 40, 96, *kind, "--iters", 1, "--dump", tmp_path)
    a, scale_a, blocks, exponents, out = (
        np.load(tmp_path / f"{name}.npy") for name in ("a", "scale_a", "w", "scale_w", "out")
    )
    assert (blocks.dtype, blocks.shape, exponents.shape) == (np.uint8, (1, 40, 48), (1, 40, 3))
    assert len(np.unique(blocks)) > 200
    w = mxfp4_values(torch.tensor(blocks[0]), torch.tensor(exponents[0])).numpy()
    assert (abs(out - a * scale_a @ w.T) <= 2**-9 * abs(a * scale_a) @ abs(w).T).all()


def test_bandwidth_counts_the_packed_bytes_of_the_experts_taken():
    result = report("bench", 1, 512, 512, "--experts", 8, "--top-k", 2, "--input", "mxfp4", "--device", "cpu")
    assert 1e3 * result["gb_per_s"] * result["us"] == pytest.approx(2 * 3 * 512 * 512 * 33 / 64, rel=0.1)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("1 32 32 --input mxfp4", "only experts may be: expected --experts or --groups"),
        ("1 32 32 --input mxfp4 --mlp", "only experts may be"),
        ("1 32 32 --input mxfp4 --batch 2", "only experts may be"),
        ("1 5 48 --input mxfp4 --groups 2", "expected K to be a multiple of 32"),
        ("1 48 32 --input mxfp4 --experts 2", "expected N and K to be multiples of 32"),
        ("1 32 32 --input mxfp4 --experts 2 --scales block", "mxfp4 has scales of its own"),
        ("1 32 32 --input int4 --experts 2", "got 'int4', expected one of fp8, int8, mxfp4"),
        ("1 32 32 --input nvfp4 --experts 2", "got 'nvfp4'"),
    ],
)
def test_bad_arguments_exit_with_2(arguments, words):
    assert words in run("bench", *arguments.split(), "--device", "cpu", status=2).stderr


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoints_experts_are_found_with_or_without_its_tensors(tmp_path, name):
    config, tensors, dense = CHECKPOINTS[name]
    implied = shapes(write(tmp_path, config))
    assert implied == ({LAYER, "64x64", "192x64", "64x192"} if dense else {LAYER})
    assert "from the checkpoint's tensors" in listing(write(tmp_path, config, model=tensors))
    assert shapes(tmp_path) == {LAYER, *dense}
    assert ("q_proj (only the experts have a scheme that tune knows)" in listing(tmp_path)) == (not dense)
    assert "96x64: 4 of 4, top 2, MXFP4" in shapes(tmp_path, "--ranks", 2)


def test_transformers_keeps_the_experts_type_in_the_quantization_config(tmp_path):
    config = MODEL | {"n_routed_experts": 4}
    assert LAYER in shapes(write(tmp_path, config | {"quantization_config": FP8_BLOCKS | {"expert_dtype": "fp4"}}))
    assert "MXFP4" not in listing(write(tmp_path, DEEPSEEK_V4 | {"expert_dtype": "fp8"}))


def test_a_shard_may_not_cut_a_group(tmp_path):
    write(tmp_path, GPT_OSS | {"num_attention_heads": 4})
    assert "would hold 48: expected a multiple of 32, or --expert-ranks" in listing(tmp_path, "--ranks", 4, status=2)
    assert shapes(tmp_path, "--ranks", 4, "--expert-ranks", 4) == {"192x64: 1 of 4, top 2, MXFP4"}


@pytest.mark.parametrize(
    "config, options, dense, experts",
    [
        (DEEPSEEK_V4, [], "float8_e4m3fn", "mxfp4"),
        (DEEPSEEK_V4, ["--input", "int8"], "int8", "int8"),
        (MODEL | {"num_experts": 4}, ["--input", "mxfp4"], "float8_e4m3fn", "mxfp4"),
    ],
)
def test_experts_and_projections_each_have_their_type(tmp_path, config, options, dense, experts):
    arguments = "--config", write(tmp_path, config), "--tokens", 2, "--device", "cpu", *options
    found = {(*entry["options"], entry["input"]) for entry in tune(tmp_path / "plan.json", *arguments)}
    assert found == {(dense,), ("moe", f"bfloat16 x {experts}")}


def test_a_plan_has_the_call_that_gpt_oss_makes(tmp_path):
    plan = tmp_path / "plan.json"
    assert len(tune(plan, "--config", write(tmp_path, GPT_OSS), "--tokens", 4, "--device", "cpu")) == 1
    weights = []
    for rows, k in (384, 64), (64, 192):
        weights += gemm8.pack_mxfp4(*(torch.zeros(4, rows, k // each, dtype=torch.uint8) for each in (2, 32)))
    activation = gemm8.Activation(limit=7, alpha=1.702, beta=1, interleaved=True)

    def entries_after_a_call(tokens):
        x, ids = torch.ones(tokens, 64, dtype=torch.bfloat16), torch.arange(2).repeat(tokens, 1)
        with gemm8.autotune(path=plan):
            gemm8.moe(x, *weights, ids, torch.ones(tokens, 2), activation=activation, bias2=torch.ones(4, 64))
        return len(json.loads(plan.read_text())["entries"])

    assert (entries_after_a_call(4), entries_after_a_call(1)) == (1, 2)


@pytest.mark.parametrize(
    "config, name",
    [
        (compressed("int", 32), "INT4"),
        (compressed("float", 16), "NVFP4"),
        (quark("uint4", 128), "INT4"),
        (quark("fp4", 16), "NVFP4"),
        (MODEL | {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "INT4"),
        (MODEL | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_other_four_bit_formats_are_refused_by_name(tmp_path, config, name):
    assert f"has {name} weights, a scheme that tune lacks" in listing(write(tmp_path, config), status=2)
