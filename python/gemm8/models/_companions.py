"""Decides which of a checkpoint's other files, such as a tokenizer's, belong to the model, and who may read them."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from gemm8.models import _choose
from gemm8.models._checkpoint import CONFIG, INDEX, MODELOPT, Checkpoint

TOKENIZERS = ("tokenizer*", "vocab*", "*.model")
_OWN_FORMAT = (CONFIG, MODELOPT, INDEX, "model.safetensors.index.*", "model*-of-*.safetensors", ".*", "*/.*")
# The float weights again, for other frameworks and runtimes.
_WEIGHT_COPIES = (
    *("pytorch_model*.bin*", "tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot", "consolidated*"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.tflite", "onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)
_TRAINING = tuple(
    prefix + pattern
    for prefix in ("", "*/")
    for pattern in (
        *("optim*.pt", "optim*.pth", "optim*.bin", "optim*.safetensors", "optimizer*/*", "*_states*.p*", "rng_state*"),
        *("scheduler.pt", "scheduler.bin", "scaler.pt", "sampler.bin", "training_args.*", "trainer_*", "latest"),
        *("checkpoint[-_]*/*", "checkpoints/*", "global_step*/*", "runs/*", "logs/*", "wandb/*", "mlruns/*"),
        *("*.ckpt", "*.distcp", "*.tfevents*", "*.log", "*.csv", "*.jsonl", "*.parquet", "*.arrow"),
    )
)


def _matches(file: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(file.as_posix(), pattern) for pattern in patterns)


def _entries(source: Checkpoint) -> Iterator[Path]:
    """The files and the links to folders, which are not followed."""
    for folder, folders, files in os.walk(source.folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        linked = [name for name in folders if Path(folder, name).is_symlink()]
        yield from (Path(folder, name).relative_to(source.folder) for name in (*sorted(files), *linked))


def files(source: Checkpoint) -> list[Path]:
    """The model's files besides its config and weights, relative to its folder."""
    unwanted = (*source.shards, *_OWN_FORMAT, *_WEIGHT_COPIES)
    source.fetch(ignore_patterns=[*unwanted, *_TRAINING])
    # In the Hub's cache, and in a folder of links, the model's files lie beside its real config or weights.
    homes = {(source.folder / name).resolve().parent for name in (CONFIG, *source.shards)}
    kept, left = [], []
    for file in (each for each in _entries(source) if not _matches(each, unwanted)):
        real = (source.folder / file).resolve()
        own = real.parent in homes or real.is_relative_to(source.folder.resolve())
        if _matches(file, _TRAINING) or not real.is_file() or real.name.startswith("."):
            left.append(file)
        elif not own:
            raise ValueError(f"{source.folder / file} is a link out of the model's folder: copy it in, or remove it")
        elif not (_matches(file, ("model*.safetensors",)) and set(source.beside(file)) <= set(source)):
            kept.append(file)
    if left:
        names = dict.fromkeys(file.parts[0] for file in left)
        _choose.LOG.info(f"not copied, since they are links to folders or come from training: {', '.join(names)}")
    return kept


def restrict(copy: Path, original: Path, root: Path) -> None:
    """Takes from `copy` the access of all who cannot read `original`, or reach it from `root`."""
    mode, group = copy.stat().st_mode & 0o777, copy.stat().st_gid
    for path in (original, *(each for each in original.parents if each.is_relative_to(root))):
        status = path.stat()
        bits = status.st_mode << 2 if path.is_dir() else status.st_mode  # a folder is passed by its execute bit
        everyone, members = bits & 0o004, bits & 0o040 and (status.st_gid == group or bits & 0o004)
        mode &= 0o700 | (0o070 if members else 0) | (0o007 if everyone else 0)
    copy.chmod(mode)
