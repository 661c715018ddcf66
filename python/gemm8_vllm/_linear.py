"""Linear layers.

Where vLLM has a CUTLASS kernel for a scheme, ours derives from it and keeps its weight layout. So loading, reloading
and cached weights are vLLM's own, and its checks by class (for batch invariance, say) hold for these too.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

import gemm8
from gemm8._rescale import granularity_of

from ._operators import Settings
from ._policy import device_refusal, float_refusal, graph_refusal, options
from ._report import Verdict, family, verdict
from ._scales import coarsen_, is_exact_by_32
from ._vllm import (
    FP8_BLOCK_KERNELS,
    CutlassFp8,
    CutlassFp8Block,
    CutlassInt8,
    Mxfp8Kernel,
    QuantizedActivation,
    choose_kernel,
    keys,
    linear_backend,
    platform,
    replace_parameter,
)

_FP8_WEIGHTS = {keys.kFp8StaticTensorSym: "tensor", keys.kFp8StaticChannelSym: "channel"}
_FP8_WEIGHTS[keys.kFp8StaticTokenSym] = "channel"
_FP8_ACTIVATIONS = {
    keys.kFp8StaticTensorSym: "a static scale",
    keys.kFp8DynamicTensorSym: "a dynamic scale",
    keys.kFp8DynamicTokenSym: "dynamic scales",
}


def _refusal(quantization: str) -> str | None:
    """vLLM keeps all its kernels in play, and so ours, where the back end that the user names has none."""
    backend = linear_backend(quantization=quantization)
    if backend != "auto":
        return f"--linear-backend is {backend}"
    return device_refusal() or float_refusal("linear", mxfp8=quantization == "mxfp8")


def _fp8_verdict(config: Any, quantization: str, known: bool) -> Verdict:
    scheme = f"weights {config.weight_quant_key}, activations {config.activation_quant_key}"
    return verdict(config, _refusal(quantization) or (None if known else f"it has no kernel for {scheme}"))


class _Kernel:
    options: dict[str, Any]
    gemm8_scheme: str | None
    settings: str | None = None  # of the operator that stands for the layer in a graph that will be rewritten

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        """The device is left to ``can_implement``, where a refusal can be tied to its layer."""
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def _prepare_for_fusion(self, layer: Any) -> None:
        if graph_refusal() is not None:
            return
        name, given = family(getattr(layer, "prefix", "")), dict(self.options)
        out_dtype = str(given.pop("out_dtype", None) or "").removeprefix("torch.")
        self.settings = Settings(name, self.gemm8_scheme or "", given, out_dtype or None).encode()
        # Otherwise vLLM's MLPs would quantize as they activate, in a kernel that the pass cannot take in. Attention and
        # shared experts run outside the compiled graph, where such a kernel is a gain.
        if not re.search("attn|attention|shared_expert", name):
            layer.requires_unquantized_input = True

    def _coarsen(self, layer: Any, scale_name: str, stored: str) -> None:
        [scale] = coarsen_(layer, (layer.weight, getattr(layer, scale_name)))
        replace_parameter(layer, scale_name, scale)
        self.options["granularity_w"] = cell = granularity_of(layer.weight, scale)
        self.gemm8_scheme = f"{stored} as FP8 by {cell}, activations with dynamic scales"

    def _multiply(self, x: Any, w: torch.Tensor, scale_w: torch.Tensor, bias: Any, **quantizer: Any) -> Any:
        if isinstance(x, QuantizedActivation):  # the layer before has quantized it
            rows, settings = x.flatten(), self.options | {"out_dtype": x.orig_dtype}
            y = gemm8.scaled_mm(rows.data, w, rows.scale, scale_w, bias, **settings)
            return y.view(*x.orig_shape[:-1], w.shape[0])
        if self.settings is not None and torch.compiler.is_compiling():
            return torch.ops.gemm8_vllm.linear(x, w, scale_w, self.settings, bias=bias, **quantizer)[0]
        return gemm8.linear(x, w, scale_w, bias, **quantizer, **self.options)


class Gemm8Fp8LinearKernel(_Kernel, CutlassFp8):
    """FP8 weights with a scale for the tensor or for each channel."""

    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.options = options() | {"out_dtype": c.out_dtype}
        # One dynamic scale for all tokens would make each row depend on the batch.
        by_tensor = c.activation_quant_key == keys.kFp8DynamicTensorSym and not self.options["batch_invariant"]
        self.options["granularity_a"] = "tensor" if by_tensor else None
        weights, activations = _FP8_WEIGHTS[c.weight_quant_key], _FP8_ACTIVATIONS[c.activation_quant_key]
        self.gemm8_scheme = f"FP8 by {weights}, activations with {activations}"

    @classmethod
    def can_implement(cls, c: Any) -> Verdict:
        known = c.weight_quant_key in _FP8_WEIGHTS and c.activation_quant_key in _FP8_ACTIVATIONS
        return _fp8_verdict(c, "fp8_w8a8", known)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        self._prepare_for_fusion(layer)

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: torch.Tensor | None = None) -> Any:
        w, scale_w, scale_x, amax_limit = self._get_layer_params(layer)
        n, k = self.logical_output_size, (x.orig_shape if isinstance(x, QuantizedActivation) else x.shape)[-1]
        w = w.t()
        if w.shape != (n, k):  # padded to multiples of 16, which also aligns the rows for gemm8
            w, scale_w = w[:n, :k], scale_w.reshape(-1)[:n]
        return self._multiply(x, w, scale_w, bias, scale_x=scale_x, amax_limit=amax_limit)


class Gemm8Fp8BlockLinearKernel(_Kernel, CutlassFp8Block):
    """FP8 weights with a scale for each 128 x 128 or 32 x 32, and activations with one for each 128."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.options = options()
        self.options.update(out_dtype=config.out_dtype, granularity_a="group", granularity_w="block")
        self.by_32 = config.weight_quant_key != keys.kFp8Static128BlockSym
        self.gemm8_scheme = "FP8 by block, activations with dynamic scales"
        self.stock: Any = None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        scheme = config.weight_quant_key, config.activation_quant_key
        by_32 = is_exact_by_32(scheme[0]) and not scheme[1].scale.static
        return _fp8_verdict(
            config, "fp8_block_w8a8", by_32 or scheme == (keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym)
        )

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return keys.kFp8Dynamic128Sym

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # DeepSeek-V4 marks its wo_a so once the kernel is chosen. Latent attention reads the scales of kv_b_proj.
        if getattr(layer, "is_bmm", False) or (self.by_32 and getattr(layer, "prefix", "").endswith("kv_b_proj")):
            verdict(self.config, "the model reads this weight itself, in the layout of vLLM's kernel")
            others = {platform._enum: [kind for kind in FP8_BLOCK_KERNELS[platform._enum] if kind is not type(self)]}
            self.stock = self.stock or choose_kernel(self.config, others, quantization="fp8_block_w8a8")(self.config)
            self.gemm8_scheme = None
            self.stock.process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        params = self._get_layer_params(layer)
        if self.by_32:
            self._coarsen(layer, params.block_scale_attr, "FP8 by 32 x 32")
        elif params.block_scale.dtype != torch.float32:  # UE8M0, whose every value float32 holds
            replace_parameter(layer, params.block_scale_attr, params.block_scale.float())
        self._prepare_for_fusion(layer)

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: torch.Tensor | None = None, **kwargs: Any) -> Any:
        if self.stock is not None:
            return self.stock.apply_weights(layer, x, bias, **kwargs)
        params = self._get_layer_params(layer)
        return self._multiply(x, params.weight, params.block_scale, bias)


class Gemm8Mxfp8LinearKernel(_Kernel, Mxfp8Kernel):
    """FP8 weights with a power of two for each 32 of a row."""

    def __init__(self, c: Any) -> None:
        super().__init__(c)
        self.options = options() | {"granularity_a": "group"}

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        in_float = "their activations are to stay in 16 bits" if config.activation_quant_key is None else None
        return verdict(config, _refusal("mxfp8") or in_float)

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        return keys.kFp8Dynamic128Sym

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._coarsen(layer, "weight_scale", "MXFP8")
        self._prepare_for_fusion(layer)

    def apply_weights(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> Any:
        return self._multiply(x, layer.weight, layer.weight_scale, bias)


class Gemm8Int8LinearKernel(_Kernel, CutlassInt8):
    """INT8 weights with a scale for each fused part or channel, and activations with or without zero points."""

    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.options = options()
        scales = "a static scale" if c.is_static_input_scheme else "dynamic scales"
        self.gemm8_scheme = f"INT8, activations with {scales}{'' if c.input_symmetric else ' and zero points'}"

    @classmethod
    def can_implement(cls, c: Any) -> Verdict:
        return verdict(c, _refusal("int8_w8a8"))

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        sums_name = self.layer_param_names[-1]
        if not hasattr(layer, sums_name):  # a reload drops parameters that began as None, and vLLM's code reads it
            layer.register_parameter(sums_name, None)
        super().process_weights_after_loading(layer)
        if self.config.is_static_input_scheme and not self.config.input_symmetric:
            # vLLM has multiplied the zero point into the weight's sums, and gemm8 takes the two apart.
            w = self._get_layer_params(layer)[0]
            replace_parameter(layer, sums_name, w.sum(0, keepdim=True, dtype=torch.int32))
        self._prepare_for_fusion(layer)

    def apply_weights(self, layer: torch.nn.Module, x: Any, bias: torch.Tensor | None = None) -> Any:
        w, scale_w, scale_x, zero_point, sums = self._get_layer_params(layer)
        sums = None if sums is None else sums[0]
        return self._multiply(x, w.t(), scale_w, bias, scale_x=scale_x, zero_point=zero_point, weight_sums=sums)
