"""Linear layers.

Each kernel derives from vLLM's CUTLASS kernel for its scheme, and keeps that one's weight layout. So loading,
reloading and cached weights are vLLM's own, and its checks by class (for batch invariance, say) hold for these too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.scaled_mm import cutlass
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, as_quantized_activation
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.utils import replace_parameter

import gemm8

from ._policy import Verdict, device_refusal, log_taken, options, verdict

_FP8_WEIGHTS = (keys.kFp8StaticTensorSym, keys.kFp8StaticChannelSym, keys.kFp8StaticTokenSym)
_FP8_ACTIVATIONS = (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym, keys.kFp8DynamicTokenSym)


def _scheme(config: Any) -> str:
    return f"weights {config.weight_quant_key}, activations {config.activation_quant_key}"


def _fp8_verdict(config: Any, weights: Sequence[Any], activations: Sequence[Any]) -> Verdict:
    known = config.weight_quant_key in weights and config.activation_quant_key in activations
    return verdict("linear layers", None if known else f"it has no kernel for {_scheme(config)}")


def _multiply_codes(
    x: QuantizedActivation, w: torch.Tensor, scale_w: torch.Tensor, bias: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """The product for activations that the layer before has quantized."""
    rows = x.flatten()
    y: torch.Tensor = gemm8.scaled_mm(rows.data, w, rows.scale, scale_w, bias, **options)
    return y.view(*x.orig_shape[:-1], w.shape[0])


class _Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return verdict("linear layers", device_refusal())

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Gemm8Fp8LinearKernel(_Kernel, cutlass.CutlassFP8ScaledMMLinearKernel):
    """FP8 weights with a scale for the tensor or for each channel."""

    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.options = options() | {"out_dtype": c.out_dtype}
        # One dynamic scale for all tokens would make each row depend on the batch.
        by_tensor = c.activation_quant_key == keys.kFp8DynamicTensorSym and not self.options["batch_invariant"]
        self.options["granularity_a"] = "tensor" if by_tensor else None

    @classmethod
    def can_implement(cls, c: Any) -> Verdict:
        return _fp8_verdict(c, _FP8_WEIGHTS, _FP8_ACTIVATIONS)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        log_taken(getattr(layer, "prefix", ""), _scheme(self.config))

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor | QuantizedActivation, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        w, scale_w, scale_x, amax_limit = self._get_layer_params(layer)
        codes = as_quantized_activation(x, self.input_quant_key())
        n, k = self.logical_output_size, (x.shape if codes is None else codes.orig_shape)[-1]
        w = w.t()
        if w.shape != (n, k):  # padded to multiples of 16, which also aligns the rows for gemm8
            w, scale_w = w[:n, :k], scale_w.reshape(-1)[:n]
        if codes is not None:
            return _multiply_codes(codes, w, scale_w, bias, **self.options)
        y: torch.Tensor = gemm8.linear(x, w, scale_w, bias, scale_x=scale_x, amax_limit=amax_limit, **self.options)
        return y


class Gemm8Fp8BlockLinearKernel(_Kernel, cutlass.CutlassFp8BlockScaledMMKernel):
    """FP8 weights with a scale for each 128 x 128, and activations with one for each 128."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.options = options()
        self.options.update(out_dtype=config.out_dtype, granularity_a="group", granularity_w="block")

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        checkpoint = getattr(get_current_vllm_config_or_none(), "quant_config", None)
        if checkpoint is not None and checkpoint.get_name() == "deepseek_v4_fp8":
            return verdict("linear layers", "DeepSeek-V4 reads their weights itself, in DeepGEMM's layout")
        return _fp8_verdict(config, [keys.kFp8Static128BlockSym], [keys.kFp8Dynamic128Sym])

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        params = self._get_layer_params(layer)
        if params.block_scale.dtype != torch.float32:  # UE8M0, whose every value float32 holds
            replace_parameter(layer, params.block_scale_attr, params.block_scale.float())
        log_taken(getattr(layer, "prefix", ""), _scheme(self.config))

    def apply_weights(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor | QuantizedActivation,
        bias: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        params = self._get_layer_params(layer)
        if (codes := as_quantized_activation(x, self.input_quant_key())) is not None:
            return _multiply_codes(codes, params.weight, params.block_scale, bias, **self.options)
        y: torch.Tensor = gemm8.linear(x, params.weight, params.block_scale, bias, **self.options)
        return y


class Gemm8Int8LinearKernel(_Kernel, cutlass.CutlassInt8ScaledMMLinearKernel):
    """INT8 weights with a scale for each fused part or channel, and activations with or without zero points."""

    def __init__(self, c: Any, layer_param_names: Sequence[str]) -> None:
        super().__init__(c, layer_param_names)
        self.options = options()

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        sums_name = self.layer_param_names[-1]
        if not hasattr(layer, sums_name):  # a reload drops parameters that began as None, and vLLM's code reads it
            layer.register_parameter(sums_name, None)
        super().process_weights_after_loading(layer)
        if self.config.is_static_input_scheme and not self.config.input_symmetric:
            # vLLM has multiplied the zero point into the weight's sums, and gemm8 takes the two apart.
            w = self._get_layer_params(layer)[0]
            replace_parameter(layer, sums_name, w.sum(0, keepdim=True, dtype=torch.int32))
        scales = "static" if self.config.is_static_input_scheme else "dynamic"
        zero_points = "" if self.config.input_symmetric else " and zero points"
        log_taken(getattr(layer, "prefix", ""), f"INT8, activations with {scales} scales{zero_points}")

    def apply_weights(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        w, scale_w, scale_x, zero_point, sums = self._get_layer_params(layer)
        y: torch.Tensor = gemm8.linear(
            x, w.t(), scale_w, bias, scale_x=scale_x, zero_point=zero_point,
            weight_sums=None if sums is None else sums[0], **self.options,
        )  # fmt: skip
        return y
