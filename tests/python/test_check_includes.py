"""The linter of the source tree's layers."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_includes.py"
HEADERS = "include/gemm8/gemm8.h", "src/core/a.hpp", "src/cuda/sm80/a.hpp", "src/cuda/sm90/a.hpp", "src/api/a.hpp"


@pytest.mark.parametrize(
    "source, include, words",
    [
        ("src/api/b.cpp", '"core/a.hpp"', ""),
        ("src/cuda/sm90/instances/b.cu", '"cuda/sm90/a.hpp"', ""),
        ("cli/b.cpp", "<gemm8/gemm8.h>", ""),
        ("src/core/b.cpp", '"api/a.hpp"', "src/core/b.cpp:2: src/core/ may not include src/api/a.hpp"),
        ("src/cuda/sm90/kernel/b.cuh", '"../a.hpp"', "may not include src/cuda/sm90/a.hpp"),
        ("src/cuda/cublaslt/b.cu", '"cuda/sm80/a.hpp"', "may not include src/cuda/sm80/a.hpp"),
        ("python/binding/b.cpp", "<core/a.hpp>", "python/ may not include src/core/a.hpp"),
        ("src/new/b.cpp", '"core/a.hpp"', "has no place in LAYERS"),
    ],
)
def test_includes_point_down(tmp_path, source, include, words):
    for name in (*HEADERS, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / source).write_text(f"#include <vector>\n#include {include}\n")
    result = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == bool(words)
    assert words in result.stderr
