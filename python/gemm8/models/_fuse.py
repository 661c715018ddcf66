"""Fuses the norms, activations and shared inputs of Llama-like decoder layers into their products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import gemm8
from gemm8.nn import Linear, _schemes
from gemm8.nn._experts import gated
from gemm8.nn._layers import Projected
from gemm8.nn._product import result_type

# Their layers compute the same. Look-alikes do not: Gemma adds 1 to its norm's weight, and Granite scales the residual.
ARCHITECTURES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")

# Where a gated MLP is one call of gemm8.mlp. Elsewhere it is two products with a quantizer between them.
_MLP_DEVICES = ("cuda",)


def decoder_layers(model: torch.nn.Module) -> dict[str, Any]:
    classes = [f"{architecture}DecoderLayer" for architecture in ARCHITECTURES]
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in classes and type(module).__module__.startswith("transformers.")
    }


def _treat_inputs_alike(layers: Sequence[Linear]) -> bool:
    def treatment(layer: Linear) -> tuple[object, ...]:
        static = [None if each is None else each.item() for each in (layer.input_scale, layer.input_zero_point)]
        return layer.weight.dtype, layer.granularity_a, layer.amax_limit, layer.symmetric, *static

    return len(set(map(treatment, layers))) == 1


class _Siblings(torch.nn.Module):
    """Layers that read one input, run as one product where their scales allow it.

    The layers stay in the model under their names, holding slices of the joined weight, so there is one copy of it.
    This module holds no state. It follows them among the decoder layer's children, to join them again after a move.
    """

    whole: Linear | None

    def __init__(self, *layers: Linear) -> None:
        super().__init__()
        self.layers = layers
        self.sizes = [layer.out_features for layer in layers]
        self.whole = None
        self.join()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.join()  # a copy of a parameter is no longer a slice

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.join()
        return self

    def _join(self, name: str) -> torch.Tensor:
        """The tensors called `name` end to end. If they still lie so, nothing moves: graphs have the address."""
        held: torch.Tensor | None = None if self.whole is None else getattr(self.whole, name)
        parts = [getattr(layer, name) for layer in self.layers]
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

    @torch.inference_mode(False)
    def join(self) -> None:
        first = self.layers[0]
        old: Any = self.whole
        granularity = first.granularity_w
        if len({(layer.granularity_w, layer.bias is None) for layer in self.layers}) > 1:
            return
        if granularity == "block" and any(size % _schemes.CELL for size in self.sizes[:-1]):
            return
        weight = self._join("weight")
        stayed = old is not None and weight is old.weight
        bias = None if first.bias is None else self._join("bias")
        if granularity == "tensor":  # a scale for each row keeps each layer's own, so nothing is quantized again
            granularity = "row"
            scale = torch.cat([layer.weight_scale.expand(layer.out_features, 1) for layer in self.layers])
            if stayed:
                scale = old.weight_scale.copy_(scale)
        else:
            scale = self._join("weight_scale")
        whole = vars(self)["whole"] = first._with(weight, scale, bias, granularity)  # no child, so not in state_dict
        if stayed and old.weight_sums is not None:
            whole.weight_sums = old.weight_sums.copy_(whole.weight_sums)

    def multiply(self, quantized: Sequence[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
        codes, scale, *zero_point = quantized
        if self.whole is None:
            return [layer._multiply(codes, scale, dtype, None, *zero_point) for layer in self.layers]
        return torch.split(self.whole._multiply(codes, scale, dtype, self.layers[0], *zero_point), self.sizes, -1)


def _quantizing_for(layer: Linear) -> dict[str, Any]:
    return {
        "dtype": layer.weight.dtype,
        "granularity": layer.granularity_a,
        "scale": layer.input_scale,
        "amax_limit": layer.amax_limit,
        "symmetric": layer.symmetric,
        "zero_point": layer.input_zero_point,
    }


def _normalize(norm: Any, x: torch.Tensor, reader: Linear, residual: torch.Tensor | None = None) -> Any:
    weight = norm.weight.detach().to(x.dtype)
    return gemm8.rms_norm_quantize(x, weight, eps=norm.variance_epsilon, residual=residual, **_quantizing_for(reader))


def _mlp(layer: Any, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
    """The MLP of x + h. That sum overwrites h, which is attention's result and ours: the caller may still hold x."""
    down, whole = layer.mlp.down_proj, layer.gate_up.whole
    quantized = _normalize(layer.post_attention_layernorm, x, layer.gate_up.layers[0], h)
    # gemm8.mlp quantizes the hidden values dynamically, in the way that the weight's scales suggest. It would bypass
    # a subclass's own product.
    usual = (
        down.granularity_a == ("group" if down.granularity_w in ("group", "block") else "row") and not down.amax_limit
    )
    alike = whole is not None and (whole.weight.dtype, whole.granularity_a) == (down.weight.dtype, down.granularity_a)
    faster = x.device.type in _MLP_DEVICES and not down.batch_invariant  # which keeps it off the dense kernels
    if faster and type(down) is Linear and alike and usual and down.symmetric and whole.symmetric:
        first, second = (whole.weight, whole.weight_scale, whole.bias), (down.weight, down.weight_scale, down.bias)
        return gated(*quantized, *first, *second, None, None, "silu", 0, x.dtype, down.fast_accum, down.batch_invariant)
    gate, up = layer.gate_up.multiply(quantized, x.dtype)
    codes, scale, *zero_point = gemm8.silu_mul_quantize(gate, up, **_quantizing_for(down))
    y: torch.Tensor = down._multiply(codes, scale, x.dtype, None, *zero_point)
    return y


def _forward(layer: Any, hidden_states: torch.Tensor, **kwargs: Any) -> Any:
    x, attention, mlp, gate_up = hidden_states, layer.self_attn, layer.mlp, layer.gate_up
    q, k, v = layer.qkv.layers
    replaced = attention.q_proj is not q or attention.k_proj is not k or attention.v_proj is not v
    if gate_up is not None:
        gate, up = gate_up.layers
        replaced = (
            replaced or mlp.gate_proj is not gate or mlp.up_proj is not up or not isinstance(mlp.down_proj, Linear)
        )
    if replaced:
        raise RuntimeError("a projection of this layer was replaced after fuse_, which must be the last step")
    watched = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.parameters()))
    if watched or result_type(x) != x.dtype:  # autograd and autocast are the single layers' business
        return type(layer).forward(layer, hidden_states, **kwargs)
    qkv = layer.qkv.multiply(_normalize(layer.input_layernorm, x, q), x.dtype)
    h: torch.Tensor = attention(hidden_states=Projected(x.shape, qkv), **kwargs)[0]
    if gate_up is not None:
        y = _mlp(layer, x, h)
        return h + y
    h, norm = x + h, layer.post_attention_layernorm  # a router reads floats
    return h + mlp(torch.nn.functional.rms_norm(h, h.shape[-1:], norm.weight.to(h.dtype), norm.variance_epsilon))


def _after_loading(layer: Any, _: object) -> None:
    for siblings in filter(None, (layer.qkv, layer.gate_up)):
        if not _treat_inputs_alike(siblings.layers):
            raise ValueError("load_state_dict: layers that share an input got different input scales: load, then fuse_")
        siblings.join()


def _fuse(layer: Any) -> bool:
    if hasattr(layer, "qkv"):
        return True
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    dense = not hasattr(mlp, "experts")
    gate_up = [mlp.gate_proj, mlp.up_proj] if dense else []
    fed = [*qkv, *gate_up, mlp.down_proj] if dense else qkv
    if (
        (dense and mlp.config.hidden_act not in ("silu", "swish"))
        or any(type(each) is not Linear or each.weight.is_meta for each in (*fed, attention.o_proj))
        # A dynamic scale over the whole tensor is known only after the producer has finished.
        or any(each.granularity_a == "tensor" and each.input_scale is None for each in fed)
        or not all(_treat_inputs_alike(siblings) for siblings in (qkv, gate_up) if siblings)
    ):
        return False
    layer.qkv, layer.gate_up = _Siblings(*qkv), _Siblings(*gate_up) if dense else None
    for position, projection in enumerate(qkv):
        projection._position = position
    vars(layer)["_old_forward" if hasattr(layer, "_hf_hook") else "forward"] = partial(_forward, layer)  # inside a hook
    layer.register_load_state_dict_post_hook(_after_loading)
    return True


def fuse_(model: torch.nn.Module) -> list[str]:
    """Speeds up the 8-bit decoder layers of a Llama, Mistral, Mixtral, Qwen2 or Qwen3, and returns their names.

    Each norm and the SiLU are computed inside the quantizer that follows, and q/k/v and gate/up become one product
    each. `state_dict` and `save` give what they gave before.
    """
    fused = [name for name, layer in decoder_layers(model).items() if _fuse(layer)]
    if not fused:
        raise ValueError(
            f"fuse_: this {type(model).__name__} has no layer to fuse: expected a decoder layer of "
            f"{', '.join(ARCHITECTURES)} with SiLU, all of whose projections are gemm8.nn.Linear"
        )
    return fused
