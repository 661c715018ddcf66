"""What saving keeps, what it must not give away, and what it leaves behind."""

import copy
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from model_support import claims, edit_json, edit_tensors, same_state, tiny_llama
from safetensors.torch import load_file, save_file

from gemm8.models import _checkpoint, load, quantize_, save
from gemm8.models.cli import main
from gemm8.nn import Linear

pytestmark = pytest.mark.filterwarnings("ignore:a LlamaForCausalLM does not use")


@pytest.fixture
def source(tmp_path):
    tiny_llama(num_hidden_layers=1).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def converted(source):
    assert main(["quantize", str(source), str(source.with_name("out"))]) == 0
    return source.with_name("out")


def names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp", "lm_head"])
def test_a_model_that_does_not_know_of_its_codes_cannot_save_them_as_floats(part, tmp_path):
    model = tiny_llama(num_hidden_layers=1)
    if part == "lm_head":
        model.lm_head = Linear.from_float(model.lm_head)
    else:
        quantize_(model.get_submodule(part))
    for state in (None, {name: each.cpu().clone() for name, each in model.state_dict().items()}):
        with pytest.raises(ValueError, match=r"8-bit codes.*gemm8\.models\.save"):
            model.save_pretrained(tmp_path / "theirs", state_dict=state)
    with pytest.raises(RuntimeError, match="codes cannot be copied into floats"):
        tiny_llama(num_hidden_layers=1).load_state_dict(model.state_dict(), strict=False)
    save(model, tmp_path / "ours")
    same_state(load(tmp_path / "ours"), model)


@pytest.mark.parametrize(("write", "read"), [(torch.save, torch.load), (save_file, load_file)])
def test_a_state_dict_is_saved_as_plain_tensors(write, read, tmp_path):
    layer, other = (Linear.from_float(torch.nn.Linear(16, 16)) for _ in range(2))
    write(copy.deepcopy(layer.state_dict()), tmp_path / "state")
    other.load_state_dict(state := read(tmp_path / "state"))
    assert {type(each) for each in state.values()} == {torch.Tensor}
    same_state(other, layer)


def test_save_pretrained_saves_the_state_dict_that_it_is_given(tmp_path):
    model, other = (tiny_llama(num_hidden_layers=1, seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    quantize_(model)
    with pytest.raises(ValueError, match="state_dict"):
        model.save_pretrained(tmp_path, state_dict=other.state_dict())
    quantize_(other)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    same_state(load(tmp_path), other)


@pytest.mark.parametrize("write", [save, lambda model, folder: model.save_pretrained(folder)])
def test_the_scales_of_the_cache_and_a_draft_in_its_own_file_come_along(write, source, tmp_path):
    folder, cache = converted(source), {"num_bits": 8, "type": "float", "strategy": "tensor"}
    edit_tensors(folder, scales := {f"model.layers.0.self_attn.{part}_scale": torch.rand(1) for part in "kv"})
    edit_json(folder / "config.json", lambda values: values["quantization_config"].update(kv_cache_scheme=cache))
    save_file({"mtp.fc.weight": torch.randn(8, 8)}, folder / "model_mtp.safetensors")
    save_file({"model.norm.weight": torch.ones(256)}, folder / "model.fp16.safetensors")
    write(load(folder), again := tmp_path / "again")
    assert all(torch.equal(load_file(again / "model.safetensors")[key], scale) for key, scale in scales.items())
    assert json.loads((again / "config.json").read_text())["quantization_config"]["kv_cache_scheme"] == cache
    assert {file.name for file in again.glob("*.safetensors")} == {"model.safetensors", "model_mtp.safetensors"}
    assert not claims(again, "mtp.fc")


@pytest.mark.parametrize("extra", [None, "tensor", "file"])
@pytest.mark.parametrize("change", ["moved", "rewritten"])
def test_a_source_that_is_gone_stops_a_save_that_would_lose_something(change, extra, source, tmp_path):
    if extra == "tensor":
        edit_tensors(source, {"mtp.fc.weight": torch.randn(8, 8)})
    elif extra == "file":
        (source / "tokenizer.json").write_text("{}")
    model = load(source, scheme="int8")
    if change == "moved":
        source.rename(tmp_path / "moved")
    else:
        tiny_llama(num_hidden_layers=2).save_pretrained(source)
    if extra:
        with pytest.raises(ValueError, match=r"moved or changed.*(mtp\.fc|tokenizer)"):
            save(model, tmp_path / "out")
    else:
        save(model, tmp_path / "out")
        same_state(load(tmp_path / "out"), model)


def test_only_the_models_own_files_are_copied(source, tmp_path):
    expected = names(source) | {"tokenizer.json", "sparse_linear.pt"}
    for name in ("tokenizer.json", "sparse_linear.pt", "optimizer.pt", "rng_state_0.pth", "checkpoint-5/config.json"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "notes.txt").write_text("x")
    (source / "data").symlink_to(tmp_path / "records")
    (source / "loop").symlink_to(source)
    assert names(converted(source)) == expected
    (source / "notes.txt").symlink_to(tmp_path / "records" / "notes.txt")
    with pytest.raises(ValueError, match=r"notes\.txt is a link out"):
        save(load(source, scheme="fp8"), tmp_path / "again")


def test_a_folder_of_links_as_in_the_hubs_cache_is_copied(source, tmp_path):
    (source / "tokenizer.json").write_text("{}")
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in source.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert names(converted(snapshot)) == names(source)


def test_no_file_becomes_more_readable(source):
    (source / "private").mkdir(0o700)
    modes = {"model.safetensors": 0o640, "config.json": 0o600, "a.txt": 0o600, "b.txt": 0o644, "private/c.txt": 0o644}
    source.chmod(0o755)
    for name, mode in modes.items():
        (source / name).touch()
        (source / name).chmod(mode)
    before = os.umask(0o022)
    try:
        out = converted(source)
    finally:
        os.umask(before)
    assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes | {"private/c.txt": 0o600}


KILLED = """
import os, runpy, signal, sys
with runpy.run_path(sys.argv[1])["new_folder"](sys.argv[2]) as draft:
    (draft / "0").write_text("a shard")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_the_next_save_clears_a_killed_ones_draft_and_spares_a_running_ones(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, _checkpoint.__file__, out]).returncode == -signal.SIGKILL
    assert list(out.glob(".*"))
    with _checkpoint.new_folder(tmp_path / "running") as draft:
        converted(source)
        assert draft.exists()
    assert not list(tmp_path.rglob(".*"))
