"""Times vLLM's layers on the plugin, compiled and in a CUDA graph, beside the direct call on the same tensors."""

import sys
from pathlib import Path

import torch

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("bench/gpu", "tests/engines")]

from checkpoints import SCHEMES
from timing import race
from vllm_support import BF16, engine, finish, load_linear, make

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear

import gemm8

TOKENS = 16, 256, 4096
N, K = 6144, 4096  # Llama-3-8B's q, k and v
EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768  # Qwen3-30B-A3B's


def report(name: str, tokens: int, times: dict[str, float]) -> None:
    plugin, direct = times["plugin"], times["direct"]
    print(f"| {name} | {tokens} | {plugin:.1f} | {direct:.1f} | {plugin / direct:.3f} |")


def linear(name: str) -> None:
    scheme = SCHEMES[name]
    with engine(scheme) as config:
        layer = make(config, ReplicatedLinear, K, N, bias=False, return_bias=False)
        with torch.device("cuda"):
            load_linear(layer, {None: scheme.tensors(N, K)[0]})
        finish(layer)
        by_block = scheme.weights == "block"
        w, scale = (layer.weight, layer.weight_scale_inv) if by_block else (layer.weight.t(), layer.weight_scale)
        extra = {"scale_x": layer.input_scale}
        if scheme.zero_points:
            extra["weight_sums"] = w.sum(1, dtype=torch.int32)
        compiled = torch.compile(lambda x: layer(x), fullgraph=True)
        for tokens in TOKENS:
            x = torch.randn(tokens, K, dtype=BF16, device="cuda")
            torch._dynamo.mark_dynamic(x, 0)
            contenders = {
                "plugin": lambda _, x=x: compiled(x),
                "direct": lambda _, x=x: gemm8.linear(x, w, scale, constant_weight=True, **extra),
            }
            report(name, tokens, race(contenders, 10))


def experts(name: str) -> None:
    """The routing is given, so neither side times a top-k."""
    scheme, routing = SCHEMES[name], []
    with engine(scheme) as config, set_forward_context(None, config):
        sizes = EXPERTS, TOP_K, HIDDEN, INNER
        layer = make(config, FusedMoEFactory, *sizes, custom_routing_function=lambda **_: routing, prefix="experts")
        stacked = layer.routed_experts
        for weight in stacked.w13_weight, stacked.w2_weight:
            weight.copy_(torch.randn(weight.shape, dtype=BF16, device="cuda") * 30)
        for parameter_name, parameter in stacked.named_parameters():
            if "scale" in parameter_name:
                parameter.fill_(1e-3)
        finish(layer)
        scales = stacked.quant_method.moe_quant_config
        weights = stacked.w13_weight, scales.w1_scale, stacked.w2_weight, scales.w2_scale
        for tokens in TOKENS:
            x = torch.randn(tokens, HIDDEN, dtype=BF16, device="cuda")
            logits = torch.randn(tokens, EXPERTS, device="cuda")
            shares, ids = logits.softmax(-1).topk(TOP_K)
            routing[:] = shares, ids.int()
            contenders = {
                "plugin": lambda _, x=x, logits=logits: layer(x, logits),  # opaque to vLLM's compiler
                "direct": lambda _, x=x: gemm8.moe(x, *weights, routing[1], routing[0], constant_weight=True),
            }
            report(f"experts, {name}", tokens, race(contenders, 4))


if __name__ == "__main__":
    torch._inductor.config.enable_auto_functionalized_v2 = False  # as vLLM sets it
    print("| layer | tokens | plugin, µs | direct, µs | ratio |\n|---|---|---|---|---|")
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in "ct-fp8-channel", "fp8-tensor-static", "fp8-block", "ct-int8-channel", "ct-int8-channel-azp":
            linear(name)
        for name in "fp8-block", "ct-int8-channel":
            experts(name)
