"""What saving keeps, what it must not give away, and what it leaves behind."""

import copy
import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from model_support import claims, edit_json, edit_tensors, same_state, tiny_llama
from safetensors.torch import load_file, save_file

from gemm8.models import Gemm8Config, _checkpoint, capture_, load, load_config, quantize_, save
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


@pytest.mark.parametrize("skip", ["lm_head", ()])
def test_save_pretrained_saves_the_state_dict_that_it_is_given(skip, tmp_path):
    model, other = (tiny_llama(num_hidden_layers=1, seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    quantize_(model, skip=skip)
    with pytest.raises(ValueError, match="state_dict"):
        model.save_pretrained(tmp_path, state_dict=other.state_dict())
    quantize_(other, skip=skip)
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


def quantized(seed=0, scheme="fp8"):
    quantize_(model := tiny_llama(num_hidden_layers=1, seed=seed), scheme)
    return model


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_casts_and_decodes_itself(clone, tmp_path):
    capture_(model := quantized(scheme="int8"))
    twin = clone(clone(model))
    twin._modules = twin._modules | {"lm_head": quantized(1).lm_head}
    for name, each in {"model": model, "twin": twin}.items():
        each.save_pretrained(tmp_path / name)
        same_state(load(tmp_path / name), each)
        assert each.float() is each.get_compiled_call(None).model is each


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("sizes", [("1GB", "300KB"), ("300KB", "1GB")])
def test_save_pretrained_replaces_the_checkpoint_of_a_used_folder(sizes, tmp_path):
    tiny_llama(num_hidden_layers=1, seed=1).save_pretrained(used := tmp_path / "used", max_shard_size=sizes[0])
    (used / "hf_quant_config.json").write_text('{"quant_algo": "FP8"}')
    (used / "notes.txt").touch()
    (used / "config.json").chmod(0o600)
    for folder in (used, tmp_path / "new"):
        (model := quantized()).save_pretrained(folder, max_shard_size=sizes[1])
    assert names(used) == names(tmp_path / "new") | {"notes.txt"}
    assert (used / "config.json").stat().st_mode & 0o777 == 0o600
    same_state(load(used), model)


@pytest.mark.parametrize("step", ["writing", "renaming"])
def test_a_save_pretrained_that_fails_leaves_the_old_checkpoint(step, source, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.parent.name == "files" and path.name == "config.json":
            raise OSError("No space left on device")
        return rename(path, target)

    model, before = load(source, scheme="fp8"), contents(source)
    if step == "writing":
        model.generation_config.temperature = 0.5  # transformers refuses it once it has written config.json
    else:
        monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises((ValueError, OSError), match=r"temperature|No space"):
        model.save_pretrained(source)
    assert contents(source) == before


def test_save_pretrained_into_the_source_can_be_repeated(source, tmp_path):
    edit_tensors(source, draft := {"mtp.fc.weight": torch.randn(8, 8)})
    model = load(source, scheme="fp8")
    model.save_pretrained(source, max_shard_size="300KB")
    model.save_pretrained(source)
    save(model, tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["mtp.fc.weight"], draft["mtp.fc.weight"])
    same_state(load(source), model)


def test_save_pretrained_does_not_write_through_links_or_widen_access(source, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in source.iterdir():
        file.chmod(0o600)
        (snapshot / file.name).symlink_to(file)
    model, before = load(snapshot, scheme="fp8"), contents(source)
    for folder in (tmp_path / "out", snapshot):
        model.save_pretrained(folder)
        assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    assert contents(source) == before


def test_variants_share_a_folder_only_if_one_config_describes_them(source, tmp_path):
    models, before = {None: quantized(0), "b": quantized(1)}, contents(source)
    with pytest.raises(FileExistsError, match=r"holds model\.safetensors"):
        models["b"].save_pretrained(source, variant="b")
    assert contents(source) == before
    for variant, model in models.items():
        model.save_pretrained(tmp_path, variant=variant, max_shard_size="300KB")
    for variant, model in models.items():
        same_state(load(tmp_path, variant=variant), model)
        same_state(type(model).from_pretrained(tmp_path, variant=variant, config=load_config(tmp_path)), model)


@pytest.mark.parametrize("config_of", [load_config, lambda folder: load(folder).config])
def test_an_edited_config_that_is_saved_back_keeps_the_checkpoints_format(config_of, tmp_path):
    save(quantized(), tmp_path)
    scheme = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 7.0}
    edit_json(tmp_path / "config.json", lambda values: values.update(quantization_config=scheme))
    (config := config_of(tmp_path)).max_position_embeddings = 99
    config.save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert (written["max_position_embeddings"], written["quantization_config"]) == (99, scheme)


def test_generation_settings_survive_from_an_old_config_and_beside_a_compile_config(source, tmp_path):
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", lambda values: values.update(num_beams=3))
    model = load(source, scheme="fp8")
    model.generation_config.compile_config = transformers.CompileConfig()
    save(model, tmp_path / "out")
    assert load(tmp_path / "out").generation_config.num_beams == 3
    edit_json(tmp_path / "out" / "generation_config.json", lambda values: values.update(max_new_tokens="5"))
    with pytest.raises(ValueError, match=r"generation_config\.json has a bad"):
        load(tmp_path / "out")


def test_the_weights_that_the_config_names_are_the_ones_read(source):
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    tiny_llama(num_hidden_layers=1, seed=1).save_pretrained(source)
    edit_json(source / "config.json", lambda values: values.update(transformers_weights="tuned.safetensors"))
    same_state(load(source), tiny_llama(num_hidden_layers=1))
    same_state(load(converted(source)), quantized())


def test_load_takes_the_options_of_from_pretrained(source):
    (other := tiny_llama(torch.bfloat16, num_hidden_layers=1, seed=1)).save_pretrained(source / "other")
    same_state(load(source, subfolder="other"), other)
    model, report = load(source, torch_dtype=torch.float16, max_position_embeddings=99, output_loading_info=True)
    assert (model.dtype, model.config.max_position_embeddings) == (torch.float16, 99)
    assert not report["missing_keys"]


def test_the_revision_that_is_asked_for_is_loaded_and_saved(tmp_path, monkeypatch):
    def download(repo_id, *, allow_patterns, ignore_patterns=(), revision="main", cache_dir, token):
        for name in filter_repo_objects(
            names(tmp_path / revision), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (target := cache_dir / revision / name).parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                target.write_bytes((tmp_path / revision / name).read_bytes())
        return cache_dir / revision

    for seed, revision in enumerate(["main", "v2"]):
        quantized(seed).save_pretrained(tmp_path / revision / "fp8", max_shard_size="300KB")
        (tmp_path / revision / "fp8" / "tokenizer.json").write_text(revision)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = load("some/model", revision="v2", subfolder="fp8", cache_dir=tmp_path / "cache", token="a secret")
    same_state(model, quantized(1))
    assert b"a secret" not in pickle.dumps(model)
    save(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "v2"


def test_from_pretrained_takes_no_codes_for_values(tmp_path):
    save(model := quantized(), tmp_path)
    edit_tensors(
        tmp_path, {"model.layers.0.mlp.up_proj.weight": model.model.layers[0].mlp.up_proj.weight.codes.float()}
    )
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale has no place"):
        type(model).from_pretrained(tmp_path, config=load_config(tmp_path))
    edit_json(tmp_path / "config.json", lambda values: values.pop("quantization_config"))  # as ModelOpt leaves it
    with pytest.raises(ValueError, match="8 bits already"):
        type(model).from_pretrained(tmp_path, quantization_config=Gemm8Config())


def test_other_saves_of_the_model_stay_behind_but_a_smaller_draft_comes_along(source):
    tiny_llama(num_hidden_layers=1, intermediate_size=64).save_pretrained(source / "draft")
    expected = names(source)
    assert main(["quantize", str(source), str(source / "fp8")]) == 0
    save_file({"model.norm.weight": torch.ones(256)}, source / "backup.safetensors")
    assert names(converted(source)) == expected


@pytest.mark.parametrize("linked", ["1_Pooling", "1_Pooling/config.json"])
def test_the_subfolders_of_a_folder_of_links_are_copied(linked, source, tmp_path):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    for name in ("config.json", "generation_config.json", "model.safetensors", linked):
        (link := tmp_path / "links" / name).parent.mkdir(exist_ok=True)
        link.symlink_to(source / name)
    assert names(converted(tmp_path / "links")) == names(source)


def test_a_file_system_without_locks_takes_a_save(source, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(_checkpoint.fcntl, "flock", flock)
    assert names(converted(source)) == names(source)
