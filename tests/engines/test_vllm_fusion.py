"""vLLM's own models, through its compiler and the plugin's pass, against transformers in float32."""

import logging
from unittest.mock import patch

import pytest
import torch
from checkpoints import FP8, MXFP4_SCHEMES, SCHEMES
from compiled_support import worker
from models import VOCABULARY, save_model

from gemm8_vllm import _fusion, _graph, _operators

slow = pytest.mark.slow
QKV, MLP = "model.layers.*.self_attn.qkv_proj", "model.layers.*.mlp.gate_up_proj + down_proj"
EXPERTS = "model.layers.*.mlp.experts"
MXFP4, FP8_ACTIVATIONS = MXFP4_SCHEMES["mxfp4"], {"moe": {"activation": "fp8_per_block_dynamic"}}


def forget_what_was_logged():
    _operators.read.cache_clear()
    _operators.announce.cache_clear()


@pytest.fixture(autouse=True)
def _fresh_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    forget_what_was_logged()


@pytest.fixture
def chains(monkeypatch):
    """For each piece of the graph, the calls from its first gemm8 operator to its last, without views."""
    seen, rewrite = [], _fusion.FusionPass.__call__

    def record(self, graph):
        rewrite(self, graph)
        calls = [_graph.name_of(node) for node in graph.nodes if not _graph.keeps_rows(node)]
        calls = [name for name in calls if name not in ("", "aten.permute", "aten.reshape", "aten.select")]
        ours = [index for index, name in enumerate(calls) if name.startswith("gemm8")]
        seen.append([name.partition(".")[2] for name in calls[ours[0] : ours[-1] + 1]] if ours else [])

    monkeypatch.setattr(_fusion.FusionPass, "__call__", record)
    return seen


def assert_close(got, expected, scheme):
    """Two layers' quantization noise."""
    assert (got.float().cpu() - expected).norm() / expected.norm() < (
        0.1 if scheme.dtype == FP8 or scheme.static else 0.04
    )


def check(run, reference, scheme):
    for length in 37, 1:
        tokens = torch.randint(VOCABULARY, (length,))
        assert_close(run(tokens), reference.model(tokens[None]).last_hidden_state[0], scheme)


def check_when_watched(model, run, reference, scheme):
    """vLLM may ask for the routing after the graph is compiled. Its own top-k is in its binaries."""
    router, captured = model.model.layers[1].mlp.experts.router, []
    router.set_capture_fn(captured.append)
    with patch.object(router, "_compute_routing", lambda _, logits, *__, **___: logits.float().softmax(-1).topk(4)):
        check(run, reference, scheme)
    assert [ids.shape for ids in captured] == [(37, 4), (1, 4)]


def lines(log):
    assert all(level == logging.INFO for level, _ in log), log
    return [message.removeprefix("gemm8 ") for _, message in log]


@pytest.mark.parametrize(
    ("model_type", "name", "function", "settings"),
    [
        pytest.param("llama", "ct-fp8-channel", "silu", {"attention_bias": True, "mlp_bias": True}, marks=slow),
        ("llama", "ct-fp8-tensor-static", "silu", {}),
        pytest.param("llama", "fp8-block", "gelu", {"hidden_act": "gelu"}, marks=slow),
        pytest.param("qwen2", "ct-int8-channel", "silu", {}, marks=slow),
        pytest.param("qwen3", "fp8-block", "silu", {}, marks=slow),
        pytest.param("mistral", "ct-int8-channel-static", "silu", {}, marks=slow),
        pytest.param("gemma", "ct-fp8-channel", "gelu_tanh", {}, marks=slow),
    ],
)
def test_a_dense_layer_is_three_calls(model_type, name, function, settings, tmp_path, chains, log):
    reference = save_model(tmp_path, SCHEMES[name], model_type, **settings)
    with worker(tmp_path) as (_, run):
        check(run, reference, SCHEMES[name])
    assert chains == [["linear"], ["linear", "mlp", "linear"], ["linear", "mlp"]], chains
    assert f"fuses {QKV}: add, RMSNorm, linear" in lines(log)
    assert f"fuses {MLP}: add, RMSNorm, linear, gated {function}, linear" in lines(log)


@slow
def test_norms_after_a_layer_stay(tmp_path, chains):
    scheme = SCHEMES["ct-fp8-channel"]
    reference = save_model(tmp_path, scheme, "gemma3_text", query_pre_attn_scalar=128)
    with worker(tmp_path) as (_, run):
        check(run, reference, scheme)
    calls = [name for name in chains[1] if name not in ("convert_element_type", "add")]
    assert calls == ["linear", "rms_norm", "mlp", "rms_norm", "linear"]


@pytest.mark.parametrize(
    "name", ["fp8-block", pytest.param("ct-int8-channel", marks=slow), pytest.param("mxfp8", marks=slow)]
)
def test_an_expert_layer_is_three_calls(name, tmp_path, chains, log):
    reference = save_model(tmp_path, SCHEMES[name], "qwen3_moe")
    with worker(tmp_path) as (model, run):
        check(run, reference, SCHEMES[name])
        assert chains == [["linear"], ["linear", "experts", "linear"], ["linear", "experts"]]
        assert f"fuses {EXPERTS}: add, RMSNorm, router, top-k, experts" in lines(log)
        check_when_watched(model, run, reference, SCHEMES[name])


def test_mxfp4_experts_are_one_call(tmp_path, chains, log):
    reference = save_model(tmp_path, MXFP4, "qwen3_moe")
    with worker(tmp_path, quantization_config=FP8_ACTIVATIONS) as (_, run):
        check(run, reference, MXFP4)
    assert chains == [[], ["experts"], ["experts"]]
    assert f"runs {EXPERTS} (x2): MXFP4, FP8 activations with dynamic scales" in lines(log)
    assert f"fuses {EXPERTS}: add, RMSNorm, router, top-k, experts" in lines(log)


@pytest.mark.parametrize("router_has_bias", [True, pytest.param(False, marks=slow)])
def test_gpt_oss(router_has_bias, tmp_path, chains, log):
    """Its router is in the graph, and its sides are no multiples of 128."""
    reference = save_model(tmp_path, MXFP4, "gpt_oss")
    with worker(tmp_path, quantization_config=FP8_ACTIVATIONS) as (model, run):
        for ours, theirs in () if router_has_bias else zip(model.model.layers, reference.model.layers, strict=True):
            ours.mlp.router.bias = None
            theirs.mlp.router.bias.zero_()
        check(run, reference, MXFP4)
        assert chains == [[], ["experts"], ["experts"]]
        assert f"fuses {EXPERTS}: add, RMSNorm, router, top-k, experts" in lines(log)
        check_when_watched(model, run, reference, MXFP4)


@slow
def test_a_router_of_another_form_is_kept_and_reported(tmp_path, chains, log):
    reference = save_model(tmp_path, MXFP4, "gpt_oss")
    with worker(tmp_path, quantization_config=FP8_ACTIVATIONS) as (model, run):
        for ours, theirs in zip(model.model.layers, reference.model.layers, strict=True):
            ours.mlp.router.register_forward_hook(lambda _, __, logits: logits / 2)
            theirs.mlp.router.weight /= 2
            theirs.mlp.router.bias /= 2
        check(run, reference, MXFP4)
    assert not any("experts" in chain for chain in chains)
    assert sum(line.startswith(f"does not fuse {EXPERTS}: its logits are not") for line in lines(log)) == 1


@slow
def test_shared_experts_keep_their_norm(tmp_path, chains, log):
    scheme = SCHEMES["ct-fp8-channel"]
    reference = save_model(tmp_path, scheme, "qwen2_moe", shared_expert_intermediate_size=128)
    with worker(tmp_path) as (_, run):
        check(run, reference, scheme)
    assert {"rms_norm", "moe_forward_shared"} < set(chains[1])
    assert f"fuses {EXPERTS} (x2): router, top-k, experts" in lines(log)


@slow
def test_zero_points_keep_the_mlp_apart(tmp_path, log):
    scheme = SCHEMES["ct-int8-channel-azp"]
    reference = save_model(tmp_path, scheme, "qwen3")
    with worker(tmp_path) as (_, run):
        check(run, reference, scheme)
    assert "fuses model.layers.*.mlp.gate_up_proj: add, RMSNorm, linear" in lines(log)
    assert any(line.startswith("does not fuse model.layers.*.mlp.down_proj: an MLP takes no") for line in lines(log))


@slow
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_drafter_gets_its_hidden_states(model_type, tmp_path):
    scheme, tokens = SCHEMES["ct-int8-channel"], torch.randint(VOCABULARY, (20,))
    expected = save_model(tmp_path, scheme, model_type).model(tokens[None], output_hidden_states=True).hidden_states
    with worker(tmp_path) as (model, run):
        model.set_aux_hidden_state_layers((1,))
        last, earlier = run(tokens)
    for got, states in zip([*earlier, last], expected[1:], strict=True):
        assert_close(got, states[0], scheme)


@slow
def test_batch_invariance(tmp_path, monkeypatch, chains):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")
    save_model(tmp_path, SCHEMES["fp8-block"], "qwen3_moe", mlp_only_layers=[0])
    tokens = torch.randint(VOCABULARY, (150,))
    with worker(tmp_path) as (_, run):
        assert torch.equal(run(tokens)[:1], run(tokens[:1]))
    assert {"mlp", "experts"} < {name for chain in chains for name in chain}


@slow
def test_the_cache_keeps_fused_and_unfused_graphs_apart(tmp_path, monkeypatch, chains, log):
    monkeypatch.delenv("VLLM_DISABLE_COMPILE_CACHE")
    scheme = SCHEMES["fp8-block"]
    reference = save_model(tmp_path, scheme, "qwen3_moe", mlp_only_layers=[0])
    for switch, rewrites in ("1", True), ("0", False), ("1", False):
        monkeypatch.setenv("GEMM8_VLLM_FUSE", switch)
        forget_what_was_logged(), chains.clear(), log.clear()
        with worker(tmp_path, own_top_k=switch == "0") as (_, run):
            check(run, reference, scheme)
        assert bool(chains) == rewrites
        assert (f"fuses {QKV}: add, RMSNorm, linear" in lines(log)) == (switch == "1")
        assert ("does not fuse norms and MLPs: GEMM8_VLLM_FUSE is 0" in lines(log)) == (switch == "0")
