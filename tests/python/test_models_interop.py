"""Checkpoints to and from the real compressed-tensors package, through transformers."""

import pytest
import torch
import transformers
from model_support import IDS, logits, tiny_llama, tiny_moe, typical_error
from test_models_every import tiny

from gemm8.models import load, quantize_, save
from gemm8.nn import Linear

compressed_tensors = pytest.importorskip("compressed_tensors")

# In INT8 they divide a token's largest magnitude by 127.5, and we by 127, so many codes differ by one.
TOLERANCE = {torch.float8_e4m3fn: 1e-5, torch.int8: 0.025}


def assert_both_agree(folder):
    ours = load(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert typical_error(logits(ours), logits(theirs)) < TOLERANCE[ours.model.layers[0].mlp.up_proj.weight.codes.dtype]
    layers = [name for name, module in ours.named_modules() if isinstance(module, Linear)]
    assert len(layers) >= 14
    for name in layers:
        assert getattr(theirs.get_submodule(name), "quantization_scheme", None) is not None, name


@pytest.mark.parametrize(
    "arguments",
    [
        {"scheme": "fp8"},
        {"scheme": "fp8-block"},
        {"scheme": "int8"},
        {"scheme": "fp8", "static": True, "calibration": [IDS]},
        {"scheme": "int8", "static": True, "smoothing": 0.5, "calibration": [IDS]},
        {"scheme": "fp8", "skip": ()},
    ],
    ids=lambda arguments: "-".join([arguments["scheme"], *list(arguments)[1:]]),
)
def test_they_load_ours(arguments, tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    quantize_(model, **arguments)
    save(model, tmp_path)
    assert_both_agree(tmp_path)


@pytest.mark.parametrize("scheme", ["fp8-block", "int8"])
def test_experts_that_they_cannot_load_come_with_a_warning(scheme, tmp_path):
    quantize_(model := tiny_moe(num_hidden_layers=1), scheme)
    with pytest.warns(UserWarning, match="only experts of the scheme 'fp8'"):
        save(model, tmp_path)
    with pytest.raises(RuntimeError, match="conversion"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoe", "gpt2"])
def test_what_they_would_misread_they_refuse(kind, tmp_path):
    quantize_(model := tiny_moe(kind=kind, num_hidden_layers=1))
    with pytest.warns(UserWarning, match="transformers cannot load"):
        save(model, tmp_path)
    with pytest.raises(ValueError, match=r"for gemm8\.models\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_they_run_our_encoder_by_itself(tmp_path):
    config = transformers.T5Config(vocab_size=300, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    quantize_(model := transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False))
    save(model, tmp_path)
    theirs = type(model).from_pretrained(tmp_path)
    assert typical_error(theirs.encoder(IDS)[0], model.encoder(IDS)[0]) < 0.08


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "llama4_text"])
def test_they_load_our_experts(kind, tmp_path):
    quantize_(model := tiny_moe(kind=kind, num_hidden_layers=1, intermediate_size_mlp=128))
    save(model, tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert typical_error(logits(theirs), logits(model)) < 0.08  # they leave the experts' inputs float


def test_they_load_a_mixture_of_schemes(tmp_path):
    model = tiny_llama()
    quantize_(model, "fp8-block", skip=["lm_head", "mlp"])
    quantize_(model, "fp8", static=True, calibration=[IDS])
    save(model, tmp_path)
    assert_both_agree(tmp_path)


def test_they_load_an_encoder_that_mixes_blocks_with_rows(tmp_path):
    config = transformers.BertConfig(vocab_size=300, hidden_size=384, intermediate_size=128, num_hidden_layers=1)
    quantize_(model := transformers.BertModel(config).eval().requires_grad_(False), "fp8-block", skip="attention")
    quantize_(model, "fp8", skip=())
    save(model, tmp_path)
    assert typical_error(type(model).from_pretrained(tmp_path)(IDS)[0], model(IDS)[0]) < 0.01


@pytest.mark.parametrize(
    "arguments", [{"scheme": "int8"}, {"scheme": "fp8-block"}, {"scheme": "fp8", "static": True, "calibration": [IDS]}]
)
def test_they_cut_a_packed_projection_with_its_scales_or_refuse(arguments, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=300, initializer_range=0.1, **sizes)
    quantize_(model := transformers.NomicBertModel(config).eval().requires_grad_(False), **arguments)
    if "static" in arguments:
        with pytest.warns(UserWarning, match="only the scales of rows"):
            save(model, tmp_path)
        with pytest.raises(ValueError, match=r"for gemm8\.models\.load"):
            type(model).from_pretrained(tmp_path)
    else:
        save(model, tmp_path)
        assert typical_error(type(model).from_pretrained(tmp_path)(IDS)[0], model(IDS)[0]) < 0.05


def test_they_are_not_asked_to_expand_a_layer_that_is_named_like_a_weight(tmp_path):
    """They would leave it random, as they did Qwen4's block_inject_weight."""
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=0))
    model.inject_weight = torch.nn.Linear(16, 16)
    quantize_(model)
    save(model, tmp_path)
    assert "dequantize" not in model.config.quantization_config


def test_they_refuse_codes_that_are_stored_transposed(tmp_path):
    quantize_(model := tiny("ergo"))
    with pytest.warns(UserWarning, match="only beside a plain weight"):
        save(model, tmp_path)
    with pytest.raises(ValueError, match=r"for gemm8\.models\.load"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
def test_we_load_theirs(preset, tmp_path):
    quantization = compressed_tensors.quantization
    model = tiny_llama()
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = module.weight.shape
            cell = {"tensor": (rows, columns), "channel": (1, columns), "block": (128, 128)}[scheme.weights.strategy]
            amax = torch.nn.functional.max_pool2d(module.weight.abs()[None], cell)[0]
            scale, _ = quantization.utils.calculate_qparams(-amax, amax, scheme.weights)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            if not scheme.input_activations.dynamic:
                module.input_scale.fill_(0.0123)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_both_agree(tmp_path)
