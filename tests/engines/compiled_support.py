"""Whole models as a vLLM worker builds, loads and compiles them, with plain attention over one sequence.

Without a GPU, vLLM is steered to the choices that it makes on one, so that the plugin's pass meets the same graphs.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from models import allow_old_pytorch
from vllm_support import DEVICE, gpu_routers, start

# isort: split
from torch.nn.functional import scaled_dot_product_attention
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform


def _attend(scale, layer, query, key, value, cache, metadata, output, **_):
    heads = (tensor.transpose(0, 1).float() for tensor in (query, key, value))
    output.copy_(scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1))


def _as_on_a_gpu(own_top_k):
    from vllm.compilation.passes import pass_manager
    from vllm.compilation.passes.fusion import add_rms_fusion
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def operator(runner):
        return torch.ops.vllm.moe_forward if runner.shared_experts is None else torch.ops.vllm.moe_forward_shared

    def plain_linear(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    passes = {name: getattr(add_rms_fusion, name) for name in ("AddRMSNormFusionPass", "RMSNormReshapeFusionPass")}
    of_binaries = "RMSNormQuantFusionPass", "ActivationQuantFusionPass", "FixFunctionalizationPass"
    passes |= dict.fromkeys(of_binaries, pass_manager.NoOpEliminationPass)
    return [
        nullcontext() if own_top_k else gpu_routers(),
        patch.multiple(pass_manager, create=True, **passes),
        patch.object(MoERunner, "_select_forward", operator),
        patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm", plain_linear),
    ]


@contextmanager
def worker(folder, compilation=None, own_top_k=False, **arguments):
    """Yields the loaded model, and a function from one sequence's tokens to what the model returns.

    With ``own_top_k`` a CPU keeps its own routers, which unlike those for GPUs run without vLLM's binaries.
    """
    start()
    allow_old_pytorch()
    torch._dynamo.reset()
    from vllm.model_executor.model_loader import get_model

    # On a CPU, Inductor would spend a minute in the C++ compiler. This has it call ATen for what it would generate.
    inductor = {"fallback_by_default": DEVICE == "cpu"}
    defaults = {
        "cudagraph_mode": "NONE",
        "backend": "inductor",
        "compile_sizes": [],
        "inductor_compile_config": inductor,
    }
    compilation = defaults | (compilation or {})
    with ExitStack() as stack:
        stack.enter_context(patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()))
        for change in _as_on_a_gpu(own_top_k) if current_platform.is_cpu() else ():
            stack.enter_context(change)
        config = EngineArgs(
            str(folder), skip_tokenizer_init=True, max_model_len=256, max_num_batched_tokens=256, max_num_seqs=4,
            compilation_config=compilation, **arguments,
        ).create_engine_config()  # fmt: skip
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(config.kernel_config.ir_op_priority.set_priority())
        stack.enter_context(torch.inference_mode())
        model = get_model(vllm_config=config)
        for layer in config.compilation_config.static_forward_context.values():
            if hasattr(layer, "impl"):
                layer.impl.forward = partial(_attend, layer.impl.scale)

        def run(tokens, **context):
            with set_forward_context(None, config, **context):
                ids, positions = tokens.to(DEVICE), torch.arange(len(tokens), device=DEVICE)
                return model(input_ids=ids, positions=positions, intermediate_tensors=None, inputs_embeds=None)

        yield model, run
