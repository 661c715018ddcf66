"""What the pass takes from a graph and what it leaves, in graphs of vLLM's layers that are made for each case."""

import pytest
import torch
from checkpoints import SCHEMES
from torch._inductor import config as inductor
from transformers.activations import NewGELUActivation
from vllm_support import BF16, DEVICE, engine, finish, load_linear, make

# isort: split
from vllm.config import CompilationMode
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear

from gemm8 import Activation
from gemm8_vllm import _fusion, _graph
from gemm8_vllm._operators import Settings

HIDDEN, INNER = 128, 256
SCHEME = SCHEMES["ct-int8-channel"]


@pytest.fixture
def config():
    with engine(SCHEME) as config, torch.device(DEVICE):
        config.compilation_config.mode, config.compilation_config.backend = CompilationMode.VLLM_COMPILE, "inductor"
        config.compilation_config.custom_ops = ["none"]
        yield config


def projection(config, k, n, gain=1.0):
    layer = make(config, ReplicatedLinear, k, n, bias=False, return_bias=False)
    load_linear(layer, {None: SCHEME.tensors(n, k, gain=gain)[0]})
    finish(layer)
    return layer


def rewritten(function):
    """The settings of each gemm8 call that the pass leaves. The results must be those of the function itself."""
    calls = []

    def rewrite(graph):
        _fusion.FusionPass("")(graph)
        ours = (node for node in graph.nodes if _graph.name_of(node).startswith("gemm8"))
        calls.extend(Settings.decode(_graph.arguments(node)["settings"]) for node in ours)

    torch._dynamo.reset()
    x, residual = torch.randn(2, 21, HIDDEN, dtype=BF16)
    changes = {"fallback_by_default": True, "force_disable_caches": True, "enable_auto_functionalized_v2": False}
    with inductor.patch(post_grad_custom_post_pass=rewrite, **changes):
        results = torch.compile(function, fullgraph=True)(x, residual)
    for got, expected in zip(results, function(x, residual), strict=True):
        assert (got - expected).float().norm() < 0.03 * expected.float().norm()
    return calls


def native(name, *given, **named):
    return lambda: getattr(activation, name)(*given, **named).forward_native


def halves(formula):
    return lambda: lambda h: formula(*h.chunk(2, -1))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (native("SiluAndMul"), Activation("silu")),
        (halves(lambda gate, up: up * gate * gate.sigmoid()), Activation("silu")),
        (native("GeluAndMul"), Activation("gelu")),
        (native("GeluAndMul", "tanh"), Activation("gelu_tanh")),
        (lambda: NewGELUActivation(), Activation("gelu_tanh", gated=False)),
        (native("ReLUSquaredActivation"), Activation("relu2", gated=False)),
        (native("SiluAndMulWithClamp", 3.0), Activation("silu", limit=3.0)),
        (native("SwigluOAIAndMul"), Activation("silu", limit=7.0, alpha=1.702, beta=1.0, interleaved=True)),
        (native("SwigluStepAndMul", 2.0), Activation("silu", limit=2.0, clamp_after=True)),
        (native("MulAndSilu"), None),
        (native("FatreluAndMul", 0.01), None),
        (halves(lambda gate, up: torch.nn.functional.silu(gate) * up * 1.01), None),
        (halves(lambda gate, up: (torch.nn.functional.silu(gate) * up).clamp(max=3e4)), None),
        (halves(lambda gate, up: torch.nn.functional.silu(gate) * up.roll(1, 0)), None),
    ],
)
def test_activations(build, expected, config):
    function = build()
    gated = expected is None or expected.gated
    up, down = projection(config, HIDDEN, INNER * (1 + gated), gain=3.0), projection(config, INNER, HIDDEN)
    calls = rewritten(lambda x, _: [down(function(up(x)))])
    assert [call.activation for call in calls] == ([expected._asdict()] if expected else [None, None])


def test_an_activation_in_a_kernel_of_vllm(config):
    if DEVICE == "cpu":
        library = torch.library.Library("_C", "FRAGMENT")
        library.define("silu_and_mul(Tensor! result, Tensor input) -> ()")

        def kernel(result, h):
            result.copy_(activation.SiluAndMul.forward_native(h))

        library.impl("silu_and_mul", kernel, "CPU")
    up, down = projection(config, HIDDEN, 2 * INNER), projection(config, INNER, HIDDEN)

    def mlp(x, _):
        hidden = x.new_empty(len(x), INNER)
        torch.ops._C.silu_and_mul(hidden, up(x))
        return [down(hidden)]

    assert [call.fused for call in rewritten(mlp)] == [("linear", "gated silu", "linear")]


@pytest.mark.parametrize(
    ("read", "fused"),
    [
        ("sum", [("add", "RMSNorm", "linear", "gated silu", "linear")]),
        ("normalized", [("linear", "gated silu", "linear")]),
        ("gate and up", [("add", "RMSNorm", "linear"), ()]),
        ("hidden", [("add", "RMSNorm", "linear"), ()]),
    ],
)
def test_a_value_that_something_else_reads_is_kept(read, fused, config):
    """As LoRA's adapters read the input of each projection."""
    norm, up, down = (
        RMSNorm(HIDDEN, dtype=BF16),
        projection(config, HIDDEN, 2 * INNER),
        projection(config, INNER, HIDDEN),
    )

    def layer(x, residual):
        values = {"sum": x + residual}
        early = values["sum"] * 2
        values["normalized"] = norm.forward_native(values["sum"])
        values["gate and up"] = up(values["normalized"])
        values["hidden"] = activation.SiluAndMul.forward_native(values["gate and up"])
        return down(values["hidden"]), early, values[read] * 2

    calls = rewritten(layer)
    assert [call.fused for call in calls] == fused
    assert ("other readers" in calls[-1].apart) == (read != "sum")


@pytest.mark.parametrize(
    ("keywords", "scale", "fused"),
    [({"var_hidden_size": 64}, 1, ()), ({"has_weight": False}, 1, ()), ({}, 0.25, ("RMSNorm", "linear"))],
)
def test_norms_and_sums_of_other_forms(keywords, scale, fused, config):
    norm, layer = RMSNorm(HIDDEN, dtype=BF16, **keywords), projection(config, HIDDEN, INNER)
    [call] = rewritten(lambda x, residual: [layer(norm.forward_native(torch.add(residual, x, alpha=scale)))])
    assert call.fused == fused
