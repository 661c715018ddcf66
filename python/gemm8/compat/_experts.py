"""The peers' expert layers and grouped products, which their modules export."""

from typing import Any

from .._experts import batched_mm, grouped_mm, moe
from .._frameworks import CODES, Array, DType, codes_of, type_name
from .._operators import shape_of
from .._parts import Activation
from . import _common
from ._activations import SETTINGS, vllm_activation

_READ = ("w1_scale", "w2_scale", "a1_scale", "w1_bias", "w2_bias", "block_shape")
_IMPLIED = ("use_fp8_w8a8", "use_int8_w8a8", "per_channel_quant", "per_out_ch_quant", "a2_scale")
_LACKING = {
    "use_fp8_w8a16": "weight-only layers",
    "use_int8_w8a16": "weight-only layers",
    "use_int4_w4a16": "weight-only layers",
    "ocp_mx_scheme": "MX formats",
    "w1_zp": "zero points of weights",
    "w2_zp": "zero points of weights",
}


def _settings(function: str, quant_config: object, fields: dict[str, Any]) -> dict[str, Any]:
    for name in fields.keys() - {*_READ, *SETTINGS, *_IMPLIED, *_LACKING}:
        raise TypeError(f"{function}: {name} is no argument, and no field of quant_config")
    settings = {name: fields.get(name, getattr(quant_config, name, None)) for name in (*_READ, *SETTINGS, *_LACKING)}
    for name, what in _LACKING.items():
        if settings[name] is not None and settings[name] is not False:
            raise _common.unsupported(function, f"{what}, which {name} asks for")
    if settings["block_shape"] is not None and list(settings["block_shape"]) not in ([128, 128], [1, 128]):
        raise _common.unsupported(function, f"block_shape {list(settings['block_shape'])}: use [128, 128]")
    return settings


def _activation(function: str, name: str, settings: dict[str, Any]) -> Activation:
    try:
        return vllm_activation(name, settings)
    except NotImplementedError as lacking:
        raise _common.unsupported(function, str(lacking)) from None
    except ValueError as error:
        raise ValueError(f"{function}: {error}") from None


def fused_experts(
    hidden_states: Array,
    w1: Array,
    w2: Array,
    topk_weights: Array,
    topk_ids: Array,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Array | None = None,
    quant_config: Any = None,
    **fields: Any,
) -> Array:
    """An expert layer of FP8 or INT8 weights, ``[E, 2 I, H]`` (or ungated ``[E, I, H]``) and ``[E, H, I]``.

    ``quant_config`` is vLLM's ``FusedMoEQuantConfig``, or anything with its fields. They may also come as keywords,
    as in ``fused_experts_impl``, and so may ``activation_situ_beta`` and ``activation_situ_linear_beta``.
    The hidden values are quantized dynamically, whatever ``a2_scale`` holds.
    """
    function = "fused_experts"
    settings = _settings(function, quant_config, fields)
    _common.expect_rank(function, "w1", w1, "E", "2 I", "H")
    w1 = codes_of(w1)
    _common.refuse_e5m2(function, w1.dtype)
    if type_name(w1.dtype) not in CODES:
        raise _common.unsupported(function, f"layers of {type_name(w1.dtype)} weights")
    formula = _activation(function, getattr(activation, "value", activation), settings)
    if apply_router_weight_on_input:
        if shape_of(function, "topk_weights", topk_weights)[-1] != 1 or settings["w1_bias"] is not None:
            raise _common.unsupported(function, "apply_router_weight_on_input with several slots or with w1_bias")
        hidden_states = _common.cast(hidden_states * topk_weights, type_name(hidden_states.dtype))
        topk_weights = topk_weights**0

    scale1, scale2 = (_common.widened(function, field, settings[field]) for field in ("w1_scale", "w2_scale"))
    static = settings["a1_scale"]
    return moe(
        hidden_states,
        w1,
        scale1,
        w2,
        scale2,
        topk_ids,
        topk_weights,
        activation=formula,
        expert_map=expert_map,
        scale_x=None if static is None else _common.by_row(function, "a1_scale", static, 1),
        bias13=settings["w1_bias"],
        bias2=settings["w2_bias"],
        fast_accum=_common.fast_accum(),
        granularity_w="block" if list(settings["block_shape"] or ()) == [128, 128] else None,
    )


def scaled_grouped_mm(
    input: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    offs: Array | None = None,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
) -> Array:
    """``[M, K]`` in groups that end at ``offs``, or ``[G, M, K]``, times ``[G, K, N]``. By default to bfloat16."""
    function = "_scaled_grouped_mm"
    if len(shape_of(function, "mat2", mat2)) == 2:
        raise _common.unsupported(function, "groups along N or K, which a mat2 of two dimensions means")
    _common.expect_rank(function, "mat2", mat2, "G", "K", "N")
    _common.expect_rank(function, "input", input, *(("G",) if offs is None else ()), "M", "K")
    _common.refuse_e5m2(function, input.dtype, mat2.dtype)
    if scale_result is not None:
        raise _common.unsupported(function, "8-bit results, which scale_result is for")
    scale_a, scale_b = _common.widened(function, "scale_a", scale_a), _common.widened(function, "scale_b", scale_b)
    operands = input, mat2.mT, scale_a, scale_b.mT if len(scale_b.shape) == 3 else scale_b
    name = _common.result_type(function, "bfloat16" if out_dtype is None else out_dtype)
    if offs is None:
        return batched_mm(*operands, bias, out_dtype=name, fast_accum=use_fast_accum)
    return grouped_mm(*operands, offs, bias, out_dtype=name, fast_accum=use_fast_accum)
