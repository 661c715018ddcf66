"""Fails for an #include that points up the layers of the source tree, or across one. Run it in the tree's root."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CLIENTS = ["cli", "python", "examples"]
PUBLIC = "include/gemm8"
# From the top down. A folder may include itself and the rows below, but a client only itself and the public headers.
LAYERS = [
    CLIENTS,
    ["src/api"],
    ["src/compose"],
    ["src/runtime"],
    ["src/cuda"],
    ["src/cuda/sm90"],
    ["src/cuda/sm90/kernel"],
    ["src/cuda/sm80", "src/cuda/cublaslt", "src/cpu"],
    ["src/cuda/ops"],
    ["src/cuda/host"],
    ["src/cuda/device"],
    ["src/core"],
    ["src/numeric"],
    [PUBLIC],
]
DEPTH = {folder: depth for depth, row in enumerate(LAYERS) for folder in row}
SUFFIXES = {".c", ".cpp", ".cu", ".h", ".hpp", ".cuh"}


def layer_of(path: Path) -> str | None:
    return next((str(folder) for folder in path.parents if str(folder) in DEPTH), None)


def includes(source: Path) -> Iterator[tuple[int, Path]]:
    """The line and the target of each #include that names a file of this tree."""
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := re.match(r'\s*#\s*include\s*["<]([^">]+)', line):
            places = (Path(os.path.normpath(Path(folder, match[1]))) for folder in (source.parent, "src", "include"))
            if target := next((place for place in places if place.is_file()), None):
                yield number, target


def faults(source: Path) -> Iterator[str]:
    own = layer_of(source)
    if own is None:
        yield f"{source}: its folder has no place in LAYERS, in scripts/check_includes.py"
        return
    for number, target in includes(source):
        other = layer_of(target)
        below = other is not None and DEPTH[other] > DEPTH[own] and (own not in CLIENTS or other == PUBLIC)
        if other != own and not below:
            yield f"{source}:{number}: {own}/ may not include {target}"


def main() -> None:
    sources = sorted(path for root in ("src", PUBLIC, *CLIENTS) for path in Path(root).rglob("*"))
    found = [fault for source in sources if source.suffix in SUFFIXES for fault in faults(source)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
