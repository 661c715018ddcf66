"""autotune, Plan and use_plan."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8

EMPTY = gemm8.Plan().serialize()


def holds(plan, n):
    return f'"n":{n},'.encode() in b"".join(plan.serialize().split())


def preferring_another_kernel(operands):
    """A plan that names a kernel other than the default, and that name."""
    default, *others = gemm8.candidates(*operands)
    if not others:
        pytest.skip("one candidate")
    with gemm8.autotune() as plan:
        gemm8.scaled_mm(*operands)
    tuned = gemm8.candidates(*operands)[0]
    gemm8.use_plan(None)
    assert gemm8.candidates(*operands)[0] == default
    return gemm8.Plan.deserialize(plan.serialize().decode().replace(f'"{tuned}"', f'"{others[-1]}"')), others[-1]


def test_only_calls_inside_an_enabled_block_are_entered(device):
    def multiply(n):
        operands = ref.random_product(FP8, 4, n, 64, device=device)
        ref.assert_product(gemm8.scaled_mm(*operands), *operands)

    with gemm8.autotune() as plan:
        multiply(40)
        with gemm8.autotune(False) as inner:
            multiply(48)
        multiply(56)
    multiply(72)
    assert inner is plan
    assert [holds(plan, n) for n in (40, 48, 56, 72)] == [True, False, True, False]


def test_an_exception_ends_tuning_and_keeps_what_was_tuned(tmp_path):
    with pytest.raises(KeyError), gemm8.autotune(path=tmp_path / "plan.json") as plan:
        gemm8.scaled_mm(*ref.random_product(INT8, 4, 40, 64))
        raise KeyError
    gemm8.scaled_mm(*ref.random_product(INT8, 4, 48, 64))
    assert holds(gemm8.Plan.load(tmp_path / "plan.json"), 40)
    assert not holds(plan, 48)


def test_the_active_plan_decides(device):
    operands = ref.random_product(INT8, 16, 128, 256, device=device)
    plan, name = preferring_another_kernel(operands)
    gemm8.use_plan(pickle.loads(pickle.dumps(plan)))
    assert gemm8.candidates(*operands)[0] == name


@pytest.mark.slow
def test_another_process_follows_gemm8_plan(device, tmp_path):
    operands = ref.random_product(INT8, 16, 128, 256, device=device)
    plan, name = preferring_another_kernel(operands)
    plan.save(tmp_path / "plan.json")
    torch.save(operands, tmp_path / "operands.pt")
    program = (
        "import gemm8, torch\n"
        f"operands = torch.load({str(tmp_path / 'operands.pt')!r})\n"
        "print(gemm8.candidates(*operands)[0])\n"
        "with gemm8.autotune(False): print(gemm8.candidates(*operands)[0])\n"
        "gemm8.use_plan(None); print(gemm8.candidates(*operands)[0])"
    )
    environment = os.environ | {"GEMM8_PLAN": str(tmp_path / "plan.json")}
    chosen = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()
    assert chosen == [name, name, gemm8.candidates(*operands)[0]]


def test_a_file_gathers_entries(tmp_path):
    path = tmp_path / "plan.json"
    with gemm8.autotune(False, path):
        pass
    assert not path.exists()
    for n in 40, 48:
        gemm8.use_plan(None)
        with gemm8.autotune(path=path) as plan:
            gemm8.scaled_mm(*ref.random_product(INT8, 4, n, 64))
    assert all(holds(one, n) for one in (plan, gemm8.Plan.load(path)) for n in (40, 48))


def test_bad_plans(tmp_path):
    path = tmp_path / "broken.json"
    with pytest.raises(OSError, match=r"broken\.json"):
        gemm8.Plan.load(path)
    path.write_bytes(b'{"format": \xff')
    with pytest.raises(ValueError, match=r"broken\.json"):
        gemm8.Plan.load(path)
    with pytest.raises(ValueError, match="plan"):
        gemm8.Plan.deserialize(b"[\xfe")
    with pytest.raises(TypeError, match="expected a Plan"):
        gemm8.use_plan(str(path))
    with pytest.warns(UserWarning, match=r"broken\.json") as warnings, gemm8.autotune(path=path):
        pass
    assert len(warnings) == 1
    assert gemm8.Plan.load(path).serialize() == EMPTY


def test_plans_change_under_running_calls():
    operands = ref.random_product(INT8, 8, 256, 512)
    expected = gemm8.scaled_mm(*operands)
    with gemm8.autotune() as plan:
        gemm8.scaled_mm(*operands)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(gemm8.scaled_mm, *operands) for _ in range(200)]
        while not results[-1].done():
            gemm8.use_plan(gemm8.Plan.deserialize(plan.serialize()))
    assert all(torch.equal(result.result(), expected) for result in results)


def test_nothing_is_tuned_during_capture(gpu):
    operands, graph = ref.random_product(FP8, 4, 128, 256, device=gpu), torch.cuda.CUDAGraph()
    with gemm8.autotune() as plan, torch.cuda.graph(graph):
        got = gemm8.scaled_mm(*operands)
    graph.replay()
    assert plan.serialize() == EMPTY
    ref.assert_product(got, *operands)
