"""MXFP4 experts: in each published layout, and as a layer."""

import copy
import gc
import io
import json
import re

import pytest
import torch
import transformers
from model_support import FP8, by_cell, edit_json, edit_tensors, error, logits, tiny_llama, tiny_moe, typical_error
from reference import mxfp4_values, swiglu
from safetensors.torch import load_file, save_file

import gemm8
from gemm8.models import fuse_, load, load_config, quantize_, save
from gemm8.nn import Experts, Linear

pytestmark = pytest.mark.filterwarnings("ignore:widened to float", "ignore:transformers cannot load")

E8M0 = torch.float8_e8m0fnu
FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
# FP8 activations cost these models' median token 0.03 to 0.11. Swapped nibbles or shifted exponents cost about 1.
CLOSE = 0.2


def mxfp4(*shape):
    """Random bytes and exponents, and their values, which keep the magnitude of an input."""
    *rows, k = shape
    nibbles = torch.randint(16, shape)
    exponents = 127 - int(3 * k**0.5).bit_length() + torch.randint(-2, 2, (*rows, k // 32))
    exponents.view(-1)[0] = 0  # as quantizers write for a cell of zeros
    blocks = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
    return blocks, exponents.byte(), mxfp4_values(blocks, exponents).float()


def publish(model, folder, spell, **fields):
    """Writes `spell(key, tensor)`'s tensors in place of each that it takes. Gives transformers' model of the values."""
    model.save_pretrained(folder / "float")
    floats, stored = load_file(folder / "float/model.safetensors", backend="pread"), {}
    for key, tensor in floats.items():
        tensors, floats[key] = spell(key, tensor) or ({key: tensor}, tensor)
        stored |= tensors
    save_file({key: each.contiguous() for key, each in floats.items()}, folder / "float/model.safetensors")
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "float/config.json").read_text()) | fields))
    return type(model).from_pretrained(folder / "float")


def gpt_oss(folder):
    def spell(key, tensor):
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks, exponents, values = mxfp4(*tensor.mT.shape)
            return {f"{key}_blocks": blocks.unflatten(2, (-1, 16)), f"{key}_scales": exponents}, values.mT
        return ({key: (bias := torch.randn_like(tensor) / 4)}, bias) if key.endswith("proj_bias") else None

    # Like the published sides, these are no multiples of 128.
    sizes = {"hidden_size": 160, "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return publish(tiny_llama(kind="gpt_oss", **sizes), folder, spell, quantization_config=scheme)


def deepseek_v4(folder):
    def spell(key, tensor):
        scale = key.removesuffix("weight") + "scale"
        if re.search(r"\.experts\.\d+\.w[123]\.weight$", key):
            blocks, exponents, values = mxfp4(*tensor.shape)
            return {key: blocks.view(torch.int8), scale: exponents.view(E8M0)}, values
        if re.search(r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w[123])\.weight$", key):
            codes, scales, values = by_cell(tensor, 128, 128, FP8, E8M0)
            return {key: codes, scale: scales}, values
        return None

    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "intermediate_size": 128}
    attention = {"num_key_value_heads": 1, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "index_n_heads": 2}
    kinds = {"mlp_layer_types": ["hash_moe", "moe"], "compress_ratios": [128, 4]}
    model = tiny_llama(kind="deepseek_v4", **sizes, **attention, **kinds, swiglu_limit=1.0)
    model.model.layers[0].mlp.gate.tid2eid.copy_(torch.rand(300, 4).topk(2).indices)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    reference = publish(model, folder, spell, quantization_config=scheme, expert_dtype="fp4")
    tensors = spell("mtp.0.ffn.experts.0.w1.weight", torch.empty(128, 256))[0]
    for key, tensor in load_file(folder / "model.safetensors", backend="pread").items():
        key = key.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        tensors[key.replace("attn.norm", "attn.kv_norm")] = tensor  # save_pretrained's names are not quite DeepSeek's
    save_file(tensors, folder / "model.safetensors")
    return reference


def compressed(folder, inputs=None, layers=r"\.experts\.\d+\.\w+\.weight$"):
    def spell(key, tensor):
        if not re.search(layers, key):
            return None
        blocks, exponents, values = mxfp4(*tensor.shape)
        return {f"{key}_packed": blocks, f"{key}_scale": exponents}, values

    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    scheme = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "config_groups": {"g": group}}
    return publish(tiny_moe(initializer_range=0.02), folder, spell, quantization_config=scheme)


def compressed_w4a8(folder):
    return compressed(folder, FP8_INPUTS)


ASK = {"expert_activations": "fp8"}
LAYOUTS = [(gpt_oss, ASK), (deepseek_v4, {}), (compressed, ASK), (compressed_w4a8, {})]


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def round_activations(reference, model):
    """Has the float model round to FP8 whatever `model` does."""

    def rounded(x):
        return by_cell(x.flatten(0, -2), 1, 128, FP8)[2].view(x.shape)

    reference.set_experts_implementation("batched_mm")
    for name, module in model.named_modules():
        if isinstance(module, Linear | Experts):
            twin = reference.get_submodule(name)
            twin.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
        if isinstance(module, Experts):
            twin._apply_gate = lambda both, gate=twin._apply_gate: rounded(gate(both))


@pytest.mark.parametrize(("layout", "options"), LAYOUTS)
def test_a_published_layout_gives_the_logits_of_its_values(layout, options, device, tmp_path):
    reference = layout(tmp_path)
    model = load(tmp_path, device, **options)
    assert [each.down_proj.codes.dtype for each in experts_of(model)] == [torch.uint8] * 2
    assert all(isinstance(each.activation, gemm8.Activation) for each in experts_of(model))
    assert any(isinstance(each, Linear) for each in model.modules()) == (layout is deepseek_v4)
    assert 0 < typical_error(logits(model), logits(reference)) < CLOSE
    round_activations(reference, model)
    # Each expert's result is rounded to bf16, which moves some of the next layer's codes to their neighbours.
    assert typical_error(logits(model), logits(reference)) < (0.06 if device == "cpu" else CLOSE)
    again = type(model).from_pretrained(tmp_path, config=load_config(tmp_path, **options), device_map=device)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("fault", ["nibbles", "exponents"])
@pytest.mark.parametrize(("layout", "options"), LAYOUTS[:3])
def test_the_bound_would_show_a_misread_layout(layout, options, fault, tmp_path):
    reference, changes = layout(tmp_path), {}
    for key, tensor in load_file(tmp_path / "model.safetensors", backend="pread").items():
        if ".experts." in key and tensor.element_size() == 1 and ("scale" in key) == (fault == "exponents"):
            held = tensor.view(torch.uint8)
            changes[key] = (held.roll(1, -1) if fault == "exponents" else held << 4 | held >> 4).view(tensor.dtype)
    edit_tensors(tmp_path, changes)
    assert typical_error(logits(load(tmp_path, **options)), logits(reference)) > 3 * CLOSE


@pytest.mark.parametrize("layout", [gpt_oss, compressed])
def test_float_activations_stay_float_unless_the_user_asks(layout, device, tmp_path):
    reference = layout(tmp_path)
    with pytest.warns(UserWarning, match='expert_activations="fp8"') as caught:
        model = load(tmp_path, device)
    assert len([each for each in caught if "widened" in str(each.message)]) == 1
    assert all(torch.equal(each.cpu(), reference.get_parameter(name)) for name, each in model.named_parameters())
    model.save_pretrained(tmp_path / "widened")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "widened")), logits(reference))
    quantize_(model)
    save(model, tmp_path / "fp8")
    assert torch.equal(logits(load(tmp_path / "fp8", device)), logits(model))


def test_only_widened_experts_can_be_offloaded(tmp_path):
    reference = gpt_oss(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.0": "disk"}, "offload_folder": tmp_path / "offload"}
    assert error(logits(load(tmp_path, **options)), logits(reference)) < 1e-5
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(tmp_path, **options, **ASK)


def test_the_bytes_of_gpt_oss_mean_what_they_do_to_transformers(tmp_path):
    gpt_oss(tmp_path)
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for ours, each in zip(experts_of(load(tmp_path)), experts_of(theirs), strict=True):
        torch.testing.assert_close(ours.gate_up_proj, each.gate_up_proj.float(), rtol=0, atol=2.0**-120)


def test_the_rest_of_a_model_can_be_quantized_and_fused(device, tmp_path):
    reference = compressed_w4a8(tmp_path)
    model = load(tmp_path, device)
    assert not any("experts" in name for name in quantize_(model, "int8"))
    plain = logits(model)
    assert len(fuse_(model)) == 2
    assert typical_error(logits(model), plain) < (1e-5 if device == "cpu" else 0.03)
    assert typical_error(logits(model), logits(reference)) < CLOSE


@pytest.mark.parametrize(("layout", "options"), LAYOUTS[:3])
def test_only_the_packed_bytes_stay(layout, options, tmp_path, monkeypatch):
    def held():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        storages = (each.untyped_storage() for each in tensors if each.dtype in (torch.uint8, torch.int8))
        return sum({each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values())

    layout(tmp_path)
    stored = load_file(tmp_path / "model.safetensors", backend="pread")
    size = sum(
        each.nbytes for key, each in stored.items() if re.search("layers.*\\.experts", key) and each.element_size() == 1
    )
    before, peaks, pack = held(), [], gemm8.pack_mxfp4
    monkeypatch.setattr(gemm8, "pack_mxfp4", lambda *each: peaks.append(held() - before) or pack(*each))
    model = load(tmp_path, **options)
    assert len(peaks) == 2 * len(experts_of(model))
    assert 0.9 * size < held() - before < size
    assert max(peaks) < 1.4 * size  # the largest of the four stacks is a third of them


@pytest.mark.parametrize("write", [save, lambda model, folder: model.save_pretrained(folder)])
def test_a_model_with_packed_experts_is_not_saved(write, tmp_path):
    gpt_oss(tmp_path)
    with pytest.raises(ValueError, match=r"MXFP4.*keep the checkpoint"):
        write(load(tmp_path, **ASK), tmp_path / "out")
    model = tiny_moe()
    quantize_(model)
    model.model.layers[0].mlp.experts = layer()[0]
    with pytest.raises(ValueError, match=r"experts holds packed MXFP4"):
        write(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("layout", "edit", "message"),
    [
        (compressed, lambda scheme: scheme["config_groups"]["g"]["weights"].update(type="int"), "INT4"),
        (compressed, lambda scheme: scheme["config_groups"]["g"]["weights"].update(group_size=16), "NVFP4"),
        (deepseek_v4, lambda scheme: scheme.update(moe_quant_algo="NVFP4"), "NVFP4"),
        (deepseek_v4, lambda scheme: scheme.update(expert_dtype="int4"), "expert_dtype is 'int4'"),
        (deepseek_v4, lambda scheme: scheme.update(expert_dtype="fp8"), "config.json implies"),
        (lambda folder: compressed(folder, FP8_INPUTS, r"o_proj\.weight"), dict, "o_proj.* only for experts"),
    ],
)
def test_other_uses_of_4_bits_are_refused_by_name(layout, edit, message, tmp_path):
    layout(tmp_path)
    edit_json(tmp_path / "config.json", lambda values: edit(values["quantization_config"]))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **ASK)


@pytest.mark.parametrize(
    ("leaf", "tensor", "message"),
    [
        ("scales", None, "is missing"),
        ("scales", torch.ones(4, 160, 6, dtype=torch.uint8), r"down_proj_scales has shape \[4, 160, 6\]"),
        ("scales", torch.full((4, 160, 3), 255, dtype=torch.uint8), "down_proj_scales holds"),
        ("blocks", torch.ones(4, 160, 6, 16, dtype=torch.uint8), "config.json implies"),
        ("blocks", torch.ones(4, 160, 3, 16, dtype=torch.int32), "down_proj_blocks is torch.int32"),
    ],
)
def test_a_bad_tensor_is_named(leaf, tensor, message, tmp_path):
    gpt_oss(tmp_path)
    edit_tensors(tmp_path, {f"model.layers.0.mlp.experts.down_proj_{leaf}": tensor})
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **ASK)


def test_asking_takes_fp8_and_a_quantized_checkpoint(tmp_path):
    gpt_oss(tmp_path)
    with pytest.raises(ValueError, match="expert_activations is 'int8'"):
        load(tmp_path, expert_activations="int8")
    with pytest.raises(ValueError, match="is float"):
        load(tmp_path / "float", **ASK)


def layer(device="cpu", **options):
    """Packed experts, inputs for them, and the result of their values."""
    (*first, w13), (*second, w2) = mxfp4(4, 192, 160), mxfp4(4, 160, 96)
    x, ids, weights = torch.randn(9, 160), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    gate, up = (w13[ids] @ x[:, None, :, None]).chunk(2, -2)
    y = ((w2[ids] @ (torch.nn.functional.silu(gate) * up))[..., 0] * weights[..., None]).sum(1)
    experts = Experts(*gemm8.pack_mxfp4(*first), *gemm8.pack_mxfp4(*second), **options).to(device)
    return experts, [each.to(device) for each in (x, ids, weights)], y


@pytest.mark.parametrize("activation", ["silu", swiglu])
def test_the_layer_moves_copies_and_compiles(activation, device):
    experts, inputs, expected = layer(device, activation=activation)
    assert error(y := experts(*inputs), expected) < 0.08
    assert (experts.gate_up_proj.shape, experts.down_proj.shape) == ((4, 192, 160), (4, 160, 96))
    other = layer(device, activation=activation)[0]
    other.load_state_dict(experts.state_dict())
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for each in (other, copy.deepcopy(experts).half(), compiled):
        assert torch.equal(each(*inputs), y)
    operands = experts.gate_up_proj, experts.gate_up_proj_scale, experts.down_proj, experts.down_proj_scale
    assert error(gemm8.moe(inputs[0], *operands, *inputs[1:]), expected) < 0.08


@pytest.mark.parametrize(
    "misuse",
    [
        lambda experts, _: experts.down_proj.float(),
        lambda experts, _: experts.down_proj[0],
        lambda experts, _: torch.ones(4, 1, 160) @ experts.state_dict()["down_proj"].to(torch.float32),
        lambda experts, _: torch.empty(4, 160, 96).copy_(experts.state_dict()["down_proj"]),
        lambda experts, _: torch.save(experts, io.BytesIO()),
        lambda experts, _: torch.save(experts.state_dict(), io.BytesIO()),
        lambda experts, folder: save_file(experts.state_dict(), folder / "state"),
    ],
)
def test_packed_bytes_are_neither_read_nor_stored(misuse, tmp_path):
    with pytest.raises(ValueError, match="MXFP4"):
        misuse(layer()[0], tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_layer_takes_only_packed_pairs():
    with pytest.raises(TypeError, match="pack_mxfp4"):
        Experts(*mxfp4(4, 192, 160)[:2], *mxfp4(4, 160, 96)[:2])
