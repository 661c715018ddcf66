"""The examples, and the Python code of the manual's pages, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(example, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples/python" / example, *arguments], text=True)


@pytest.mark.slow
def test_demo():
    errors = [float(error) for error in re.findall(r"([\d.]+)%", output_of("demo.py"))]
    assert len(errors) == 6
    assert max(errors) < 5


@pytest.mark.slow
def test_trtllm_flow(tmp_path):
    output_of("trtllm_flow.py", "build", tmp_path / "engine.json")
    assert (tmp_path / "engine.json").read_text().count("1536") >= 3
    assert output_of("trtllm_flow.py", "run", tmp_path / "engine.json").count("from the dense network") == 4


@pytest.mark.parametrize("page", ["python.md", "drop-in.md", "experts.md"])
def test_manual(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page, "exec"), {})
