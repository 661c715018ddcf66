"""Finds the layers whose weights a model reads for itself, in place of only calling them.

Such code would take codes for values. It may sit in a branch that no sample input reaches, so it is found without
running it: in the bytecode of each module's `forward`, and of the methods and helpers that this names.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
import transformers

_WEIGHTS = ("weight", "gate_up_proj", "up_proj", "down_proj")
_FRAMEWORK = ("torch.", "transformers.modeling_utils", "transformers.generation", "peft.", "gemm8.", "builtins")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class _Reads(NamedTuple):
    paths: set[tuple[str, ...]]  # self.mlp.fc.weight gives ("mlp", "fc", "weight"), and layer.weight ("weight",)
    names: set[str]  # every attribute that the code names


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _paths(code: CodeType) -> Iterator[tuple[str, ...]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for end, step in enumerate(steps):
        if step.opname in _LOADS and step.argval in _WEIGHTS and steps[end + 1].argval not in ("device", "shape"):
            start = end
            while steps[start - 1].opname in _LOADS:
                start -= 1
            root = steps[start - 1].argval  # Python 3.13 loads two locals in one step
            if start < end or (root[-1] if isinstance(root, tuple) and root else root) != "self":
                yield tuple(each.argval for each in steps[start : end + 1])


@functools.cache
def _reads(kind: type) -> _Reads:
    classes = [base for base in kind.__mro__ if not base.__module__.startswith(_FRAMEWORK)]
    reads, seen = _Reads(set(), set()), set()
    waiting = [vars(base).get("forward") for base in classes]
    while waiting:
        member = waiting.pop()
        member = member.fget if isinstance(member, property) else member
        if not isinstance(member, FunctionType | staticmethod | classmethod):
            continue
        if not isinstance(function := inspect.unwrap(member), FunctionType) or function in seen:  # type: ignore[arg-type]
            continue
        seen.add(function)
        for code in _with_inner(function.__code__):
            reads.names.update(code.co_names)
            if not set(_WEIGHTS).isdisjoint(code.co_names):
                reads.paths.update(_paths(code))
            for name in code.co_names:
                waiting += [vars(base).get(name) for base in classes]
                helper = function.__globals__.get(name)
                if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                    waiting.append(helper)
    return reads


def read_weights(model: torch.nn.Module) -> dict[str, str]:
    """The names of the matrices that are read from outside their layer, each with the class that reads it."""
    found = {}
    for prefix, module in model.named_modules(prefix="", remove_duplicate=False):
        kind, prefix = type(module), prefix and f"{prefix}."
        reads = _reads(kind)  # type: ignore[arg-type]
        # BLOOM reads them only to imitate its training run.
        if reads.paths and getattr(module, "slow_but_exact", True):
            for name, _ in module.named_parameters(remove_duplicate=False):
                path = tuple(part for part in name.split(".") if not part.isdigit())
                for read in reads.paths:
                    # A layer that is held in a variable may be any that the code names.
                    named = len(read) > 1 or (read == ("weight",) and reads.names.issuperset(path))
                    if named and path[-len(read) :] == read and "." in name:
                        found[prefix + name] = kind.__name__
        # transformers' `dtype` is that of a model's first floating-point parameter.
        if isinstance(module, transformers.PreTrainedModel) or "parameters" in reads.names:
            first = next((name for name, each in module.named_parameters() if each.is_floating_point()), "")
            if "." in first and not isinstance(module.get_submodule(first.rpartition(".")[0]), torch.nn.Embedding):
                found[prefix + first] = kind.__name__
    return found
