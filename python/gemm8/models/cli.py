"""The `gemm8-model` command."""

import argparse
import io
import json
import logging
import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from gemm8.models import _checkpoint, _choose, _companions, _evaluate, _formats, _load, _matrices, _save, quantize_
from gemm8.models._checkpoint import Checkpoint, explaining
from gemm8.nn import _schemes

_MOST_TOKENS = 1 << 30
_UNSETTLED_TOKENS = 64  # at the end of a piece of text, which what follows may still change


def _first_tokens(path: Path, tokenizer: Any, count: int) -> list[int]:
    """Reads the file once and no further than it must, so that it may be a pipe, or a whole corpus."""
    with path.open("rb") as file:
        reader, text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4))), ""
        while True:
            try:
                text += (more := reader.read(max(len(text), 1 << 14)))
            except UnicodeDecodeError as error:
                raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from None
            ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            if not more or len(ids) >= count + _UNSETTLED_TOKENS:
                return ids[:count]


def _tokenizer(source: Checkpoint, name: str) -> Any:
    if not any(file.match(pattern) for file in _companions.files(source) for pattern in _companions.TOKENIZERS):
        raise FileNotFoundError(f"{name} has no tokenizer")
    config = _load.load_config(source.folder)
    with explaining(f"the tokenizer of {name} cannot be read", Exception):  # tokenizers raises the base class
        return transformers.AutoTokenizer.from_pretrained(source.folder, config=config, trust_remote_code=False)


def _windows(source: Checkpoint, model: Any, path: Path, arguments: argparse.Namespace) -> list[torch.Tensor]:
    """The text's first tokens, in [1, context] pieces that do not overlap."""
    tokenizer = _tokenizer(source, arguments.model)
    ids = _first_tokens(path, tokenizer, arguments.tokens)
    if len(ids) < 2:
        raise ValueError(f"{path} holds {len(ids)} tokens: expected at least 2")
    config = model.config.get_text_config()
    if max(ids) >= (getattr(config, "vocab_size", None) or math.inf):
        raise ValueError(
            f"the tokenizer of {arguments.model} gives the id {max(ids)}, but vocab_size is {config.vocab_size}"
        )
    limits = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    context = int(min(each for each in (arguments.context, tokenizer.model_max_length, *limits) if each and each > 1))
    # A model that was trained with a first token of its own scores badly without it.
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    pieces = (start + ids[at : at + step] for at in range(0, len(ids), step))
    return [torch.tensor([piece], device=arguments.device) for piece in pieces if len(piece) > 1]


def _float_checkpoint(name: str) -> Checkpoint:
    source = Checkpoint(name)
    if _formats.recipes(source):
        raise ValueError(f"{name} is quantized already: expected a float model")
    return source


def _check_reads_text(source: Checkpoint, arguments: argparse.Namespace, purpose: str) -> Any:
    model = _load.survey(source)[0].model
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        kind = "an encoder-decoder" if model.config.is_encoder_decoder else f"a model of {model.main_input_name}"
        raise ValueError(f"{purpose} takes a model that runs on a text alone, but {arguments.model} is {kind}")
    return model


@contextmanager
def _running(
    windows: list[torch.Tensor], arguments: argparse.Namespace, doing: str
) -> Iterator[Iterable[torch.Tensor]]:
    """Only running a model shows whether it needs an image too, has fewer positions than it says, or lacks memory."""
    how = f"on a text alone, in windows of {windows[0].shape[1]} tokens (--context)"
    caught = ArithmeticError, AttributeError, LookupError, RuntimeError
    with explaining(f"{doing} {arguments.model} failed {how}", *caught), tqdm(windows, doing, unit="window") as bar:
        yield bar


def _quantize(arguments: argparse.Namespace) -> None:
    if (arguments.static or arguments.smooth is not None) != (arguments.calibration is not None):
        raise ValueError("--static and --smooth need --calibration, and --calibration needs one of them")
    with _checkpoint.new_folder(arguments.output) as draft:
        source = _float_checkpoint(arguments.model)
        if arguments.calibration is None:
            names = _save.stream(source, _load.survey(source)[0], draft, arguments.scheme, arguments.skip)
        else:
            skeleton = _check_reads_text(source, arguments, "calibration for --static or --smooth")
            windows = _windows(source, skeleton, arguments.calibration, arguments)
            model = _load.load(arguments.model, arguments.device)
            options = {"static": arguments.static, "smoothing": arguments.smooth}
            with _running(windows, arguments, "calibrating") as batches:
                names = quantize_(model, arguments.scheme, arguments.skip, calibration=batches, **options)
            _save.write(model, draft)
        megabytes = sum(file.stat().st_size for file in draft.rglob("*")) / 1e6
    print(f"{arguments.output}: {len(names)} layers in {arguments.scheme}, {megabytes:.0f} MB")


def _eval(arguments: argparse.Namespace) -> None:
    if arguments.plot and not arguments.plot.parent.is_dir():
        raise FileNotFoundError(f"--plot: {arguments.plot.parent} is not a folder")
    source = _float_checkpoint(arguments.model)
    if not (model := _check_reads_text(source, arguments, "eval")).can_generate():
        raise ValueError(f"{arguments.model} is a {type(model).__name__}: expected a causal language model")
    windows = _windows(source, model, arguments.text, arguments)
    reference = _load.load(source.folder, arguments.device, arguments.dtype and getattr(torch, arguments.dtype))
    models: dict[str, torch.nn.Module] = {}
    for name in arguments.quantized:
        models[name] = _load.load(name, arguments.device, reference.dtype)
        if not _matrices.held_by(models[name]):
            raise ValueError(f"{name} has no 8-bit layer")
        if not isinstance(models[name], type(reference)):
            raise ValueError(f"{name} is a {type(models[name]).__name__}: expected a {type(reference).__name__}")
        if arguments.imitate:
            models[f"{name} (imitated)"] = _evaluate.imitate(models[name])
    with _running(windows, arguments, "evaluating") as batches:
        report = _evaluate.compare(reference, models, batches)
    print(json.dumps(report, indent=2) if arguments.json else _evaluate.table(report))
    if arguments.plot:
        _evaluate.plot(report, arguments.model, arguments.plot)


def _count(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= _MOST_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number from 2 to {_MOST_TOKENS}")
    return int(text)


def _device(text: str) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if text not in present and f"{text}:0" not in present:
        raise argparse.ArgumentTypeError(f"{text!r}: this machine has {', '.join(present)}")
    return torch.device(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gemm8-model", description="Takes Hugging Face models to 8 bits, and checks them.")
    commands = parser.add_subparsers(required=True, metavar="quantize | eval")

    def command(name: str, summary: str, tokens: int) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("model", help="the float model: a folder or a Hub id")
        added.add_argument("--tokens", type=_count, default=tokens, help="how much text to read (default %(default)s)")
        added.add_argument("--context", type=_count, default=1024, help="tokens in one pass (default %(default)s)")
        added.add_argument("--device", type=_device, default="cpu", help="where the text runs (default %(default)s)")
        return added

    quantize = command("quantize", "write a model as a compressed-tensors checkpoint", 8192)
    quantize.set_defaults(run=_quantize)
    quantize.add_argument("output", type=Path, help="a new or empty folder")
    quantize.add_argument("--scheme", choices=list(_schemes.SCHEMES), default="fp8", help="default %(default)s")
    quantize.add_argument(
        "--skip", nargs="*", default=_choose.DEFAULT_SKIP, metavar="NAME", help="float layers (default lm_head)"
    )
    quantize.add_argument("--calibration", type=Path, metavar="TEXT", help="a text file, for --static and --smooth")
    quantize.add_argument("--static", action="store_true", help="fix one activation scale for each layer")
    quantize.add_argument(
        "--smooth", type=float, nargs="?", const=0.5, metavar="ALPHA", help="SmoothQuant, for int8 (default alpha 0.5)"
    )

    evaluate = command("eval", "compare quantized checkpoints with their float model on a text", 16384)
    evaluate.set_defaults(run=_eval)
    evaluate.add_argument("quantized", nargs="+", help="folders or Hub ids")
    evaluate.add_argument("--text", type=Path, required=True, help="a text file")
    evaluate.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the float model's")
    evaluate.add_argument("--imitate", action="store_true", help="also run each scheme in plain PyTorch")
    evaluate.add_argument("--plot", type=Path, metavar="IMAGE", help="draw the error by layer (.png, .svg or .pdf)")
    evaluate.add_argument("--json", action="store_true", help="print JSON, with the error by layer")
    return parser


@contextmanager
def _reporting() -> Iterator[None]:
    """Prints the library's notes and warnings, a line each."""
    handler, level = logging.StreamHandler(), _choose.LOG.level
    handler.setFormatter(logging.Formatter("gemm8-model: %(message)s"))
    _choose.LOG.addHandler(handler)
    _choose.LOG.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", category=UserWarning, module="gemm8")
            warnings.showwarning = lambda message, *_, **__: _choose.LOG.warning(f"warning: {message}")
            yield
    finally:
        _choose.LOG.removeHandler(handler)
        _choose.LOG.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with _reporting():
            arguments.run(arguments)
    except (OSError, TypeError, ValueError) as error:
        print(f"gemm8-model: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
