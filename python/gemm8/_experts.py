"""The operators on stacks of weights: expert layers, gated MLPs, and grouped and batched products."""

from typing import Any, Literal

from ._dispatch import dispatch
from ._frameworks import Array, DType
from ._operators import Granularity, float_type, product_result, shape_of

Activation = Literal["silu", "gelu_tanh"]


def _layer(operator: str, x: Array, inputs: tuple[Array, ...], out_dtype: DType, out: Array, *rest: Any) -> Any:
    """The result, or the binding's answer to a query."""
    framework, like = dispatch(operator, "x", x, out)
    if out is None:
        with framework.allocating():
            out = framework.empty(like, shape_of(operator, "x", x), float_type(framework, operator, out_dtype, x))
    elif operator != "expert_candidates":
        framework.note_write(out)
    answer = framework.run(operator, like, x, *inputs, out, *rest)
    return out if answer is None else answer


def _product(operator: str, a: Array, w: Array, inputs: tuple[Array, ...], dtype: DType, out: Array, *rest: Any) -> Any:
    framework, like = dispatch(operator, "a", a, out)
    if out is None:
        out = product_result(framework, operator, a, w, float_type(framework, operator, dtype, None))
    else:
        framework.note_write(out)
    framework.run(operator, like, a, w, *inputs, out, *rest)
    return out


def moe(
    x: Array,
    w13: Array,
    scale13: Array,
    w2: Array,
    scale2: Array,
    topk_ids: Array,
    topk_weights: Array,
    *,
    activation: Activation = "silu",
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
        w13: ``[E, 2 I, H]`` codes: each expert's gate rows, then its up rows.
        w2: ``[E, H, I]`` codes. The scales and bias of a stack are one matrix's, with E in front.
        topk_ids, topk_weights: ``[T, k]``. An id that the weights do not hold adds nothing.
        first_expert: The id of the first expert that the weights hold.
        expert_map: In place of ``first_expert``: each id's index into the weights, or -1.
        out_dtype: The result's type. By default that of ``x``, or bfloat16 for codes.

    The other options are those of :func:`scaled_mm`. ``granularity_w`` speaks of both weights.
    """
    return _layer(
        "moe", x, (w13, scale13, w2, scale2, topk_ids, topk_weights, expert_map, scale_x, bias13, bias2),
        out_dtype, out, first_expert, activation,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
    )  # fmt: skip


def mlp(
    x: Array,
    w13: Array,
    scale13: Array,
    w2: Array,
    scale2: Array,
    *,
    activation: Activation = "silu",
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
    """:func:`moe` with one expert that every token takes. ``x`` is ``[..., H]``, and the weights are matrices."""
    return _layer(
        "mlp", x, (w13, scale13, w2, scale2, None, None, None, scale_x, bias13, bias2), out_dtype, out, 0, activation,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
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
    activation: Activation = "silu",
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
) -> list[str]:
    """The kernels that can run this :func:`moe`, or without ids this :func:`mlp`; the chosen one first."""
    names: str = _layer(
        "expert_candidates", x, (w13, scale13, w2, scale2, topk_ids, topk_weights, expert_map, scale_x, bias13, bias2),
        out_dtype, out, first_expert, activation,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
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

    ``offsets`` are the groups' int32 ends, on the device. Groups need no padding, and may be empty. Rows of the result
    past the last end are not written. ``scale_w`` and ``bias`` are one matrix's, with E in front.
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
