"""gemm8's GPU benchmark. bench/README.md gives the method."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import experts
import foreign
import grouped
import host
import mlp
import mxfp4
import operators
import peers
import products
import ratios
import tiers
import torch
import tuning
import vllm_wheel
import zero_points
from expert_layer import MODELS, TOKENS, Model
from layer import GROUPS, SUITES, Shape
from timing import TURN_MS, Row, use_gpu

import gemm8

HOPPER_SECTIONS = ("products", "foreign")
SECTIONS = (
    *HOPPER_SECTIONS,
    "mlp",
    "experts",
    "mxfp4",
    "grouped",
    "operators",
    "host",
    "ratios",
    "tuning",
    "tiers",
    "zero_points",
)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> Shape:
    m, n, k = map(count, text.split(","))
    return m, n, k


def layer(text: str) -> Model:
    model = Model(*map(count, text.split(",")))
    if model.top > model.experts or model.hidden % 128 or model.inner % 128:
        raise argparse.ArgumentTypeError(f"{text}: TOPK must be at most E, and H and I multiples of 128")
    return model


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python bench/gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of: {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--json", type=Path, help="write every figure here")
    group = parser.add_argument_group("products and experts")
    group.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="also for grouped")
    group.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    group.add_argument("--turn-ms", type=float, default=TURN_MS, help="a turn's length; 200 shows the power limit")
    group.add_argument("--peers", type=Path, default=peers.default_folder(), help="where the peers are kept")
    group.add_argument("--build-only", action="store_true", help="compile and fetch the peers, and stop; needs no GPU")
    group = parser.add_argument_group("products")
    group.add_argument("--shapes", nargs="+", type=shape, metavar="M,N,K", help="these in place of the groups")
    group.add_argument("--plot", type=Path, help="draw the speed-up against M here; needs --json and matplotlib")
    group = parser.add_argument_group("experts and mxfp4")
    group.add_argument("--layers", nargs="+", type=layer, default=MODELS, metavar="E,TOPK,H,I")
    group.add_argument("--tokens", nargs="+", type=count, help="these counts in place of the groups")
    group.add_argument("--skew", type=float, default=0, help="the routing's Zipf exponent, from 0 (uniform) to 4")
    group.add_argument("--no-peers", action="store_true", help="time gemm8 alone; fetches and compiles nothing")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    if args.plot and not args.json:
        parser.error("--plot needs --json")
    if not 0 <= args.skew <= 4:
        parser.error("--skew must be from 0 to 4")
    args.expert_suites = [suite for suite in args.suites if suite in experts.BESIDE]
    args.grouped_suites = [suite for suite in args.suites if suite in grouped.SUITE_NAMES]
    by_group = {name: TOKENS[name] for name in args.groups if name in TOKENS}
    args.token_groups = {"custom": args.tokens} if args.tokens else by_group
    has_experts = args.expert_suites and args.token_groups
    if "experts" in args.sections and not has_experts:
        parser.error(f"experts has the suites {', '.join(experts.BESIDE)}, and the groups {', '.join(TOKENS)}")
    if "grouped" in args.sections and not args.grouped_suites:
        parser.error(f"grouped has the suites {', '.join(grouped.SUITE_NAMES)}")
    args.sections = args.sections or [name for name in SECTIONS if name != "experts" or has_experts]
    return args


def main() -> int:
    args = parse()
    if args.build_only:
        if "products" in args.sections:
            peers.build(args.peers, args.suites)
        if "foreign" in args.sections:
            peers.build(args.peers, foreign.SUITE_NAMES)
        if "experts" in args.sections:
            vllm_wheel.fetch(args.peers)
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch sees none")
    use_gpu()
    hopper = torch.cuda.get_device_capability() == (9, 0)

    def run_experts() -> Iterator[Row]:
        wheel = vllm_wheel.fetch(args.peers) if hopper and not args.no_peers else None
        return experts.run(wheel, args.expert_suites, args.layers, args.token_groups, args.skew, args.turn_ms)

    groups = {"custom": args.shapes} if args.shapes else {name: GROUPS[name] for name in args.groups}
    sections: dict[str, Callable[[], Iterator[Row]]] = {
        "products": lambda: products.run(peers.Peers(args.peers, args.suites), args.suites, groups, args.turn_ms),
        "foreign": lambda: foreign.run(peers.Peers(args.peers, foreign.SUITE_NAMES)),
        "mlp": mlp.run,
        "experts": run_experts,
        "mxfp4": lambda: mxfp4.run(args.layers, args.token_groups, args.skew, args.turn_ms),
        "grouped": lambda: grouped.run(args.grouped_suites),
        "operators": operators.run,
        "host": host.run,
        "ratios": ratios.run,
        "tuning": tuning.run,
        "tiers": tiers.run,
        "zero_points": zero_points.run,
    }
    setting = {"gpu": torch.cuda.get_device_name(), "gemm8": gemm8.__version__, "torch": torch.__version__}
    print(*(f"{key} {value}" for key, value in setting.items()), sep=", ")
    rows = []
    for name in args.sections:
        if name in HOPPER_SECTIONS and not hopper:
            print(f"\n== {name}: skipped, since the peers are Hopper's")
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
