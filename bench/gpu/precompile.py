"""Triton and DeepGEMM compile for seconds on a kernel's first call, and keep the result on disk."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from timing import use_gpu

WORKER_BYTES = 5 << 30  # of GPU memory


def in_turn(first_calls: Callable[..., None], jobs: Sequence[tuple[Any, ...]]) -> None:
    for job in jobs:
        first_calls(*job)
        torch.cuda.empty_cache()


def precompile(first_calls: Callable[..., None], jobs: Sequence[tuple[Any, ...]]) -> None:
    """Fills those caches from several processes. Their errors are left to the timed run, which meets them again."""
    pairs = [jobs[first : first + 2] for first in range(0, len(jobs), 2)]  # neighbours share many kernels
    workers = min(len(pairs), len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // WORKER_BYTES)
    if workers > 1:
        print(f"compiling the peers' kernels in {workers} processes", flush=True)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), use_gpu) as pool:
            for pair in pairs:
                pool.submit(in_turn, first_calls, pair)
