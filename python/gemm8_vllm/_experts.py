"""Expert layers. vLLM routes the tokens, and ``gemm8.moe`` does the rest."""

from typing import Any

import torch

import gemm8

from ._policy import device_refusal, options
from ._report import Verdict, verdict
from ._vllm import ActivationFormat, AlreadyReduced, ModularExperts, TritonExperts, current_config, keys

_ACTIVATIONS = "silu", "gelu_tanh"
# How the activations are quantized for each kind of weight.
_SCHEMES = {
    keys.kFp8Static128BlockSym: keys.kFp8Dynamic128Sym,
    keys.kFp8StaticChannelSym: keys.kFp8DynamicTokenSym,
    keys.kFp8StaticTensorSym: keys.kFp8DynamicTokenSym,
    keys.kInt8StaticChannelSym: keys.kInt8DynamicTokenSym,
}
_FP8_BY_TENSOR = (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym)
# These models weight and sum the experts' results themselves, through a hook in the second GEMM of vLLM's kernels.
_OWN_COMBINE = "ergo", "muse_spark"


def _refusal(config: Any) -> str | None:
    """What vLLM's own checks of an experts class do not ask about."""
    if config.moe_backend not in ("auto", "gemm8"):
        return f"--moe-backend is {config.moe_backend}"
    model = getattr(current_config(), "model_config", None)
    if model is not None and model.hf_text_config.model_type.startswith(_OWN_COMBINE):
        return "the model combines the experts' results itself"
    if config.swiglu_limit is not None or config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
        return "it has no clamped, scaled or shifted SwiGLU"
    return device_refusal()


class _Stacks:
    """What the experts add to vLLM's interface."""

    quant_config: Any
    options: dict[str, Any]

    def run(self, x: torch.Tensor, w13: torch.Tensor, w2: torch.Tensor, **keywords: Any) -> Any:
        stored = self.quant_config
        return gemm8.moe(
            x, w13, stored.w1_scale, w2, stored.w2_scale, bias13=stored.w1_bias, bias2=stored.w2_bias,
            **self.options, **keywords,
        )  # fmt: skip


class Gemm8Experts(_Stacks, ModularExperts):
    """Gated experts with FP8 weights by block, channel or tensor, or INT8 weights by channel."""

    def __new__(cls, moe_config: Any, quant_config: Any, **keywords: Any) -> Any:
        """vLLM's weight-only INT8 asks for a kernel with quantized activations, and only now says that they are not."""
        if quant_config.quant_dtype is None:
            verdict(moe_config, "their activations are to stay in 16 bits")
            return TritonExperts(moe_config, quant_config, **keywords)
        return super().__new__(cls)

    def __init__(self, moe_config: Any, quant_config: Any, activation_key: Any = None) -> None:
        super().__init__(moe_config, quant_config)  # some INT8 layers also pass the key that they were selected by
        self.options = options() | {"activation": moe_config.activation.value}
        scales = "block" if self.block_shape else "channel" if self.w1_scale.dim() > 1 else "tensor"
        codes = "INT8" if self.quant_dtype == torch.int8 else "FP8"
        self.gemm8_scheme = f"{codes} by {scales}, activations with dynamic scales"

    @staticmethod
    def is_supported_config(
        cls: type, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> Verdict:
        arguments = cls, moe_config, weight_key, activation_key, activation_format
        return verdict(moe_config, _refusal(moe_config) or ModularExperts.is_supported_config(*arguments)[1])

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """A scale for each token replaces the one for the tensor, which ``gemm8.moe`` cannot give the hidden values."""
        return keys.kFp8DynamicTokenSym if activation_key in _FP8_BY_TENSOR else activation_key

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in _SCHEMES.items()

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """The dedicated all-to-all kernels exchange quantized tokens, in layouts of their own."""
        return bool(moe_parallel_config.use_ag_rs_all2all_kernels or not moe_parallel_config.use_all2all_kernels)

    @staticmethod
    def _supports_current_device() -> bool:
        return device_refusal() is None

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def activation_format() -> ActivationFormat:
        return ActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Tokens that go to other ranks are quantized first, which halves their bytes, if each has its own scales."""
        exchanged = self.moe_config.moe_parallel_config.use_all2all_kernels
        return not (exchanged and (self.block_shape or self.per_act_token_quant))

    def finalize_weight_and_reduce_impl(self) -> AlreadyReduced:
        return AlreadyReduced()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[tuple[int, ...], ...]:
        """Only the result's: ``gemm8.moe`` takes its workspace from PyTorch's allocator."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if self.post_gemm2_hook is not None:
            raise NotImplementedError(
                "gemm8's experts cannot hand their results to the model: pass --moe-backend triton"
            )
        if apply_router_weight_on_input:  # vLLM has multiplied them in
            topk_weights = torch.ones_like(topk_weights)
        self.run(
            hidden_states,
            w1,
            w2,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            expert_map=expert_map,
            scale_x=a1q_scale,
            out=output,
        )
