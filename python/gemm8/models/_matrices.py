"""8-bit matrices apart from their layers: made from float weights, put into a model, and taken out of one."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

import gemm8
from gemm8._operators import Granularity
from gemm8._rescale import FINE_CELL, granularity_of, rescale_
from gemm8.models import _activations
from gemm8.models._formats import FINE, Inputs, Recipe
from gemm8.nn import Embedding, Experts, Linear, _schemes
from gemm8.nn._coded import Coded
from gemm8.nn._experts import NAMES
from gemm8.nn._layers import Heads
from gemm8.nn._weight import Weight

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_PACKED = r"gate_up|up_gate|input_linear|qkv|query_key_value|c_attn|^w_pack$|^w12$|^in_proj|^kv_proj"


class Matrix(NamedTuple):
    """Goes by the name of the weight that it replaces."""

    codes: torch.Tensor  # [N, K], or [E, N, K]; of MXFP4, a checkpoint's bytes until they are packed
    scale: torch.Tensor
    recipe: Recipe  # with the one granularity that the scale has
    input_scale: torch.Tensor | None = None
    input_zero_point: torch.Tensor | None = None

    @property
    def granularity(self) -> Granularity:
        return self.recipe.weights[0]

    def static_scale(self) -> float:
        """The one scale of its inputs, or 0 if calibration has left none that can be used."""
        scale = float(self.input_scale) if self.input_scale is not None and self.input_scale.numel() == 1 else 0
        return scale if 0 < scale < torch.inf else 0

    def by_rows(self) -> torch.Tensor:
        return _schemes.by_rows(self.scale, self.granularity, self.codes.shape[-2])

    def by(self, scale: torch.Tensor, granularity: Granularity) -> Matrix:
        return self._replace(scale=scale, recipe=self.recipe._replace(weights=(granularity,)))

    def to(self, device: torch.device) -> Matrix:
        """Moves all but the codes."""
        return Matrix(self.codes, *tree_map_only(torch.Tensor, lambda each: each.to(device), self[1:]))

    def with_codes(self, codes: torch.Tensor) -> Matrix:
        """Takes a checkpoint's codes, and rewrites them if their scales are finer than the kernels'."""
        if self.granularity != FINE:
            return self._replace(codes=codes)
        if self.recipe.codes == _schemes.MXFP4:
            packed, scale = gemm8.pack_mxfp4(codes.view(torch.uint8).contiguous(), self.scale)
            return self._replace(codes=packed).by(scale, "row")
        scale = rescale_(codes, self.scale)
        return self._replace(codes=codes).by(scale, granularity_of(codes, scale))

    def values(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What a checkpoint's codes stand for."""
        if self.recipe.codes != _schemes.MXFP4:
            matrix = self.with_codes(codes)
            return Weight.of(matrix.codes, matrix.scale, matrix.granularity, dtype).dequantize(dtype)
        table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)
        pairs = torch.cartesian_prod(table, table).flip(1)  # of each byte, whose low half comes first
        cells, scales = codes.view(torch.uint8).reshape(-1, FINE_CELL // 2), self.scale.reshape(-1, 1)
        values = codes.new_empty((len(cells), FINE_CELL), dtype=dtype)
        for part, held, scale in zip(*(each.split(1 << 17) for each in (values, cells, scales)), strict=True):
            part.copy_(pairs[held.int()].flatten(1) * scale.view(torch.float8_e8m0fnu).float())
        return values.view(*codes.shape[:-1], -1)


def representative(parts: dict[str, Matrix], whole: str) -> Matrix:
    """Of the parts of one tensor, which share an input, the one whose static scale suits all."""
    first = next(iter(parts.values()))
    if differs := next((name for name, matrix in parts.items() if matrix.recipe != first.recipe), None):
        raise ValueError(f"{differs} is not quantized like the other parts of {whole}: expected one scheme")
    return max(parts.values(), key=Matrix.static_scale)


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


def as_held(module: Module, tensor: torch.Tensor) -> torch.Tensor:
    """Turns [E, N, K] into what the module's state has, and that back again."""
    return tensor.mT if holds_transposed(module) else tensor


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
    codes, scale, recipe, input_scale, input_zero_point = matrices["weight"]
    if isinstance(module, torch.nn.Embedding):
        return Embedding(codes, scale, dtype=dtype, granularity_w=recipe.weights[0])
    return Linear(
        codes,
        scale,
        module.bias,
        input_scale=input_scale,
        granularity_a=None if recipe.inputs == "static" else recipe.inputs,
        granularity_w=recipe.weights[0],
        amax_limit=recipe.amax_limit,
        symmetric=recipe.symmetric,
        input_zero_point=input_zero_point,
        dtype=dtype,
    )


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
    """Moves what others have attached to a layer: attributes, PyTorch's hooks, and accelerate's."""
    vars(new).update(
        {key: hooks for key, hooks in vars(old).items() if re.match("_forward_|_(load_)?state_dict_", key)}
    )
    for loading in new._load_state_dict_pre_hooks.values():
        if getattr(loading, "with_module", False):
            vars(loading)["module"] = weakref.ref(new)
    if not isinstance(new, Experts):  # the attributes of experts would pass them off as float ones
        vars(new).update({key: each for key, each in vars(old).items() if key[0] != "_" and not hasattr(new, key)})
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
            recipe, static = Recipe(weight.codes.dtype, (weight.granularity,), None), []
            if isinstance(module, Experts):
                recipe = recipe._replace(inputs="row" if weight.granularity == "row" else "group")
            elif isinstance(module, Linear):
                inputs: Inputs = module.granularity_a if module.input_scale is None else "static"
                recipe = recipe._replace(inputs=inputs, symmetric=module.symmetric)
                static = [module.input_scale, module.input_zero_point]
            found[f"{layer}.{leaf}"] = Matrix(weight.codes, weight.scale, recipe, *static)
    return found
