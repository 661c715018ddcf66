"""What programs attach to a layer, put in place of its parts, or do to it from another thread or process."""

import functools
import gc
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from model_support import IDS, error, logits, tiny_llama, tiny_moe, typical_error
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import gemm8
from gemm8 import parallel
from gemm8.models import capture_, fuse_, quantize_
from gemm8.nn import Embedding, Experts, Linear

X = torch.rand(4, 64, generator=torch.Generator().manual_seed(0)) + 1
ROUTES = torch.tensor([[0], [1], [1], [0]])


def linear(seed=0, scheme="int8", **options):
    torch.manual_seed(seed)
    return Linear(*gemm8.quantize(torch.randn(48, 64), scheme), torch.randn(48), **options)


def experts(**options):
    w13, w2 = (gemm8.quantize(torch.randn(2, rows, 64), "fp8") for rows in (128, 64))
    return Experts(*w13, *w2, **options)


def quantized(make=tiny_llama):
    quantize_(model := make(num_hidden_layers=1), "int8")
    return model


def assert_computes_with_its_weight(layer):
    assert error(layer(X), X @ layer.dequantize().T + layer.bias) < 0.01


class Doubled(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
        lambda layer, name: parametrize.register_parametrization(layer, name, Doubled()),
    ],
)
def test_a_weight_that_was_taken_away_is_named(change):
    table = Embedding.from_float(torch.nn.Embedding(2, 16))
    for layer, name, inputs in (linear(), "weight", X), (table, "weight", ROUTES), (experts(), "down_proj", X):
        change(layer, name)
        with pytest.raises(TypeError, match=f"{name} is no longer gemm8's"):
            layer(inputs)


def test_a_bias_may_be_parametrized_and_is_refused_a_gradient():
    parametrize.register_parametrization(layer := linear(), "bias", Doubled())
    assert_computes_with_its_weight(layer)
    (layer := linear()).bias.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient"):
        layer(X).sum().backward()


@pytest.mark.parametrize("activation", ["silu", lambda both: both[:, :64]])
def test_exported_experts_refuse_a_gradient(activation):
    exported, x = torch.export.export(experts(activation=activation), (X, ROUTES)).module(), X.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient"):
        (x + exported(x, ROUTES)).sum().backward()


def test_an_operator_refuses_the_gradient_of_a_layers_weight():
    layer = linear().requires_grad_()
    y = gemm8.linear(X, layer.weight, layer.weight_scale, layer.bias)
    assert torch.equal(y, layer(X))
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.sum().backward()


def test_a_tangent_passes_a_weights_values_and_no_layer():
    layer = linear()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(X, X)
        assert error(forward_ad.unpack_dual(x @ layer.weight.T).tangent, X @ layer.dequantize().T) < 1e-6
        for each in (layer, experts()):
            with pytest.raises(NotImplementedError, match="no gradient"):
                each(x)


def test_a_layer_takes_what_pytorchs_takes():
    layer, other = linear(), linear(1)
    assert torch.equal(layer(input=other.weight), layer(other.dequantize()))
    assert f"{layer.weight[0, 0]:.3f}" == f"{layer.dequantize()[0, 0]:.3f}"
    layer.alpha = torch.nn.Parameter(torch.ones(1))
    assert layer.half().alpha.dtype == torch.float16
    assert "up_proj_scale" not in dict(inspect.getmembers(experts()))


def test_what_a_layer_would_get_wrong_is_refused():
    with pytest.raises(ValueError, match=r"x is \[2, 128\]"):
        experts()(X.view(2, 128), ROUTES)
    with pytest.raises(AttributeError, match="would not call act_fn"):
        experts().act_fn = torch.nn.ReLU()
    with pytest.raises(TypeError, match="nested"):
        linear()(torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged))
    with pytest.raises(RuntimeError, match="load them into a converted model"):
        torch.nn.Linear(64, 48).load_state_dict(linear(scheme="fp8").state_dict(), strict=False, assign=True)
    with pytest.raises(ValueError, match="state_dict"):
        safetensors.torch.save(dict(linear().named_parameters()))
    with pytest.raises(ValueError, match="read-only"):
        linear().weight.numpy()[0] = 0
    layer, other = linear(), linear(1)
    with pytest.raises(RuntimeError, match="a compiled graph cannot write"):
        torch.compile(lambda: layer.weight.copy_(other.weight), backend="aot_eager")()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("trace", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_tracer_that_cannot_record_a_layer_is_refused(trace):
    for layer in (linear(), Embedding.from_float(torch.nn.Embedding(2, 16)), experts()):
        for model in (layer, torch.nn.Sequential(torch.nn.ReLU(), layer)):
            with pytest.raises(NotImplementedError, match=f"{trace.__name__} cannot record.*use torch.export"):
                trace(model)


def test_an_offloaded_weight_keeps_the_scales_of_its_codes():
    expected = (layer := linear())(X)
    accelerate.cpu_offload(layer, torch.device("cpu"))
    with pytest.raises(NotImplementedError, match="offloaded"):
        layer.weight.copy_(linear(1).weight)
    assert torch.equal(layer(X), expected)


@pytest.mark.parametrize("share", [torch.nn.Module.share_memory, lambda layer: layer.weight.share_memory_()])
def test_row_sums_follow_a_write_to_shared_memory(share):
    layer = linear(symmetric=False)
    layer(X)
    share(layer)
    assert layer.weight.is_shared()
    layer(X)
    layer.weight.codes.data.neg_()  # which no counter of this process sees
    assert_computes_with_its_weight(layer)


def test_row_sums_are_not_sent_to_another_process():
    layer = linear(symmetric=False)
    layer(X)
    pickle.loads(ForkingPickler.dumps(layer)).load_state_dict(linear(1).state_dict())
    assert_computes_with_its_weight(layer)


def test_attributes_and_loading_hooks_come_along():
    def rename(module, state, prefix, *_):
        assert module is model[0]
        state.update({key.replace("old_", ""): state.pop(key) for key in list(state)})

    model, other = torch.nn.Sequential(torch.nn.Linear(64, 48)), linear(1)
    model[0].register_load_state_dict_pre_hook(rename)
    model[0].gain = 3
    quantize_(model, "int8")
    gc.collect()
    model.load_state_dict({f"0.old_{key}": each for key, each in other.state_dict().items()})
    assert model[0].gain == 3
    assert torch.equal(model(X), other(X))


def test_a_layer_that_is_called_in_its_own_way_stays_float():
    class Rectified(torch.nn.Linear):
        def __call__(self, x):
            return super().__call__(x).relu()

    with pytest.warns(UserWarning, match="left in float"):
        assert quantize_(torch.nn.Sequential(torch.nn.Linear(64, 64), Rectified(64, 64))) == ["0"]


def test_experts_whose_weights_an_adapter_replaces_stay_float():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    expected = logits(model := peft.get_peft_model(tiny_moe(num_hidden_layers=1), config))
    assert not any("experts" in name for name in quantize_(model, "int8"))
    assert typical_error(logits(model), expected) < 0.05


def halved(forward):
    return functools.wraps(forward)(lambda self, x: forward(self, x) / 2)


@pytest.mark.parametrize(
    ("kind", "patch"),
    [(LlamaMLP, halved), (Linear, halved), (LlamaRMSNorm, lambda _: torch.nn.Identity.forward)],
)
def test_a_patched_class_is_neither_bypassed_nor_captured(kind, patch, monkeypatch):
    plain, model = quantized(), quantized()
    fuse_(model)
    capture_(model)
    monkeypatch.setattr(kind, "forward", patch(kind.forward))
    assert typical_error(logits(model), logits(plain)) < 1e-5
    with pytest.warns(UserWarning, match="not captured"):
        assert model.get_compiled_call(None) is model


@pytest.mark.parametrize("name", ["bias", "weight_scale"])
def test_a_compiled_fused_model_follows_an_assignment_to_data(name):
    plain, model = (quantized(functools.partial(tiny_llama, attention_bias=True)) for _ in range(2))
    fuse_(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = logits(compiled)
    for each in (plain, model):
        tensor = getattr(each.model.layers[0].self_attn.v_proj, name)
        tensor.data = tensor * 3 + (name == "bias")
    assert typical_error(logits(compiled), logits(plain)) < 1e-5 < typical_error(before, logits(plain))


def test_a_fused_layer_reads_the_values_of_an_8_bit_router():
    plain, model = quantized(tiny_moe), quantized(tiny_moe)
    fuse_(model)
    for gate in (each.model.layers[0].mlp.gate for each in (plain, model)):
        gate.weight = Linear(*gemm8.quantize(gate.weight, "int8")).weight
    assert typical_error(logits(model), logits(plain)) < 1e-5


def test_accelerate_cannot_save_a_part_of_fused_projections(tmp_path):
    model, accelerator = quantized(), accelerate.Accelerator(cpu=True)
    accelerator.save_model(model, tmp_path)
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    fuse_(model)
    with pytest.raises(ValueError, match="gemm8 has fused"):
        accelerator.save_model(model, tmp_path)


def captured_step(model):
    capture_(model, compile_layers=False)
    model(input_ids=IDS, past_key_values=(cache := transformers.StaticCache(config=model.config, max_cache_len=16)))
    return functools.partial(model.get_compiled_call(None), input_ids=IDS[:, :1], past_key_values=cache)


def test_another_thread_runs_the_model_during_a_captured_step():
    def padded():
        return model(IDS, (torch.arange(12) >= torch.tensor([[0], [5]])).long()).logits

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(padded).result())

    step, seen = captured_step(model := quantized()), []
    hook = model.model.layers[0].self_attn.q_proj.register_forward_hook(interrupt)
    step()
    assert torch.equal(seen[0], padded())


def test_a_captured_step_keeps_a_replaced_attention_function(monkeypatch):
    step, calls, usual = captured_step(quantized()), [], ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", lambda *a, **k: calls.append(1) or usual(*a, **k))
    step()
    assert calls


def test_sharding_refuses_to_drop_a_hook():
    layers = linear(), linear(), torch.nn.Embedding(4, 16), experts()
    kinds = parallel.ColumnLinear, parallel.RowLinear, parallel.Embedding, parallel.Experts
    for kind, layer in zip(kinds, layers, strict=True):
        layer.register_forward_hook(lambda _, inputs, y: y * 2)
        with pytest.raises(ValueError, match="has a hook"):
            kind.shard(layer)


def test_smoothing_checks_every_batch_in_full():
    def leak(_, inputs, y):
        return y + inputs[0] * (torch.arange(y.shape[1])[:, None] > 6) / 100

    model = tiny_llama(num_hidden_layers=1)
    model.model.layers[0].post_attention_layernorm.weight[::8] *= 20
    model.model.layers[0].mlp.register_forward_hook(leak)
    expected = logits(model)
    quantize_(model, "int8", calibration=iter([IDS[:, :6], IDS]), smoothing=0.5)
    assert error(logits(model), expected) < 0.08


def test_calibration_sees_an_input_that_is_given_by_name():
    class Named(torch.nn.Sequential):
        def forward(self, x):
            return self[1](input=self[0](x))

    expected = (model := Named(torch.nn.LayerNorm(64), torch.nn.Linear(64, 48)))(X)
    quantize_(model, "int8", calibration=X, static=True, smoothing=0.5)
    assert error(model(X), expected) < 0.03
