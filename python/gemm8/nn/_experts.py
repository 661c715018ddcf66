"""The 8-bit experts of a mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from torch.fx import Proxy

import gemm8
from gemm8._frameworks import codes_of
from gemm8._parts import Activation, Function, activation_of
from gemm8.nn import _schemes
from gemm8.nn._coded import Coded, scale_of
from gemm8.nn._product import result_type, without_gradient
from gemm8.nn._weight import TRANSPOSED, Weight

NAMES = ("gate_up_proj", "up_proj", "down_proj")


class Experts(Coded):
    """`gemm8.moe` as a layer, under transformers' names, for inference. Inputs are always quantized dynamically.

    `w13` is [E, 2I, H] codes and `w2` is [E, H, I]. `activation` is a `gemm8.Activation` or its function's name; or any
    function from the first product's result to the second's input, which then runs between two grouped products. With
    no gate, `w13` is [E, I, H]. With `transposed`, the attributes and `state_dict` show the weights as [E, K, N].
    Both weights and their scales may come from `gemm8.pack_mxfp4` instead, and are then never shown transposed.
    """

    gate_up_proj_scale, up_proj_scale, down_proj_scale = map(scale_of, NAMES)
    first_expert = 0

    def __init__(
        self,
        w13: torch.Tensor,
        scale13: torch.Tensor,
        w2: torch.Tensor,
        scale2: torch.Tensor,
        bias13: torch.Tensor | None = None,
        bias2: torch.Tensor | None = None,
        *,
        activation: Activation | Function | Callable[[torch.Tensor], torch.Tensor] = "silu",
        transposed: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        w13, w2 = codes_of(w13), codes_of(w2)
        if w13.dtype not in (*_schemes.CODES, _schemes.MXFP4) or w2.dtype != w13.dtype:
            raise TypeError(
                f"Experts: w13 is {w13.dtype} and w2 {w2.dtype}: expected both float8_e4m3fn, int8 or packed MXFP4"
            )
        first, second = _schemes.shaped(w13, scale13).shape, _schemes.shaped(w2, scale2).shape
        native = None if callable(activation) else activation_of("Experts", activation)
        if native and native.function not in get_args(Function):
            raise ValueError(
                f"Experts: activation is {activation!r}: expected a function, or one of {get_args(Function)}"
            )
        gates = (2, 1) if native is None else (1 + native.gated,)
        if len(second) != 3 or all(first != (second[0], parts * second[2], second[1]) for parts in gates):
            raise ValueError(
                f"Experts: w13 has shape {list(first)} and w2 {list(second)}: "
                f"expected [E, {'2I' if 2 in gates else 'I'}, H] and [E, H, I]"
            )
        self.num_experts, self.hidden_dim, self.intermediate_dim = second
        self.activation, self.transposed = activation, transposed and w2.dtype != _schemes.MXFP4
        self.names = ("up_proj" if first[1] == second[2] else "gate_up_proj", "down_proj")
        for name, codes, scale, bias in zip(self.names, (w13, w2), (scale13, scale2), (bias13, bias2), strict=True):
            like = _schemes.shaped(codes, scale)
            scale, granularity = _schemes.fit_scale(f"Experts: the scale of {name}", scale, like)
            if granularity == "tensor":
                scale, granularity = _schemes.by_rows(scale, "tensor", like.shape[1]).contiguous(), "row"
            if bias is not None and bias.shape != like.shape[:2]:
                raise ValueError(f"Experts: the bias of {name} is {list(bias.shape)}: expected {list(like.shape[:2])}")
            codes, views = (codes.detach().contiguous(), TRANSPOSED) if self.transposed else (codes.detach(), ())
            self._hold(name, Weight.of(codes, scale, granularity, dtype, views))
            self._buffers[f"{name}_bias"] = None if bias is None else bias.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("act_fn", "_apply_gate"):
            raise AttributeError(f"gemm8's Experts would not call {name}: set it before quantize_, or set activation")
        super().__setattr__(name, value)

    def operands(self, name: str) -> tuple[Any, Any, Any]:
        """The codes of that name as [E, N, K], their scales, and their bias or None."""
        weight = self._weight(name)
        return weight.codes, weight.scale, self._buffers[f"{name}_bias"]

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Takes [T, H] and two of [T, k]. Weights default to 1. With no ids, experts take equal runs of the rows."""
        if isinstance(hidden_states, Proxy):
            raise self._untraceable()
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        if top_k_index is None:
            if top_k_weights is not None or len(x) % self.num_experts:
                raise ValueError("Experts: expected top_k_index, or else no top_k_weights and equal runs of rows")
            top_k_index = torch.arange(len(x), device=x.device)[:, None] * self.num_experts // max(len(x), 1)
        weights = x.new_ones(top_k_index.shape) if top_k_weights is None else top_k_weights
        y = self._run(x, top_k_index, weights, result_type(x)).view(hidden_states.shape)
        return without_gradient(y, *self._parameters.values())

    def _moe(self, x: torch.Tensor, *routing: torch.Tensor, **options: Any) -> Any:
        (w13, scale13, bias13), (w2, scale2, bias2) = self.operands(self.names[0]), self.operands(self.names[1])
        return gemm8.moe(
            x, w13, scale13, w2, scale2, *routing, bias13=bias13, bias2=bias2,
            activation=self.activation, first_expert=self.first_expert,  # type: ignore[arg-type]
            fast_accum=self.fast_accum, batch_invariant=self.batch_invariant, constant_weight=self.constant_weight,
            **options,
        )  # fmt: skip

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype) -> Any:
        if not callable(self.activation):
            return self._moe(x, ids, weights, out_dtype=dtype)
        first, second = map(self.operands, self.names)

        # Slots are sorted by expert. Those of no expert here go last, where a grouped product leaves zeros.
        local = ids.flatten() - self.first_expert
        local, order = torch.where(local < 0, self.num_experts, local).sort()
        ends = torch.searchsorted(local, torch.arange(self.num_experts, device=x.device), right=True, out_int32=True)

        def product(a: torch.Tensor, w: torch.Tensor, scale_w: torch.Tensor, bias: torch.Tensor | None) -> Any:
            packed = w.dtype == _schemes.MXFP4
            by_row = scale_w.shape[-1] == 1 and not packed
            codes, scale_a = gemm8.quantize(a, "fp8" if packed else w.dtype, "row" if by_row else "group")
            return gemm8.grouped_mm(codes, w, scale_a, scale_w, ends, bias, out_dtype=dtype, **self._options())

        rows = product(self.activation(product(x[order // ids.shape[-1]], *first)), *second)
        slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, self.hidden_dim)
        return (slots.float() * weights[..., None]).sum(-2).to(dtype)

    def extra_repr(self) -> str:
        return f"{self.num_experts} x [{self.intermediate_dim}, {self.hidden_dim}], {self._parameters['down_proj']}"
