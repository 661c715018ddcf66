"""8-bit layers among code that expects float ones: models that read weights, from_pretrained, peft and accelerate."""

import copy
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from model_support import edit_json, edit_tensors, logits, same_state, tiny_llama, tiny_moe, typical_error
from safetensors.torch import load_file

import gemm8
from gemm8.models import Gemm8Config, fuse_, load, load_config, quantize_, save
from gemm8.nn import Linear

RELEASED = Path(__file__).with_name("released_checkpoints")


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "qwen2_moe"])
def test_what_the_first_release_saved_still_loads(name):
    """The folders and their logits were written by 53ff73e."""
    model, stored = load(RELEASED / name), load_file(RELEASED / name / "model.safetensors")
    assert (
        typical_error(logits(model, torch.arange(3, 11)[None]), load_file(RELEASED / "logits.safetensors")[name]) < 1e-5
    )
    codes = [sum(each.element_size() == 1 for each in state.values()) for state in (stored, model.state_dict())]
    assert codes[0] == codes[1] > 0


def scaled_by(layer, x):
    return x * layer.weight.float().abs().mean()


class Multiplies(torch.nn.Module):
    def forward(self, x):
        return x @ self.read.weight.to(x.dtype).T


class Casts(torch.nn.Module):
    @property
    def kind(self):
        return self.read.weight.dtype

    def forward(self, x):
        return self.read(x.to(self.kind))


class PassesOn(torch.nn.Module):
    def forward(self, x):
        return scaled_by(self.read, x)


class Walks(torch.nn.Module):
    def forward(self, x):
        return self.read(x.to(next(self.parameters()).dtype))


@pytest.mark.parametrize("kind", [Multiplies, Casts, PassesOn, Walks])
def test_a_layer_that_is_read_stays_float_and_is_reported(kind):
    model = torch.nn.Sequential(kind(), torch.nn.Linear(8, 8))
    model[0].read = torch.nn.Linear(8, 8)
    with pytest.warns(UserWarning, match=f"{kind.__name__} reads their weights: 0.read"):
        assert quantize_(model) == ["1"]


def test_published_codes_that_the_model_reads_are_widened(tmp_path):
    model = tiny_llama(kind="mamba", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    name = "backbone.layers.0.mixer.dt_proj.weight"
    codes, scale = gemm8.quantize(model.get_parameter(name), "fp8")
    edit_tensors(tmp_path, {name: codes, f"{name}_scale": scale})
    edit_json(tmp_path / "config.json", lambda values: values.update(quantization_config={"quant_method": "fp8"}))
    with pytest.warns(UserWarning, match="widened to float.*dt_proj"):
        assert torch.equal(load(tmp_path).get_parameter(name), codes.float() * scale)


def test_from_pretrained_loads_quantizes_and_saves(tmp_path, device):
    model, loader = tiny_llama(torch.bfloat16), transformers.AutoModelForCausalLM
    model.save_pretrained(tmp_path / "float")
    quantize_(model, "int8")
    loader.from_pretrained(tmp_path / "float", quantization_config=Gemm8Config("int8")).save_pretrained(
        saved := tmp_path / "saved", max_shard_size="400kB"
    )
    loaded, report = loader.from_pretrained(
        saved, config=load_config(saved), device_map=device, output_loading_info=True
    )
    assert not any(report.values())
    same_state(loaded, model)
    same_state(load(tmp_path / "float", device, scheme="int8"), model)
    assert {each.device.type for each in loaded.state_dict().values()} == {device}


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
@pytest.mark.parametrize("direct", [False, True])
def test_a_device_map_offloads_codes(scheme, direct, tmp_path):
    quantize_(model := tiny_moe(attention_bias=True), scheme)
    save(model, saved := tmp_path / "saved")
    places = dict.fromkeys(
        ["lm_head", *(f"model.{part}" for part in ("embed_tokens", "norm", "rotary_emb", "layers.0"))], "cpu"
    )
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "disk"}
    if direct:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved, config=load_config(saved), **options)
    else:
        loaded = load(saved, **options)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.model.layers[1].self_attn.q_proj.weight.is_meta
    assert loaded.model.layers[1].mlp.experts.down_proj.is_meta


def test_hooks_stay_with_their_layer():
    model, seen = tiny_llama(), []
    layer = model.model.layers[0].mlp.up_proj
    handle = layer.register_forward_hook(lambda module, *_: seen.append(type(module)))
    accelerate.hooks.add_hook_to_module(layer, hook := accelerate.hooks.AlignDevicesHook("cpu"))
    quantize_(model)
    logits(model)
    handle.remove()
    logits(model)
    assert seen == [Linear]
    assert model.model.layers[0].mlp.up_proj._hf_hook is hook


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=12, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_an_adapter_goes_on_before_or_after_and_stays_float(scheme, tmp_path):
    before, after = adapted(tiny_llama()), tiny_llama()
    before.save_pretrained(tmp_path, save_embedding_layers=False)
    dense = logits(before)
    assert not any("lora" in name for name in quantize_(before, scheme))
    quantize_(after, scheme)
    assert typical_error(logits(after), dense) > 0.3
    assert typical_error(logits(before), dense) < 0.1
    assert torch.equal(logits(peft.PeftModel.from_pretrained(copy.deepcopy(after), tmp_path)), logits(before))
    after.load_adapter(str(tmp_path))
    assert torch.equal(logits(after), logits(before))


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_peft_cannot_take_codes_for_values(scheme):
    quantize_(model := tiny_llama(), scheme)
    for safe in (False, True):
        with pytest.raises(NotImplementedError, match="quantize_"):
            adapted(copy.deepcopy(model)).merge_and_unload(safe_merge=safe)
    assert typical_error(logits(adapted(model, use_dora=True)), logits(adapted(tiny_llama(), use_dora=True))) < 0.1


@pytest.mark.parametrize("form", ["plain", "fused", "compiled"])
def test_a_gradient_is_refused_when_it_is_asked_for(form):
    quantize_(model := tiny_llama(num_hidden_layers=1))
    if form == "fused":
        fuse_(model)
    call = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True) if form == "compiled" else None
    x = torch.randn(2, 3, 256, requires_grad=True)
    y = x + call(x) if form == "compiled" else model(inputs_embeds=x).logits
    with pytest.raises(NotImplementedError, match=r"gemm8.*no gradient"):
        y.sum().backward()


def test_autocast_decides_the_results_type(device):
    quantize_(model := tiny_llama().to(device))
    plain = logits(model)
    fuse_(model)
    with torch.autocast(device, torch.bfloat16):
        assert model.model.layers[0].mlp.up_proj(torch.ones(1, 256, device=device)).dtype == torch.bfloat16
        assert typical_error(logits(model), plain) < 0.1


def test_a_model_built_under_inference_mode_has_countable_writes(tmp_path, device):
    with torch.inference_mode():
        quantize_(model := tiny_moe())
        save(model, tmp_path)
        for each in (model, load(tmp_path), copy.deepcopy(model)):
            fuse_(each.to(device))
            layers = [module for module in each.modules() if isinstance(module, Linear | gemm8.nn.Experts)]
            for layer in (*layers, each.model.layers[0].qkv.whole):
                assert not any(tensor.is_inference() for tensor in (*layer.parameters(), *layer.buffers()))
