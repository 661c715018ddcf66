"""One Llama in bf16, on torch._scaled_mm and on gemm8, each as transformers runs it and with its layers fused."""

import copy
import itertools
from typing import Any

import torch
import transformers
from torch.nn import functional

import gemm8.models
import gemm8.nn

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}


def attend(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _mask: None, *, kv: torch.Tensor, **_: Any
) -> tuple[torch.Tensor, None]:
    """Attention whose new tokens end a full cache, so that it needs no mask.

    With transformers' static cache, attention is masked and may copy each key for every head that shares it.
    """
    keys, values = kv[module.layer_idx]
    tokens = q.shape[2]
    keys[:, :, -tokens:], values[:, :, -tokens:] = k, v
    y = functional.scaled_dot_product_attention(q, keys, values, is_causal=tokens > 1, enable_gqa=True)
    return y.transpose(1, 2), None


def random_llama(shape: dict[str, int], layers: int, device: torch.device) -> Any:
    transformers.AttentionInterface.register("full_cache", attend)
    config = transformers.LlamaConfig(**shape, num_hidden_layers=layers, max_position_embeddings=8192)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="full_cache"
        )
    return model.eval().requires_grad_(False)


def twin(model: Any) -> Any:
    """New modules around the same tensors."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())})


class FusedBf16Layer(torch.nn.Module):
    """What gemm8.models.fuse_ does, as far as PyTorch has kernels: joined projections, and the norm in one kernel."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        attention, mlp = layer.self_attn, layer.mlp
        self.gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        self.qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        start = 0
        for name in ("q_proj", "k_proj", "v_proj"):
            stop = start + getattr(attention, name).out_features
            setattr(attention, name, Columns(start, stop))
            start = stop

    def forward(self, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        def normalize(norm: Any, x: torch.Tensor) -> torch.Tensor:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

        layer = self.layer
        x = x + layer.self_attn(functional.linear(normalize(layer.input_layernorm, x), self.qkv), **kwargs)[0]
        gate, up = functional.linear(normalize(layer.post_attention_layernorm, x), self.gate_up).chunk(2, -1)
        return x + layer.mlp.down_proj(functional.silu(gate) * up)


class Columns(torch.nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[..., self.start : self.stop]


class ScaledMmLinear(torch.nn.Module):
    """Only the product is PyTorch's. It keeps gemm8's one-kernel quantizers, where eager PyTorch would take six."""

    def __init__(self, weight: torch.Tensor, fast_accum: bool) -> None:
        super().__init__()
        self.codes, self.scale = gemm8.quantize(weight, "fp8")
        self.fast_accum = fast_accum

    def forward(self, a: torch.Tensor, scale_a: torch.Tensor | None = None) -> torch.Tensor:
        if scale_a is None:
            a, scale_a = gemm8.quantize(a, "fp8")
        y = torch._scaled_mm(
            a.flatten(0, -2),
            self.codes.t(),
            scale_a.flatten(0, -2),
            self.scale.view(1, -1),
            out_dtype=torch.bfloat16,
            use_fast_accum=self.fast_accum,
        )
        return y.unflatten(0, a.shape[:-1])


class FusedScaledMmLayer(FusedBf16Layer):
    """Joined projections on torch._scaled_mm, with the norms and the SiLU inside gemm8's quantizers."""

    def __init__(self, layer: Any, fast_accum: bool) -> None:
        super().__init__(layer)
        self.qkv, self.gate_up = ScaledMmLinear(self.qkv, fast_accum), ScaledMmLinear(self.gate_up, fast_accum)
        self.down = ScaledMmLinear(layer.mlp.down_proj.weight, fast_accum)
        layer.self_attn.o_proj = ScaledMmLinear(layer.self_attn.o_proj.weight, fast_accum)

    def forward(self, x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        def normalize(norm: Any, residual: torch.Tensor | None = None) -> Any:
            return gemm8.rms_norm_quantize(x, norm.weight, "fp8", eps=norm.variance_epsilon, residual=residual)

        layer = self.layer
        h = layer.self_attn(self.qkv(*normalize(layer.input_layernorm)), **kwargs)[0]
        gate, up = self.gate_up(*normalize(layer.post_attention_layernorm, h)).chunk(2, -1)  # h is now x + h
        return h + self.down(*gemm8.silu_mul_quantize(gate, up, "fp8"))


def build(dense: Any, library: str, fused: bool, fast_accum: bool) -> Any:
    model = twin(dense)
    layers = model.model.layers
    if library == "bf16":
        if fused:
            model.model.layers = torch.nn.ModuleList(map(FusedBf16Layer, layers))
    elif library == "_scaled_mm" and fused:
        model.model.layers = torch.nn.ModuleList(FusedScaledMmLayer(layer, fast_accum) for layer in layers)
    elif library == "_scaled_mm":
        for name, module in list(layers.named_modules()):
            if isinstance(module, torch.nn.Linear):
                layers.set_submodule(name, ScaledMmLinear(module.weight, fast_accum))
    else:
        gemm8.models.quantize_(model, "fp8")
        for module in model.modules():
            if isinstance(module, gemm8.nn.Linear):
                module.fast_accum, module.constant_weight = fast_accum, True
        if fused:
            gemm8.models.fuse_(model)
    return model
