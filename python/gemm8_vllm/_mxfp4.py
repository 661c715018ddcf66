"""Experts with MXFP4 weights and FP8 activations.

vLLM has no registry for these, and its quantization methods pad and convert the weights for the back end that they
choose. So a method that gemm8 takes is built with no back end, and gets those steps from here. Its parameters and
their loaders stay vLLM's own.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

import gemm8

from ._experts import Gemm8Experts
from ._policy import device_refusal
from ._report import verdict
from ._vllm import (
    MoEMethod,
    MoEQuantConfig,
    current_config,
    keys,
    make_moe_kernel,
    model_utils,
    requantization,
    users_activations,
)

_GROUP = 32
_HOW_TO_ASK = "pass --quantization-config.moe.activation fp8_per_block_dynamic"


class Gemm8Mxfp4Experts(Gemm8Experts):
    """Experts with the weights of ``gemm8.pack_mxfp4``."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.gemm8_scheme = "MXFP4, FP8 activations with dynamic scales"

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return keys.kFp8Dynamic128Sym

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == keys.kMxfp4Static)

    @property
    def expects_unquantized_inputs(self) -> bool:
        """vLLM's quantizer takes only whole groups."""
        return bool(self.moe_config.hidden_dim % 128) or super().expects_unquantized_inputs


def _dropped_activations() -> Any:
    """vLLM renames Kimi K3's compressed-tensors to ``mxfp4``, and then does not read what it says of activations."""
    model = current_config().model_config
    parts = [getattr(part, "quantization_config", None) or {} for part in (model.hf_config, model.hf_text_config)]
    renamed = [part.get("config_groups", {}) for part in parts if part.get("quant_method") == "mxfp4"]
    groups = [group for each in renamed for group in each.values() if (group["weights"] or {}).get("num_bits") == 4]
    inputs = [group.get("input_activations") or {} for group in groups]
    if not inputs or any((each.get("type"), each.get("num_bits")) != ("float", 8) for each in inputs):
        return None
    shape = keys.GroupShape(1, inputs[0].get("group_size") or -1)
    return keys.create_fp8_quant_key(not inputs[0].get("dynamic"), shape)


def _refusal(config: Any, declared: Any) -> str | None:
    """``declared`` is the key of the activations that the checkpoint or the model asks for, if any."""
    if refusal := device_refusal():
        return refusal
    chosen, by_user = users_activations("moe", current_config())
    key = chosen if by_user else declared or config.qat_activation_key or _dropped_activations()
    if key is None or key.dtype != torch.float8_e4m3fn:
        source = "--quantization-config" if by_user else "the checkpoint"
        return f"{source} does not give these MXFP4 experts FP8 activations: {_HOW_TO_ASK}"
    # Only the loader of gpt-oss deals whole groups to the ranks. The others cut the weights evenly.
    in_whole_groups = current_config().model_config.hf_text_config.model_type == "gpt_oss"
    if config.intermediate_size_per_partition % _GROUP and not in_whole_groups:
        return "a shard cuts their groups of 32: pass --enable-expert-parallel"
    experts = Gemm8Mxfp4Experts
    return experts.is_supported_config(experts, config, keys.kMxfp4Static, key, config.activation_format)[1]


def _round_sizes(method: Any, *arguments: Any, **keywords: Any) -> tuple[int, ...]:
    sizes = MoEMethod.maybe_roundup_sizes(method, *arguments, **keywords)
    return tuple(-(-size // _GROUP) * _GROUP for size in sizes)


def _quant_config(layer: Any) -> Any:
    return MoEQuantConfig.make(
        torch.float8_e4m3fn, weight_dtype="mxfp4", block_shape=[128, 128],
        w1_scale=layer.w13_weight_scale, w2_scale=layer.w2_weight_scale,
        w1_bias=getattr(layer, "w13_bias", None), w2_bias=getattr(layer, "w2_bias", None),
        gemm1_clamp_limit=layer.swiglu_limit,
    )  # fmt: skip


def _store(layer: Any, name: str, tensor: torch.Tensor) -> None:
    """Frees the checkpoint's bytes, unless vLLM has noted that a direct reload will write to them again."""
    parameter = getattr(layer, name)
    if hasattr(parameter, "_ckpt"):
        model_utils.replace_parameter(layer, name, tensor)
    else:
        parameter.data = tensor
        vars(parameter).pop("_vllm_is_uva_offloaded", None)  # so that vLLM offloads the new bytes


def _pack(layer: Any, name: str) -> None:
    if hasattr(layer, f"{name}_packed"):  # the name in compressed-tensors
        model_utils.move_parameter(layer, f"{name}_packed", name)
    w, scale = gemm8.pack_mxfp4(getattr(layer, name).data, getattr(layer, f"{name}_scale").data)
    _store(layer, name, w)
    _store(layer, f"{name}_scale", scale)


def _finish_loading(method: Any, layer: Any) -> None:
    if not model_utils.is_weights_pre_processed():
        _pack(layer, "w13_weight")
        _pack(layer, "w2_weight")
    # A reload passes through temporary parameters and ends in the first ones, which the first kernel holds.
    if method.moe_kernel is None:
        method.moe_quant_config = _quant_config(layer)
        tables = layer._expert_routing_tables()
        method.moe_kernel = make_moe_kernel(method.moe_quant_config, method.moe, Gemm8Mxfp4Experts, tables)


def offering_gemm8(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wraps the ``__init__`` of one of vLLM's quantization methods for MXFP4 experts."""
    signature = inspect.signature(initialize)

    @wraps(initialize)
    def initialize_and_offer(method: Any, moe: Any, *arguments: Any, **keywords: Any) -> None:
        given = signature.bind(method, moe, *arguments, **keywords).arguments
        stock = partial(initialize, method, moe, *arguments, **keywords)
        is_mxfp4 = given.get("weight_quant_key", keys.kMxfp4Static) == keys.kMxfp4Static  # Quark's also has MXFP6
        if not is_mxfp4 or requantization.is_requantization_source():
            return stock()
        taken, refusal = verdict(moe, _refusal(moe, given.get("activation_key") or given.get("activation_quant_key")))
        if not taken:
            if moe.moe_backend == "gemm8":
                raise ValueError(f"--moe-backend is gemm8, which cannot run this layer, since {refusal}")
            return stock()
        with requantization.skip_checkpoint_backend_selection():
            stock()
        method.experts_cls = Gemm8Mxfp4Experts
        method.maybe_roundup_sizes = partial(_round_sizes, method)
        method.get_fused_moe_quant_config = _quant_config
        method.process_weights_after_loading = partial(_finish_loading, method)
        return None

    return initialize_and_offer
