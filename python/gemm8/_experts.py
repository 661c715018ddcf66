"""The operators on stacks of weights: expert layers, gated MLPs, and grouped and batched products."""

from typing import Any

from ._dispatch import dispatch
from ._frameworks import Array, DType, Framework
from ._operators import Granularity, float_type, product_result, shape_of, sum_for_query, with_rows
from ._parts import Activation, Function, RmsNorm, Router, activation_of, fields_of


def _start_layer(operator: str, x: Array, out_dtype: DType, out: Array) -> tuple[Framework, Array, Array]:
    """As :func:`dispatch`, and the result's array."""
    framework, like = dispatch(operator, "x", x, out)
    if out is None:
        with framework.allocating():
            out = framework.empty(like, shape_of(operator, "x", x), float_type(framework, operator, out_dtype, x))
    elif operator != "expert_candidates":
        framework.note_write(out)
    return framework, like, out


def _product(operator: str, a: Array, w: Array, inputs: tuple[Array, ...], dtype: DType, out: Array, *rest: Any) -> Any:
    framework, like = dispatch(operator, "a", a, out)
    if out is None:
        out = product_result(
            framework, operator, a, with_rows(w, inputs[1]), float_type(framework, operator, dtype, None)
        )
        if operator == "grouped_mm":  # only the device knows how many rows the groups cover
            framework.clear(out)
    else:
        framework.note_write(out)
    framework.run(operator, like, a, w, *inputs, out, *rest)
    return out


def pack_mxfp4(blocks: Array, exponents: Array) -> tuple[Array, Array]:
    """MXFP4 experts as the pair of a weight and its scale that :func:`moe` and :func:`grouped_mm` take.

    Args:
        blocks: ``[E, R, K / 2]`` uint8. A byte is two e2m1 values, the first in its low half. K is a multiple of 32.
        exponents: ``[E, R, K / 32]`` uint8. Each scales 32 values by ``2 ** (exponent - 127)``, and 255 is NaN.

    The pair may be moved to another device, and sliced by expert. Its layout may change with any release, so it must
    not be stored.
    """
    framework, like = dispatch("pack_mxfp4", "blocks", blocks, None)
    with framework.allocating():
        experts, rows, half_k = (1, 1, *shape_of("pack_mxfp4", "blocks", blocks))[-3:]
        w = framework.empty(like, (experts, (rows + 31) // 32, 33 * half_k), blocks.dtype)
        scale = framework.empty(like, (experts, rows, 1), framework.types["float32"])
    framework.run("pack_mxfp4", like, blocks, exponents, w, scale)
    return w, scale


def moe(
    x: Array,
    w13: Array,
    scale13: Array,
    w2: Array,
    scale2: Array,
    topk_ids: Array | None = None,
    topk_weights: Array | None = None,
    *,
    router: Router | None = None,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
    activation: Activation | Function = "silu",
    first_expert: int = 0,
    expert_map: Array | None = None,
    scale_x: Array | None = None,
    bias13: Array | None = None,
    bias2: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
) -> Array:
    """For each token, the sum over its slots of ``weight * (activation(x @ gate.T) * (x @ up.T)) @ w2.T``.

    Args:
        x: ``[T, H]`` floats, quantized as :func:`linear` does it; or codes, with ``scale_x``.
        w13: ``[E, 2 I, H]`` codes: each expert's gate rows, then its up rows, unless ``activation`` says otherwise.
        w2: ``[E, H, I]`` codes. The scales and bias of a stack are one matrix's, with E in front. Both weights may
            be MXFP4 instead, from :func:`pack_mxfp4`.
        topk_ids, topk_weights: ``[T, k]``. An id that the weights do not hold adds nothing.
        router: In place of those two, it picks each token's experts.
        norm, residual: As in :func:`linear`. With a residual, the result is ``(y, x + residual)``.
        first_expert: The id of the first expert that the weights hold.
        expert_map: In place of ``first_expert``: each id's index into the weights, or -1.
        out_dtype: The result's type. By default that of ``x``, or bfloat16 for codes.

    The other options are those of :func:`scaled_mm`. ``granularity_w`` speaks of both weights.
    """
    framework, like, y = _start_layer("moe", x, out_dtype, out)
    if router is None and norm is None and residual is None and isinstance(activation, str):
        framework.run(
            "moe", like, x, w13, scale13, w2, scale2, topk_ids, topk_weights, expert_map, scale_x, bias13, bias2, y,
            first_expert, activation,
            granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        )  # fmt: skip
        return y
    function, *formula = activation_of("moe", activation)
    return framework.run_fused(
        "fused_moe", like, residual, out is not None, y,
        x, w13, scale13, w2, scale2, topk_ids, topk_weights, expert_map, scale_x, bias13, bias2, y,
        first_expert, function, granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        *formula, *fields_of("moe", "router", router, Router), *fields_of("moe", "norm", norm, RmsNorm),
    )  # fmt: skip


def mlp(
    x: Array,
    w13: Array,
    scale13: Array,
    w2: Array,
    scale2: Array,
    *,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
    activation: Activation | Function = "silu",
    scale_x: Array | None = None,
    scale_hidden: Array | None = None,
    bias13: Array | None = None,
    bias2: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
) -> Array:
    """:func:`moe` with one expert that every token takes. ``x`` is ``[..., H]``, and the weights are matrices.

    ``scale_hidden`` is one static scale for the second GEMM's input, which is else quantized dynamically.
    """
    framework, like, y = _start_layer("mlp", x, out_dtype, out)
    if norm is None and residual is None and scale_hidden is None and isinstance(activation, str):
        framework.run(
            "mlp", like, x, w13, scale13, w2, scale2, None, None, None, scale_x, bias13, bias2, y,
            0, activation, granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        )  # fmt: skip
        return y
    function, *formula = activation_of("mlp", activation)
    return framework.run_fused(
        "fused_mlp", like, residual, out is not None, y,
        x, w13, scale13, w2, scale2, None, None, None, scale_x, bias13, bias2, y,
        0, function, granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        *formula, scale_hidden, *fields_of("mlp", "norm", norm, RmsNorm),
    )  # fmt: skip


def expert_candidates(
    x: Array,
    w13: Array,
    scale13: Array,
    w2: Array,
    scale2: Array,
    topk_ids: Array | None = None,
    topk_weights: Array | None = None,
    *,
    router: Router | None = None,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
    activation: Activation | Function = "silu",
    first_expert: int = 0,
    expert_map: Array | None = None,
    scale_x: Array | None = None,
    scale_hidden: Array | None = None,
    bias13: Array | None = None,
    bias2: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
) -> list[str]:
    """The kernels that can run this :func:`moe`, or with matrices this :func:`mlp`; the chosen one first."""
    operator = "expert_candidates"
    framework, like, y = _start_layer(operator, x, out_dtype, out)
    function, *formula = activation_of(operator, activation)
    names: str = framework.run(
        operator, like, x, w13, scale13, w2, scale2, topk_ids, topk_weights, expert_map, scale_x, bias13, bias2, y,
        first_expert, function, granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        *formula, scale_hidden, *fields_of(operator, "router", router, Router),
        *fields_of(operator, "norm", norm, RmsNorm), residual, sum_for_query(framework, like, residual),
    )  # fmt: skip
    return names.splitlines()


def grouped_mm(
    a: Array,
    w: Array,
    scale_a: Array,
    scale_w: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
) -> Array:
    """:func:`scaled_mm` of rows ``offsets[e - 1] : offsets[e]`` of ``a`` ``[M, K]`` by ``w[e]`` of ``[E, N, K]``.

    ``offsets`` are the groups' int32 ends, on the device. Groups need no padding, and may be empty. Rows past the last
    end are zeros, or left alone in ``out``. ``scale_w`` and ``bias`` are one matrix's, with E in front. With FP8
    activations, ``w`` and ``scale_w`` may come from :func:`pack_mxfp4`.
    """
    return _product(
        "grouped_mm", a, w, (scale_a, scale_w, offsets, bias), out_dtype, out,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
    )  # fmt: skip


def batched_mm(
    a: Array,
    w: Array,
    scale_a: Array,
    scale_w: Array,
    bias: Array | None = None,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
) -> Array:
    """:func:`scaled_mm` of each entry of ``a`` ``[B, M, K]`` and ``w`` ``[B, N, K]``, in one launch.

    Scales and ``bias`` are one matrix's, with B in front. A scale of one element, or a bias of ``[N]``, serves
    every entry.
    """
    return _product(
        "batched_mm", a, w, (scale_a, scale_w, None, bias), out_dtype, out,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
    )  # fmt: skip
