"""Runs the gemm8 command, and writes checkpoints for it to read."""

import json
import os
import re
import struct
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


def write(folder, config, **shards):
    """A checkpoint whose safetensors files end after their headers. A shard maps names to a type and sizes."""
    (folder / "config.json").write_text(json.dumps(config))
    for shard, tensors in shards.items():
        header = json.dumps({name: {"dtype": kind, "shape": sizes} for name, (kind, *sizes) in tensors.items()})
        (folder / f"{shard}.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    if len(shards) > 1:
        files = {name: f"{shard}.safetensors" for shard, tensors in shards.items() for name in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def listing(folder, *options, status=0):
    plan = folder / "plan.json"
    result = run("tune", "--config", folder, "--plan", plan, "--device", "cpu", "--dry-run", *options, status=status)
    assert not plan.exists()
    return result.stdout + result.stderr


def shapes(folder, *options):
    """Each weight's NxK, with an expert layer's counts after it."""
    lines = re.findall(r"^  (\d+x\d+) [^:\n]*(:.*)?$", listing(folder, *options), re.MULTILINE)
    return {"".join(line) for line in lines}
