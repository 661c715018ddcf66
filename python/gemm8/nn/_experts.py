"""The 8-bit experts of a mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import gemm8
from gemm8._operators import Granularity
from gemm8.nn import _schemes
from gemm8.nn._coded import Coded, checked_scale
from gemm8.nn._gradient import without_gradient
from gemm8.nn._product import result_type
from gemm8.nn._promise import settled

NATIVE_ACTIVATIONS = ("silu", "gelu_tanh")


def _gated(
    x: torch.Tensor,
    scale_x: torch.Tensor | None,
    w13: torch.Tensor,
    scale13: torch.Tensor,
    bias13: torch.Tensor | None,
    w2: torch.Tensor,
    scale2: torch.Tensor,
    bias2: torch.Tensor | None,
    ids: torch.Tensor | None,
    weights: torch.Tensor | None,
    activation: str,
    first_expert: int,
    out_dtype: torch.dtype,
    fast_accum: bool,
    batch_invariant: bool,
) -> torch.Tensor:
    options: dict[str, Any] = {
        "activation": activation,
        "scale_x": scale_x,
        "bias13": bias13,
        "bias2": bias2,
        "out_dtype": out_dtype,
        "fast_accum": fast_accum,
        "batch_invariant": batch_invariant,
        "constant_weight": x.is_cuda and settled(w13, scale13) & settled(w2, scale2),
    }
    y: torch.Tensor = (
        gemm8.mlp(x, w13, scale13, w2, scale2, **options)
        if ids is None
        else gemm8.moe(x, w13, scale13, w2, scale2, ids, weights, first_expert=first_expert, **options)
    )
    return y


# An operator of its own, so that a compiled graph decides on the promise when it runs and not when it is traced.
_traced = torch.library.custom_op("gemm8::layer_gated", _gated, mutates_args=())


@_traced.register_fake
def _(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, out_dtype, _fast_accum, _batch_invariant = rest
    return x.new_empty(x.shape, dtype=out_dtype)


def gated(*arguments: Any) -> torch.Tensor:
    """Takes `_gated`'s arguments: `gemm8.moe`, or with no ids `gemm8.mlp`."""
    y: torch.Tensor = _traced(*arguments) if torch.compiler.is_compiling() else _gated(*arguments)
    return y


class Experts(Coded):
    """`gemm8.moe` as a layer, under transformers' names, for inference. Inputs are always quantized dynamically.

    `w13` is [E, 2I, H] codes and `w2` is [E, H, I]. `activation` is "silu" or "gelu_tanh"; or any function from the
    first product's result to the second's input, which then runs between two grouped products. If that function has no
    gate, `w13` is [E, I, H]. With `transposed`, the attributes and `state_dict` show the codes as [E, K, N].
    """

    _CODES = ("gate_up_proj", "up_proj", "down_proj")
    _SCALES = tuple(f"{name}_scale" for name in _CODES)

    def __init__(
        self,
        w13: torch.Tensor,
        scale13: torch.Tensor,
        w2: torch.Tensor,
        scale2: torch.Tensor,
        bias13: torch.Tensor | None = None,
        bias2: torch.Tensor | None = None,
        *,
        activation: str | Callable[[torch.Tensor], torch.Tensor] = "silu",
        transposed: bool = False,
    ) -> None:
        super().__init__()
        if w13.dtype not in _schemes.CODES or w2.dtype != w13.dtype:
            raise TypeError(f"Experts: w13 is {w13.dtype} and w2 {w2.dtype}: expected both float8_e4m3fn or both int8")
        if not callable(activation) and activation not in NATIVE_ACTIVATIONS:
            raise ValueError(f"Experts: activation is {activation!r}: expected 'silu', 'gelu_tanh' or a function")
        gates = (2, 1) if callable(activation) else (2,)
        if w2.ndim != 3 or all(w13.shape != (len(w2), parts * w2.shape[2], w2.shape[1]) for parts in gates):
            raise ValueError(
                f"Experts: w13 has shape {list(w13.shape)} and w2 {list(w2.shape)}: expected [E, 2I, H] and [E, H, I]"
            )
        self.num_experts, self.hidden_dim, self.intermediate_dim = w2.shape
        self.activation, self.transposed = activation, transposed
        self.names = ("up_proj" if w13.shape[1] == w2.shape[2] else "gate_up_proj", "down_proj")
        self.granularities: dict[str, Granularity] = {}
        self.first_expert = 0
        self.fast_accum = False
        self.batch_invariant = False
        for name, codes, scale, bias in zip(self.names, (w13, w2), (scale13, scale2), (bias13, bias2), strict=True):
            what = f"Experts: the scale of {name}"
            scale, granularity = _schemes.fit_scale(what, checked_scale(what, scale), codes, _schemes.GRANULARITIES)
            if granularity == "tensor":
                scale, granularity = _schemes.by_rows(scale, "tensor", codes.shape[1]).contiguous(), "row"
            if bias is not None and bias.shape != codes.shape[:2]:
                raise ValueError(f"Experts: the bias of {name} is {list(bias.shape)}: expected {list(codes.shape[:2])}")
            self.granularities[name] = granularity
            setattr(self, name, codes.detach().contiguous().mT if transposed else codes.detach())
            setattr(self, f"{name}_scale", scale)
            self.register_buffer(f"{name}_bias", None if bias is None else bias.detach())

    def operands(self, name: str) -> tuple[Any, Any, Any]:
        """The codes of that name as [E, N, K], their scales, and their bias or None."""
        codes: Any = self._parameters[name]
        return codes.mT if self.transposed else codes, self._buffers[f"{name}_scale"], self._buffers[f"{name}_bias"]

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Takes [T, H] and two of [T, k]. With no routing, as in Llama 4, the experts take equal runs of the rows."""
        x = hidden_states.detach().reshape(-1, self.hidden_dim)
        if top_k_index is None or top_k_weights is None:
            top_k_index = torch.arange(len(x), device=x.device)[:, None] * self.num_experts // max(len(x), 1)
            top_k_weights = x.new_ones(len(x), 1)
        y = self._run(x, None, top_k_index, top_k_weights.detach(), result_type(x))
        return without_gradient(without_gradient(y.view(hidden_states.shape), hidden_states), top_k_weights)

    def _run(
        self, x: torch.Tensor, scale: torch.Tensor | None, ids: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        first, second = self.operands(self.names[0]), self.operands(self.names[1])
        if isinstance(self.activation, str):
            options = self.activation, self.first_expert, dtype, self.fast_accum, self.batch_invariant
            return gated(x, scale, *first, *second, ids, weights, *options)

        # Slots are sorted by expert. Those of no expert here go last, where a grouped product leaves zeros.
        local = ids.flatten() - self.first_expert
        local, order = torch.where(local < 0, self.num_experts, local).sort()
        ends = torch.searchsorted(local, torch.arange(self.num_experts, device=x.device), right=True, out_int32=True)

        def product(a: torch.Tensor, w: torch.Tensor, scale_w: torch.Tensor, bias: torch.Tensor | None) -> Any:
            codes, scale_a = gemm8.quantize(a, w.dtype, "row" if scale_w.shape[-1] == 1 else "group")
            out = a.new_zeros((len(a), w.shape[1]), dtype=dtype)
            options: dict[str, Any] = {"fast_accum": self.fast_accum, "batch_invariant": self.batch_invariant}
            return gemm8.grouped_mm(codes, w, scale_a, scale_w, ends, bias, out=out, **options)

        rows = product(self.activation(product(x[order // ids.shape[-1]], *first)), *second)
        slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, self.hidden_dim)
        return (slots.float() * weights[..., None]).sum(-2).to(dtype)

    def extra_repr(self) -> str:
        codes = _schemes.CODES[self.operands("down_proj")[0].dtype]
        return f"{self.num_experts} x [{self.intermediate_dim}, {self.hidden_dim}], {codes}, {self.granularities}"
