"""8-bit layers among code that expects float ones: models that read weights, from_pretrained, peft and accelerate."""

import copy
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from model_support import IDS, edit_tensors, logits, same_state, tiny_llama, tiny_moe, typical_error
from safetensors.torch import load_file

from gemm8.models import Gemm8Config, fuse_, load, load_config, quantize_, save
from gemm8.nn import Linear

RELEASED = Path(__file__).with_name("released_checkpoints")


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "qwen2_moe", "qwen3_moe", "gpt_oss", "zero_points"])
def test_what_earlier_releases_saved_still_loads(name):
    """53ff73e wrote the first four folders and their logits, and af7b734 the others."""
    model, stored = load(RELEASED / name), load_file(RELEASED / name / "model.safetensors")
    expected = load_file(RELEASED / "logits.safetensors")[name]
    # gpt-oss's logits come from two grouped products in fp32, where gemm8.moe may round each slot to bfloat16.
    assert typical_error(logits(model, torch.arange(3, 11)[None]), expected) < (2**-8 if name == "gpt_oss" else 1e-5)
    codes = [
        sum(each.numel() for each in state.values() if each.element_size() == 1 and each.ndim > 1)
        for state in (stored, model.state_dict())
    ]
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
def test_a_model_that_reads_a_weight_gets_its_values(kind):
    model, x = kind(), torch.randn(4, 8)
    model.read = torch.nn.Linear(8, 8)
    dense = model.requires_grad_(False)(x)
    assert quantize_(model, "int8") == ["read"]
    assert 0 < typical_error(model(x), dense) < 0.02


def test_a_layer_with_more_than_a_weight_stays_float_and_is_reported():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[0].register_buffer("mask", torch.ones(8))
    with pytest.warns(UserWarning, match="more than a weight and a bias: 0"):
        assert quantize_(model) == ["1"]


def test_the_trainer_refuses_to_fine_tune(tmp_path):
    quantize_(model := tiny_llama(num_hidden_layers=1))
    save(model, tmp_path / "saved")
    for each in (model, load(tmp_path / "saved").half().float()):
        with pytest.raises(ValueError, match="fine-tuning"):
            transformers.Trainer(each, transformers.TrainingArguments(tmp_path, use_cpu=True))


@pytest.mark.parametrize("scheme", ["fp8-block", "int8"])
def test_a_draft_layer_in_8_bits_gets_its_scales(scheme, tmp_path, monkeypatch):
    def drafted(model):
        seen = []
        hook = lambda module, _, y: seen.append(y) if type(module).__name__ == "MtpLayer" else None  # noqa: E731
        with torch.nn.modules.module.register_module_forward_hook(hook):
            model.generate(IDS[:1], max_new_tokens=3, use_mtp=True)
        return seen[0]

    kinds = ["sliding_attention", "full_attention"]
    tiny_moe(kind="mellum", num_nextn_predict_layers=1, layer_types=kinds).save_pretrained(source := tmp_path / "float")
    quantize_(model := load(source), scheme)
    if not hasattr(model.config, "num_mtp_layers"):
        pytest.skip("this transformers has no draft layer for Mellum")
    save(model, saved := tmp_path / "saved")
    draft = {f"mtp.{name}.weight": torch.ones(256) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    draft["mtp.fc.weight"] = torch.randn(256, 512) / 16
    for folder in (source, saved):
        last = load_file(folder / "model.safetensors", backend="pread").items()
        edit_tensors(
            folder,
            draft
            | {key.replace("model.layers.1.", "mtp.layers.0."): each for key, each in last if ".layers.1." in key},
        )
    assert typical_error(drafted(load(saved)), drafted(load(source))) < 0.15
    draft_class, floats = transformers.modeling_layers.MtpModel, load(source)
    read_otherwise = draft_class.from_pretrained(floats)
    monkeypatch.setattr(draft_class, "from_pretrained", lambda *_, **__: read_otherwise)
    with pytest.raises(NotImplementedError, match="without scales"):
        drafted(load(saved))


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


def test_a_model_built_under_inference_mode_runs(tmp_path, device):
    with torch.inference_mode():
        quantize_(model := tiny_moe().to(device), "int8")
        expected = logits(model)
        save(model, tmp_path)
        for each in (model, load(tmp_path), copy.deepcopy(model)):
            fuse_(each.to(device))
            assert typical_error(logits(each), expected) < 0.03


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.disk_offload])
def test_accelerate_offloads_and_restores_a_tied_model(offload, tmp_path):
    quantize_(model := tiny_llama(tie_word_embeddings=True), "int8", skip=())
    expected, where = logits(model), {"offload_dir": tmp_path} if offload is accelerate.disk_offload else {}
    offload(model, execution_device=torch.device("cpu"), **where)
    assert (model.lm_head.weight.is_meta, model.dtype) == (True, torch.float32)
    assert torch.equal(model(IDS).logits, expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(logits(model), expected)
