"""The codes in a state_dict: no loader takes them for values, and their owner can still dequantize them."""

import contextlib
import copy

import peft
import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from model_support import logits, tiny_llama

from gemm8.models import quantize_
from gemm8.nn import Linear

NAME = "model.layers.0.mlp.up_proj.weight"
CASTS = {
    "none": lambda tensor: tensor,
    "half": lambda tensor: tensor.half(),
    "moved": lambda tensor: tensor.detach().to("cpu", torch.float32).clone(),
    "data": lambda tensor: copy.deepcopy(tensor.data.type(torch.float32).data),
    "transposed": lambda tensor: tensor.float().t().contiguous().t(),
}
schemes = pytest.mark.parametrize("scheme", ["fp8", "int8"])
modes = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


@schemes
@modes
@pytest.mark.parametrize("cast", CASTS)
def test_no_loader_takes_codes_for_values_whatever_their_type(cast, mode, scheme, tmp_path):
    model, other = (tiny_llama(num_hidden_layers=1) for _ in range(2))
    with mode():
        quantize_(model.model.layers[0].mlp, scheme)
        state = {name: CASTS[cast](each) for name, each in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"8-bit codes.*gemm8\.models\.save"):
        model.save_pretrained(tmp_path, state_dict=dict(state))
    for load in (
        lambda: type(other).from_pretrained(None, config=other.config, state_dict=dict(state)),
        lambda: set_module_tensor_to_device(other, NAME, "cpu", state[NAME]),
        lambda: other.load_state_dict(state, strict=False),
        lambda: other.requires_grad_(cast == "none").load_state_dict(state, strict=False, assign=True),
    ):
        with mode(), pytest.raises((ValueError, RuntimeError), match="codes cannot be copied into floats"):
            load()


@schemes
@modes
@pytest.mark.parametrize(
    "write",
    [
        lambda values, scale: values.mul_(scale),
        lambda values, scale: values.data.mul_(scale),
        lambda values, scale: values.view(16, 2, 16).mul_(scale[:, None]),
        lambda values, scale: torch.mul(values, scale, out=values),
        lambda values, scale: values.copy_(values * scale),
    ],
)
def test_codes_times_their_scales_are_ordinary_values(write, mode, scheme):
    with mode():
        layer = Linear.from_float(torch.nn.Linear(32, 16), scheme)
        codes, scale = layer.state_dict()["weight"], layer.state_dict()["weight_scale"]
        write(values := codes.float(), scale)
        for each in (values, codes.float() * scale):
            assert torch.equal(torch.empty(16, 32).copy_(each), layer.dequantize())
            assert torch.equal(torch.nn.Parameter(each), layer.dequantize())
        assert f"{codes.float()[0, 0]:.1f}" == f"{codes[0, 0].item():.1f}"


@schemes
@pytest.mark.parametrize(
    "write",
    [
        lambda target, source: target.copy_(source),
        lambda target, source: target.__setitem__(slice(None), source),
        lambda target, source: torch._foreach_copy_([torch.ones(1), target], [torch.ones(1), source]),
    ],
)
def test_codes_and_values_are_not_copied_into_each_other(write, scheme):
    plain = torch.nn.Linear(32, 16).requires_grad_(False)
    layer, other = Linear.from_float(plain, scheme), Linear.from_float(torch.nn.Linear(32, 16), scheme)
    codes, before = layer.state_dict()["weight"], layer.dequantize()
    with pytest.raises(ValueError, match="codes cannot be copied into floats"):
        write(plain.weight, codes)
    unlike = Linear.from_float(plain, "int8" if scheme == "fp8" else "fp8").state_dict()["weight"]
    for values in (plain.weight, other.weight, unlike):
        with pytest.raises(ValueError, match="cannot be copied into gemm8's"):
            write(codes, values)
    assert torch.equal(layer.dequantize(), before)
    for name in ("weight", "weight_scale"):
        write(layer.state_dict()[name], other.state_dict()[name])
    assert torch.equal(layer.dequantize(), other.dequantize())


def with_adapted_head(skip):
    quantize_(model := tiny_llama(num_hidden_layers=1), skip=skip)
    return model, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapters_file_holds_no_codes(tmp_path):
    whole = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    for model in (
        peft.get_peft_model(with_adapted_head("lm_head")[0], whole),
        peft.get_peft_model(*with_adapted_head(())),
    ):
        with pytest.raises(ValueError, match="adapter would hold"):
            model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(with_adapted_head(())[0], tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_transformers_saves_holds_no_codes(tmp_path):
    model, config = with_adapted_head("lm_head")
    model.add_adapter(config)
    model.save_pretrained(tmp_path)
    (other := with_adapted_head(())[0]).add_adapter(peft.LoraConfig(target_modules=["lm_head"], lora_alpha=64))
    with pytest.raises(ValueError, match="adapter would hold"):
        other.save_pretrained(tmp_path)
    (again := with_adapted_head("lm_head")[0]).load_adapter(str(tmp_path))
    assert torch.equal(logits(again), logits(model))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_codes_in_a_pickled_adapter_load_only_into_8_bits(tmp_path):
    (model := peft.get_peft_model(*with_adapted_head(()))).save_pretrained(tmp_path, safe_serialization=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(with_adapted_head(())[0], tmp_path)), logits(model))
    with pytest.raises(RuntimeError, match="codes cannot be copied into floats"):
        peft.PeftModel.from_pretrained(tiny_llama(num_hidden_layers=1), tmp_path)
