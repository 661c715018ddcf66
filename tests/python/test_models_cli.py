"""gemm8-model, the manual's first lines and the model benchmark. Those marked `hub` download distilgpt2."""

import importlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from model_support import SCHEMES, claims, edit_json, edit_tensors, same_state, tiny_llama
from safetensors.torch import load_file

from gemm8.models import _checkpoint, load, quantize_
from gemm8.models.cli import main

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "LICENSE"
hub = pytest.mark.skipif(huggingface_hub.constants.HF_HUB_OFFLINE, reason="HF_HUB_OFFLINE is set")


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def source(tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], vocab_size=300, show_progress=False)
    tiny_llama(tie_word_embeddings=True).save_pretrained(folder := tmp_path / "float")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("skip", [["lm_head"], []])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_streaming_writes_what_quantize_makes(scheme, skip, source, tmp_path):
    assert run("quantize", source, tmp_path / "out", "--scheme", scheme, "--skip", *skip) == 0
    model = load(source)
    quantize_(model, scheme, skip)
    same_state(load(tmp_path / "out"), model)
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("options", [[], ["--static", "--calibration", TEXT, "--tokens", 32]], ids=["stream", "whole"])
def test_what_is_not_quantized_arrives_as_it_was(options, source, tmp_path, capsys):
    edit_json(source / "config.json", lambda values: values.update(dtype="bfloat16"))
    edit_tensors(source, {"mtp.fc.weight": torch.randn(8, 8)})
    files = {"modules.json": "[]", "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "x"}
    for name, text in (files | {"pytorch_model.bin": "", ".git/HEAD": ""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    (out := tmp_path / "out").mkdir(0o700)
    before = out.stat()
    assert run("quantize", source, out, "--skip", "lm_head", "layers.0.mlp", "MLP", *options) == 0
    assert re.search(
        r"'MLP', which names no layer.*left in float.*layers\.0\.mlp\.up_proj", capsys.readouterr().err, re.S
    )
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert {name: (out / name).read_text() for name in files} == files
    assert not [*out.glob(".*"), *out.glob("*.bin")]
    written = load_file(out / "model.safetensors")
    for key, tensor in load_file(source / "model.safetensors").items():
        coded = written[key].element_size() == 1
        assert coded or (written[key].dtype == tensor.dtype and torch.equal(written[key], tensor)), key
        assert "embed" in key or tensor.ndim == 1 or claims(out, key.removesuffix(".weight")) == coded, key


def test_a_pipe_is_read_no_further_than_the_tokens_need(source, tmp_path, capsys):
    assert run("quantize", source, done := tmp_path / "done") == 0
    with subprocess.Popen(["yes", "the quick brown fox"], stdout=subprocess.PIPE) as endless:
        assert run("eval", source, done, "--tokens", 20, "--text", f"/dev/fd/{endless.stdout.fileno()}") == 0
    assert "19 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(number, exists, request, source, tmp_path, monkeypatch):
    before = signal.signal(number, signal.SIG_DFL)  # nohup ignores SIGHUP
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(_checkpoint, "write_json", lambda *_: signal.raise_signal(number))
    (disk := tmp_path / "disk").mkdir()
    with pytest.raises(SystemExit, match=str(128 + number)):
        run("quantize", source, disk if exists else disk / "out")
    assert not list(disk.iterdir())
    assert signal.getsignal(number) == signal.SIG_DFL


def test_eval_agrees_with_transformers_and_with_the_imitation(source, tmp_path, capsys):
    options = {"fp8": [], "fp8-block": [], "int8": ["--calibration", TEXT, "--tokens", 64, "--static", "--smooth"]}
    folders = [tmp_path / scheme for scheme in options]
    for folder in folders:
        assert run("quantize", source, folder, "--scheme", folder.name, *options[folder.name]) == 0
    capsys.readouterr()
    plot = tmp_path / "errors.png"
    assert run("eval", source, *folders, "--text", TEXT, "--tokens", 64, "--imitate", "--json", "--plot", plot) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens"] == 63
    assert plot.read_bytes().startswith(b"\x89PNG")

    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT.read_text(), return_tensors="pt").input_ids[:, :64]
    dense = transformers.AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids)
    assert report["perplexity"] == pytest.approx(dense.loss.exp().item(), rel=1e-4)
    for folder in folders:
        row, output = report["models"][str(folder)], load(folder)(ids, labels=ids)
        p, q = (torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in (dense, output))
        assert row["perplexity_ratio"] == pytest.approx((output.loss - dense.loss).exp().item(), rel=1e-4)
        assert row["kl_divergence"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=0.01)
        assert row["top1_agreement"] == pytest.approx((p.mode == q.mode).float().mean().item())
        assert len(row["layer_errors"]) == 2
        assert row["layer_errors"] == pytest.approx(report["models"][f"{folder} (imitated)"]["layer_errors"], rel=0.05)


def test_a_mistake_costs_one_line_and_leaves_nothing(source, tmp_path, capsys):
    def fails(message, *arguments):
        before = set(tmp_path.rglob("*"))
        assert run(*arguments) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert set(tmp_path.rglob("*")) == before

    out, done, text = tmp_path / "out", tmp_path / "done", tmp_path / "text"
    assert run("quantize", source, done) == 0
    fails("exists", "quantize", source, source)
    fails("is not a folder", "quantize", tmp_path / "absent", out)
    fails("quantized already", "quantize", done, out)
    fails("need --calibration", "quantize", source, out, "--static")
    fails("no 8-bit layer", "eval", source, source, "--text", TEXT)
    config = transformers.T5Config(vocab_size=9, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    fails("is an encoder-decoder", "quantize", tmp_path / "t5", out, "--smooth", "--calibration", TEXT)
    text.write_bytes(b"")
    fails("holds 0 tokens", "eval", source, done, "--text", text)
    text.write_bytes("café au lait".encode("latin-1"))
    fails("not UTF-8", "eval", source, done, "--text", text)
    edit_tensors(source, {"model.layers.1.mlp.up_proj.weight": torch.full((384, 256), torch.inf)})
    fails("up_proj.weight holds a NaN or an infinity", "quantize", source, out)


def test_a_model_that_cannot_run_the_text_is_named(source, tmp_path, capsys):
    def calibrated(name, model):
        model.save_pretrained(source)
        status = run("quantize", source, tmp_path / name, "--static", "--calibration", TEXT, "--tokens", 100)
        return status and capsys.readouterr().err.splitlines()[-1]

    short = transformers.MptConfig(vocab_size=300, d_model=32, n_layers=1, n_heads=2, max_seq_len=32)
    assert calibrated("short", transformers.MptForCausalLM(short)) == 0
    assert "vocab_size is 50" in calibrated("small", tiny_llama(vocab_size=50))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPConfig(text_config=sizes | {"vocab_size": 300}, vision_config=sizes)
    assert "failed on a text alone" in calibrated("clip", transformers.CLIPModel(clip))
    assert calibrated("headless", tiny_llama().model) == 0
    tiny_llama().save_pretrained(source)
    assert run("eval", source, tmp_path / "headless", "--text", TEXT) == 1
    assert "is a LlamaModel" in capsys.readouterr().err


@hub
@pytest.mark.slow
def test_distilgpt2_keeps_its_perplexity(tmp_path, capsys):
    name = "distilbert/distilgpt2"
    same_state(load(name), transformers.AutoModelForCausalLM.from_pretrained(name))
    assert run("quantize", name, tmp_path / "fp8") == 0
    capsys.readouterr()
    assert run("eval", name, tmp_path / "fp8", "--text", TEXT, "--tokens", 512, "--json") == 0
    (row,) = json.loads(capsys.readouterr().out)["models"].values()
    assert 0 < row["kl_divergence"] < 0.05
    assert row["perplexity_ratio"] < 1.05


@hub
@pytest.mark.slow
def test_the_manuals_first_lines_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text(), re.DOTALL)[1], {})
    assert re.match(r"The capital of France is( [a-zA-Z]+){2}", capsys.readouterr().out)


def test_the_benchmarks_contenders_compute_one_model(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setattr(sys, "argv", ["model.py", "--tiny", "--context", "16", "--json", str(tmp_path / "json")])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert importlib.import_module("model").main() == 0
    for case in json.loads((tmp_path / "json").read_text())["results"].values():
        assert len(case) == (6 if device == "cuda" else 4)
        assert min(contender["logits_cosine"] for contender in case.values()) > 0.99


def test_the_generation_benchmark_runs_every_form(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    arguments = "tiny", "--prompt", "8", "--steps", "4", "--batches", "2", "--json", str(tmp_path / "json")
    monkeypatch.setattr(sys, "argv", ["model_generate.py", *arguments])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # on a GPU it would compile for a minute
    assert importlib.import_module("model_generate").main() == 0
    results = json.loads((tmp_path / "json").read_text())["results"]
    assert len(results) == 6
    assert min(min(speeds) for speeds in results.values()) > 0
