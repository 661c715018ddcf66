"""Expert layers, as a kernel that vLLM can select: it hands over the routed tokens, and ``gemm8.moe`` does the rest."""

from typing import Any

import torch

import gemm8
from gemm8 import Activation
from gemm8.compat._activations import SETTINGS, VLLM_ACTIVATIONS, vllm_activation

from ._policy import device_refusal, float_refusal, options
from ._report import Verdict, verdict
from ._scales import BLOCK_32, BLOCK_64, checkpoint_block, coarsen_, is_exact_by_32, join_halves_
from ._vllm import ActivationFormat, AlreadyReduced, ModularExperts, TritonExperts, current_config, keys

# How the activations are quantized for each kind of weight.
_SCHEMES = {
    keys.kFp8Static128BlockSym: keys.kFp8Dynamic128Sym,
    BLOCK_64: keys.kFp8Dynamic128Sym,
    BLOCK_32: keys.kFp8Dynamic128Sym,
    keys.kMxfp8Static: keys.kFp8Dynamic128Sym,
    keys.kFp8StaticChannelSym: keys.kFp8DynamicTokenSym,
    keys.kFp8StaticTensorSym: keys.kFp8DynamicTokenSym,
    keys.kInt8StaticChannelSym: keys.kInt8DynamicTokenSym,
}
_FP8_BY_TENSOR = (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym)
# These models weight and sum the experts' results themselves, through a hook in the second GEMM of vLLM's kernels.
_OWN_COMBINE = "ergo", "muse_spark"


def _activation(config: Any, quant_config: Any = None) -> Activation:
    """A layer's quantization may override the settings that its kernel was selected with."""
    settings = {"gemm1_clamp_limit": config.swiglu_limit, "gemm1_alpha": config.swiglu_alpha}
    settings |= {"gemm1_beta": config.swiglu_beta, "activation_situ_beta": config.activation_situ_beta}
    settings |= {"activation_situ_linear_beta": config.activation_situ_linear_beta}
    settings |= {name: value for name in SETTINGS if (value := getattr(quant_config, name, None)) is not None}
    return vllm_activation(config.activation.value, settings)


def _refusal(config: Any, weight_key: Any) -> str | None:
    """What vLLM's own checks of an experts class do not ask about."""
    if config.moe_backend not in ("auto", "gemm8"):
        return f"--moe-backend is {config.moe_backend}"
    model = getattr(current_config(), "model_config", None)
    if model is not None and model.hf_text_config.model_type.startswith(_OWN_COMBINE):
        return "the model combines the experts' results itself"
    try:
        _activation(config)
    except NotImplementedError as lacking:
        return f"it has no {lacking}"
    except ValueError as error:
        return str(error)
    if weight_key == BLOCK_32 and checkpoint_block() == 128:
        return "a shard cuts their scale blocks twice: pass --enable-expert-parallel, or --moe-backend gemm8 to pad it"
    if weight_key == BLOCK_64 and (
        config.has_bias or config.hidden_dim % 128 or config.activation.value == "swigluoai"
    ):
        return "a shard cuts their scale blocks, and their channels cannot be moved: pass --enable-expert-parallel"
    return device_refusal() or float_refusal("moe", mxfp8=weight_key == keys.kMxfp8Static)


class _Stacks:
    """What the experts add to vLLM's interface."""

    quant_config: Any
    options: dict[str, Any]

    @staticmethod
    def prepare_fp8_weights(
        layer: Any, w13: torch.Tensor, w2: torch.Tensor, w13_scale: torch.Tensor, w2_scale: torch.Tensor, *_: Any
    ) -> tuple[torch.Tensor, ...]:
        scales, config = [w13_scale, w2_scale], layer.moe_config
        cells = w13_scale.shape[-1] if w13_scale.dim() == 3 else 1
        if cells > 1 and w13.shape[-1] == 32 * cells:
            scales = coarsen_(layer, (w13, w13_scale), (w2, w2_scale))
        elif getattr(layer.quant_method, "weight_scale_refine", None) == (2, 2):
            scales = join_halves_(w13.data, w2.data, w13_scale.data, w2_scale.data, config.tp_rank * w2.shape[-1])
        return w13, w2, *scales

    def run(self, x: torch.Tensor, w13: torch.Tensor, w2: torch.Tensor, **keywords: Any) -> Any:
        stored = self.quant_config
        return gemm8.moe(
            x, w13, stored.w1_scale, w2, stored.w2_scale, bias13=stored.w1_bias, bias2=stored.w2_bias,
            **self.options, **keywords,
        )  # fmt: skip


class Gemm8Experts(_Stacks, ModularExperts):
    """Experts with FP8 weights by block, channel or tensor, MXFP8 weights, or INT8 weights by channel."""

    def __new__(cls, moe_config: Any, quant_config: Any, **keywords: Any) -> Any:
        """vLLM's weight-only INT8 asks for a kernel with quantized activations, and only now says that they are not."""
        if quant_config.quant_dtype is None:
            verdict(moe_config, "their activations are to stay in 16 bits")
            return TritonExperts(moe_config, quant_config, **keywords)
        return super().__new__(cls)

    def __init__(self, moe_config: Any, quant_config: Any, activation_key: Any = None) -> None:
        super().__init__(moe_config, quant_config)  # some INT8 layers also pass the key that they were selected by
        try:
            activation = _activation(moe_config, quant_config)
        except NotImplementedError as lacking:
            raise NotImplementedError(f"gemm8's experts have no {lacking}: pass --moe-backend triton") from None
        self.options = options() | {"activation": activation}
        scales = "block" if self.block_shape else "channel" if self.w1_scale.dim() > 1 else "tensor"
        codes = "INT8" if self.quant_dtype == torch.int8 else "FP8"
        if self.block_shape not in (None, [128, 128]):
            stored = "MXFP8" if self.block_shape == [1, 32] else "FP8 by {} x {}".format(*self.block_shape)
            codes, scales = (
                f"{stored} as FP8",
                "group" if self.w1_scale.shape[1] >= self.moe_config.intermediate_size_per_partition else "block",
            )
        self.gemm8_scheme = f"{codes} by {scales}, activations with dynamic scales"

    @staticmethod
    def is_supported_config(
        cls: type, moe_config: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> Verdict:
        arguments = cls, moe_config, weight_key, activation_key, activation_format
        return verdict(
            moe_config, _refusal(moe_config, weight_key) or ModularExperts.is_supported_config(*arguments)[1]
        )

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        """A scale for each token replaces the one for the tensor, which ``gemm8.moe`` cannot give the hidden values."""
        if activation_key == keys.kMxfp8Dynamic:
            return keys.kFp8Dynamic128Sym
        return keys.kFp8DynamicTokenSym if activation_key in _FP8_BY_TENSOR else activation_key

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        if weight_key == BLOCK_64 and checkpoint_block() != 128:
            return False
        return (weight_key, activation_key) in _SCHEMES.items() and (
            weight_key != BLOCK_32 or is_exact_by_32(weight_key)
        )

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in VLLM_ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """The dedicated all-to-all kernels exchange quantized tokens, in layouts of their own."""
        return bool(moe_parallel_config.use_ag_rs_all2all_kernels or not moe_parallel_config.use_all2all_kernels)

    @staticmethod
    def _supports_current_device() -> bool:
        return device_refusal() is None

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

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
        return not (exchanged and (self.block_shape == [128, 128] or self.per_act_token_quant))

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
