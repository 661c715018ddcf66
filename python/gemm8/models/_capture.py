"""Has `generate` replay its decoding step from a CUDA graph, with one decoder layer compiled for all of them.

transformers would compile the whole model, which takes minutes where this takes seconds, and its attention would copy
the cache for each head that shares it.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gemm8.models import _choose, _fuse, _methods
from gemm8.nn import _attached
from gemm8.nn._coded import Coded

_ATTENTION = "gemm8_decode"
_PATCHING = threading.RLock()


def _attend(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **options: Any) -> Any:
    """Attention for one token. The heads that share keys stand in for a sequence of queries."""
    batch, heads, tokens, size = q.shape
    if tokens != 1:  # another thread runs the model, whose config names this function for the moment
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    shared = q.reshape(batch, k.shape[1], -1, size)
    y = torch.nn.functional.scaled_dot_product_attention(shared, k, v, mask, scale=options["scaling"])
    return y.reshape(batch, 1, heads, size), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class _OneLayerCache:
    """Hides the layer's number from the compiler, which would else make code for each."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self.layer.update(keys, values)


def _call(forward: Callable[..., Any], x: torch.Tensor, options: dict[str, Any]) -> Any:
    return forward(x, **options)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    return torch.compile(_call)


def _run_layer(thread: int, call: Any, attention: Any, forward: Any, x: torch.Tensor, **options: Any) -> Any:
    if thread != threading.get_ident():
        return forward(x, **options)
    for key, value in options.items():
        if isinstance(value, transformers.Cache):
            options[key] = _OneLayerCache(value.layers[attention.layer_idx])
    usual = attention.config._attn_implementation
    stock = ALL_ATTENTION_FUNCTIONS.get(usual) is sdpa_attention_forward
    attention.config._attn_implementation = _ATTENTION if stock else usual
    try:
        return call(forward, x, options)
    finally:
        attention.config._attn_implementation = usual


@contextmanager
def _decoding(model: torch.nn.Module, call: Any) -> Iterator[None]:
    """Only gemm8's layers and transformers' own code run in such a step, and none of them writes a weight."""
    with _PATCHING, ExitStack() as undo:
        for layer in _fuse.decoder_layers(model).values():
            forward = functools.partial(_run_layer, threading.get_ident(), call, layer.self_attn, layer.forward)
            undo.enter_context(patch.object(layer, "forward", forward))
        for each in model.modules():
            if isinstance(each, Coded) and not each.constant_weight:
                undo.callback(setattr, each, "constant_weight", False)
                each.constant_weight = True
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _tensors(inputs: dict[str, Any]) -> list[torch.Tensor]:
    """Masks may come in a dict, one for each kind of layer."""
    nested = (value.values() if isinstance(value, dict) else (value,) for value in inputs.values())
    return [each for values in nested for each in values if isinstance(each, torch.Tensor)]


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cloned(each) for key, each in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


class _Steps:
    """The decoding steps of one call of `generate`: the first warms up, the second is captured, and all replay it."""

    def __init__(self, model: Any, compile_layers: bool) -> None:
        self.model, self.call = model, _compiled_call() if compile_layers else _call
        self.key: object = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, **inputs: Any) -> Any:
        model, ids, tensors = self.model, inputs.get("input_ids"), _tensors(inputs)
        cache: Any = next(value for value in inputs.values() if isinstance(value, transformers.Cache))
        recorded = any(value for key, value in inputs.items() if key.startswith("output_"))
        if ids is None or ids.shape[1] != 1 or recorded or not cache.is_initialized:
            return model(**inputs)
        key = cache.layers[0].keys.data_ptr(), [(each.shape, each.dtype) for each in tensors]
        if key != self.key or not ids.is_cuda:
            self.key, self.graph = key, None
            if ids.is_cuda:  # this step is no graph, so its promise holds only once earlier writes are over
                torch.cuda.current_stream(ids.device).synchronize()
            with _decoding(model, self.call):
                return model(**inputs)
        if self.graph is None:
            held, graph = _cloned(inputs), torch.cuda.CUDAGraph()
            capturing = torch.cuda.graph(graph, stream=_side_stream(ids.device), capture_error_mode="thread_local")
            with torch.cuda.device(ids.device), _decoding(model, self.call), capturing:
                self.output = model(**held)
                # The graph reads these, and the layers let go of them when the step ends.
                self.sums = [vars(each).get("_constant_sums") for each in model.modules()]
            self.graph, self.held = graph, _tensors(held)
        for target, source in zip(self.held, tensors, strict=True):
            target.copy_(source)
        self.graph.replay()
        return self.output


def _runs_users_code(module: torch.nn.Module) -> bool:
    """peft's layers pass, since they do the same at every step."""
    own = _attached.has_own_code(module) and not type(module).__module__.startswith("peft.")
    return own or _attached.has_hooks(module) or _fuse.has_users_forward(module)


def _steps(model: Any, compile_layers: bool, compile_config: Any) -> Any:
    if compile_config is not None:  # the caller has asked for transformers' own way
        return type(model).get_compiled_call(model, compile_config)
    # A graph would replay a hook's kernels and none of its Python, and the compiled layer would serve all the others.
    with _PATCHING:
        left = [name for name, each in model.named_modules() if _runs_users_code(each)]
    if left:
        message = "decoding is not captured, since these have hooks, or a forward that is not transformers' own"
        warnings.warn(f"{message}: {_choose.summary(left[:16]) or 'the model'}", stacklevel=2)
        return model
    return _Steps(model, compile_layers)


def capture_(model: transformers.PreTrainedModel, *, compile_layers: bool = True) -> None:
    """From now on, `model.generate(..., cache_implementation="static")` replays its decoding steps from a CUDA graph.

    Takes the architectures that `fuse_` takes, in 8 bits or in float, on one device. `generate` runs as before while
    that is a CPU. `compile_layers` also has torch.compile join each decoder layer's small kernels.
    """
    if not isinstance(model, transformers.GenerationMixin) or not _fuse.decoder_layers(model):
        raise ValueError(
            f"capture_: model is a {type(model).__name__}: expected a language model of "
            f"{', '.join(_fuse.ARCHITECTURES)}. transformers compiles others by itself, given a static cache"
        )
    # Each of these has the host decide something at every step, which a graph would repeat.
    config = model.config.get_text_config()
    if any(transformers.StaticCache(config=config, max_cache_len=1).is_sliding):
        raise ValueError("capture_: the model has a sliding window, whose cache a graph cannot advance")
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise ValueError(f"capture_: rope_type is {rope!r}, whose frequencies change with the length")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError("capture_: the model is spread over devices: expected it on one")
    _methods.bind(model, "get_compiled_call", _steps, compile_layers)
