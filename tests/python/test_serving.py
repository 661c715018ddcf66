"""Threads, streams, graphs and long runs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8


def weight(dtype, n, k, device, granularity="row"):
    return gemm8.quantize(torch.randn(n, k, device=device), dtype, granularity)


def test_threads_each_on_its_own_stream(device):
    w = weight(FP8, 256, 2048, device)
    inputs = [torch.randn(m, 2048, device=device) for m in (1, 7, 40, 150)]
    expected = [gemm8.linear(x, *w).cpu() for x in inputs]

    def serve(x):
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else nullcontext():
            return torch.stack([gemm8.linear(x, *w, constant_weight=True) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for got, one in zip(pool.map(serve, inputs), expected, strict=True):
            ref.assert_identical(got, one.expand_as(got))


def test_other_threads_run_during_a_call_on_the_cpu():
    """With no switch interval to end this thread's turn, only a call that lets go of the GIL gives the other one."""
    operands, out = ref.random_product(INT8, 512, 1024, 2048), torch.empty(512, 1024)
    calling, seen = threading.Event(), []
    watcher = threading.Thread(target=lambda: (calling.wait(), seen.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        watcher.start()
        calling.set()
        for _ in range(100):
            if not seen:
                gemm8.scaled_mm(*operands, out=out)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


def test_no_result_depends_on_the_number_of_threads():
    x, w, usual = torch.randn(33, 1024), weight(FP8, 512, 1024, "cpu"), gemm8.threads()
    expected = gemm8.linear(x, *w)
    try:
        for threads in 1, 3:
            gemm8.set_threads(threads)
            assert gemm8.threads() == threads
            ref.assert_identical(gemm8.linear(x, *w), expected)
    finally:
        gemm8.set_threads(0)
    assert gemm8.threads() == usual


@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("granularity", ["row", "block"])
def test_batch_invariance(device, dtype, granularity):
    x, w = torch.randn(300, 2048, device=device), weight(dtype, 256, 2048, device, granularity)
    whole = gemm8.linear(x, *w, batch_invariant=True)
    for first, m in (0, 1), (299, 1), (5, 3), (11, 16), (100, 65), (7, 129):
        ref.assert_identical(gemm8.linear(x[first : first + m], *w, batch_invariant=True), whole[first : first + m])


def test_the_current_stream_is_followed(gpu):
    x, w = torch.zeros(8, 512, device=gpu), weight(FP8, 128, 512, gpu)
    source = torch.randn_like(x)
    expected = gemm8.linear(source, *w).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.copy_(source)
        ref.assert_identical(gemm8.linear(x, *w), expected)


def test_graphs_replay_together_after_a_larger_workspace(gpu):
    w = weight(FP8, 256, 8192, gpu)

    def layer(x):
        return gemm8.linear(x, *w, constant_weight=True), gemm8.linear(x, *w, granularity_a="tensor")

    graphs = []
    for m in 1, 16, 200:
        x, graph = torch.zeros(m, 8192, device=gpu), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [layer(x) for _ in range(10)]
        graphs.append((graph, torch.cuda.Stream(), x, outputs))
    layer(torch.randn(4096, 8192, device=gpu))
    torch.cuda.empty_cache()

    for _ in range(3):
        expected = [layer(x.normal_()) for _, _, x, _ in graphs]
        torch.cuda.synchronize()
        for graph, stream, _, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for (_, _, _, outputs), pair in zip(graphs, expected, strict=True):
            assert all(torch.equal(got, one) for output in outputs for got, one in zip(output, pair, strict=True))


def test_no_operator_waits_for_the_device(gpu):
    x, ids = torch.randn(8, 512, device=gpu), torch.arange(4, device=gpu)

    def run():
        w = gemm8.quantize(x, FP8, "tensor")
        return gemm8.linear(x, *w, amax_limit=w[1]), gemm8.embedding(ids, *w), gemm8.dequantize(*w)

    run()
    torch.cuda._sleep(200_000_000)
    run()
    assert not torch.cuda.current_stream().query()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.parametrize("calls", [50_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_calls_do_not_grow_memory(device, calls):
    x, w = torch.randn(1, 16, device=device), weight(INT8, 16, 16, device)

    def memory_after(count):
        for _ in range(count):
            gemm8.linear(x, *w)
        return resident_bytes(), torch.cuda.memory_allocated() if x.is_cuda else 0

    (host_before, gpu_before), (host_after, gpu_after) = memory_after(5000), memory_after(calls)
    assert host_after - host_before < 2**20
    assert gpu_after <= gpu_before
