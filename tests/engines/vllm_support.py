"""vLLM's own layers, built and loaded as a worker does it. Without a GPU they need none of vLLM's binaries."""

import os
import socket
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.bfloat16
os.environ.update(VLLM_TARGET_DEVICE=DEVICE, GEMM8_VLLM="1")

from vllm import _custom_ops, distributed  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

from gemm8.compat.vllm import scaled_fp8_quant  # noqa: E402
from gemm8_vllm._report import log_layers  # noqa: E402


@cache
def start():
    if DEVICE == "cpu":
        type(current_platform).check_and_update_config = lambda *_: None  # it demands Triton's build for CPUs
        type(current_platform).simple_compile_backend = "eager"  # which spares the C++ compiler
        _custom_ops.scaled_fp8_quant = scaled_fp8_quant  # the loader requantizes fused parts with it
    load_general_plugins()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, address, 0, "gloo")
        distributed.initialize_model_parallel()
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device(DEVICE))


@contextmanager
def engine(scheme, dtype=BF16, rank=0, ranks=1):
    """The configuration of one rank, which talks to no other. Layers are made and run inside it."""
    start()
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = VllmConfig()
    model = SimpleNamespace(model_type="test", quantization_config=scheme.config())
    config.model_config = SimpleNamespace(
        dtype=dtype,
        hf_config=model,
        hf_text_config=model,
        is_moe=False,
        enable_sleep_mode=False,
        quantization=scheme.method,
        quantization_config=None,
    )
    config.quant_config = get_quantization_config(scheme.method).from_config(scheme.config())
    config.quant_config.use_marlin = False  # fbgemm_fp8 takes a CPU for a card without FP8
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(distributed.get_tp_group(), rank_in_group=rank, world_size=ranks))
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.no_grad())
        yield config


def make(config, layer_class, *arguments, **keywords):
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    with set_default_torch_dtype(config.model_config.dtype), torch.device(DEVICE):
        layer = layer_class(*arguments, quant_config=config.quant_config, **keywords)
        record_metadata_for_reloading(layer)
    return layer


def finish(layer):
    for module in layer.modules():
        if (method := vars(module).get("quant_method")) is not None:
            method.process_weights_after_loading(module)


def load_linear(layer, parts):
    """Gives each part's tensors to the layer's loader. `parts` is keyed by shard id, which is None if not fused."""
    for shard, tensors in parts.items():
        for name, tensor in tensors.items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, *(() if shard is None else (shard,)))


def linear_kernel(layer):
    owner = getattr(layer, "scheme", layer.quant_method)
    return getattr(owner, "fp8_linear", None) or owner.kernel


def gpu_routers():
    """While this patch holds, vLLM builds the routers that it has for GPUs."""
    gpu = SimpleNamespace(is_cpu=bool)
    return patch("vllm.model_executor.layers.fused_moe.router.router_factory.current_platform", gpu)


def reported(log, *layers):
    """The lines that the plugin logs once a model of these layers is loaded."""
    log.clear()
    log_layers(torch.nn.ModuleList(layers))
    return [message for _, message in log]


def pretend_an_untuned_card(monkeypatch):
    monkeypatch.setattr("gemm8_vllm._policy.platform", SimpleNamespace(is_cpu=bool, is_cuda=lambda: True))
    monkeypatch.setattr("gemm8_vllm._policy.gpu_tier", lambda _: "portable")
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA L4")
