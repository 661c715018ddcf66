"""The gemm8 command, as a user runs it."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from command_support import PROGRAM, report, run, tune

import gemm8


def test_info_lists_devices_and_kernels():
    facts = report("info")
    assert facts["version"] == gemm8.__version__
    assert facts["cpu"]["kernels"]
    assert facts["cuda"]["devices"] or facts["cuda"]["unavailable"]
    assert facts["cpu"]["devices"][0]["name"] in run("info").stdout


@pytest.mark.parametrize(
    "codes, output, scales",
    [
        ("fp8", "bf16", "token-channel"),
        ("fp8", "fp32", "block"),
        ("int8", "fp16", "token"),
        ("int8", "fp32", "channel"),
    ],
)
def test_bench_dumps_what_numpy_can_check(device, tmp_path, codes, output, scales):
    kind = "--input", codes, "--output", output, "--scales", scales, "--bias", "--device", device
    result = report("bench", 5, 130, 300, *kind, "--iters", 3, "--dump", tmp_path / "dump")
    assert (result["correct"], result["compared"], result["iters"]) == (True, 5 * 130, 3)
    assert result["tops"] == pytest.approx(2e-6 * 5 * 130 * 300 / result["us"])

    def real(name):
        values, grid = (np.load(tmp_path / f"dump/{file}.npy").astype(float) for file in (name, f"scale_{name}"))
        rows, cols = np.indices(values.shape)
        row_cells = rows if len(grid) == len(values) else rows // 128 % len(grid)
        return values * grid[row_cells, cols // 128 % grid.shape[1]]

    a, w, bias = real("a"), real("w"), np.load(tmp_path / "dump/bias.npy")
    expected = a @ w.T + bias
    bound = 2**-9 * abs(a) @ abs(w).T + 2**-8 * abs(expected)
    assert (abs(np.load(tmp_path / "dump/out.npy") - expected) <= bound).all()
    if codes == "int8":
        assert {-128, 127} <= set(np.load(tmp_path / "dump/w.npy").flat)


@pytest.mark.parametrize(
    "operator, arguments, outputs",
    [
        ("grouped_mm", "--groups 7 --scales block", 5 * 130),
        ("batched_mm", "--batch 3 --input int8", 3 * 5 * 130),
        ("moe", "--experts 4 --top-k 2 --scales block", 5 * 300),
        ("moe", "--experts 4 --input int8 --scales channel", 5 * 300),
        ("mlp", "--mlp --output fp32", 5 * 300),
    ],
)
def test_operators_on_stacks(device, tmp_path, operator, arguments, outputs):
    kind = *arguments.split(), "--bias", "--device", device
    result = report("bench", 5, 130, 300, *kind, "--iters", 3, "--dump", tmp_path)
    assert (result["operator"], result["correct"], result["compared"]) == (operator, True, outputs)
    assert np.load(tmp_path / "out.npy").size == outputs
    [entry] = tune(tmp_path / "plan.json", "5x130x300", *kind)
    choice = report("explain", 5, 130, 300, *kind, "--plan", tmp_path / "plan.json")
    assert (entry["options"], choice["kernel"], choice["chosen_by"]) == ([operator], entry["kernel"], "plan")


@pytest.mark.parametrize("dtype, mode", [(0, 0), (1, 1), (0, 2), (1, 3)])
def test_int8_gemm_test_is_exact(device, dtype, mode):
    printed = run("int8-gemm-test", 17, 100, 999, dtype, mode, 2, "--device", device).stdout
    assert "SUCCESS: 1700 of 1700 outputs compared, all exact" in printed
    assert printed.endswith(" ms a call\n")


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("", "Usage"),
        ("bench 1 2", "K is required"),
        ("bench 0 2 3", "M: got '0'"),
        ("bench 1 2.5 3", "N: got '2.5'"),
        ("bench 1 2 99999999999999999999", "K: got"),
        ("bench -5 2 3", "M: got '-5'"),
        ("bench 1 2 3 4", "'4' is one argument too many"),
        ("bunch 1 2 3", "'bunch' is not a command"),
        ("bench 1 2 3 --quick", "bench has no option --quick"),
        ("bench 1 2 3 -qh", "bench has no option -qh"),
        ("bench 1 2 3 --input", "--input needs a value"),
        ("bench 1 2 3 --input fp8 --input int8", "--input is given twice"),
        ("bench 1 2 3 --bias=maybe", "--bias: got 'maybe'"),
        ("bench 1 2 3 --input fp4", "got 'fp4', expected one of fp8, int8"),
        ("bench 1 2 3 --iters 0", "--iters"),
        ("bench 1 2 3 --device gpu", "expected cpu, cuda or cuda:N"),
        ("bench 1 2 3 --device cpu --kernel none", "kernel is 'none'"),
        ("bench 1 2 3 --device cpu --mlp --batch 2", "expected one at most"),
        ("bench 1 2 3 --device cpu --experts 2 --top-k 3", "--top-k is 3"),
        ("bench 1 2 3 --top-k 3", "--top-k requires --experts"),
        ("int8-gemm-test 1 2 3 2 0 1", "dtype: got '2'"),
        ("int8-gemm-test 1 2 131072 0 0 1 --device cpu", "131071"),
        ("tune 1x2x3", "--plan is required"),
        ("tune 1x2x3 --plan PLAN --ranks 2", "--ranks requires --config"),
        ("tune 1x2x3 --plan PLAN --budget nan", "--budget: got 'nan'"),
        ("tune --device cpu --plan PLAN", "nothing to tune"),
        ("tune --device cpu --plan PLAN 16x32x", "expected MxNxK"),
        ("tune --device cpu --plan PLAN 16x32 --tokens 9-1", "--tokens has '9-1'"),
        ("tune --device cpu --plan PLAN --config PLAN", "is not a file"),
        ("tune 1x2x3 --plan PLAN --expert-ranks 2", "--expert-ranks requires --config"),
    ],
)
def test_bad_arguments_exit_with_2(tmp_path, arguments, words):
    arguments = [tmp_path / "plan.json" if argument == "PLAN" else argument for argument in arguments.split()]
    assert words in run(*arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_options_come_in_any_order_and_form(tmp_path):
    result = json.loads(run("bench", "--device=cpu", "010", "--json", 2, "--bias=false", "--iters", 1, "--", 3).stdout)
    assert (result["m"], result["n"], result["k"], result["bias"]) == (10, 2, 3, False)
    entries = tune(tmp_path / "plan.json", "--tokens", "1,4", "8x8", "--tokens=16", "--device", "cpu")
    assert [entry["m"] for entry in entries] == [1, 4, 16]


def test_help_names_commands_and_arguments():
    assert run("--version").stdout == gemm8.__version__ + "\n"
    assert "int8-gemm-test" in run("--help").stdout
    assert "Usage: gemm8 tune [OPTIONS] [shapes...] --plan FILE" in run("tune", "-h").stdout


def test_failures_exit_with_1(tmp_path):
    assert "--device is 'cuda:99', but" in run("bench", 1, 2, 3, "--device", "cuda:99", status=1).stderr
    assert "GB" in run("bench", 10**7, 10**7, 1, "--device", "cpu", status=1).stderr
    plan = tmp_path / "plan.json"
    plan.write_text("{\n oops")
    assert "plan.json: parse error at line 2" in run("tune", "1x2x3", "--plan", plan, status=1).stderr
    assert plan.read_text() == "{\n oops"


def test_a_plan_decides_in_another_process(device, tmp_path):
    plan, product = tmp_path / "plan.json", (16, 256, 512, "--device", device)
    (entry,) = tune(plan, "16x256x512", "--device", device)
    untuned = report("explain", *product)
    assert untuned["chosen_by"] == "estimate"
    assert all(untuned["declined"].values())

    last = untuned["candidates"][-1]["name"]
    plan.write_text(plan.read_text().replace(f'"{entry["kernel"]}"', f'"{last}"'))
    assert f"{last}, chosen by plan" in run("explain", *product, "--plan", plan).stdout
    assert report("bench", *product, "--iters", 1, GEMM8_PLAN=str(plan))["kernel"] == last


def test_deleting_the_last_entry_times_that_problem_again(tmp_path):
    plan, arguments = tmp_path / "plan.json", ("1x8x8", "2x16x8", "--device", "cpu")
    tune(plan, *arguments)
    lines = plan.read_text().splitlines()
    plan.write_text("\n".join(lines[:-3] + lines[-2:]))
    assert "1 entered" in run("tune", "--plan", plan, "--budget", 0.001, *arguments).stdout


def test_a_bad_startup_plan_costs_one_warning(tmp_path):
    result = run("bench", 1, 2, 3, "--device", "cpu", GEMM8_PLAN=str(tmp_path / "gone.json"))
    assert result.stderr.count("\n") == 1
    assert "ignoring GEMM8_PLAN: cannot read" in result.stderr


def test_tune_shows_a_bar_only_on_a_terminal(tmp_path):
    arguments = "tune", "1x8x8", "2x8x8", "--device", "cpu", "--plan"
    assert run(*arguments, tmp_path / "piped.json").stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run([PROGRAM, *arguments, tmp_path / "seen.json"], stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"]  50%" in shown.read(4096)


@pytest.mark.parametrize("options", ["--scales tensor --bias", "--scales token-channel --bias --fast-accum"])
def test_cublaslt_runs_by_name_and_is_no_default_beside_tuned_kernels(gpu, options):
    product = 256, 1024, 1024, *options.split(), "--device", gpu
    explained = report("explain", *product)
    assert explained["kernel"] != "cublaslt" or gemm8.gpu_tier() == "library"
    if "cublaslt" not in [candidate["name"] for candidate in explained["candidates"]]:
        pytest.skip(explained["declined"].get("cublaslt", "built without cuBLASLt's header"))
    assert report("bench", *product, "--kernel", "cublaslt")["correct"]


def test_linear_is_explained_and_tuned_apart_from_its_gemm(device, tmp_path):
    plan, call = tmp_path / "plan.json", (1, 2048, 2048, "--linear", "--norm", "--device", device)
    names = [candidate["name"] for candidate in report("explain", *call)["candidates"]]
    assert any(".quantizing" in name for name in names) == (device == "cuda" and gemm8.gpu_tier() == "tuned")
    (entry,) = tune(plan, "1x2048x2048", *call[3:])
    assert (entry["input"], entry["options"]) == ("bfloat16 x float8_e4m3fn", ["rms_norm"])
    assert report("explain", *call, "--plan", plan)["chosen_by"] == "plan"
    assert report("explain", *call[:3], *call[5:], "--plan", plan)["chosen_by"] == "estimate"
    assert "--norm needs float activations" in run("explain", 1, 16, 16, "--norm", status=2).stderr
