"""TensorRT-LLM's build, serialize, load and run, with a plan in place of the engine.

    python trtllm_flow.py build engine.json
    python trtllm_flow.py run engine.json

The network is a lookup and a row-wise FP8 product. A plan holds only the choice of kernels: the network stays
ordinary code, and its weights stay in their checkpoint. The lookup has nothing to tune.
"""

import argparse
from pathlib import Path

import torch

import gemm8
from gemm8.compat import trtllm

VOCABULARY, HIDDEN, CHANNELS = 1000, 512, 1536
TOKEN_COUNTS = 1, 16, 128  # the optimization profile
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.table = torch.randn(VOCABULARY, HIDDEN, dtype=torch.float16, device=DEVICE)
        self.dense = torch.randn(CHANNELS, HIDDEN, device=DEVICE) / HIDDEN**0.5
        self.weights, self.scales = gemm8.quantize(self.dense, "fp8")

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        codes, token_scales = gemm8.quantize(trtllm.embedding(ids, self.table), "fp8")
        return trtllm.fp8_rowwise_gemm(
            codes, self.weights, token_scales, self.scales.T, per_token_scaling=True, per_channel_scaling=True
        )


def random_ids(tokens: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (tokens,), dtype=torch.int32, device=DEVICE)


def build(network: Network, engine: Path) -> None:
    with gemm8.autotune() as plan:  # builder.build_engine
        for tokens in TOKEN_COUNTS:
            network(random_ids(tokens))
    engine.write_bytes(plan.serialize())
    print(f"wrote {engine}")


def run(network: Network, engine: Path) -> None:
    gemm8.use_plan(gemm8.Plan.deserialize(engine.read_bytes()))  # Session.from_serialized_engine
    for tokens in *TOKEN_COUNTS, 77:  # outside the profile, the default kernel runs
        ids = random_ids(tokens)
        expected = network.table[ids].float() @ network.dense.T
        error = (network(ids) - expected).norm() / expected.norm()  # session.run
        print(f"{tokens:3} tokens: {error:.1%} from the dense network")
        if not error < 0.05:
            raise SystemExit("that is more than FP8 accounts for")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "run"])
    parser.add_argument("engine", type=Path)
    arguments = parser.parse_args()
    (build if arguments.step == "build" else run)(Network(), arguments.engine)
