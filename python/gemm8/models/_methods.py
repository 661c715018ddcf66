"""Gives one model methods of its own, which its copies get too: bound to the copy, and not to the original."""

from collections.abc import Callable
from functools import partial
from typing import Any


class _Method(partial[Any]):
    """Its first argument is the model that holds it."""


def bind(model: Any, name: str, function: Callable[..., Any], *arguments: Any) -> None:
    vars(model)[name] = _Method(function, model, *arguments)
    vars(model)["__reduce_ex__"] = _Method(_reduce, model)  # copy and pickle look for it on the instance


def _blank(kind: type, methods: dict[str, Any]) -> Any:
    model: Any = object.__new__(kind)
    for name, method in methods.items():
        bind(model, name, *method)
    return model


def _reduce(model: Any, protocol: int) -> Any:
    state = model.__getstate__()
    methods = {name: (each.func, *each.args[1:]) for name, each in state.items() if isinstance(each, _Method)}
    return _blank, (type(model), methods), {name: each for name, each in state.items() if name not in methods}
