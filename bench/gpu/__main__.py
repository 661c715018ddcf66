"""gemm8's GPU benchmark. bench/README.md gives the method."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import host
import operators
import peers
import products
import ratios
import torch
import tuning
from layer import GROUPS, SUITES, Shape
from timing import TURN_MS, Row

import gemm8

SECTIONS = ("products", "operators", "host", "ratios", "tuning")


def shape(text: str) -> Shape:
    m, n, k = map(int, text.split(","))
    if min(m, n, k) < 1:
        raise ValueError(text)
    return m, n, k


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python bench/gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of: {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--json", type=Path, help="write every figure here")
    group = parser.add_argument_group("products")
    group.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    group.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    group.add_argument("--shapes", nargs="+", type=shape, metavar="M,N,K", help="these in place of the groups")
    group.add_argument("--turn-ms", type=float, default=TURN_MS, help="a turn's length; 200 shows the power limit")
    group.add_argument("--plot", type=Path, help="draw the speed-up against M here; needs --json and matplotlib")
    group.add_argument("--peers", type=Path, default=peers.default_folder(), help="where the compiled peers are kept")
    group.add_argument("--build-only", action="store_true", help="compile the peers and stop; needs no GPU")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    if args.plot and not args.json:
        parser.error("--plot needs --json")
    return args


def main() -> int:
    args = parse()
    if args.build_only:
        peers.build(args.peers)
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch sees none")
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured

    groups = {"custom": args.shapes} if args.shapes else {name: GROUPS[name] for name in args.groups}
    sections: dict[str, Callable[[], Iterator[Row]]] = {
        "products": lambda: products.run(peers.Peers(args.peers), args.suites, groups, args.turn_ms),
        "operators": operators.run,
        "host": host.run,
        "ratios": ratios.run,
        "tuning": tuning.run,
    }
    setting = {"gpu": torch.cuda.get_device_name(), "gemm8": gemm8.__version__, "torch": torch.__version__}
    print(*(f"{key} {value}" for key, value in setting.items()), sep=", ")
    rows = []
    for name in args.sections or SECTIONS:
        if name == "products" and torch.cuda.get_device_capability() != (9, 0):
            print("\n== products: skipped, since the peers are Hopper's")
            continue
        print(f"\n== {name}", flush=True)
        rows += [row | {"section": name} for row in sections[name]()]
        torch.cuda.empty_cache()
        if args.json:
            args.json.write_text(json.dumps(setting | {"rows": rows}))
    if args.plot:
        import plot  # only a plot needs matplotlib

        plot.draw(args.json, args.plot)
    return 0 if all(row.get("right", True) for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
