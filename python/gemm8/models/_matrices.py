"""8-bit matrices apart from their layers: made from float weights, put into a model, and taken out of one."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn import Module

import gemm8
from gemm8._operators import Granularity
from gemm8._rescale import granularity_of, rescale_
from gemm8.models import _activations
from gemm8.models._formats import FINE, Inputs, Recipe
from gemm8.nn import Embedding, Experts, Linear, _schemes
from gemm8.nn._coded import Coded
from gemm8.nn._experts import NAMES
from gemm8.nn._layers import Heads
from gemm8.nn._weight import Weight

_PACKED = r"gate_up|up_gate|input_linear|qkv|query_key_value|c_attn|^w_pack$|^w12$|^in_proj|^kv_proj"


class Matrix(NamedTuple):
    """Goes by the name of the weight that it replaces."""

    codes: torch.Tensor  # [N, K], or [E, N, K]
    scale: torch.Tensor
    recipe: Recipe  # with the one granularity that the scale has
    input_scale: torch.Tensor | None = None
    input_zero_point: torch.Tensor | None = None

    @property
    def granularity(self) -> Granularity:
        return self.recipe.weights[0]

    def by_rows(self) -> torch.Tensor:
        return _schemes.by_rows(self.scale, self.granularity, self.codes.shape[-2])

    def by(self, scale: torch.Tensor, granularity: Granularity) -> Matrix:
        return self._replace(scale=scale, recipe=self.recipe._replace(weights=(granularity,)))

    def with_codes(self, codes: torch.Tensor) -> Matrix:
        """Takes a checkpoint's codes, and rewrites them if their scales are finer than the kernels'."""
        if self.granularity != FINE:
            return self._replace(codes=codes)
        scale = rescale_(codes, self.scale)
        return self._replace(codes=codes).by(scale, granularity_of(codes, scale))

    def weight(self, dtype: torch.dtype) -> Weight:
        return Weight.of(self.codes, self.scale, self.granularity, dtype)


def is_experts(module: Module) -> bool:
    """Recognizes the stacked float experts of transformers' experts interface, and Llama 4's."""
    if not (hasattr(module, "is_concatenated") or type(module).__name__ == "Llama4TextExperts"):
        return False
    known = {f"{name}{bias}" for name in NAMES for bias in ("", "_bias")}
    plain = (
        known.issuperset(module.state_dict())
        and not list(module.buffers())
        and not getattr(module, "has_post_expert_norm", False)
    )
    return plain and not getattr(module, "_is_expert_parallel", False)


def leaves(module: Module) -> tuple[str, ...]:
    """The attributes that hold a float layer's matrices, if gemm8 has a layer to stand in for it."""
    if is_experts(module):
        return ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
    plain = _schemes.is_plain_linear(module) or _schemes.is_plain_embedding(module)
    return ("weight",) if plain and isinstance(module.weight, torch.nn.Parameter) else ()


def holds_transposed(module: Module) -> bool:
    """Whether this module's codes are [E, K, N] in its state, and so in transformers' eyes."""
    if isinstance(module, Experts):
        return module.transposed
    return getattr(module, "is_transposed", False) or type(module).__name__ == "Llama4TextExperts"


def owner(model: Module, name: str) -> tuple[Module, str]:
    layer, _, leaf = name.rpartition(".")
    return model.get_submodule(layer), leaf


def check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.dtype not in _schemes.FLOATS:
        raise TypeError(f"{name} is {weight.dtype}: expected float32, float16 or bfloat16")
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device: quantize after loading, and before offloading")
    if weight.numel() and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity")


def quantize(model: Module, name: str, weight: torch.Tensor, scheme: _schemes.Scheme) -> Matrix:
    """Quantizes `weight`, which is laid out as the parameter called `name`."""
    module, leaf = owner(model, name)
    weight = weight.detach()
    weight = (weight.mT if holds_transposed(module) or _schemes.is_conv1d(module) else weight).contiguous()
    granularity = scheme.granularity
    if weight.ndim == 2 or granularity == "row":
        codes, scale = gemm8.quantize(weight, *scheme)
    else:  # no block spans two experts, nor a gate and its up projection, which checkpoints store apart
        halves = leaf == "gate_up_proj" and getattr(module, "is_concatenated", True)
        parts = weight.view(len(weight) * (1 + halves), -1, weight.shape[2])
        codes, scale = gemm8.quantize(parts, *scheme)
        codes, scale = codes.view(weight.shape), _schemes.by_rows(scale, "block", parts.shape[1])
        scale, granularity = _schemes.from_rows(scale.reshape(*weight.shape[:2], -1), "block")
    inputs: Granularity = "row" if granularity == "row" else "group"
    return Matrix(codes, scale, Recipe(scheme.codes, (granularity,), inputs))


def experts(module: Any, *operands: torch.Tensor, dtype: torch.dtype, activation: Any = None) -> Experts:
    """The 8-bit layer in place of `module`, from w13, w2 and their scales in the constructor's order."""
    gated, activation = getattr(module, "has_gate", True), activation or _activations.of(module, operands[2].shape[2])
    biases = [getattr(module, f"{name}_bias", None) for name in ("gate_up_proj" if gated else "up_proj", "down_proj")]
    return Experts(*operands, *biases, activation=activation, transposed=holds_transposed(module), dtype=dtype)


def _layer(module: Any, matrices: dict[str, Matrix], dtype: torch.dtype) -> Module:
    if "weight" not in matrices:
        first, second = matrices.get("gate_up_proj") or matrices["up_proj"], matrices["down_proj"]
        return experts(module, first.codes, first.scale, second.codes, second.scale, dtype=dtype)
    matrix = matrices["weight"]
    recipe = matrix.recipe
    layer: Linear | Embedding
    if isinstance(module, torch.nn.Embedding):
        layer = Embedding(matrix.codes, matrix.scale, dtype=dtype, granularity_w=matrix.granularity)
    else:
        layer = Linear(
            matrix.codes,
            matrix.scale,
            module.bias,
            input_scale=matrix.input_scale,
            granularity_a=None if recipe.inputs == "static" else recipe.inputs,
            granularity_w=matrix.granularity,
            amax_limit=recipe.amax_limit,
            symmetric=recipe.symmetric,
            input_zero_point=matrix.input_zero_point,
            dtype=dtype,
        )
    return layer


def _note_place(layer: Linear, name: str, parent: Any) -> None:
    """Tells gemm8.parallel what a cut through the layer's rows must respect."""
    others = [each for each in parent.children() if each is not layer and isinstance(each, torch.nn.Linear)]
    halved = len(others) == 1 and (2 * others[0].in_features, others[0].out_features) == layer.weight.shape
    if re.search(_PACKED, name.lower()) or (halved and layer.out_features > layer.in_features):
        layer._packed = name
    size = getattr(parent, "head_dim", None)
    widths = [getattr(getattr(parent, f"{part}_proj", None), "out_features", None) for part in "qk"]
    if name in ("q_proj", "k_proj", "v_proj") and isinstance(size, int) and widths[0] and widths[1]:
        layer._heads = Heads(size, widths[0] // size, widths[1] // size)


def _hand_over(old: Module, new: Module) -> None:
    """Moves what others have attached to a layer: PyTorch's hooks, and accelerate's."""
    vars(new).update(
        {key: hooks for key, hooks in vars(old).items() if re.match("_forward_|_(load_)?state_dict_", key)}
    )
    new.train(old.training)
    vars(new).update(_is_hf_initialized=True, _was_conv1d=_schemes.is_conv1d(old))
    if (hook := getattr(old, "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        if getattr(hook, "offload", False):
            hook.offload_buffers = False  # the hook has no place for the scales
            for name, buffer in new.named_buffers():
                if buffer.is_meta:
                    setattr(new, name, hook.weights_map[name])
        add_hook_to_module(new, hook)


def install(model: Module, matrices: dict[str, Matrix], dtype: torch.dtype) -> None:
    """Replaces the layers that own these weights. Names that share a Matrix share its tensors."""
    layers: dict[str, dict[str, Matrix]] = defaultdict(dict)
    for name, matrix in matrices.items():
        layer, _, leaf = name.rpartition(".")
        layers[layer][leaf] = matrix
    modules = {layer: model.get_submodule(layer) for layer in layers}
    made: dict[Module, Module] = {}
    tied: dict[int, Any] = {}
    for layer, module in modules.items():
        parent, child = owner(model, layer)
        if module not in made:
            new = made[module] = _layer(module, layers[layer], dtype)
            if isinstance(new, Linear | Embedding):
                first = tied.setdefault(id(layers[layer]["weight"].codes), new)
                new.weight = first.weight  # the same object, so that a move keeps the tie
            _hand_over(module, new)
        setattr(parent, child, new := made[module])
        if isinstance(new, Linear):
            _note_place(new, child, parent)


def held_by(model: Module) -> dict[str, Matrix]:
    found = {}
    for layer, module in model.named_modules(remove_duplicate=False):
        for leaf, weight in module._weights().items() if isinstance(module, Coded) else ():
            matrix = Matrix(weight.codes, weight.scale, Recipe(weight.codes.dtype, (weight.granularity,), None))
            if isinstance(module, Experts):
                matrix = matrix._replace(
                    recipe=matrix.recipe._replace(inputs="row" if weight.granularity == "row" else "group")
                )
            elif isinstance(module, Linear):
                inputs: Inputs = module.granularity_a if module.input_scale is None else "static"
                recipe = matrix.recipe._replace(inputs=inputs, symmetric=module.symmetric)
                matrix = Matrix(matrix.codes, matrix.scale, recipe, module.input_scale, module.input_zero_point)
            found[f"{layer}.{leaf}"] = matrix
    return found
