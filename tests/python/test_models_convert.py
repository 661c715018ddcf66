"""quantize_ and fuse_."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from model_support import IDS, SCHEMES, error, held_bytes, logits, same_state, tiny_llama, tiny_moe, typical_error

import gemm8
from gemm8.models import _capture, _fuse, capture_, fuse_, load, quantize_, save
from gemm8.nn import Embedding, Linear

# A GPU's norms and exponentials differ in their last bits, and Hopper truncates FP8 sums, each kernel in its own way.
# That moves some codes to their neighbours: noise of 1e-4 on each FP8 product grows to 0.02 in its logits.
ON_A_GPU = {"int8": 0.01, "fp8": 0.06, "fp8-block": 0.06}


def tiny_gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=2, n_head=2)).eval()


def quantized(scheme="fp8", **changes):
    model = tiny_llama(**changes)
    quantize_(model, scheme)
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("make", "layers"), [(tiny_llama, 14), (tiny_gpt2, 8)])
def test_a_converted_model_is_close_and_generates(make, layers, scheme):
    model = make()
    dense = logits(model)
    names = quantize_(model, scheme)
    assert names == [name for name, module in model.named_modules() if isinstance(module, Linear)]
    assert len(names) == layers
    assert 0 < error(logits(model), dense) < (0.04 if scheme == "int8" else 0.12)
    assert model.generate(IDS, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (2, 15)


def test_skip_takes_whole_parts_of_names():
    with pytest.warns(UserWarning, match="'proj', which names no layer"):
        names = quantize_(tiny_llama(), skip=["lm_head", "layers.0", "mlp", "[qk]_proj", "proj"])
    assert names == ["model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.o_proj"]


def test_tied_weights_are_converted_together_or_not_at_all(device):
    model = tiny_llama(tie_word_embeddings=True)
    dense = logits(model)
    assert "lm_head" not in quantize_(model, skip=["embed_tokens"])
    assert quantize_(model, skip=()) == ["model.embed_tokens", "lm_head"]
    model.to(device)
    assert isinstance(model.model.embed_tokens, Embedding)
    assert model.dtype == torch.float32
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error(logits(model), dense) < 0.12


def test_any_module_will_do():
    shared = torch.nn.Linear(32, 32)
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1)
    model, x = torch.nn.Sequential(shared, encoder, shared).eval().requires_grad_(False), torch.randn(2, 5, 32)
    dense = model(x)
    assert quantize_(model, "int8") == ["0", "2", "1.layers.0.linear1", "1.layers.0.linear2"]
    assert model[0] is model[2]
    assert 0 < error(model(x), dense) < 0.04


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "fp4"}, "scheme is 'fp4'"),
        ({"skip": "*"}, "holds no float nn.Linear"),
        ({"static": True}, "need calibration"),
        ({"static": True, "calibration": []}, "calibration is empty"),
        ({"static": True, "calibration": [IDS], "scheme": "fp8-block"}, "cannot be static"),
        ({"smoothing": 2, "calibration": [IDS]}, "smoothing is 2"),
    ],
)
def test_a_refusal_leaves_the_model_alone(arguments, message):
    model = tiny_llama()
    with pytest.raises(ValueError, match=message):
        quantize_(model, **arguments)
    same_state(model, tiny_llama())


def test_a_weight_that_is_not_finite_is_named():
    model = tiny_llama()
    model.model.layers[0].mlp.up_proj.weight[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.weight holds a NaN"):
        quantize_(model)
    assert not any(isinstance(module, Linear) for module in model.modules())


@pytest.mark.parametrize("options", [{"static": True}, {"smoothing": 0.5}])
def test_each_batch_runs_before_the_next_is_drawn(options):
    model, runs, drawn_after = tiny_llama(num_hidden_layers=1), [], []
    model.register_forward_hook(lambda *_: runs.append(1))
    quantize_(model, "int8", calibration=(drawn_after.append(len(runs)) or IDS for _ in range(3)), **options)
    assert drawn_after == [0, 1, 2]


def test_static_scales_cover_all_the_calibration():
    model, seen = tiny_llama(), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    quantize_(model, calibration=iter([IDS[:1], IDS[1:]]), static=True)
    assert len(seen) == 2
    assert model.model.layers[1].mlp.down_proj.input_scale == max(seen) / 448


@pytest.mark.parametrize("static", [False, True])
def test_smoothing_rescues_int8_from_outliers(static):
    model = tiny_llama()
    for layer in model.model.layers:  # the same function, with a few channels a hundred times the rest
        layer.input_layernorm.weight[:3] *= 100
        layer.mlp.up_proj.weight[:3] *= 100
        for reader in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj, layer.mlp.down_proj):
            reader.weight[:, :3] /= 100
    dense, plain = logits(model), copy.deepcopy(model)
    quantize_(plain, "int8")
    quantize_(model, "int8", calibration=[IDS], smoothing=0.5, static=static)
    assert error(logits(model), dense) < 0.06
    assert error(logits(plain), dense) > 0.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_smoothing_goes_through_norms_that_add_one_to_their_weight(dtype):
    model = tiny_llama(dtype, "gemma", num_hidden_layers=1, initializer_range=0.06)
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight[:3] = 127
    for reader in (layer.mlp.gate_proj, layer.mlp.up_proj):
        reader.weight[:, :3] /= 128
    dense, plain = logits(model), copy.deepcopy(model)
    quantize_(plain, "int8")
    quantize_(model, "int8", calibration=[IDS], smoothing=0.5)
    assert error(logits(model), dense) < error(logits(plain), dense) / 3


@pytest.mark.parametrize("tensors", ["pt", None])
def test_calibration_takes_a_tokenizers_batch_without_its_padding(tensors):
    model, alone, mask = tiny_gpt2(), tiny_gpt2(), (torch.arange(12) >= torch.tensor([[0], [7]])).long()
    batch = {"input_ids": (IDS * mask).tolist(), "attention_mask": mask.tolist()}
    quantize_(model, calibration=transformers.BatchEncoding(batch, tensor_type=tensors), static=True)
    quantize_(alone, calibration=[IDS[:1], IDS[1:, 7:]], static=True)
    same_state(model, alone)


def test_smoothing_leaves_a_norm_that_others_read():
    class Residual(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return x + self[1](x)

    model = Residual(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="smoothing found no norm"):
        quantize_(model, "int8", calibration=[torch.randn(4, 16)], smoothing=0.5)
    same_state(model, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_smoothing_that_is_tried_and_given_up_leaves_every_bit(dtype):
    model = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)).requires_grad_(False).to(dtype)
    model[1].weight[0, 1:3] = torch.tensor([1e-7, 2e4])  # in fp16, a subnormal and a value that a trial would overflow
    model[0].register_forward_hook(lambda _, inputs, y: y / 64)
    model[1].register_forward_hook(lambda _, inputs, y: y + inputs[0] * 1e4)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="smoothing found no norm"):
        quantize_(model, "int8", calibration=[torch.randn(4, 16).to(dtype)], smoothing=0.5)
    same_state(model, before)


def test_smoothing_keeps_every_output():
    class Two(torch.nn.Sequential):
        def forward(self, x):
            normed = self[0](x)
            return self[3](self[2](self[1](normed))), SimpleNamespace(normed=normed)

    model = Two(*(kind(16) for kind in [torch.nn.LayerNorm, lambda size: torch.nn.Linear(size, size)] * 2))
    before = copy.deepcopy(model)
    quantize_(model, "int8", calibration=[torch.randn(4, 16)], smoothing=0.5)
    assert [torch.equal(model[at].weight, before[at].weight) for at in (0, 2)] == [True, False]


FUSED = [
    ("int8", {}),
    ("fp8", {"kind": "qwen2"}),  # q, k and v have biases
    ("fp8", {"kind": "qwen3"}),  # q and k have norms
    ("fp8-block", {"kind": "mistral"}),
    ("fp8-block", {"num_key_value_heads": 1, "intermediate_size": 208}),  # no block may straddle two layers
]


@pytest.mark.parametrize(("scheme", "changes"), FUSED)
def test_fusing_keeps_results_state_and_memory(scheme, changes, device):
    plain = quantized(scheme, **changes).to(device)
    model = quantized(scheme, **changes)
    assert fuse_(model) == ["model.layers.0", "model.layers.1"]
    model.to(device)
    assert typical_error(logits(model), logits(plain)) < (1e-5 if device == "cpu" else ON_A_GPU[scheme])
    same_state(model, plain)
    assert held_bytes(model) == held_bytes(plain)
    attention, whole = model.model.layers[0].self_attn, model.model.layers[0].qkv.whole
    assert whole is None or whole[0].data_ptr() == attention.q_proj.weight.codes.data_ptr()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fused_layer_is_three_calls_and_keeps_its_input(scheme, device, monkeypatch):
    model, calls = quantized(scheme).to(device), []
    expected = model(IDS.to(device), output_hidden_states=True).hidden_states
    fuse_(model)
    monkeypatch.setattr(_fuse, "_MLP_DEVICES", (device,))
    for name in ("linear", "mlp"):
        real = getattr(gemm8, name)
        monkeypatch.setattr(gemm8, name, lambda *a, real=real, **k: calls.append(real.__name__) or real(*a, **k))
    states = model(IDS.to(device), output_hidden_states=True).hidden_states
    assert calls == ["linear", "linear", "mlp"] * 2
    worst = max(typical_error(*pair) for pair in zip(states, expected, strict=True))
    assert worst < (0.02 if scheme == "int8" else 0.06)  # gemm8.mlp may give the hidden values finer scales


@pytest.mark.parametrize("assign", [False, True])
def test_a_fused_model_loads_copies_casts_and_saves(assign, tmp_path):
    model, other = quantized(kind="qwen2"), quantized(kind="qwen2", seed=1)
    fuse_(model)
    torch.save(model, tmp_path / "whole.pt")
    model = copy.deepcopy(model) if assign else torch.load(tmp_path / "whole.pt", weights_only=False)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert typical_error(logits(model), logits(other)) < 1e-5
    assert error(logits(model.bfloat16()), logits(other.bfloat16())) < 0.03
    save(model, tmp_path / "saved")
    same_state(load(tmp_path / "saved"), other)


@pytest.mark.parametrize("compile_layers", [False, True])
@pytest.mark.parametrize("make", [tiny_llama, tiny_moe])
def test_captured_steps_give_the_logits_of_plain_ones(make, compile_layers, device, monkeypatch):
    if device == "cpu":  # where there is no graph, but all else is the same
        monkeypatch.setattr(transformers.GenerationMixin, "_valid_auto_compile_criteria", lambda *_: True)
        monkeypatch.setattr(
            _capture, "_compiled_call", lambda: torch.compile(_capture._call, backend="eager", fullgraph=True)
        )
    quantize_(model := make(num_hidden_layers=3).to(device), "int8")
    ids = IDS.to(device)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).to(ids)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    fuse_(model)
    capture_(model, compile_layers=compile_layers)
    torch.compiler.reset()
    for _ in range(2):
        with torch._dynamo.config.patch(error_on_recompile=True):
            output = model.generate(ids, attention_mask=mask, cache_implementation="static", **options)
        whole = torch.cat([mask, torch.ones_like(mask[:, :6])], 1)
        plain = model(output.sequences, whole, (whole.cumsum(1) - 1).clamp(min=0)).logits[:, 11:-1]
        assert typical_error(torch.stack(output.logits, 1), plain) < (1e-4 if device == "cpu" else 0.03)


@pytest.mark.parametrize(
    ("make", "message"), [(tiny_gpt2, "GPT2LMHeadModel"), (lambda: tiny_llama(kind="mistral"), "sliding window")]
)
def test_capturing_refuses_what_a_graph_would_get_wrong(make, message):
    with pytest.raises(ValueError, match=message):
        capture_(make())


def halved(module):
    module.register_forward_hook(lambda _, inputs, y: y / 2)


def replace_forward(module):
    usual = module.forward
    module.forward = lambda *inputs, **options: usual(*inputs, **options).roll(1, -1)


def other_linear(like):
    torch.manual_seed(5)
    return Linear.from_float(torch.nn.Linear(like.in_features, like.out_features, bias=False))


CHANGES = {
    "norm's hook": lambda layer: halved(layer.input_layernorm),
    "second norm's forward": lambda layer: replace_forward(layer.post_attention_layernorm),
    "norm": lambda layer: setattr(layer, "input_layernorm", torch.nn.LayerNorm(256).requires_grad_(False)),
    "layer's forward": replace_forward,
    "borrowed forward": lambda layer: setattr(layer.mlp, "forward", quantized(seed=1).model.layers[0].mlp.forward),
    "mlp's hook": lambda layer: halved(layer.mlp),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "activation's hook": lambda layer: halved(layer.mlp.act_fn),
    "projection's hook": lambda layer: halved(layer.mlp.down_proj),
    "projection's input": lambda layer: layer.self_attn.v_proj.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "attention's input": lambda layer: layer.self_attn.register_forward_pre_hook(
        lambda _, x, named: (x, named | {"hidden_states": -named["hidden_states"]}), with_kwargs=True
    ),
    "projection": lambda layer: setattr(layer.mlp, "up_proj", other_linear(layer.mlp.up_proj)),
    "weight": lambda layer: setattr(layer.mlp.up_proj, "weight", other_linear(layer.mlp.up_proj).weight),
    "copy": lambda layer: layer.mlp.up_proj.weight.data.copy_(other_linear(layer.mlp.up_proj).weight),
    "scale": lambda layer: setattr(layer.self_attn.v_proj.weight_scale, "data", torch.full((128, 1), 1e-3)),
    "input scale": lambda layer: setattr(layer.self_attn.v_proj, "input_scale", torch.tensor([1e-3])),
}


@pytest.mark.filterwarnings("ignore:left unfused")
@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("change", CHANGES)
def test_fusing_keeps_what_the_user_changes(change, first):
    plain, model = quantized(), quantized()
    untouched = logits(plain)
    if not first:
        fuse_(model)
    for each in (plain, model):
        CHANGES[change](each.model.layers[1])
        if change == "input scale":
            each.model.layers[1].self_attn.v_proj.granularity_a = "tensor"
    if first:
        fuse_(model)
    assert typical_error(logits(model), logits(plain)) < 1e-5 < 0.01 < typical_error(logits(plain), untouched)


@pytest.mark.parametrize("change", [halved, replace_forward])
def test_a_step_with_a_hook_is_not_captured(change):
    capture_(model := quantized())
    change(model.model.layers[1].mlp)
    with pytest.warns(UserWarning, match=r"not captured.*layers\.1\.mlp"):
        assert model.get_compiled_call(None) is model


def test_a_fused_model_compiles_whole():
    model = quantized(num_hidden_layers=1)
    fuse_(model)
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


@pytest.mark.parametrize("make", [tiny_llama, lambda: quantized(kind="gemma")])
def test_fusing_refuses_what_it_would_change(make):
    with pytest.raises(ValueError, match="no layer to fuse"):
        fuse_(make())


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gpu_gives_the_logits_of_the_cpu(scheme, tmp_path):
    model = quantized(scheme)
    save(model, tmp_path)
    on_gpu = load(tmp_path, "cuda")
    same_state(on_gpu, model)
    assert typical_error(logits(on_gpu), logits(model)) < ON_A_GPU[scheme]
    assert on_gpu.generate(IDS.cuda(), max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (2, 15)


@pytest.mark.usefixtures("gpu")
def test_a_fused_model_replays_in_a_graph():
    model, ids = quantized(dtype=torch.bfloat16).cuda(), torch.zeros(2, 1, dtype=torch.int64, device="cuda")
    fuse_(model)
    mask = torch.ones(2, 1, 1, 1, dtype=torch.bool, device="cuda")  # ready made, so that transformers does not wait
    model(ids, attention_mask=mask, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = model(ids, attention_mask=mask, use_cache=False).logits
    ids.copy_(IDS[:, :1])
    model.load_state_dict(quantized(dtype=torch.bfloat16, seed=1).state_dict())
    graph.replay()
    assert torch.equal(replayed, model(ids, attention_mask=mask, use_cache=False).logits)
