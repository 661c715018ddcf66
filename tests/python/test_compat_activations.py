"""A setting shapes an activation of ``fused_experts`` only where vLLM's apply_moe_activation applies it."""

import pytest
import torch

import gemm8
from gemm8.compat import vllm


def fused_experts(activation, **settings):
    x, one = torch.linspace(-9, 9, 3 * 128).view(3, 128), torch.ones(3, 1)
    (w1, scale1), (w2, scale2) = (gemm8.quantize(torch.eye(128).repeat(1, parts, 1), "int8") for parts in (2, 1))
    return vllm.fused_experts(x, w1, w2, one, 0 * one.int(), activation, w1_scale=scale1, w2_scale=scale2, **settings)


@pytest.mark.parametrize(
    ("activation", "setting"),
    [
        ("silu", "gemm1_alpha"),
        ("silu", "gemm1_beta"),
        ("swigluoai", "gemm1_clamp_limit"),
        ("swigluoai", "gemm1_alpha"),
        ("swiglustep", "gemm1_beta"),
        ("relu2", "gemm1_clamp_limit"),
    ],
)
def test_a_setting_that_vllm_would_ignore_is_refused(activation, setting):
    with pytest.raises(
        NotImplementedError, match=f"^fused_experts: gemm8 has no {setting} with activation '{activation}'"
    ):
        fused_experts(activation, **{setting: 3.0})


def test_the_settings_of_gpt_oss_repeat_what_its_activation_is():
    stated = fused_experts("swigluoai", gemm1_clamp_limit=7.0, gemm1_alpha=1.702, gemm1_beta=1.0)
    assert torch.equal(stated, fused_experts("swigluoai"))


@pytest.mark.parametrize(
    ("activation", "setting"), [("situ", "activation_situ_beta"), ("swigluoai_uninterleave", "gemm1_clamp_limit")]
)
def test_a_setting_that_vllm_needs_is_needed(activation, setting):
    with pytest.raises(ValueError, match=f"^fused_experts: activation is '{activation}': expected {setting} too"):
        fused_experts(activation)
