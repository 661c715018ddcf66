"""The 8-bit linear layer and embedding table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Proxy

import gemm8
from gemm8._frameworks import codes_of
from gemm8._operators import Granularity
from gemm8.nn import _schemes
from gemm8.nn._coded import Coded, scale_of
from gemm8.nn._product import direct, may_wait, result_type, row_sums, without_gradient
from gemm8.nn._weight import Weight


class Heads(NamedTuple):
    """The attention that a projection of queries, keys or values serves."""

    size: int
    queries: int
    keys: int


class Projected(NamedTuple):
    """Stands for a fused attention's input, of which attention itself reads only the shape."""

    shape: torch.Size
    outputs: Sequence[torch.Tensor]  # of q, k and v


class Quantized(Coded):
    """A matrix of codes with its scales."""

    weight: Weight
    weight_scale: torch.Tensor = scale_of("weight")

    def __init__(
        self, weight: torch.Tensor, weight_scale: torch.Tensor, granularity_w: Granularity | None, dtype: torch.dtype
    ) -> None:
        torch.nn.Module.__init__(self)
        name, weight = type(self).__name__, codes_of(weight)
        if dtype not in _schemes.FLOATS:
            raise TypeError(f"{name}: dtype is {dtype}: expected float32, float16 or bfloat16")
        if weight.dtype not in _schemes.CODES:
            raise TypeError(
                f"{name}: weight is {weight.dtype}: expected float8_e4m3fn or int8 codes, or use from_float"
            )
        if weight.ndim != 2:
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}: expected two dimensions")
        if granularity_w not in (None, *_schemes.GRANULARITIES):
            raise ValueError(f"{name}: granularity_w is {granularity_w!r}: expected one of {_schemes.GRANULARITIES}")
        allowed = (granularity_w,) if granularity_w else _schemes.GRANULARITIES
        scale, granularity = _schemes.fit_scale(f"{name}: weight_scale", weight_scale, weight, allowed)
        self._hold("weight", Weight.of(weight.detach(), scale, granularity, dtype))

    @property
    def granularity_w(self) -> Granularity:
        return self.weight.granularity

    def extra_repr(self) -> str:
        return ", ".join(
            f"{list(each.shape)}, {_schemes.CODES[each.codes.dtype]}, granularity_w={each.granularity}"
            for each in self._weights().values()
        )


class Linear(Quantized, torch.nn.Linear):
    """`gemm8.linear` as a layer, for inference. The result has the input's type, or autocast's.

    `weight` is [N, K] codes. Inputs are quantized statically with the one element of `input_scale`; else by
    `granularity_a`; else by group under group or block weight scales; else by row. INT8 inputs get a zero point for
    each row with `symmetric=False`, or the static `input_zero_point`. The layer's `weight` shows other code its values,
    as `dtype`, which is the bias's by default and follows `Module.to`.
    """

    weight: Weight
    bias: torch.Tensor | None  # type: ignore[assignment]
    input_scale: torch.Tensor | None
    input_zero_point: torch.Tensor | None

    # What gemm8.models has seen of the layer's place in its model, so that gemm8.parallel does not cut it wrongly.
    _packed: str | None = None  # the layer's name, if its result is several results end to end
    _heads: Heads | None = None
    _position: int  # in a Projected
    _constant_sums: torch.Tensor | None = None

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
        symmetric: bool = True,
        input_zero_point: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        floats = (getattr(each, "dtype", None) for each in (weight, bias))
        dtype = dtype or next((each for each in floats if each in _schemes.FLOATS), torch.float32)
        super().__init__(weight, weight_scale, granularity_w, dtype)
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
            input_scale, granularity_a = _schemes.fit_scale("Linear: input_scale", input_scale, weight, ("tensor",))
            input_scale = input_scale.clone()  # layers that read one input are often given the same tensor
        self.granularity_a: Granularity = granularity_a or (
            "group" if self.granularity_w in ("group", "block") else "row"
        )
        self.amax_limit = amax_limit
        for name in ("bias", "input_scale", "input_zero_point"):
            self.register_buffer(name, None)
        self.bias, self.input_scale = None if bias is None else bias.detach(), input_scale
        self.symmetric = symmetric and input_zero_point is None
        if not self.symmetric:
            self._check_zero_points(input_zero_point)
            self.weight.data = self.weight.clone()  # so that no tensor of the caller's outdates the row sums
        self.input_zero_point = None if input_zero_point is None else input_zero_point.reshape(1).int().clone()

    def _check_zero_points(self, static: torch.Tensor | None) -> None:
        if self.weight.codes.dtype != torch.int8 or self.granularity_w in ("group", "block"):
            raise ValueError("Linear: asymmetric inputs need INT8 codes with tensor or row scales")
        if self.input_scale is None and (self.granularity_a != "row" or self.amax_limit is not None):
            raise ValueError("Linear: asymmetric inputs are static, or by row with no amax_limit")
        if (self.input_scale is None) != (static is None):
            raise ValueError("Linear: static asymmetric inputs need both input_scale and input_zero_point")
        if static is not None and (static.numel() != 1 or static.is_floating_point()):
            raise ValueError(f"Linear: input_zero_point is {list(static.shape)} {static.dtype}: expected one integer")

    @classmethod
    def from_float(cls, module: torch.nn.Module, scheme: str = "fp8") -> Linear:
        """Quantizes a `torch.nn.Linear`, or GPT-2's `Conv1D`, by "fp8", "fp8-block" or "int8"."""
        if not _schemes.is_plain_linear(module):
            raise TypeError(f"Linear.from_float: module is a {type(module).__name__}: expected nn.Linear or Conv1D")
        codes, granularity = _schemes.scheme_named(scheme)
        matrix = _schemes.float_matrix(module).contiguous()
        weight, scale = gemm8.quantize(matrix, codes, granularity)
        return cls(weight, scale, getattr(module, "bias", None), granularity_w=granularity, dtype=matrix.dtype)

    def dequantize(self) -> torch.Tensor:
        """The weight's values, in float32."""
        return self.weight.dequantize()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "constant_weight" and not self.symmetric:  # a graph need not sum a weight that stays as it is
            self._constant_sums = row_sums(self.weight.codes) if value else None
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor | Projected) -> torch.Tensor:
        if type(input) is not torch.Tensor:
            if isinstance(input, Projected):
                return input.outputs[self._position]
            if isinstance(input, Proxy):
                raise self._untraceable()
        if (y := direct(self, input)) is not None:
            return y
        if input.is_nested:
            raise TypeError("Linear: gemm8 takes no nested tensor: pad it, or pass its values()")
        x = input.dequantize(input.dtype) if isinstance(input, Weight) else input
        return self._multiply(x, self._buffers["input_scale"], result_type(x))

    def _row_sums(self, w: Weight) -> Any:
        return (
            row_sums(w.codes)
            if self._constant_sums is None or may_wait("linear", "w", w.codes)
            else self._constant_sums
        )

    def _multiply(self, x: torch.Tensor, scale_x: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        w, buffers = self._weight("weight"), self._buffers  # sooner than through Module.__getattr__
        y: torch.Tensor = gemm8.linear(
            x, w.codes, w.scale, buffers["bias"] if "bias" in buffers else self.bias,  # noqa: SIM401 - sooner
            scale_x=scale_x, amax_limit=self.amax_limit if scale_x is None else None,
            out_dtype=None if out_dtype is x.dtype else out_dtype,
            granularity_a=self.granularity_a, granularity_w=w.granularity,
            fast_accum=self.fast_accum, batch_invariant=self.batch_invariant, constant_weight=self.constant_weight,
            zero_point=buffers["input_zero_point"], weight_sums=None if self.symmetric else self._row_sums(w),
        )  # fmt: skip
        return without_gradient(y, w)

    def _with(self, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        """A layer that treats its inputs as this one does, around a part of its weight."""
        layer = Linear(
            weight,
            scale,
            bias,
            input_scale=self.input_scale,
            granularity_a=self.granularity_a,
            granularity_w=self.granularity_w,
            amax_limit=self.amax_limit,
            symmetric=self.symmetric,
            input_zero_point=self.input_zero_point,
            dtype=self.weight.dtype,
        )
        return self._with_options(layer)

    def extra_repr(self) -> str:
        inputs = "static" if self.input_scale is not None else self.granularity_a
        return f"{super().extra_repr()}, inputs={inputs}, symmetric={self.symmetric}, bias={self.bias is not None}"


class Embedding(Quantized):
    """A [V, D] table of codes, looked up as `dtype`, which follows `Module.to`.

    An id outside the table raises, unless the attribute `check_ids` is false. It then gives a row of zeros.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        *,
        dtype: torch.dtype = torch.bfloat16,
        granularity_w: Granularity | None = None,
    ) -> None:
        super().__init__(weight, weight_scale, granularity_w, dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.check_ids = True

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
        return self.weight.dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, Proxy):
            raise self._untraceable()
        return look_up(input, self._weight("weight"), self.num_embeddings if self.check_ids else None)


def look_up(ids: torch.Tensor, table: torch.Tensor, vocabulary: int | None, first_id: int = 0) -> torch.Tensor:
    """Rows of a Weight or a float table. In a graph, a bad id fails an assertion, as in torch.nn.Embedding."""
    if vocabulary is not None and not may_wait("embedding", "ids", ids):
        torch._assert_async(((ids >= 0) & (ids < vocabulary)).all(), "gemm8: an id is outside the embedding table")
        vocabulary = None
    options: dict[str, Any] = {"first_id": first_id, "out_dtype": table.dtype, "check_ids": vocabulary}
    if isinstance(table, Weight):
        rows = gemm8.embedding(ids, table.codes, table.scale, granularity=table.granularity, **options)
    else:
        rows = gemm8.embedding(ids, table.detach(), **options)
    return without_gradient(rows, table)
