"""Runs Llama-like decoder layers on gemm8's fused operators.

A fused layer keeps no copy and no decision. At each call it bypasses only the modules that are still as transformers
made them, and calls the others as usual.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gemm8
from gemm8.models import _choose
from gemm8.nn import Experts, Linear, _attached, _schemes
from gemm8.nn._layers import Projected
from gemm8.nn._product import result_type
from gemm8.nn._weight import Weight

# Their layers compute the same. Look-alikes do not: Gemma adds 1 to its norm's weight, and Granite scales the residual.
ARCHITECTURES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")

# Where a gated MLP is one call of gemm8.mlp. Elsewhere its activation runs between two products.
_MLP_DEVICES = ("cuda",)


def decoder_layers(model: torch.nn.Module) -> dict[str, Any]:
    classes = [f"{architecture}DecoderLayer" for architecture in ARCHITECTURES]
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in classes and type(module).__module__.startswith("transformers.")
    }


def _treatment(layer: Any) -> tuple[Any, ...] | None:
    """How a linear layer multiplies, or None if it has input scales or zero points of its own, or is no such layer."""
    if type(layer) is not Linear or layer._buffers["input_scale"] is not None or not layer.symmetric:
        return None
    weight = layer._parameters.get("weight")
    options = layer.fast_accum, layer.batch_invariant, layer.constant_weight
    return (weight.codes.dtype, layer.granularity_a, layer.amax_limit, *options) if type(weight) is Weight else None


def _operands(layer: Linear) -> list[Any]:
    weight = layer._parameters["weight"]
    return [weight.codes, weight.scale, layer._buffers["bias"]]


class _Joined(torch.nn.Module):
    """The layers of `parent` that read one input, as one product.

    They stay in the model, and hold slices of its operands. This module has no state of its own. It follows them among
    the decoder layer's children, to join them again after a move.
    """

    parent: Any
    names: tuple[str, ...]
    whole: Any  # the codes, the scales and the bias; or None
    slices: list[Any]  # each layer's part of them

    def __init__(self, parent: torch.nn.Module, *names: str) -> None:
        super().__init__()
        vars(self).update(parent=parent, names=names, whole=None)
        self.join()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.join()
        return self

    def _load_from_state_dict(self, *_: Any) -> None:
        self.join()

    def layers(self, parent: Any) -> list[Any] | None:
        """The layers, if they hold nothing but the slices, and multiply alike."""
        if self.whole is None or parent is not self.parent:
            return None
        layers = [parent._modules.get(name) for name in self.names]
        treatment = _treatment(layers[0])
        for layer, slices in zip(layers, self.slices, strict=True):
            if treatment is None or _treatment(layer) != treatment:
                return None
            for held, piece, whole in zip(_operands(layer), slices, self.whole, strict=True):
                # An assignment to `.data` leaves the same tensor with other memory.
                if held is not piece or not (held is None or torch.compiler.is_compiling() or _within(held, whole)):
                    self.whole = None
                    return None
        return layers

    def operands(self, layers: list[Any]) -> list[Any]:
        """A compiled graph cannot tell where a slice lies, so it joins scales and biases anew if they may change."""
        if not torch.compiler.is_compiling() or layers[0].constant_weight:
            return list(self.whole)
        _, *columns = zip(*map(_operands, layers), strict=True)
        return [self.whole[0], *(None if parts[0] is None else torch.cat(parts) for parts in columns)]

    def bare_layers(self, parent: Any) -> list[Any] | None:
        layers = self.layers(parent)
        return layers if layers and all(map(_attached.is_bare, layers)) else None

    def join(self) -> None:
        if self.layers(self.parent):  # then nothing moves, since graphs have the address
            return
        self.whole = None
        layers = [self.parent._modules.get(name) for name in self.names]
        if None in map(_treatment, layers) or len({id(layer.weight) for layer in layers}) < len(layers):
            return
        kinds = {
            (*each.weight.codes.shape[1:], each.weight.device, each.granularity_w, each.bias is None) for each in layers
        }
        first, self.sizes = layers[0], [layer.out_features for layer in layers]
        cut = first.granularity_w == "block" and any(size % _schemes.CELL for size in self.sizes[:-1])
        alike = len(kinds) == len(set(map(_treatment, layers))) == 1
        if not alike or cut or first.weight.is_meta or "tensor" in (first.granularity_a, first.granularity_w):
            return
        columns = list(zip(*map(_operands, layers), strict=True))
        self.whole = [None if parts[0] is None else torch.cat(parts) for parts in columns]
        pieces = [
            parts if whole is None else [piece.detach() for piece in whole.split(list(map(len, parts)))]
            for whole, parts in zip(self.whole, columns, strict=True)
        ]
        self.slices = list(zip(*pieces, strict=True))
        for position, (layer, (codes, scale, bias)) in enumerate(zip(layers, self.slices, strict=True)):
            layer.weight.data, layer.bias, layer._position = layer.weight.but(codes=codes, scale=scale), bias, position


def _within(piece: torch.Tensor, whole: torch.Tensor) -> bool:
    return 0 <= piece.data_ptr() - whole.data_ptr() < whole.nbytes


def _is_stock(layer: Any, module: Any, kind: str) -> bool:
    """Whether `module` is the architecture's own of that kind, with nothing attached."""
    own = type(module).__module__ == type(layer).__module__ and type(module).__name__.endswith(kind)
    return own and _attached.is_bare(module)


def _norm(layer: Any, module: Any, x: torch.Tensor) -> gemm8.RmsNorm | None:
    if _is_stock(layer, module, "RMSNorm") and module.weight.dtype == x.dtype:
        return gemm8.RmsNorm(module.weight.detach(), module.variance_epsilon)
    return None


def _normalized(module: Any, norm: gemm8.RmsNorm | None, x: torch.Tensor) -> Any:
    return module(x) if norm is None else torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def _product(joined: _Joined, layers: list[Linear], x: torch.Tensor, **fusing: Any) -> Any:
    layer = layers[0]
    options = {"amax_limit": layer.amax_limit, "granularity_a": layer.granularity_a, **layer._options(), **fusing}
    return gemm8.linear(x, *joined.operands(layers), granularity_w=layer.granularity_w, **options)


def _attention(layer: Any, x: torch.Tensor, options: dict[str, Any]) -> Any:
    attention, norm = layer.self_attn, _norm(layer, layer.input_layernorm, x)
    if norm and _is_stock(layer, attention, "Attention") and (layers := layer.qkv.bare_layers(attention)):
        qkv = _product(layer.qkv, layers, x, norm=norm)
        return attention(hidden_states=Projected(x.shape, qkv.split(layer.qkv.sizes, -1)), **options)[0]
    return attention(hidden_states=_normalized(layer.input_layernorm, norm, x), **options)[0]


def _dense(layer: Any, x: torch.Tensor, residual: torch.Tensor, norm: Any) -> Any:
    mlp = layer.mlp
    if not (_is_stock(layer, mlp, "MLP") and (layers := layer.gate_up.bare_layers(mlp))):
        return None
    down, activation = mlp.down_proj, mlp.act_fn
    alike = type(activation).__name__ in ("SiLU", "SiLUActivation") and _treatment(down) == _treatment(layers[0])
    # gemm8.mlp quantizes the hidden values in the way that the weight's scales suggest.
    usual = alike and down.granularity_a == ("row" if down.granularity_w in ("tensor", "row") else "group")
    # batch_invariant would keep gemm8.mlp off the dense kernels.
    faster = usual and x.device.type in _MLP_DEVICES and not down.batch_invariant
    if faster and not down.amax_limit and _attached.is_bare(down) and _attached.is_bare(activation):
        (w13, scale13, bias13), (w2, scale2, bias2) = layer.gate_up.operands(layers), _operands(down)
        options = {"bias13": bias13, "bias2": bias2, **down._options()}
        return gemm8.mlp(x, w13, scale13, w2, scale2, norm=norm, residual=residual, **options)
    gate_up, h = _product(layer.gate_up, layers, x, norm=norm, residual=residual)
    gate, up = gate_up.split(layer.gate_up.sizes, -1)
    return down(activation(gate) * up), h


def _sparse(layer: Any, x: torch.Tensor, residual: torch.Tensor, norm: Any) -> Any:
    """Qwen2-MoE's block is left out, since it weighs its shared expert by a gate of its own."""
    mlp = layer.mlp
    if not _is_stock(layer, mlp, "SparseMoeBlock") or hasattr(mlp, "shared_expert") or vars(mlp).get("jitter_noise"):
        return None
    gate, experts = mlp.gate, mlp.experts
    native = type(experts) is Experts and not callable(experts.activation) and _attached.is_bare(experts)
    if not (native and _is_stock(layer, gate, "TopKRouter")) or type(gate.weight) is Weight:
        return None
    router = gemm8.Router(gate.top_k, weight=gate.weight.detach(), renormalize=getattr(gate, "norm_topk_prob", True))
    y, h = experts._moe(x.flatten(0, -2), router=router, norm=norm, residual=residual.flatten(0, -2))
    return y.view(x.shape), h.view(x.shape)


def _forward(layer: Any, hidden_states: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    x = hidden_states
    watched = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.parameters()))
    # Autograd and autocast are the single layers' business.
    if watched or result_type(x) != x.dtype or arguments or _attached.has_own_code(layer):
        return type(layer).forward(layer, x, *arguments, **options)
    attended, norm = _attention(layer, x, options), _norm(layer, layer.post_attention_layernorm, x)
    config = getattr(layer.self_attn, "config", None)
    logged = options.get("output_router_logits") or getattr(config, "output_router_logits", False)
    second = _dense if layer.gate_up is not None else None if logged else _sparse
    if norm and second and (fused := second(layer, attended, x, norm)):
        y, h = fused
        return h + y
    h = x + attended
    return h + layer.mlp(_normalized(layer.post_attention_layernorm, norm, h))


def has_users_forward(module: torch.nn.Module) -> bool:
    forward = _attached.replaced_forward(module)
    return forward is not None and getattr(forward, "func", None) is not _forward


def _fuse(layer: Any) -> bool:
    attention: Any = getattr(layer, "self_attn", None)
    coded = all(isinstance(getattr(attention, f"{part}_proj", None), Linear) for part in "qkv")
    if has_users_forward(layer) or not coded or attention.q_proj.weight.is_meta:
        return False
    layer.qkv = _Joined(attention, "q_proj", "k_proj", "v_proj")
    layer.gate_up = _Joined(layer.mlp, "gate_proj", "up_proj") if type(layer.mlp).__name__.endswith("MLP") else None
    vars(layer)["_old_forward" if hasattr(layer, "_hf_hook") else "forward"] = partial(_forward, layer)  # inside a hook
    return True


def fuse_(model: torch.nn.Module) -> list[str]:
    """Speeds up the 8-bit decoder layers of a Llama, Mistral, Mixtral, Qwen2 or Qwen3, and returns their names.

    The residual add, the norms, the activation and the router move into the products, and q/k/v and gate/up become one
    product each. A module with a hook or a replacement runs as before. `state_dict` and `save` give what they gave.
    """
    layers = decoder_layers(model)
    fused = [name for name, layer in layers.items() if _fuse(layer)]
    if not fused:
        raise ValueError(
            f"fuse_: this {type(model).__name__} has no layer to fuse: expected a decoder layer of "
            f"{', '.join(ARCHITECTURES)} with its own forward, whose attention is gemm8.nn.Linear and not offloaded"
        )
    modules = (each for name, layer in layers.items() for each in layer.named_modules(prefix=name))
    left = [name for name, each in modules if (name not in fused if name in layers else not _attached.is_bare(each))]
    if left:
        message = "left unfused, since they are float, offloaded, hooked or replaced"
        warnings.warn(f"{message}: {_choose.summary(left)}", stacklevel=2)
    return fused
