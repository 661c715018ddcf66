"""Runs the gemm8 command."""

import json
import os
import subprocess
from pathlib import Path

import gemm8

PROGRAM = Path(gemm8.__file__).with_name("gemm8")


def run(*arguments, status=0, **environment):
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def report(*arguments, **environment):
    return json.loads(run(*arguments, "--json", **environment).stdout)


def tune(plan, *arguments):
    run("tune", "--plan", plan, "--budget", 0.005, *arguments)
    return json.loads(plan.read_text())["entries"]
