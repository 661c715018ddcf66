"""Checkpoint folders: JSON and safetensors files, read and written a tensor at a time."""

import json
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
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
TOKENIZERS = ("tokenizer*", "vocab*", "*.model")
# The float weights again, for other frameworks and runtimes.
WEIGHT_COPIES = (
    *("model*.safetensors*", "pytorch_model*.bin*", "tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot"),
    *("consolidated*", "*.gguf", "*.onnx", "*.onnx_data", "*.tflite"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_CODE_TYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}
SHARD_BYTES = 1 << 30  # a shard is gathered in memory before it is written

Source = str | os.PathLike[str]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        values[key] = value
    return values


def _download(repository: str, **which: Any) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, **which))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise FileNotFoundError(f"{repository} is not a folder, and the Hub did not give it: {error}") from error


class Checkpoint:
    """A folder, or a Hub repository of which only configs and safetensors weights are fetched at first."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.folder = Path(source).expanduser().absolute()
        self.repository = None if self.folder.is_dir() else str(source)
        if self.repository:
            if self.folder.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
                raise FileNotFoundError(f"{source} is not a folder")
            self.folder = _download(source, revision=revision, allow_patterns=[CONFIG, GENERATION, MODELOPT, INDEX])
        if (config := self.json(CONFIG)) is None:
            raise FileNotFoundError(f"{source} has no {CONFIG}")
        self.config = config
        places = self._index()
        self._shards = shards = sorted(set(places.values())) or [WEIGHTS]
        self.fetch(allow_patterns=shards)

        self.shadowed: list[str] = []  # the tensors of which a later file than the index names has another copy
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
                if key not in self._files or places.get(key) == shard:
                    self._files[key] = file
                elif key not in places:
                    raise ValueError(f"{key} is in two files of {source}, and {INDEX} names neither")
                else:
                    self.shadowed.append(key)

    def fetch(self, **which: Any) -> None:
        if self.repository:
            _download(self.repository, revision=self.folder.name, **which)

    def companions(self) -> list[Path]:
        """The files besides the config and the weights, such as a tokenizer's, relative to the folder."""
        others = (CONFIG, MODELOPT, *self._shards, *WEIGHT_COPIES, ".*", "*/.*")
        self.fetch(ignore_patterns=list(others))
        files = (
            Path(folder, name).relative_to(self.folder)
            for folder, _, names in os.walk(self.folder, followlinks=True)
            for name in names
        )
        kept = (file for file in files if not any(fnmatchcase(file.as_posix(), pattern) for pattern in others))
        return sorted(file for file in kept if (self.folder / file).is_file())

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

    def _index(self) -> dict[str, str]:
        if (self.folder / WEIGHTS).exists() or (index := self.json(INDEX)) is None:
            return {}
        places = index.get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{INDEX}: weight_map is {places!r}: expected an object")
        for key, shard in places.items():
            # Links are followed, since the Hub's cache is made of them. A Windows path splits at either slash.
            path = PureWindowsPath(shard if isinstance(shard, str) else "")
            if path.anchor or ".." in path.parts or path.suffix != ".safetensors":
                raise ValueError(f"{INDEX} puts {key} in {shard!r}: expected a safetensors file inside the folder")
        return places

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def lazy(self, key: str) -> Any:
        """Reads the tensor when it is indexed."""
        return self._files[key].get_slice(key)

    def shapes(self) -> dict[str, torch.Size]:
        return {key: torch.Size(self.lazy(key).get_shape()) for key in self}

    def type_of(self, key: str) -> str:
        """safetensors' name for the type, such as "BF16"."""
        return str(self.lazy(key).get_dtype())

    def is_codes(self, key: str) -> bool:
        return self.type_of(key) not in FLOAT_TYPES

    def blank(self, key: str) -> torch.Tensor:
        """Stands for a tensor of codes, on the meta device."""
        dtype = _CODE_TYPES.get(self.type_of(key)) or self.read(key).dtype
        return torch.empty(self.lazy(key).get_shape(), dtype=dtype, device="meta")

    def read(self, key: str) -> torch.Tensor:
        if key not in self:
            raise ValueError(f"{key} is missing from {self.folder}")
        try:
            tensor: torch.Tensor = self._files[key].get_tensor(key)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{key} cannot be read from {self.folder}: {error}") from None
        return tensor


def _check_free(path: Path, draft: Path | None = None) -> None:
    inside = next((each.name for each in path.iterdir() if each != draft), None) if path.is_dir() else None
    if inside or (path.exists() and not path.is_dir()):
        holding = f", and holds {inside}" if inside else ""
        raise FileExistsError(f"{path} exists{holding}: a checkpoint is written only to a new or empty folder")


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Python's default ends the process with no cleaning up. A program's own handler is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def new_folder(folder: Source) -> Iterator[Path]:
    """Gives a draft, whose files appear in `folder` once they are whole.

    A folder that exists may be a mount point, a working directory or private, so it is filled and not replaced.
    """
    path = Path(folder).expanduser().resolve()
    _check_free(path)
    draft = (path if path.exists() else path.parent) / f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    moved: list[Path] = []
    with _unwinding_on_sigterm():
        try:
            draft.mkdir(parents=True)
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            _check_free(path, draft)
            if draft.parent != path:
                draft.rename(path)
            else:
                for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == CONFIG):  # loaders start from it
                    moved.append(entry)
                    entry.rename(path / entry.name)
                moved.clear()
        finally:
            for entry in moved:
                if not entry.exists():
                    (path / entry.name).rename(entry)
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
