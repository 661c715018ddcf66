"""Checkpoint folders: JSON and safetensors files, read and written a tensor at a time."""

import copy
import fcntl
import json
import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
ADAPTER = "adapter_config.json"
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_CODE_TYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_LOCK = "lock"
SHARD_BYTES = 1 << 30  # a shard is gathered in memory before it is written

Source = str | os.PathLike[str]


@contextmanager
def explaining(failure: str, *caught: type[Exception], kind: type[Exception] = ValueError) -> Iterator[None]:
    """Says which file or tensor another library's error is about."""
    try:
        yield
    except caught as error:
        raise kind(f"{failure}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        values[key] = value
    return values


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with explaining(f"{path} is not valid JSON", ValueError, RecursionError):
        values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds a {type(values).__name__}: expected a JSON object")
    return values


def _download(repo_id: str, **which: Any) -> Path:
    caught = OSError, huggingface_hub.errors.HFValidationError
    with explaining(f"{repo_id} is not a folder, and the Hub did not give it", *caught, kind=FileNotFoundError):
        return Path(huggingface_hub.snapshot_download(repo_id, **which))


def _inside(name: Any, subject: str) -> str:
    """Links are followed, since the Hub's cache is made of them. A Windows path splits at either slash."""
    path = PureWindowsPath(name if isinstance(name, str) else "")
    if path.anchor or ".." in path.parts or not path.name.endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(f"{subject} in {name!r}: expected a safetensors file inside the folder")
    return str(name)


def names_of(variant: str | None) -> tuple[str, str]:
    """The file that has all the weights, and the index that stands in its place if they are in shards."""
    return (f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json") if variant else (WEIGHTS, INDEX)


def variant_of(file: str) -> str | None:
    """The `variant` that `save_pretrained` has put in the name of this file of weights."""
    match = re.fullmatch(r"model\.(?!safetensors)(.+?)(-\d+-of-\d+)?\.safetensors", file)
    return match[1] if match else None


def _open(path: Path) -> Any:
    """A mapping would count twice towards memory, and would tie the model to the file."""
    with explaining(f"{path} is truncated or damaged", safetensors.SafetensorError):
        return safetensors.safe_open(path, "pt", backend="pread")


def codes_in(path: Path) -> list[str]:
    """The 8-bit weights of a file, if it is a safetensors file."""
    keys = (file := _open(path)).keys() if path.suffix == ".safetensors" else []
    return [key for key in keys if key.endswith(".weight") and file.get_slice(key).get_dtype() in _CODE_TYPES]


class Checkpoint:
    """A folder, or a Hub repository of which only configs and safetensors weights are fetched at first."""

    def __init__(self, source: Source, *, subfolder: str = "", variant: str | None = None, **hub: Any) -> None:
        root, self.subfolder, self.variant = Path(source).expanduser().absolute(), Path(subfolder or ""), variant
        self.hub: dict[str, Any] = {}  # the arguments with which the Hub gives more of the same commit
        if not root.is_dir():
            if root.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
                raise FileNotFoundError(f"{source} is not a folder")
            first = [
                str(self.subfolder / name) for name in (CONFIG, GENERATION, MODELOPT, ADAPTER, "*.safetensors.*json")
            ]
            root = _download(source, allow_patterns=first, **hub)
            self.hub = hub | {"repo_id": source, "revision": root.name}
        self.folder = root / self.subfolder
        if (config := read_json(self.folder / CONFIG)) is None:
            raise FileNotFoundError(f"{Path(source, self.subfolder)} has no {CONFIG}")
        self.config = config
        single, self.index = names_of(variant)
        if (named := config.get("transformers_weights")) is not None:
            single = _inside(named, f"{CONFIG} puts the weights").removesuffix(".index.json")
            self.index = f"{single}.index.json"
        places = {} if (self.folder / (named or single)).exists() and named != self.index else self._places()
        self.shards = shards = sorted(set(places.values())) or [single]
        self.fetch(shards)

        self.shadowed: list[str] = []  # the tensors of which a later file than the index names has another copy
        self._files: dict[str, Any] = {}
        for shard in shards:
            path = self.folder / shard
            if not path.is_file():
                raise FileNotFoundError(f"{source} has no {shard} (only safetensors weights are read)")
            file = _open(path)
            for key in file.keys():  # noqa: SIM118 - not a dict
                if key not in self._files or places.get(key) == shard:
                    self._files[key] = file
                elif key not in places:
                    raise ValueError(f"{key} is in two files of {source}, and {self.index} names neither")
                else:
                    self.shadowed.append(key)

    def fetch(self, wanted: Iterable[str], unwanted: Iterable[str] = ()) -> None:
        if self.hub:
            allowed, ignored = ([str(self.subfolder / name) for name in names] for names in (wanted, unwanted))
            _download(allow_patterns=allowed, ignore_patterns=ignored, **self.hub)

    def beside(self, file: Path) -> "Checkpoint":
        """The tensors of one file of the folder, which the index need not list."""
        other, opened = copy.copy(self), _open(self.folder / file)
        other._files = dict.fromkeys(opened.keys(), opened)
        return other

    def stamp(self) -> list[tuple[int, int]]:
        """Changes when the weights are written."""
        return [(each.st_size, each.st_mtime_ns) for each in (os.stat(self.folder / name) for name in self.shards)]

    def _places(self) -> dict[str, str]:
        if (index := read_json(self.folder / self.index)) is None:
            return {}
        if not isinstance(places := index.get("weight_map"), dict):
            raise ValueError(f"{self.index}: weight_map is {places!r}: expected an object")
        return {key: _inside(shard, f"{self.index} puts {key}") for key, shard in places.items()}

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

    def float_type(self, key: str) -> torch.dtype | None:
        """None for codes, and for integers."""
        return _FLOAT_TYPES.get(self.type_of(key))

    def is_8_bit(self, key: str) -> bool:
        return key in self and self.type_of(key) in _CODE_TYPES and len(self.lazy(key).get_shape()) > 1

    def blank(self, key: str) -> torch.Tensor:
        """Stands for a tensor of codes, on the meta device."""
        dtype = _CODE_TYPES.get(self.type_of(key)) or self.read(key).dtype
        return torch.empty(self.lazy(key).get_shape(), dtype=dtype, device="meta")

    def read(self, key: str) -> torch.Tensor:
        if key not in self:
            raise ValueError(f"{key} is missing from {self.folder}")
        with explaining(f"{key} cannot be read from {self.folder}", safetensors.SafetensorError):
            tensor: torch.Tensor = self._files[key].get_tensor(key)
        return tensor


def _check_free(path: Path, draft: Path | None = None) -> None:
    inside = next((each.name for each in path.iterdir() if each != draft), None) if path.is_dir() else None
    if inside or (path.exists() and not path.is_dir()):
        holding = f", and holds {inside}" if inside else ""
        raise FileExistsError(f"{path} exists{holding}: a checkpoint is written only to a new or empty folder")


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Python's default ends the process with no cleaning up. A program's own handlers are left alone."""
    numbers = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) * (threading.current_thread() is threading.main_thread())
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _clear_abandoned(folder: Path) -> None:
    """Removes the drafts of writers that were killed. One that still runs holds its draft's lock."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if not draft.is_symlink() and draft.stat().st_uid == os.geteuid():
                with (draft / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(draft)


@contextmanager
def new_folder(folder: Source, replacing: Iterable[str] | None = None) -> Iterator[Path]:
    """Gives a draft, whose files appear in `folder` once they are whole. Until then no other user can reach them.

    A folder that exists may be a mount point, a working directory or private, so it is filled and not replaced. It must
    be empty unless `replacing` is given. Those files then go, and so do the ones that the draft has anew.
    """
    path = Path(folder).expanduser().resolve()
    for place in (path, path.parent):
        _clear_abandoned(place)
    if replacing is None:
        _check_free(path)
    hidden = (path if path.exists() else path.parent) / f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    draft, moved = hidden / "files", list[tuple[Path, Path]]()
    with _unwinding_on_signals():
        try:
            hidden.mkdir(0o700, parents=True)
            with (hidden / _LOCK).open("a") as lock:
                with suppress(OSError):  # where a file system has no locks, no writer clears another's draft
                    fcntl.flock(lock, fcntl.LOCK_EX)
                draft.mkdir()
                yield draft
                for file in filter(Path.is_file, draft.rglob("*")):
                    with file.open("rb") as opened:
                        os.fsync(opened.fileno())
                    if (old := path / file.relative_to(draft)).exists():
                        file.chmod(file.stat().st_mode & (old.stat().st_mode | 0o700))
                if replacing is None:
                    _check_free(path, hidden)
                if hidden.parent != path:
                    draft.rename(path)
                    return
                # Loaders start from the config, so the old one goes first and the new one comes last.
                names = sorted(os.listdir(draft), key=lambda name: name == CONFIG)
                going = enumerate(dict.fromkeys([*reversed(names), *(replacing or ())]))
                moves = [(path / name, hidden / str(number)) for number, name in going if os.path.lexists(path / name)]
                for start, end in (*moves, *((draft / name, path / name) for name in names)):
                    moved.append((start, end))
                    start.rename(end)
                moved.clear()
        finally:
            for start, end in reversed(moved):
                if not os.path.lexists(start):
                    end.rename(start)
            shutil.rmtree(hidden, ignore_errors=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_file(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    with explaining(f"cannot write {path}", safetensors.SafetensorError, kind=OSError):
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def write_tensors(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        write_file(folder / str(len(shards)), held)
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
