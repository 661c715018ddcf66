"""Fuses the norms, activations and shared inputs of Llama-like decoder layers into their products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import gemm8
from gemm8.nn import Linear, _schemes

# Their layers compute the same. Look-alikes do not: Gemma adds 1 to its norm's weight, and Granite scales the residual.
_ARCHITECTURES = ("Llama", "Mistral", "Qwen2", "Qwen3")


class _Projected(NamedTuple):
    """Stands for attention's input, of which attention itself reads only the shape."""

    shape: torch.Size
    outputs: Sequence[torch.Tensor]


class _Projection(Linear):
    """The layer of q, k or v, whose result may be there already."""

    position: int

    def forward(self, x: torch.Tensor | _Projected) -> torch.Tensor:
        return x.outputs[self.position] if isinstance(x, _Projected) else super().forward(x)


def _treat_inputs_alike(layers: Sequence[Linear]) -> bool:
    def treatment(layer: Linear) -> tuple[object, ...]:
        static = None if layer.input_scale is None else layer.input_scale.item()
        return layer.weight.dtype, layer.granularity_a, layer.amax_limit, static

    return len(set(map(treatment, layers))) == 1


class _Siblings:
    """Layers that read one input, run as one product where their scales allow it.

    The layers stay in the model under their names, holding slices of the joined weight, so there is one copy of it.
    """

    def __init__(self, *layers: Linear) -> None:
        self.layers = layers
        self.sizes = [layer.out_features for layer in layers]
        self.whole: Linear | None = None
        self.join()

    def _join(self, name: str) -> torch.Tensor:
        """The buffers called `name` end to end. If they still lie so, nothing moves: graphs have the address."""
        held = None if self.whole is None else self.whole.get_buffer(name)
        parts = [layer.get_buffer(name) for layer in self.layers]
        sizes = [len(part) for part in parts]
        if held is not None and all(
            (part.device, part.dtype, part.data_ptr()) == (held.device, held.dtype, piece.data_ptr())
            for part, piece in zip(parts, held.split(sizes), strict=True)
        ):
            return held
        joined = torch.cat(parts)
        for layer, piece in zip(self.layers, joined.split(sizes), strict=True):
            setattr(layer, name, piece.detach())
        return joined

    def join(self) -> None:
        first, old = self.layers[0], self.whole
        granularity = first.granularity_w
        if len({(layer.granularity_w, layer.bias is None) for layer in self.layers}) > 1:
            return
        if granularity == "block" and any(size % _schemes.CELL for size in self.sizes[:-1]):
            return
        weight = self._join("weight")
        bias = None if first.bias is None else self._join("bias")
        if granularity == "tensor":  # a scale for each row keeps each layer's own, so nothing is quantized again
            granularity = "row"
            scale = torch.cat([layer.weight_scale.expand(layer.out_features, 1) for layer in self.layers])
            if old is not None and weight is old.weight:
                scale = old.weight_scale.copy_(scale)
        else:
            scale = self._join("weight_scale")
        self.whole = first._with(weight, scale, bias, granularity)

    def __call__(self, quantized: tuple[torch.Tensor, torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
        if self.whole is None:
            return [layer._multiply(*quantized, dtype) for layer in self.layers]
        return torch.split(self.whole._multiply(*quantized, dtype, options=self.layers[0]), self.sizes, -1)


def _quantizing_for(layer: Linear) -> dict[str, Any]:
    return {
        "dtype": layer.weight.dtype,
        "granularity": layer.granularity_a,
        "scale": layer.input_scale,
        "amax_limit": layer.amax_limit,
    }


def _normalize(norm: Any, x: torch.Tensor, reader: Linear, residual: torch.Tensor | None = None) -> Any:
    weight = norm.weight.detach().to(x.dtype)
    return gemm8.rms_norm_quantize(x, weight, eps=norm.variance_epsilon, residual=residual, **_quantizing_for(reader))


class _Fused(torch.nn.Module):
    """Goes in front of a decoder layer's own class."""

    self_attn: Any
    mlp: Any
    qkv: _Siblings
    gate_up: _Siblings

    def forward(self, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        x, mlp = hidden_states.detach(), self.mlp
        down = mlp.down_proj
        gate_proj, up_proj = self.gate_up.layers
        if mlp.gate_proj is not gate_proj or mlp.up_proj is not up_proj or not isinstance(down, Linear):
            raise RuntimeError("a projection of this layer was replaced after fuse_, which must be the last step")
        qkv = self.qkv(_normalize(self.input_layernorm, x, self.self_attn.q_proj), x.dtype)
        h: torch.Tensor = self.self_attn(hidden_states=_Projected(x.shape, qkv), **kwargs)[0]
        # The sum overwrites attention's result, which is ours. The caller may still hold x.
        gate, up = self.gate_up(_normalize(self.post_attention_layernorm, x, gate_proj, h), x.dtype)
        codes, scale = gemm8.silu_mul_quantize(gate, up, **_quantizing_for(down))
        return h + down._multiply(codes, scale, x.dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.qkv.join()
        self.gate_up.join()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), self.__dict__


@functools.cache
def _fused_class(decoder: type) -> type:
    return type(decoder.__name__, (_Fused, decoder), {})  # transformers finds layers by class and by its name


def _blank(decoder: type) -> object:
    return object.__new__(_fused_class(decoder))


def _after_loading(layer: _Fused, _: object) -> None:
    for siblings in (layer.qkv, layer.gate_up):
        if not _treat_inputs_alike(siblings.layers):
            raise ValueError("load_state_dict: layers that share an input got different input scales: load, then fuse_")
        siblings.join()


def _fuse(layer: Any) -> bool:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    gate_up = [mlp.gate_proj, mlp.up_proj]
    if (
        mlp.config.hidden_act not in ("silu", "swish")
        or any(type(each) is not Linear for each in (*qkv, *gate_up, mlp.down_proj, attention.o_proj))
        # A dynamic scale over the whole tensor is known only after the producer has finished.
        or any(each.granularity_a == "tensor" and each.input_scale is None for each in (*qkv, *gate_up, mlp.down_proj))
        or not (_treat_inputs_alike(qkv) and _treat_inputs_alike(gate_up))
    ):
        return False
    layer.qkv, layer.gate_up = _Siblings(*qkv), _Siblings(*gate_up)
    for position, projection in enumerate(qkv):
        projection.__class__, projection.position = _Projection, position
    layer.__class__ = _fused_class(layer.__class__)
    layer.register_load_state_dict_post_hook(_after_loading)
    return True


def fuse_(model: torch.nn.Module) -> list[str]:
    """Speeds up the 8-bit decoder layers of a Llama, Mistral, Qwen2 or Qwen3, and returns their names.

    Each norm and the SiLU are computed inside the quantizer that follows, and q/k/v and gate/up become one product
    each. `state_dict` and `save` give what they gave before.
    """
    classes = [f"{architecture}DecoderLayer" for architecture in _ARCHITECTURES]
    fused = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _Fused)
        or (type(module).__name__ in classes and type(module).__module__.startswith("transformers.") and _fuse(module))
    ]
    if not fused:
        raise ValueError(
            f"fuse_: this {type(model).__name__} has no layer to fuse: expected a decoder layer of "
            f"{', '.join(_ARCHITECTURES)} with SiLU, all of whose projections are gemm8.nn.Linear"
        )
    return fused
