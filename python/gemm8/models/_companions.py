"""Decides which of a checkpoint's other files, such as a tokenizer's, belong to the model, and who may read them."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from gemm8.models import _choose
from gemm8.models._checkpoint import CONFIG, INDEX, MODELOPT, Checkpoint, read_json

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


def _is_another_save(folder: Path, source: Checkpoint) -> bool:
    """Whether a subfolder holds the same model again, such as an earlier conversion of it."""
    with suppress(OSError, ValueError):
        sizes = {key: value for key, value in source.config.items() if key == "model_type" or type(value) is int}
        return sizes.items() <= (read_json(folder / CONFIG) or {}).items()
    return False


def files(source: Checkpoint) -> list[Path]:
    """The model's files besides its config and weights, relative to its folder."""
    unwanted = (*source.shards, source.index, *_OWN_FORMAT, *_WEIGHT_COPIES)
    source.fetch(["*"], [*unwanted, *_TRAINING])
    # In the Hub's cache, and in a folder of links, the model's files lie beside its real config or weights.
    homes = {(source.folder / name).resolve().parent for name in (CONFIG, *source.shards)}
    kept, left = [], []

    def visit(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            file, real = path.relative_to(source.folder), Path(os.path.realpath(path))
            mirrored = any(real == home / file for home in (source.folder.resolve(), *homes))
            if _matches(file, unwanted):
                continue
            if _matches(file, _TRAINING) or real.name.startswith("."):
                left.append(file)
            elif real.is_dir() and mirrored and os.access(real, os.R_OK) and not _is_another_save(real, source):
                visit(path)
            elif not real.is_file():
                left.append(file)
            elif not (mirrored or real.parent in homes or real.is_relative_to(source.folder.resolve())):
                raise ValueError(f"{path} is a link out of the model's folder: copy it in, or remove it")
            elif not (
                folder == source.folder and file.suffix == ".safetensors" and set(source.beside(file)) <= set(source)
            ):
                kept.append(file)

    visit(source.folder)
    if left:
        names = ", ".join(dict.fromkeys(file.parts[0] for file in left))
        _choose.LOG.info(f"not copied, since they are other saves, links to folders or come from training: {names}")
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
