"""The 8-bit linear layer and embedding table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import gemm8
from gemm8._operators import Granularity
from gemm8.nn import _schemes
from gemm8.nn._product import product, unsettle

# Module.to(dtype) casts every floating-point tensor, FP8 included, and leaves integers alone.
_EXACT = ("weight", "weight_scale", "input_scale")


def _scale(name: str, scale: torch.Tensor) -> torch.Tensor:
    if scale.dtype not in _schemes.FLOATS:
        raise TypeError(f"{name} is {scale.dtype}: expected float32, float16 or bfloat16")
    return scale.detach().float().contiguous()


class Quantized(torch.nn.Module):
    """A matrix of codes with its scales, whose types no cast of the module changes."""

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, weight: torch.Tensor, weight_scale: torch.Tensor, granularity_w: Granularity | None) -> None:
        super().__init__()
        name = type(self).__name__
        if weight.dtype not in _schemes.CODES:
            raise TypeError(
                f"{name}: weight is {weight.dtype}: expected float8_e4m3fn or int8 codes, or use from_float"
            )
        if weight.ndim != 2:
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}: expected two dimensions")
        if granularity_w not in (None, *_schemes.GRANULARITIES):
            raise ValueError(f"{name}: granularity_w is {granularity_w!r}: expected one of {_schemes.GRANULARITIES}")
        allowed = (granularity_w,) if granularity_w else _schemes.GRANULARITIES
        name += ": weight_scale"
        scale, self.granularity_w = _schemes.fit_scale(name, _scale(name, weight_scale), weight, allowed)
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale", scale)

    def _exact(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in _EXACT if (tensor := self._buffers.get(name)) is not None}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        exact = self._exact()
        self._buffers.update(dict.fromkeys(exact))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(exact)
        for name, tensor in exact.items():
            bits = tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8)
            moved = fn(bits)
            if moved is bits:
                continue
            if moved.dtype != bits.dtype:  # Module.type casts integers too
                moved = bits.to(moved.device)
            if moved.is_meta or tensor.is_meta or moved.is_inference() != tensor.is_inference():
                self._buffers[name] = moved.view(tensor.dtype)
            else:  # in place, as for a parameter, so that tied layers stay tied
                tensor.data = moved.view(tensor.dtype)
                unsettle(tensor)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.dtype != self.weight.dtype:  # a copy would cast it, with no scale
            errors.append(f"{prefix}weight is {weight.dtype}, but the layer holds {self.weight.dtype} codes")
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name, tensor in self._exact().items():
            if name != "weight":  # assign=True keeps the caller's type
                self._buffers[name] = tensor.float()

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, {_schemes.CODES[self.weight.dtype]}, granularity_w={self.granularity_w}"


class Linear(Quantized):
    """`gemm8.linear` as a layer, for inference. The result has the input's type.

    `weight` is [N, K] codes. Inputs are quantized statically with the one element of `input_scale`; else by
    `granularity_a`; else by group under group or block weight scales; else by row. The attributes `fast_accum` and
    `batch_invariant` switch those options on.
    """

    bias: torch.Tensor | None
    input_scale: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        input_scale: torch.Tensor | None = None,
        granularity_a: Granularity | None = None,
        granularity_w: Granularity | None = None,
        amax_limit: float | None = None,
    ) -> None:
        super().__init__(weight, weight_scale, granularity_w)
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"Linear: bias has shape {list(bias.shape)}: expected [{self.out_features}]")
        if granularity_a not in (None, "tensor", "row", "group"):
            raise ValueError(f"Linear: granularity_a is {granularity_a!r}: expected 'tensor', 'row' or 'group'")
        if amax_limit is not None and not 0 < amax_limit < math.inf:
            raise ValueError(f"Linear: amax_limit is {amax_limit}: expected a positive, finite number")
        if input_scale is not None:
            if granularity_a not in (None, "tensor") or amax_limit is not None:
                raise ValueError("Linear: input_scale is static, so it takes no amax_limit and no finer granularity_a")
            name = "Linear: input_scale"
            input_scale, granularity_a = _schemes.fit_scale(name, _scale(name, input_scale), weight, ("tensor",))
        self.granularity_a: Granularity = granularity_a or (
            "group" if self.granularity_w in ("group", "block") else "row"
        )
        self.amax_limit = amax_limit
        self.fast_accum = False
        self.batch_invariant = False
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.register_buffer("input_scale", input_scale)

    @classmethod
    def from_float(cls, module: torch.nn.Module, scheme: str = "fp8") -> Linear:
        """Quantizes a `torch.nn.Linear`, or GPT-2's `Conv1D`, by "fp8", "fp8-block" or "int8"."""
        if not _schemes.is_plain_linear(module):
            raise TypeError(f"Linear.from_float: module is a {type(module).__name__}: expected nn.Linear or Conv1D")
        codes, granularity = _schemes.scheme_named(scheme)
        weight, scale = gemm8.quantize(_schemes.float_matrix(module).contiguous(), codes, granularity)
        return cls(weight, scale, getattr(module, "bias", None), granularity_w=granularity)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self._buffers["input_scale"], x.dtype)

    def _multiply(
        self, a: torch.Tensor, scale_a: torch.Tensor | None, out_dtype: torch.dtype, options: Linear | None = None
    ) -> torch.Tensor:
        """The product for floats, quantized by `scale_a` if it is given, or for codes with their scales."""
        options = self if options is None else options
        buffers = self._buffers  # a microsecond sooner than through Module.__getattr__
        return product(
            a,
            scale_a,
            buffers["weight"],
            buffers["weight_scale"],
            buffers["bias"],
            self.granularity_a,
            self.granularity_w,
            self.amax_limit if scale_a is None else None,
            out_dtype,
            options.fast_accum,
            options.batch_invariant,
        )

    def _with(
        self, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, granularity: Granularity
    ) -> Linear:
        """A layer that treats its inputs as this one does, around another weight."""
        layer = Linear(
            weight,
            scale,
            bias,
            input_scale=self.input_scale,
            granularity_a=self.granularity_a,
            granularity_w=granularity,
            amax_limit=self.amax_limit,
        )
        layer.fast_accum, layer.batch_invariant = self.fast_accum, self.batch_invariant
        return layer

    def extra_repr(self) -> str:
        inputs = "static" if self.input_scale is not None else self.granularity_a
        return f"{super().extra_repr()}, inputs={inputs}, bias={self.bias is not None}"


class Embedding(Quantized):
    """A [V, D] table of codes, looked up as `dtype`, which follows `Module.to`.

    An id outside the table raises. That check waits for the device, so it is left out under graph capture, under
    torch.compile and when the attribute `check_ids` is false; such an id then gives a row of zeros.
    """

    _result: torch.Tensor

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        *,
        dtype: torch.dtype = torch.bfloat16,
        granularity_w: Granularity | None = None,
    ) -> None:
        super().__init__(weight, weight_scale, granularity_w)
        if dtype not in _schemes.FLOATS:
            raise TypeError(f"Embedding: dtype is {dtype}: expected float32, float16 or bfloat16")
        self.num_embeddings, self.embedding_dim = weight.shape
        self.check_ids = True
        self.register_buffer("_result", weight.new_empty(0, dtype=dtype), persistent=False)

    @classmethod
    def from_float(cls, module: torch.nn.Module, scheme: str = "fp8") -> Embedding:
        """Quantizes a `torch.nn.Embedding` by "fp8", "fp8-block" or "int8"."""
        if not _schemes.is_plain_embedding(module):
            raise TypeError(
                f"Embedding.from_float: module is a {type(module).__name__}: expected nn.Embedding without max_norm"
            )
        codes, granularity = _schemes.scheme_named(scheme)
        table = _schemes.float_matrix(module)
        weight, scale = gemm8.quantize(table, codes, granularity)
        return cls(weight, scale, dtype=table.dtype, granularity_w=granularity)

    @property
    def dtype(self) -> torch.dtype:
        return self._result.dtype

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vocabulary = self.num_embeddings if self.check_ids and may_wait(ids) else None
        rows: torch.Tensor = gemm8.embedding(
            ids,
            self.weight,
            self.weight_scale,
            out_dtype=self.dtype,
            check_ids=vocabulary,
            granularity=self.granularity_w,
        )
        return rows


def may_wait(tensor: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
