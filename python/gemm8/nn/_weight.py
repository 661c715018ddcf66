"""The weight of an 8-bit layer: a float tensor to all code but gemm8's, which takes the codes behind it."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

import gemm8
from gemm8._frameworks import HoldsCodes, codes_of
from gemm8._operators import Granularity
from gemm8.nn import _schemes

aten = torch.ops.aten

View = tuple[str, str, tuple[Any, ...], int | None]  # an ATen operator, its overload, its arguments, and which result
TRANSPOSED: tuple[View, ...] = (("transpose", "int", (-2, -1), None),)
SUMS = "_gemm8_row_sums"  # an attribute of the codes


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} a weight that gemm8 holds as 8-bit codes: change the float model first, as in merging an adapter, and "
        "then call quantize_; or take the codes from the layer's state_dict"
    )


def _viewed(tensor: torch.Tensor, views: tuple[View, ...]) -> torch.Tensor:
    for name, overload, arguments, index in views:
        result: Any = getattr(getattr(aten, name), overload)(tensor, *arguments)
        tensor = result if index is None else result[index]
    return tensor


class Weight(HoldsCodes, torch.Tensor):
    """Any PyTorch operation reads its values. A view stays a Weight, so that a write through it is never lost.

    It takes writes of codes, of a Weight with the same kind of scales, and of a positive factor; no others. Packed
    MXFP4 can be moved and copied, but neither read nor stored.
    """

    codes: torch.Tensor  # [N, K] or [E, N, K], whatever the views make of it
    scale: torch.Tensor
    granularity: Granularity
    views: tuple[View, ...]

    _is_param = True  # which makes it an instance of torch.nn.Parameter
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(
        cls, codes: Any, scale: Any, granularity: Granularity, dtype: torch.dtype, views: tuple[View, ...] = ()
    ) -> Weight:
        if hasattr(codes, "placements") or hasattr(scale, "placements"):
            raise TypeError("gemm8's layers cannot hold a DTensor: shard them with gemm8.parallel")
        shown = _viewed(_schemes.shaped(codes, scale), views)
        with torch.inference_mode(False):  # PyTorch cannot make an inference tensor a view of another kind
            weight = torch.Tensor._make_wrapper_subclass(
                cls, shown.shape, shown.stride(), dtype=dtype, device=codes.device
            )
        torch._C._set_throw_on_mutable_data_ptr(weight)  # DLPack would else hand out a null pointer
        vars(weight).update(codes=codes, scale=scale, granularity=granularity, views=views)
        return weight

    def __new__(cls, data: torch.Tensor, requires_grad: bool = False) -> Any:
        """As torch.nn.Parameter's, which accelerate calls after each move."""
        if not isinstance(data, Weight):
            raise refusal("floats cannot replace")
        return data.but().requires_grad_(requires_grad)

    @property
    def is_packed(self) -> bool:
        return self.codes.dtype == _schemes.MXFP4

    def _refuse_packed(self) -> None:
        if self.is_packed:
            raise ValueError(  # safetensors would take a NotImplementedError for a meta tensor's, and go on
                "gemm8 has packed these MXFP4 codes in a layout that only its operators read, and that is never "
                "stored: take the weights from their checkpoint"
            )

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("codes", "scale", "granularity", "dtype", "views")}

    def but(self, **changes: Any) -> Weight:
        return Weight.of(**self._fields() | changes)

    def replaced_by(self, value: Any) -> Weight:
        """What takes this weight's place when `value` is assigned: another Weight, or codes for this scale."""
        if not isinstance(value, Weight) and getattr(value, "dtype", None) not in _schemes.CODES:
            raise refusal("floats cannot replace")
        if value.shape != self.shape or getattr(value, "views", self.views) != self.views:
            raise ValueError(f"a weight of {list(self.shape)} 8-bit codes cannot take {list(value.shape)}, or a view")
        return (
            value if isinstance(value, Weight) else self.but(codes=codes_of(value.mT if self.views else value).detach())
        )

    def with_scale(self, name: str, scale: torch.Tensor) -> Weight:
        if scale is self.scale:
            return self
        return self.but(
            scale=_schemes.fit_scale(name, scale, _schemes.shaped(self.codes, self.scale), (self.granularity,))[0]
        )

    def exposed(self) -> torch.Tensor:
        """The codes, for someone who may write them."""
        if not torch.compiler.is_dynamo_compiling():
            vars(self.codes).pop(SUMS, None)
        return self.codes

    def viewed_codes(self) -> torch.Tensor:
        return _viewed(self.exposed().detach(), self.views)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self._refuse_packed()
        codes, scale = self.codes, self.scale[..., None] if self.granularity == "tensor" else self.scale
        if codes.is_meta:
            return _viewed(codes.new_empty(codes.shape, dtype=dtype), self.views)
        made = dtype if dtype in _schemes.FLOATS else torch.float32
        values = gemm8.dequantize(codes.contiguous(), scale, made, granularity=self.granularity)
        return _viewed(values.to(dtype), self.views)

    @property
    def data(self) -> torch.Tensor:
        return self.but()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        new = self.replaced_by(value)
        torch.Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(codes=new.codes, scale=new.scale, granularity=new.granularity)

    def data_ptr(self) -> int:
        """Tells weights apart, as accelerate needs for tied ones, and is no address that a kernel could read."""
        return -self.codes.data_ptr()

    def storage(self) -> Any:
        self._refuse_packed()  # safetensors asks for it, and would else fail with no reason given
        raise ValueError("a weight that gemm8 holds as 8-bit codes has no storage: save the layer's state_dict")

    def share_memory_(self) -> Weight:
        for each in (self.exposed(), self.scale):
            each.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.codes.is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize(self.dtype).numpy(force=force)
        values.flags.writeable = False  # a write would not reach the codes
        return values

    def tolist(self) -> Any:
        return self.dequantize(self.dtype).tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Weight({list(self.shape)}, {self.dtype} in {self.codes.dtype} by {self.granularity}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._refuse_packed()
        return Weight.of, tuple((self._fields() | {"codes": self.exposed()}).values())

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        return self.but(codes=copy.deepcopy(self.codes, memo), scale=copy.deepcopy(self.scale, memo))

    def __tensor_flatten__(self) -> Any:
        return ["codes", "scale"], (self.granularity, self.dtype, self.views)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], rest: Any, *_: Any) -> Weight:
        return Weight.of(inner["codes"], inner["scale"], *rest)

    def _copy(self, source: torch.Tensor) -> Weight:
        def kind(weight: Weight) -> tuple[Any, ...]:
            return weight.codes.dtype, weight.shape, weight.scale.shape, weight.views

        if self.is_meta and not self.scale.is_meta:  # the scales are here, and the codes that go with them are not
            raise refusal("while it is offloaded, nothing can be copied into")
        if isinstance(source, Weight) and kind(source) == kind(self) and self.views in ((), TRANSPOSED):
            self.scale.copy_(source.scale)
            source = source.viewed_codes()
        if source.dtype != self.codes.dtype:
            raise refusal("floats, or codes of another scheme, cannot be copied into")
        self.viewed_codes().copy_(source)
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "gemm8":
            args, kwargs = tree_map_only(Weight, Weight.viewed_codes, (args, kwargs))
            return func(*args, **kwargs)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference_mode leaves that to us
            return result
        self, dtype = args[0] if args else None, kwargs.get("dtype")
        if isinstance(self, Weight):
            if name.startswith("new_") or name.endswith("_like"):
                return func(self.codes.new_empty((), dtype=self.dtype).expand(self.shape), *args[1:], **kwargs)
            if func is aten.view.dtype or (dtype and (dtype.itemsize == 1 or not dtype.is_floating_point)):
                raise refusal(f"{name} to that type would garble")
            if name in ("copy_", "mul_", "div_") and is_fake(self.codes):
                raise refusal("a compiled graph cannot write")
            if name == "copy_":
                return self._copy(args[1])
            if (
                name in ("mul_", "div_")
                and not (self.views or kwargs)
                and isinstance(args[1], int | float)
                and args[1] > 0
            ):
                func(self.scale, args[1])  # as RWKV does to its layers before inference
                return self
            if name in ("detach", "alias"):
                return self.but()
            if name == "_to_copy" and dtype not in (None, self.dtype):
                return func(self.dequantize(dtype), **kwargs)
            if name in ("clone", "_to_copy") and kwargs.get("memory_format") in (None, torch.preserve_format):
                codes = self.codes.to(kwargs.get("device", self.device), copy=True)
                return self.but(
                    codes=codes, scale=self.scale if codes.is_meta else self.scale.to(codes.device, copy=True)
                )
            if func.is_view and name != "as_strided" and not self.is_packed:
                view, parts = (name, func._overloadname, args[1:]), func(_viewed(self.codes, self.views), *args[1:])
                if isinstance(parts, torch.Tensor):
                    return self.but(views=(*self.views, (*view, None)))
                return [self.but(views=(*self.views, (*view, index))) for index in range(len(parts))]
        for place, argument in enumerate(func._schema.arguments):
            written = func.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            if written and any(isinstance(each, Weight) for each in tree_leaves(given)):
                raise refusal(f"{name} cannot write")
        args, kwargs = tree_map_only(Weight, lambda weight: weight.dequantize(weight.dtype), (args, kwargs))
        return func(*args, **kwargs)
