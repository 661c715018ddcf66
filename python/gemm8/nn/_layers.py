"""The 8-bit linear layer and embedding table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import gemm8
from gemm8._operators import Granularity
from gemm8.nn import _schemes
from gemm8.nn._coded import Coded, checked_scale
from gemm8.nn._gradient import without_gradient
from gemm8.nn._product import direct, product, result_type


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

    _CODES = ("weight",)
    _SCALES = ("weight_scale", "input_scale")

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def __init__(self, weight: torch.Tensor, weight_scale: torch.Tensor, granularity_w: Granularity | None) -> None:
        torch.nn.Module.__init__(self)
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
        scale, self.granularity_w = _schemes.fit_scale(name, checked_scale(name, weight_scale), weight, allowed)
        self.weight = weight.detach()
        self.weight_scale = scale

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, {_schemes.CODES[self.weight.dtype]}, granularity_w={self.granularity_w}"


class Linear(Quantized, torch.nn.Linear):
    """`gemm8.linear` as a layer, for inference. The result has the input's type, or autocast's.

    `weight` is [N, K] codes. Inputs are quantized statically with the one element of `input_scale`; else by
    `granularity_a`; else by group under group or block weight scales; else by row. INT8 inputs get a zero point for
    each row with `symmetric=False`, or the static `input_zero_point`. The attributes `fast_accum` and `batch_invariant`
    switch those options on.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None  # type: ignore[assignment]
    input_scale: torch.Tensor | None
    input_zero_point: torch.Tensor | None
    weight_sums: torch.Tensor | None

    _INTEGERS = ("input_zero_point", "weight_sums")

    # What gemm8.models has seen of the layer's place in its model, so that gemm8.parallel does not cut it wrongly.
    _packed: str | None = None  # the layer's name, if its result is several results end to end
    _heads: Heads | None = None
    _position: int  # in a Projected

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
            input_scale, granularity_a = _schemes.fit_scale(name, checked_scale(name, input_scale), weight, ("tensor",))
        self.granularity_a: Granularity = granularity_a or (
            "group" if self.granularity_w in ("group", "block") else "row"
        )
        self.amax_limit = amax_limit
        self.fast_accum = False
        self.batch_invariant = False
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.input_scale = input_scale
        self.symmetric = symmetric and input_zero_point is None
        if not self.symmetric:
            self._check_zero_points(input_zero_point)
        self.input_zero_point = None if input_zero_point is None else input_zero_point.reshape(1)
        self.register_buffer("weight_sums", None, persistent=False)
        self._sum_weight()

    def _check_zero_points(self, static: torch.Tensor | None) -> None:
        if self.weight.dtype != torch.int8 or self.granularity_w in ("group", "block"):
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
        weight, scale = gemm8.quantize(_schemes.float_matrix(module).contiguous(), codes, granularity)
        return cls(weight, scale, getattr(module, "bias", None), granularity_w=granularity)

    def dequantize(self) -> torch.Tensor:
        """The weight's values, in float32."""
        values: torch.Tensor = gemm8.dequantize(
            self.weight, self.weight_scale, torch.float32, granularity=self.granularity_w
        )
        return values

    # By these two names peft knows to call `dequantize` for DoRA, and not to give an adapter the codes' type.
    compute_dtype = torch.float32

    @property
    def W_q(self) -> torch.Tensor:
        return self.weight

    def forward(self, x: torch.Tensor | Projected) -> torch.Tensor:
        if isinstance(x, Projected):
            return x.outputs[self._position]
        if (y := direct(self, x)) is not None:
            return y
        buffers = self._buffers  # a microsecond sooner than through Module.__getattr__
        if x.requires_grad:
            return without_gradient(self.forward(x.detach()), x)
        return self._multiply(x, buffers["input_scale"], result_type(x), None, buffers["input_zero_point"])

    def _multiply(
        self,
        a: torch.Tensor,
        scale_a: torch.Tensor | None,
        out_dtype: torch.dtype,
        options: Linear | None = None,
        zero_point: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The product for floats, quantized by `scale_a` if it is given, or for codes with their scales."""
        options = self if options is None else options
        buffers = self._buffers
        sums = buffers["weight_sums"]
        if not self.symmetric and (sums is None or sums.is_meta):  # the weight was offloaded when the layer got it
            sums = self.weight.sum(1, dtype=torch.int32)
        return product()(
            a,
            scale_a,
            self._parameters["weight"],
            buffers["weight_scale"],
            buffers["bias"],
            self.granularity_a,
            self.granularity_w,
            self.amax_limit if scale_a is None else None,
            out_dtype,
            options.fast_accum,
            options.batch_invariant,
            zero_point,
            sums,
        )

    def _sum_weight(self) -> None:
        """Brings the row sums up to date, in their old place if they can stay there: graphs have the address."""
        held, sums = self.weight_sums, None if self.symmetric else self.weight.sum(1, dtype=torch.int32)
        if held is not None and sums is not None and (held.device, held.shape) == (sums.device, sums.shape):
            held.copy_(sums)
        else:
            self.weight_sums = sums

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and "weight_sums" in self._buffers:
            self._sum_weight()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._sum_weight()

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
            symmetric=self.symmetric,
            input_zero_point=self.input_zero_point,
        )
        layer.fast_accum, layer.batch_invariant = self.fast_accum, self.batch_invariant
        return layer

    def extra_repr(self) -> str:
        inputs = "static" if self.input_scale is not None else self.granularity_a
        return f"{super().extra_repr()}, inputs={inputs}, symmetric={self.symmetric}, bias={self.bias is not None}"


def _refuse_merge(*_: object, **__: object) -> None:
    raise NotImplementedError("an adapter cannot be merged into gemm8's codes: merge it first, and then call quantize_")


def _guard_codes(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """peft's `merge` would add an adapter's values to the codes."""
    if name == "base_layer" and isinstance(child, Coded):
        vars(parent)["merge"] = _refuse_merge


torch.nn.modules.module.register_module_module_registration_hook(_guard_codes)


class Embedding(Quantized):
    """A [V, D] table of codes, looked up as `dtype`, which follows `Module.to`.

    An id outside the table raises. That check waits for the device, so it is left out under graph capture, under
    torch.compile and when the attribute `check_ids` is false; such an id then gives a row of zeros.
    """

    # transformers takes a model's type from its first floating-point parameter, which the table would be.
    _CODES_ARE_PARAMETERS = False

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
        self._result = torch.nn.Parameter(weight_scale.new_empty(0, dtype=dtype), False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "_result"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        result = torch.empty_like(self._result, device=state_dict.get(prefix + "weight", self.weight).device)
        super()._load_from_state_dict(state_dict | {prefix + "_result": result}, prefix, *rest)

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
