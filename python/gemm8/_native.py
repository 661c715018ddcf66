"""The compiled binding, and the arguments that each of its operators reads."""

from pathlib import Path

import tvm_ffi

tvm_ffi.register_error("OSError", OSError)
library = tvm_ffi.load_module(str(Path(__file__).with_name("libgemm8_python.so")))

_LIMITS = "Tensor? amax_limit_tensor, float? amax_limit, float? min_scale"
_QUANTIZE = (
    f"bool fp8, Tensor(a!) out, Tensor? scale, Tensor(b!)? out_scale, str? granularity, {_LIMITS}, "
    "Tensor? zero_point, Tensor(d!)? out_zero_point"
)
_ZERO_POINTS = "Tensor? zero_point, Tensor? weight_sums"
_OPTIONS = (
    "str? granularity_a, str? granularity_w, bool fast_accum, bool constant_weight, bool batch_invariant, str? kernel"
)
_PRODUCT = f"Tensor scale_w, Tensor? bias, Tensor(a!) out, {_OPTIONS}"
_GROUPED = (
    f"Tensor a, Tensor w, Tensor scale_a, Tensor scale_w, Tensor? offsets, Tensor? bias, Tensor(a!) out, {_OPTIONS}"
)
_LAYER = (
    "Tensor x, Tensor w13, Tensor scale13, Tensor w2, Tensor scale2, Tensor? topk_ids, Tensor? topk_weights, "
    "Tensor? expert_map, Tensor? scale_x, Tensor? bias13, Tensor? bias2, Tensor(a!) out, SymInt first_expert, "
    f"str activation, {_OPTIONS}"
)
_LINEAR = f"Tensor x, Tensor w, Tensor? scale_x, {_PRODUCT}, {_LIMITS}, {_ZERO_POINTS}"
# These follow the fields of RmsNorm, Activation and Router.
_NORM = "Tensor? norm_weight, float? epsilon, float? offset, Tensor? residual, Tensor(b!)? sum"
_FORMULA = (
    "bool gated, float? limit, float alpha, float beta, bool interleaved, bool clamp_after, float? softcap, "
    "float? up_softcap"
)
_ROUTER = (
    "int? top_k, Tensor? logits, Tensor? router_weight, Tensor? router_bias, str? scoring, bool renormalize, "
    "Tensor? correction_bias, int? groups, int? top_groups, float? scaling_factor, int? shared_experts, Tensor? padding"
)

# In PyTorch's notation, where "!" marks what is written. A call that needs none of the arguments that a fused form
# adds takes the plain one, which costs the host less.
SCHEMAS = {
    "quantize": f"Tensor x, {_QUANTIZE}",
    "rms_norm_quantize": f"Tensor x, Tensor weight, Tensor(c!)? residual, float eps, float offset, {_QUANTIZE}",
    "silu_mul_quantize": f"Tensor gate, Tensor up, {_QUANTIZE}",
    "dequantize": "Tensor codes, Tensor scale, Tensor(a!) out, str? granularity",
    "pack_mxfp4": "Tensor blocks, Tensor exponents, Tensor(a!) out, Tensor(b!) out_scale",
    "scaled_mm": f"Tensor a, Tensor w, Tensor scale_a, {_PRODUCT}, {_ZERO_POINTS}",
    "linear": _LINEAR,
    "fused_linear": f"{_LINEAR}, {_NORM}",
    "candidates": f"Tensor a, Tensor w, Tensor? scale_a, {_PRODUCT}, {_ZERO_POINTS}, {_NORM}",
    **dict.fromkeys(["grouped_mm", "batched_mm", "grouped_candidates"], _GROUPED),
    **dict.fromkeys(["moe", "mlp"], _LAYER),
    "fused_moe": f"{_LAYER}, {_FORMULA}, {_ROUTER}, {_NORM}",
    "fused_mlp": f"{_LAYER}, {_FORMULA}, Tensor? scale_hidden, {_NORM}",
    "expert_candidates": f"{_LAYER}, {_FORMULA}, Tensor? scale_hidden, {_ROUTER}, {_NORM}",
    "embedding": (
        "Tensor ids, Tensor table, Tensor? scale, Tensor(a!) out, str? granularity, SymInt first_id, SymInt? check_ids"
    ),
}
FUNCTIONS = {operator: library[operator] for operator in SCHEMAS}
NEEDS_SIGNS = -1
"""An operator's answer if an array may be lazily negated. Any other int is the position of one that it needs copied."""
PARAMETERS = {
    operator: [(parameter.split()[1], "!" in parameter) for parameter in schema.split(", ")]
    for operator, schema in SCHEMAS.items()
}
"""Each parameter's name, and whether it is written."""


def public_name(operator: str) -> str:
    return operator.removeprefix("fused_")
