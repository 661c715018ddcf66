"""The entry point: switched off, switched on, and in a vLLM that has changed."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import SCHEMES
from vllm_support import engine

# isort: split
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle import int8
from vllm.platforms import current_platform

import gemm8_vllm
from gemm8_vllm import _vllm

LISTS = linear._POSSIBLE_FP8_KERNELS, linear._POSSIBLE_FP8_BLOCK_KERNELS, linear._POSSIBLE_INT8_KERNELS


def selection():
    kernels = [list(by_platform[current_platform._enum]) for by_platform in LISTS]
    return kernels, current_platform.get_moe_backends(), int8.backend_to_kernel_cls, envs.compile_factors()


@pytest.fixture
def not_installed(monkeypatch):
    """Takes the plugin out of vLLM for one test."""
    with engine(SCHEMES["fp8-block"]):
        pass
    for by_platform in LISTS:
        monkeypatch.setitem(by_platform, current_platform._enum, by_platform[current_platform._enum][1:])
    monkeypatch.setattr(type(current_platform), "get_moe_backends", dict)
    monkeypatch.setattr(int8, "backend_to_kernel_cls", int8.backend_to_kernel_cls)
    monkeypatch.setattr(_vllm.ModelLoader, "load_model", _vllm.ModelLoader.load_model.__wrapped__)
    monkeypatch.setitem(linear._POSSIBLE_MXFP8_KERNELS, current_platform._enum, [])
    for name in "_SUPPORTED_BACKENDS", "_BACKEND_NAME_MAP", "_mxfp8_backend_to_kernel_cls":
        monkeypatch.setattr(_vllm.mxfp8_oracle, name, getattr(_vllm.mxfp8_oracle, name))
    stock_passes = staticmethod(lambda: "vllm.compilation.passes.pass_manager.PostGradPassManager")
    monkeypatch.setattr(type(current_platform), "get_pass_manager_cls", stock_passes)
    variables = {name: read for name, read in envs.environment_variables.items() if "GEMM8" not in name}
    monkeypatch.setattr(envs, "environment_variables", variables)


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off_it_imports_nothing(switch, monkeypatch):
    monkeypatch.setenv("GEMM8_VLLM", switch)
    program = (
        "import sys, importlib.metadata as m; m.entry_points(group='vllm.general_plugins')['gemm8'].load()();"
        "print(sorted({'torch', 'tvm_ffi', 'gemm8', 'gemm8_vllm', 'vllm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['gemm8_vllm']\n"


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("GEMM8_VLLM", "yes")
    with pytest.raises(ValueError, match="GEMM8_VLLM is 'yes': expected 0 or 1"):
        gemm8_vllm.register()


def test_switched_on_it_comes_first_once(not_installed):
    gemm8_vllm.register()
    once = selection()
    gemm8_vllm.register()
    assert selection() == once
    assert [kernels[0].__module__ for kernels in once[0]] == ["gemm8_vllm._linear"] * 3
    assert list(once[1]) == ["gemm8"]


def test_the_compile_cache_tells_the_settings_apart(not_installed, monkeypatch):
    factors = [envs.compile_factors()]
    gemm8_vllm.register()
    for fast in "01":
        monkeypatch.setenv("GEMM8_VLLM_FAST_ACCUM", fast)
        factors.append(envs.compile_factors())
    assert factors[0] != factors[1] != factors[2]


@pytest.mark.parametrize("variable", ["GEMM8_PLAN", "GEMM8_TIER", "GEMM8_VLLM"])
def test_its_variables_reach_the_engines_of_ray(variable, not_installed):
    from vllm.ray.ray_env import get_env_vars_to_copy

    assert variable not in get_env_vars_to_copy()
    gemm8_vllm.register()
    assert variable in get_env_vars_to_copy()


@pytest.mark.parametrize(
    ("change", "lost", "named"),
    [
        (lambda patch: patch.delattr(linear, "_POSSIBLE_INT8_KERNELS"), "linear kernels", "_POSSIBLE_INT8_KERNELS"),
        (lambda patch: patch.delattr(int8, "Int8MoeBackend"), "experts", "Int8MoeBackend"),
        (lambda patch: patch.delattr(FusedMoEExpertsModular, "workspace_shapes"), "experts", "workspace_shapes"),
        (lambda patch: patch.setattr(FusedMoEExpertsModular, "apply", lambda x: x), "experts", "apply takes ['x']"),
    ],
)
def test_a_changed_vllm_loses_one_part_with_a_warning(not_installed, change, lost, named, log):
    before = selection()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        gemm8_vllm.register()
    after = selection()
    assert (after[0] == before[0], after[1:3] == before[1:3]) == (lost == "linear kernels", lost == "experts")
    assert all("experts" in message for _, message in log[1:])  # those of MXFP8 are installed apart
    level, message = log[0]
    assert level == logging.WARNING
    assert message.startswith(f"vLLM runs without gemm8's {lost}.")
    assert named in message


def test_only_one_file_imports_from_vllm():
    sources = {path.name: path.read_text() for path in Path(gemm8_vllm.__file__).parent.glob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"^ *(from|import) vllm\b", text, re.MULTILINE)] == []
    for name in _vllm._PLACES:
        assert getattr(_vllm, name) is not None
