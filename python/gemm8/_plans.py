"""Plans: which kernel was fastest for each problem."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ._native import library

StrPath = str | os.PathLike[str]


def _encoded(path: StrPath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"path is {path!r}: expected no null character")
    return encoded


class Plan:
    """Maps problems to kernel names. A new one is empty; :func:`autotune` fills it."""

    def __init__(self) -> None:
        self._handle = library.plan_create()
        weakref.finalize(self, library.plan_release, self._handle).atexit = False

    @classmethod
    def load(cls, path: StrPath) -> Plan:
        """Reads a saved plan. Raises ``ValueError`` if it is damaged, and ``OSError`` if it cannot be read."""
        plan = cls()
        library.plan_load(plan._handle, _encoded(path))
        return plan

    @classmethod
    def deserialize(cls, data: bytes | bytearray | memoryview | str) -> Plan:
        """Reads what :meth:`serialize` gave. Raises ``ValueError`` if it is damaged."""
        plan = cls()
        library.plan_deserialize(plan._handle, data.encode() if isinstance(data, str) else bytes(memoryview(data)))
        return plan

    def save(self, path: StrPath) -> None:
        """Merges the plan into the file at ``path``, atomically."""
        library.plan_save(self._handle, _encoded(path))

    def serialize(self) -> bytes:
        """The plan as JSON."""
        return str(library.plan_serialize(self._handle)).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.deserialize, (self.serialize(),)


class _Process:
    """The active plan, and the autotune blocks that are open in any thread, innermost last."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.plan: Plan | None = None  # until the first choice, the library follows GEMM8_PLAN
        self.tuning: dict[object, bool] = {}

    def activate(self, plan: Plan) -> None:
        self.plan = plan
        library.use_plan(plan._handle, next(reversed(self.tuning.values()), False))


_process = _Process()


def use_plan(plan: Plan | None) -> None:
    """Makes ``plan`` the process's active plan. ``None`` returns to the default choice of kernels."""
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"use_plan: plan is {type(plan).__name__}: expected a Plan or None")
    with _process.lock:
        _process.activate(plan or Plan())


def _startup_plan() -> Plan:
    with suppress(KeyError, OSError, ValueError):  # the library reports a file that it cannot use
        return Plan.load(os.environ["GEMM8_PLAN"])
    return Plan()


@contextmanager
def autotune(enabled: bool = True, path: StrPath | None = None) -> Iterator[Plan]:
    """Times each product that the active plan lacks, at its first call, and enters the fastest kernel.

    Yields that plan, which stays active afterwards. ``path`` is loaded on entry if it exists, and saved on exit.
    ``enabled=False`` uses the plan, and neither times nor saves anything.
    """
    block = object()
    with _process.lock:
        plan = _process.plan or _startup_plan()
        if path is not None and os.path.exists(path):
            try:
                library.plan_load(plan._handle, _encoded(path))
            except ValueError as error:
                warnings.warn(f"gemm8 goes on without a damaged plan: {error}", stacklevel=3)
        _process.tuning[block] = bool(enabled)
        _process.activate(plan)
    try:
        yield plan
    finally:
        with _process.lock:
            del _process.tuning[block]
            _process.activate(_process.plan or plan)
        if enabled and path is not None:
            plan.save(path)
