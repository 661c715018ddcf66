"""Checkpoints in each published format, built here by hand; damaged ones; and saving."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers
from model_support import (
    FP8,
    SCHEMES,
    by_cell,
    edit_json,
    edit_tensors,
    held_bytes,
    logits,
    same_state,
    tiny_llama,
    typical_error,
)
from safetensors.torch import load_file, save_file

from gemm8.models import _checkpoint, _choose, fuse_, load, quantize_, save

ALL = 1 << 20
TENSOR, ROW, GROUP, BLOCK = (ALL, ALL), (1, ALL), (1, 128), (128, 128)
STATIC = 2.0**-6
E8M0 = torch.float8_e8m0fnu
UP = "model.layers.0.mlp.up_proj"


def compressed(weights, inputs, kind="float"):
    arguments = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {"targets": ["re:.*_proj$"], "weights": arguments | weights, "input_activations": arguments | inputs}
    groups = {"g": group, "attention": {"targets": ["LlamaAttention"], "input_activations": arguments}}
    return {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "config_groups": groups}


CT_STATIC = compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False})
BY_32 = {"strategy": "group", "group_size": 32}
CT_INT8 = compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}, "int")
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def quark(dtype, qscheme, dynamic):
    common = {"dtype": dtype, "qscheme": qscheme, "symmetric": True}
    layers = {"weight": common | {"ch_axis": 0}, "input_tensors": common | {"is_dynamic": dynamic}}
    return {"quant_method": "quark", "global_quant_config": layers, "export": {"weight_format": "real_quantized"}}


# name: the config, the weight's cell, the input's cell, and the scales' type
FORMATS = {
    "compressed-static": (CT_STATIC, TENSOR, STATIC, torch.bfloat16),
    "compressed-int8": (CT_INT8, ROW, ROW, torch.float16),
    "compressed-dynamic-tensor": (
        compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": True}),
        TENSOR,
        TENSOR,
        torch.float32,
    ),
    "compressed-zero-points": (
        compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True, "symmetric": False}, "int"),
        ROW,
        ROW,
        torch.float32,
    ),
    "compressed-static-zero-points": (
        compressed({"strategy": "tensor"}, {"strategy": "tensor", "symmetric": False}, "int"),
        TENSOR,
        STATIC,
        torch.float32,
    ),
    "autofp8-static": ({"quant_method": "fp8", "activation_scheme": "static"}, TENSOR, STATIC, torch.float32),
    "autofp8-dynamic": ({"quant_method": "fp8", "weight_block_size": None}, TENSOR, ROW, torch.float32),
    "deepseek": (DEEPSEEK, BLOCK, GROUP, torch.float32),
    "deepseek-bf16": (DEEPSEEK, BLOCK, GROUP, torch.bfloat16),
    "deepseek-e8m0": (DEEPSEEK, BLOCK, GROUP, E8M0),
    "deepseek-bytes": (DEEPSEEK, BLOCK, GROUP, E8M0),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, TENSOR, STATIC, torch.float32),
    "modelopt-file": ({"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}, ROW, ROW, torch.float32),
    "modelopt-blocks": ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, BLOCK, GROUP, torch.float32),
    "quark-int8": (quark("int8", "per_channel", True), ROW, ROW, torch.float32),
    "quark-static": (quark("fp8_e4m3", "per_tensor", False), TENSOR, STATIC, torch.float32),
    "blockwise-int8": (DEEPSEEK | {"quant_method": "blockwise_int8"}, BLOCK, GROUP, torch.float32),
    "mxfp8-bytes": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), GROUP, E8M0),
    "mxfp8-modelopt": ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, (1, 32), GROUP, E8M0),
    "mxfp8-compressed": (compressed(BY_32, BY_32 | {"dynamic": True}), (1, 32), GROUP, E8M0),
    "mxfp8-like-32x32": (DEEPSEEK | {"weight_block_size": [32, 32]}, (32, 32), GROUP, E8M0),
    "ministral": ({"quant_method": "fp8", "activation_scheme": "static"}, TENSOR, STATIC, torch.bfloat16),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5}, ROW, ROW, torch.float32),
}


def publish(folder, name):
    """Writes a checkpoint, and returns a float model that computes what the checkpoint means."""
    config, cell, inputs, scale_type = FORMATS[name]
    dtype = torch.int8 if config.get("format") == "int-quantized" or "int8" in name else FP8
    model = tiny_llama(num_hidden_layers=1, intermediate_size=200, attention_bias=True)
    tensors = copy.deepcopy(model.state_dict()) | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}

    def round_input(_, arguments):
        x = arguments[0]
        if name.endswith("zero-points"):
            scale = STATIC if inputs == STATIC else (x.amax(-1, True) - x.amin(-1, True)) / 255
            zero = -40 if inputs == STATIC else (-128 - x.amin(-1, True) / scale).round()
            return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale
        if inputs == STATIC:
            return (x / STATIC).clamp(-448, 448).to(FP8).float() * STATIC
        return by_cell(x.flatten(0, 1), *inputs, dtype, limit=config.get("activation_scale_ub"))[2].view(x.shape)

    for layer, module in model.named_modules():
        if layer.endswith("_proj"):
            tensors[f"{layer}.weight"], scale, module.weight.data = by_cell(module.weight, *cell, dtype, scale_type)
            scale = scale.view(torch.uint8) if name.endswith("bytes") else scale
            suffix = "_inv" if config is DEEPSEEK else ""
            tensors[f"{layer}.weight_scale{suffix}"] = (
                scale.squeeze() if cell in (TENSOR, ROW) and "compressed" not in name else scale
            )
            if name == "compressed-static-zero-points":
                tensors[f"{layer}.input_zero_point"] = torch.tensor([-40], dtype=torch.int8)
            if name == "modelopt-blocks":
                tensors[f"{layer}.weight_scale"] = scale[:, None, :, None]
            if inputs == STATIC:
                leaf = "activation_scale" if name == "ministral" else "input_scale"
                tensors[f"{layer}.{leaf}"] = torch.tensor(STATIC, dtype=scale_type)
            module.register_forward_pre_hook(round_input)
    save_file(tensors, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    if name == "modelopt-file":
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_json(folder / "config.json", lambda values: values.update(quantization_config=config))
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_means_what_it_says(name, tmp_path):
    expected = logits(publish(tmp_path, name))
    model = load(tmp_path)
    assert typical_error(logits(model), expected) < 1e-5
    fuse_(model)
    assert typical_error(logits(model), expected) < 1e-5
    if name == "fbgemm" or "mxfp8" in name:
        with pytest.raises(ValueError, match="amax_limit" if name == "fbgemm" else "MXFP8"):
            save(model, tmp_path / "again")
    else:
        save(model, tmp_path / "again")
        same_state(load(tmp_path / "again"), model)
        assert typical_error(logits(load(tmp_path / "again")), expected) < 1e-5


def test_fp32_scales_are_not_rounded_to_the_models_type(tmp_path):
    publish(tmp_path, "deepseek")
    wide, narrow = (load(tmp_path, dtype=dtype).get_submodule(UP) for dtype in (None, torch.bfloat16))
    assert torch.equal(wide.weight_scale, narrow.weight_scale)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight_scale": None}, f"{UP}.weight_scale is missing"),
        ({f"{UP}.input_scale": None}, f"{UP}.input_scale is missing"),
        ({f"{UP}.weight": None}, f"{UP}.weight is missing"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({f"{UP}.weight_scale": torch.ones(200, 1)}, rf"{UP}.weight_scale has shape \[200, 1\]"),
        ({f"{UP}.weight_scale": torch.tensor([torch.nan])}, f"{UP}.weight_scale holds"),
        ({f"{UP}.input_scale": torch.zeros(1)}, f"{UP}.input_scale holds"),
        ({f"{UP}.weight": torch.zeros(256, 200, dtype=FP8)}, rf"{UP}.weight has shape \[256, 200\]"),
        ({f"{UP}.weight": torch.zeros(200, 256, dtype=torch.float8_e5m2)}, f"{UP}.weight is torch.float8_e5m2"),
        ({f"{UP}.weight": torch.zeros(200, 256)}, f"{UP}.*no place"),
        ({f"{UP}.weight_zero_point": torch.ones(1, dtype=torch.int8)}, f"{UP}.weight_zero_point is not zero"),
        ({f"{UP}.pre_quant_scale": torch.ones(256)}, f"{UP}.pre_quant_scale has no place"),
        ({"model.layers.0.self_attn.q_norm.weight": torch.ones(64)}, "q_norm.weight has no place"),
        ({"model.embed_norm.weight": torch.ones(256)}, "embed_norm.weight has no place"),
        ({"lm_head.weight": torch.zeros(300, 256, dtype=FP8)}, "lm_head.weight has 8 bits, but no target"),
    ],
)
def test_a_bad_tensor_is_named(changes, message, tmp_path):
    publish(tmp_path, "compressed-static")
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("compressed-int8", "quantization_config.config_groups.g.weights.num_bits", 4, None),
        ("compressed-int8", "quantization_config.config_groups.g.weights.symmetric", False, None),
        ("compressed-static", "quantization_config.config_groups.g.input_activations.symmetric", False, None),
        ("compressed-int8", "quantization_config.config_groups.g.input_activations.type", "float", None),
        ("compressed-int8", "quantization_config.config_groups.g.input_activations", None, None),
        ("compressed-int8", "quantization_config.config_groups.g.targets", "Linear", None),
        ("compressed-int8", "quantization_config.transform_config", {"rotate": 1}, None),
        ("compressed-int8", "quantization_config.format", "pack-quantized", None),
        ("compressed-int8", "quantization_config", None, "weight is I8"),
        ("deepseek", "quantization_config.weight_block_size", [64, 64], None),
        ("deepseek", "quantization_config.quant_method", "awq", None),
        ("modelopt", "quantization_config.quant_algo", "NVFP4", None),
        ("quark-int8", "quantization_config.global_quant_config.input_tensors", None, None),
        ("quark-int8", "quantization_config.global_quant_config.weight.dtype", "int4", None),
        ("quark-int8", "quantization_config.export.weight_format", "fake_quantized", None),
        ("fbgemm", "quantization_config.activation_scale_ub", "1200", None),
        ("fbgemm", "model_type", "homemade", None),
        ("fbgemm", "architectures", ["pipeline"], None),
        ("fbgemm", "hidden_size", "wide", None),
        ("fbgemm", "num_hidden_layers", 10**9, "num_hidden_layers is 1000000000: expected at most 1024"),
        ("fbgemm", "num_hidden_layers", 0, "layers.0.* has no place"),
        ("fbgemm", "vocab_size", 10**12, "config.json implies"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(name, field, value, message, tmp_path):
    def edit(values):
        *path, last = field.split(".")
        for key in path:
            values = values[key]
        values[last] = value

    publish(tmp_path, name)
    edit_json(tmp_path / "config.json", edit)
    with pytest.raises(ValueError, match=message or field):
        load(tmp_path)


def test_names_that_transformers_has_changed_are_followed(tmp_path):
    model = tiny_llama(kind="gpt_neox")  # its head is stored as embed_out
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_another_tasks_head_only_gives_a_warning(tmp_path):
    config = transformers.BertConfig(vocab_size=9, hidden_size=48, intermediate_size=16, num_hidden_layers=1)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda values: values.update(architectures=["BertForMaskedLM"]))
    with pytest.warns(UserWarning, match="does not use.*pooler.*seq_relationship"):
        load(tmp_path)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    tiny_llama(kind="deepseek_v3", num_key_value_heads=4, num_hidden_layers=1).save_pretrained(tmp_path)
    expected = logits(load(tmp_path))
    edit_json(tmp_path / "config.json", lambda values: values.update(model_type="kimi_k2"))
    assert torch.equal(logits(load(tmp_path)), expected)


def test_an_8_bit_head_is_not_tied_to_a_float_table_again(tmp_path):
    quantize_(model := tiny_llama(num_hidden_layers=1), skip=())
    save(model, tmp_path)
    edit_json(tmp_path / "config.json", lambda values: values.update(tie_word_embeddings=True))
    (loaded := load(tmp_path)).tie_weights()
    assert torch.equal(logits(loaded), logits(model))
    assert not loaded.config.tie_word_embeddings


def test_an_adapter_beside_the_weights_is_not_ignored(tmp_path):
    publish(tmp_path, "deepseek")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapter"):
        load(tmp_path)


def test_a_config_cannot_ask_for_code(tmp_path):
    publish(tmp_path, "deepseek")
    asks = {"attn_implementation": "nobody/kernel", "auto_map": {"AutoModelForCausalLM": "custom.Model"}}
    edit_json(tmp_path / "config.json", lambda values: values.update(asks))
    assert load(tmp_path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_absent_file_is_named(name, tmp_path):
    publish(tmp_path, "deepseek")
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        load(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=name):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_loads(encoding, tmp_path):
    publish(tmp_path, "deepseek")
    expected, path = load(tmp_path), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    same_state(load(tmp_path), expected)


@pytest.fixture
def model():
    model = tiny_llama(torch.bfloat16, tie_word_embeddings=True)
    quantize_(model)
    return model


@pytest.mark.parametrize("skip", [("lm_head",), ()])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_saved_model_returns_bit_for_bit_with_its_ties(scheme, skip, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "SHARD_BYTES", 400_000)
    model = tiny_llama(torch.bfloat16, tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 7
    quantize_(model, scheme, skip)
    save(model, tmp_path / "deep" / "folder")
    assert len(list(tmp_path.glob("deep/folder/model-*.safetensors"))) > 1
    again = load(tmp_path / "deep" / "folder")
    same_state(again, model)
    assert held_bytes(again) == held_bytes(model)
    assert again.generation_config.max_new_tokens == 7
    assert torch.equal(logits(again), logits(model))


def test_save_pretrained_does_not_pass_codes_off_as_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    same_state(load(tmp_path), model)


@pytest.mark.parametrize("where", ["..", "absolute"])
def test_a_shard_outside_the_folder_is_refused(where, model, tmp_path):
    save(model, folder := tmp_path / "inner")
    outside = (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    index = {"weight_map": {"lm_head.weight": "../model.safetensors" if where == ".." else str(outside)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="inside the folder"):
        load(folder)


@pytest.mark.parametrize("right", ["a", "b"])
def test_the_index_decides_between_two_copies(right, model, tmp_path):
    save(model, tmp_path)
    keys = load_file((tmp_path / "model.safetensors").rename(tmp_path / f"{right}.safetensors")).keys()
    wrong = "ab".replace(right, "") + ".safetensors"
    save_file({"model.norm.weight": torch.zeros(256), "model.rotary_emb.inv_freq": torch.ones(1)}, tmp_path / wrong)
    places = dict.fromkeys(keys, f"{right}.safetensors") | {"model.rotary_emb.inv_freq": wrong}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    same_state(load(tmp_path), model)


@pytest.mark.filterwarnings("ignore:transformers cannot load")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_projection_that_the_checkpoint_packs_keeps_its_name_and_scales(scheme, tmp_path):
    config = transformers.AutoConfig.for_model(
        "nomic_bert", hidden_size=96, intermediate_size=128, num_hidden_layers=1, vocab_size=9
    )
    quantize_(model := transformers.AutoModel.from_config(config), scheme)
    save(model, tmp_path)
    assert any(key.endswith("Wqkv.weight_scale") for key in load_file(tmp_path / "model.safetensors"))
    same_state(load(tmp_path), model)


@pytest.mark.parametrize("part", ["q_proj", "k_proj"])
def test_one_part_of_a_packed_projection_can_be_widened(part, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(
        "nomic_bert", hidden_size=96, intermediate_size=128, num_hidden_layers=1, vocab_size=9
    )
    quantize_(model := transformers.AutoModel.from_config(config))
    save(model, tmp_path)
    (name,) = (name for name, _ in model.named_parameters() if name.endswith(f"{part}.weight"))
    monkeypatch.setattr(_choose, "obstacles", lambda _: {name: "they are special"})
    with pytest.warns(UserWarning, match=f"widened to float, since they are special: .*{part}"):
        loaded = load(tmp_path)
    for key, weight in model.named_parameters():
        assert hasattr(loaded.get_parameter(key), "codes") == (hasattr(weight, "codes") and key != name)
        assert torch.equal(loaded.get_parameter(key), weight)


def test_save_never_overwrites(model, tmp_path):
    save(model, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError):
        save(load(tmp_path), tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_failed_save_leaves_nothing(model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(_checkpoint, "write_json", full)
    with pytest.raises(OSError, match="no space"):
        save(model, tmp_path / "out")
    with pytest.raises(ValueError, match="no 8-bit layer"):
        save(tiny_llama(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


PEAK = """
import re, sys
from gemm8.models import load

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

load(sys.argv[1])  # imports all that loading needs
before = kilobytes("VmRSS")
load(sys.argv[2])
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
def test_loading_holds_little_more_than_the_checkpoint(model, tmp_path):
    save(model, tmp_path / "small")
    large = tiny_llama(torch.bfloat16, hidden_size=1024, intermediate_size=2048, num_hidden_layers=6)
    quantize_(large)
    save(large, tmp_path / "large")
    command = [sys.executable, "-c", PEAK, tmp_path / "small", tmp_path / "large"]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    size = (tmp_path / "large" / "model.safetensors").stat().st_size
    assert 0.8 * size < peak < 1.1 * size + 1024 * 2048
