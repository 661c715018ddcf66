"""vLLM's activations of expert layers, for ``fused_experts`` and for the plugin."""

from collections.abc import Mapping

from .._parts import Activation

# The values of vLLM's MoEActivation.
VLLM_ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
    "situ": Activation("situ"),
    "swigluoai": Activation(limit=7.0, alpha=1.702, beta=1.0, interleaved=True),
    "swigluoai_uninterleave": Activation(),
    "swiglustep": Activation(limit=7.0, clamp_after=True),
    "silu_no_mul": Activation(gated=False),
    "gelu_no_mul": Activation("gelu", gated=False),
    "gelu_tanh_no_mul": Activation("gelu_tanh", gated=False),
    "relu2_no_mul": Activation("relu2", gated=False),
}
# The settings that shape an activation, and the field that each gives.
SETTINGS = {
    "gemm1_clamp_limit": "limit",
    "gemm1_alpha": "alpha",
    "gemm1_beta": "beta",
    "activation_situ_beta": "softcap",
    "activation_situ_linear_beta": "up_softcap",
}
# The fields that vLLM's apply_moe_activation takes from the settings. It ignores the others, which some of vLLM's
# kernels apply, so those have no one meaning.
_ADJUSTABLE = {
    "silu": ("limit",),
    "situ": ("softcap", "up_softcap"),
    "swigluoai_uninterleave": ("limit", "alpha", "beta"),
    "swiglustep": ("limit",),
}
_NEEDED = {"situ": "activation_situ_beta", "swigluoai_uninterleave": "gemm1_clamp_limit"}


def vllm_activation(name: str, settings: Mapping[str, float | None]) -> Activation:
    """Raises ValueError where vLLM does, and NotImplementedError with the name of what gemm8 does not have."""
    if name not in VLLM_ACTIVATIONS:
        raise NotImplementedError(f"activation {name!r}: use one of {', '.join(VLLM_ACTIVATIONS)}")
    if name in _NEEDED and settings[_NEEDED[name]] is None:
        raise ValueError(f"activation is {name!r}: expected {_NEEDED[name]} too")
    fields = VLLM_ACTIVATIONS[name]._asdict()
    for setting, field in SETTINGS.items():
        value = settings[setting]
        if value is None or value == fields[field] or (field == "up_softcap" and value <= 0):
            continue
        if field not in _ADJUSTABLE.get(name, ()):
            raise NotImplementedError(f"{setting} with activation {name!r}, on which vLLM's kernels differ")
        fields[field] = float(value)
    return Activation(**fields)
