"""Mixtures of experts: converted, saved, and loaded from each published layout."""

import copy
import json
import re
from functools import partial

import pytest
import torch
import transformers
from model_support import (
    FP8,
    IDS,
    SCHEMES,
    by_cell,
    claims,
    edit_json,
    logits,
    same_state,
    tiny_llama,
    tiny_moe,
    typical_error,
)
from safetensors.torch import load_file, save_file

import gemm8
from gemm8 import Activation
from gemm8.models import Gemm8Config, fuse_, load, quantize_, save
from gemm8.models.cli import main
from gemm8.nn import Experts

pytestmark = pytest.mark.filterwarnings("ignore:transformers cannot load")

FEW = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "num_hidden_layers": 1}
LLAMA4 = FEW | {"kind": "llama4_text", "intermediate_size_mlp": 128}


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("changes", [FEW | {"kind": "mixtral"}, FEW | {"kind": "gpt_oss"}, LLAMA4], ids=str)
def test_experts_compute_what_the_float_ones_do(changes, scheme, device):
    model = tiny_llama(**changes, initializer_range=0.1).to(device)
    dense, inputs = experts_of(model), [torch.randn(8, 256, device=device)]
    if changes is not LLAMA4:
        inputs += [torch.rand(8, 4, device=device).topk(2).indices, torch.rand(8, 2, device=device)]
    quantize_(model, scheme)
    assert isinstance(experts_of(model), Experts)
    assert isinstance(experts_of(model).activation, Activation)
    assert 0 < typical_error(experts_of(model)(*inputs), dense(*inputs)) < (0.03 if scheme == "int8" else 0.09)


def clamped(module, both):
    gate, up = both.chunk(2, -1)
    return module.act_fn(gate).clamp(max=module.limit) * up.clamp(-module.limit, module.limit)


def capped(module, both):
    gate, up = both.chunk(2, -1)
    return (gate / module.softcap).tanh() * module.softcap * gate.sigmoid() * up


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("gpt_oss", {}, Activation(limit=7.0, alpha=1.702, beta=1.0, interleaved=True)),
        ("mixtral", {"act_fn": torch.nn.GELU()}, Activation("gelu")),
        ("mixtral", {"_apply_gate": clamped, "limit": 3}, Activation(limit=3.0, clamp_after=True)),
        ("mixtral", {"_apply_gate": capped, "softcap": 4.0}, Activation("situ", softcap=4.0)),
        ("mixtral", {"act_fn": torch.nn.ReLU6()}, None),
        ("mixtral", {"act_fn": torch.nn.Softmax(-1)}, None),
    ],
)
def test_an_activation_is_known_by_its_values_or_else_called(kind, changes, expected):
    model = tiny_llama(**FEW, kind=kind, initializer_range=0.3)
    dense, inputs = experts_of(model), (torch.randn(8, 256), torch.rand(8, 4).topk(2).indices, torch.rand(8, 2))
    for name, value in changes.items():
        setattr(dense, name, partial(value, dense) if name == "_apply_gate" else value)
    quantize_(model, "int8")
    activation = experts_of(model).activation
    assert callable(activation) if expected is None else activation == expected
    assert 0 < typical_error(experts_of(model)(*inputs), dense(*inputs)) < 0.06


def test_routers_and_gates_stay_float():
    names = quantize_(tiny_moe(kind="qwen2_moe", shared_expert_intermediate_size=128))
    assert {name.split(".", 4)[4] for name in names if ".mlp." in name} == {
        "experts",
        *(f"shared_expert.{part}_proj" for part in ("gate", "up", "down")),
    }


@pytest.mark.parametrize(("scheme", "width"), [("int8", 128), ("fp8-block", 128), ("fp8-block", 144)])
def test_every_way_gives_one_model_and_a_true_config(scheme, width, tmp_path):
    model, skip = tiny_moe(moe_intermediate_size=width), ["lm_head", "layers.1.mlp"]
    model.save_pretrained(source := tmp_path / "float")
    quantize_(model, scheme, skip)
    save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "theirs")
    assert main(["quantize", str(source), str(tmp_path / "streamed"), "--scheme", scheme, "--skip", *skip]) == 0
    for folder in (tmp_path / "saved", tmp_path / "theirs", tmp_path / "streamed"):
        same_state(load(folder), model)
        tensors = load_file(folder / "model.safetensors")
        assert tensors.keys() >= load_file(source / "model.safetensors").keys()
        assert tensors["model.layers.0.mlp.experts.3.up_proj.weight_scale"].shape[0] == (
            width if scheme == "int8" else -(-width // 128)
        )
        for key, tensor in tensors.items():
            if re.search(r"(proj|gate|head)\.weight$", key):
                assert claims(folder, key.removesuffix(".weight")) == (tensor.element_size() == 1), key
    config = Gemm8Config(scheme, skip)
    same_state(transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config), model)


def publish(model, folder, cell, rename):
    """Quantizes each expert's matrices. `rename` gives the tensors of one stack from its codes and scales."""
    tensors, experts = copy.deepcopy(model.state_dict()), experts_of(model)
    transposed = type(experts).__name__ == "Llama4TextExperts"
    for key in [key for key in tensors if ".experts." in key]:
        stack = model.get_parameter(key).data
        stack = stack.mT if transposed else stack
        parts = stack.reshape(len(stack) * (1 + key.endswith("gate_up_proj")), -1, stack.shape[2])
        codes, scales, values = map(torch.stack, zip(*(by_cell(part, *cell, FP8) for part in parts), strict=True))
        stack.copy_(values.view(stack.shape))
        del tensors[key]
        tensors |= {name: each.contiguous().clone() for name, each in rename(key, codes, scales).items()}
    save_file(tensors, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128] if cell == (128, 128) else None}
    edit_json(folder / "config.json", lambda values: values.update(quantization_config=scheme))


def apart(key, codes, scales):
    stem, parts = key.rpartition(".")[0], ["gate", "up"] if key.endswith("gate_up_proj") else ["down"]
    return {
        f"{stem}.{index // len(parts)}.{parts[index % len(parts)]}_proj.{leaf}": tensors[index]
        for index in range(len(codes))
        for leaf, tensors in (("weight", codes), ("weight_scale", scales))
    }


def stacked(key, codes, scales):
    return {key: codes.view(4, -1, codes.shape[2]), f"{key}_scale_inv": scales.view(4, -1, scales.shape[2])}


def stacked_transposed(key, codes, scales):
    return {name.removesuffix("_inv"): each.mT for name, each in stacked(key, codes, scales).items()}


@pytest.mark.parametrize(
    ("changes", "cell", "rename"),
    [
        ({}, (128, 128), apart),
        ({"moe_intermediate_size": 144}, (128, 128), apart),
        ({}, (999, 999), apart),  # an expert's gate and up have different scales
        ({}, (128, 128), stacked),
        (LLAMA4, (1, 999), apart),
        (LLAMA4, (1, 999), stacked_transposed),
    ],
)
def test_a_published_layout_loads_and_saves_again(changes, cell, rename, tmp_path):
    model = tiny_llama(**changes) if changes is LLAMA4 else tiny_moe(num_hidden_layers=1, **changes)
    for weight in experts_of(model).parameters():
        weight.mul_(1 + 4 * torch.rand(*weight.shape[:2], 1))
    publish(model, tmp_path, cell, rename)
    loaded = load(tmp_path)
    assert isinstance(experts_of(loaded), Experts)
    assert typical_error(logits(loaded), logits(model)) < 0.05
    save(loaded, tmp_path / "again")
    same_state(load(tmp_path / "again"), loaded)


def test_experts_of_which_one_is_missing_or_float_are_refused(tmp_path):
    publish(tiny_moe(num_hidden_layers=1), tmp_path, (128, 128), apart)
    tensors, key = load_file(tmp_path / "model.safetensors", backend="pread"), "model.layers.0.mlp.experts.2.down_proj"
    others = {name: each for name, each in tensors.items() if not name.startswith(key)}
    save_file(others, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.down_proj has shape \[3, 256, 128\]"):
        load(tmp_path)
    save_file(others | {f"{key}.weight": torch.ones(256, 128)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{key}.weight is float"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe", "mixtral"])
def test_fusing_keeps_the_results_and_the_routers_logits(kind, monkeypatch):
    quantize_(model := tiny_moe(kind=kind, intermediate_size=128, shared_expert_intermediate_size=128))
    plain, routed, real = model(IDS, output_router_logits=True), [], gemm8.moe
    assert len(fuse_(model)) == 2
    monkeypatch.setattr(gemm8, "moe", lambda *a, **k: routed.append("router" in k) or real(*a, **k))
    assert typical_error(logits(model), plain.logits) < 1e-5
    assert routed == [kind != "qwen2_moe"] * 2
    assert typical_error(model(IDS, output_router_logits=True).router_logits[1], plain.router_logits[1]) < 1e-5


def test_experts_compile_keep_their_codes_in_a_cast_and_refuse_a_gradient(device):
    quantize_(model := tiny_moe(num_hidden_layers=1))
    experts = experts_of(model.to(device, torch.bfloat16))
    assert (experts.down_proj.codes.dtype, experts.down_proj_scale.dtype) == (FP8, torch.float32)
    x, weights = torch.randn(12, 256, device=device), torch.rand(12, 2, device=device)
    ids = IDS.t().to(device) % 4
    assert torch.equal(
        torch.compile(experts, fullgraph=True, backend="aot_eager")(x, ids, weights), experts(x, ids, weights)
    )
    with pytest.raises(NotImplementedError, match="no gradient"):
        experts(x, ids, weights.requires_grad_()).sum().backward()


def test_the_experts_of_transformers_own_fp8_layers_run_here():
    quantize_(model := tiny_moe(num_hidden_layers=1), "fp8-block")
    ours, theirs = experts_of(model), transformers.integrations.finegrained_fp8.FP8Experts(model.config, (128, 128))
    theirs.load_state_dict({name.replace("_scale", "_scale_inv"): each for name, each in ours.state_dict().items()})
    inputs = torch.randn(12, 256), IDS.t() % 4, torch.rand(12, 2)
    run = transformers.integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["gemm8"]
    assert torch.equal(run(theirs, *inputs), ours(*inputs))
    assert torch.equal(torch.compile(lambda: run(theirs, *inputs) * 1, backend="aot_eager")(), ours(*inputs))


def test_the_experts_of_transformers_own_fp8_layers_may_have_tensor_scales():
    theirs = transformers.integrations.finegrained_fp8.FP8Experts(tiny_moe(num_hidden_layers=1).config)
    inputs, operands = (torch.randn(12, 256), IDS.t() % 4, torch.rand(12, 2)), []
    run = transformers.integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["gemm8"]
    for _ in range(2):  # the second time, after a write that no version counter sees
        for codes, scale in (
            [theirs.gate_up_proj, theirs.gate_up_proj_scale_inv],
            [theirs.down_proj, theirs.down_proj_scale_inv],
        ):
            codes.data.copy_(torch.randn(codes.shape))
            rows = scale.data.uniform_(0.1, 1).repeat_interleave(codes.shape[1] // scale.shape[1], 1)
            operands += [codes.data, rows]
        assert torch.equal(run(theirs, *inputs), Experts(*operands[-4:])(*inputs))


def test_the_input_scales_of_experts_are_saved_again_even_with_some_missing(tmp_path):
    def static(key, codes, scales):
        tensors = apart(key, codes, scales)
        reached = [name for name in tensors if name.endswith("weight") and ".experts.2." not in name]
        return tensors | {name.replace(".weight", ".input_scale"): torch.rand(1) for name in reached}

    publish(tiny_moe(num_hidden_layers=1), tmp_path, (999, 999), static)
    edit_json(tmp_path / "config.json", lambda values: values["quantization_config"].update(activation_scheme="static"))
    save(model := load(tmp_path), tmp_path / "again")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "again"))
    assert {key: each.flatten().tolist() for key, each in before.items() if "scale" in key} == {
        key: each.flatten().tolist() for key, each in after.items() if "scale" in key
    }
    (group,) = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["dynamic"]) == ("tensor", False)
    same_state(load(tmp_path / "again"), model)
