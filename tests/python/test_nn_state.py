"""The codes in a state_dict: no loader takes them for values, and their owner can still dequantize them."""

import contextlib
import copy

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from model_support import tiny_llama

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
