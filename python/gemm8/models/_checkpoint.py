"""Checkpoint folders: JSON and safetensors files, read and written a tensor at a time."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import safetensors
import safetensors.torch
import torch

CONFIG = "config.json"
GENERATION = "generation_config.json"
MODELOPT = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "chat_template.jinja",
)
SHARD_BYTES = 1 << 30  # a shard is gathered in memory before it is written

Source = str | os.PathLike[str]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        values[key] = value
    return values


def _download(repository: str, names: Iterable[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(names)))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise FileNotFoundError(f"{repository} is not a folder, and the Hub did not give it: {error}") from error


class Checkpoint:
    """A folder, or a Hub repository of which only configs, tokenizer and safetensors weights are fetched."""

    def __init__(self, source: Source) -> None:
        self.folder = Path(source).expanduser()
        remote = not self.folder.is_dir()
        if remote and (self.folder.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~"))):
            raise FileNotFoundError(f"{source} is not a folder")
        if remote:
            self.folder = _download(str(source), (CONFIG, GENERATION, MODELOPT, INDEX, *TOKENIZER))
        if (config := self.json(CONFIG)) is None:
            raise FileNotFoundError(f"{source} has no {CONFIG}")
        self.config = config
        shards = self._shards()
        if remote:
            self.folder = _download(str(source), shards)

        self._files: dict[str, Any] = {}
        for shard in shards:
            path = self.folder / shard
            if not path.is_file():
                raise FileNotFoundError(f"{source} has no {shard} (only safetensors weights are read)")
            try:  # a mapping would count twice towards memory, and would tie the model to the file
                file = safetensors.safe_open(path, "pt", backend="pread")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            for key in file.keys():  # noqa: SIM118 - not a dict
                if self._files.setdefault(key, file) is not file:
                    raise ValueError(f"{key} is in two files of {source}")

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not path.exists():
            return None
        try:
            values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} holds a {type(values).__name__}: expected a JSON object")
        return values

    def _shards(self) -> list[str]:
        if (self.folder / WEIGHTS).exists() or (index := self.json(INDEX)) is None:
            return [WEIGHTS]
        places = index.get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{INDEX}: weight_map is {places!r}: expected an object")
        for key, shard in places.items():
            # Links are followed, since the Hub's cache is made of them. A Windows path splits at either slash.
            path = PureWindowsPath(shard if isinstance(shard, str) else "")
            if path.anchor or ".." in path.parts or path.suffix != ".safetensors":
                raise ValueError(f"{INDEX} puts {key} in {shard!r}: expected a safetensors file inside the folder")
        return sorted(set(places.values()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def type_of(self, key: str) -> str:
        """safetensors' name for the type, such as "BF16"."""
        return str(self._files[key].get_slice(key).get_dtype())

    def read(self, key: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = self._files[key].get_tensor(key)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{key} cannot be read from {self.folder}: {error}") from None
        return tensor


def check_free(folder: Source) -> Path:
    path = Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists: a checkpoint is written only to a new or empty folder")
    return path


@contextmanager
def new_folder(folder: Source) -> Iterator[Path]:
    """Gives a draft beside `folder`, which takes its name once it is whole."""
    path = check_free(folder)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        draft.rename(path)  # fails if another writer has filled the folder
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_tensors(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        try:
            safetensors.torch.save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {folder.parent}: {error}") from None
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and held_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            held_bytes = 0
        # A copy, since safetensors refuses tensors that share memory.
        held[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    places: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        (folder / str(number)).rename(folder / name)
        places.update(dict.fromkeys(keys, name))
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": places})
