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


class ScaledMmLinear(gemm8.nn.Linear):
    """Only the product is PyTorch's. It keeps gemm8's one-kernel quantizers, where eager PyTorch would take six."""

    def forward(self, x: Any) -> torch.Tensor:
        return self._multiply(x, None, x.dtype) if isinstance(x, torch.Tensor) else super().forward(x)

    def _multiply(self, a: Any, scale_a: Any, out_dtype: torch.dtype, options: Any = None, *_: Any) -> torch.Tensor:
        if scale_a is None:
            a, scale_a = gemm8.quantize(a, self.weight.dtype)
        y = torch._scaled_mm(
            a.flatten(0, -2),
            self.weight.t(),
            scale_a.flatten(0, -2),
            self.weight_scale.view(1, -1),
            out_dtype=out_dtype,
            use_fast_accum=(options or self).fast_accum,
        )
        return y.unflatten(0, a.shape[:-1])


def build(dense: Any, library: str, fused: bool, fast_accum: bool) -> Any:
    model = twin(dense)
    layers = model.model.layers
    if library == "bf16":
        if fused:
            model.model.layers = torch.nn.ModuleList(map(FusedBf16Layer, layers))
        return model
    gemm8.models.quantize_(model, "fp8")
    if fused:
        gemm8.models.fuse_(model)
    products = [module for module in model.modules() if isinstance(module, gemm8.nn.Linear)]
    for product in products:
        product.fast_accum = fast_accum
    if library == "_scaled_mm":
        joined = [siblings.whole for layer in layers if fused for siblings in (layer.qkv, layer.gate_up)]
        for product in products + joined:
            if type(product) is gemm8.nn.Linear:
                product.__class__ = ScaledMmLinear
    return model
