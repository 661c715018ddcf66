"""Tokens a second that transformers' `generate` decodes, in bf16 and with each of gemm8's steps, on random weights.

The bf16 forms run first, and the model is then quantized in place, so Qwen3-30B-A3B needs about 72 GB of GPU memory.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from model import surviving
from model_contenders import LLAMA_3_8B, TINY
from transformers.integrations import moe

import gemm8.models

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
SHAPES = {
    "llama-3-8b": ("llama", LLAMA_3_8B, 32),
    "qwen3-30b-a3b": ("qwen3_moe", QWEN3_30B_A3B, 48),
    "tiny": ("qwen3_moe", TINY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}, 2),
}
WARM_STEPS = 4


def register_experts(name: str, most_tokens: int) -> str:
    """transformers' experts of that name for decoding, whatever `generate` would choose, and grouped_mm for prompts."""

    def forward(module: Any, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        decode = moe.batched_mm_experts_forward if name == "batched_mm" else moe.grouped_mm_experts_forward
        return (decode if len(x) <= most_tokens else moe.grouped_mm_experts_forward)(module, x, *routing)

    moe.ALL_EXPERTS_FUNCTIONS.register(f"decode_{name}", forward)
    return f"decode_{name}"


class Clock(transformers.StoppingCriteria):
    """Stops nothing. It waits for the device after the warm-up steps and after the last."""

    def __init__(self, marks: tuple[int, int]) -> None:
        self.marks, self.times = marks, []

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if ids.shape[1] in self.marks:
            ids[0, -1].item()
            self.times.append(time.perf_counter())
        return ids.new_zeros(len(ids), dtype=torch.bool)


def speed(model: Any, batch: int, prompt: int, steps: int, **options: Any) -> float:
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (batch, prompt), device=model.device)
    clock = Clock((prompt + WARM_STEPS, prompt + WARM_STEPS + steps))
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=WARM_STEPS + steps,
        do_sample=False,
        stopping_criteria=[clock],
        **options,
    )
    return batch * steps / (clock.times[1] - clock.times[0])


def random_model(shape: str, layers: int | None) -> Any:
    kind, sizes, depth = SHAPES[shape]
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=layers or depth, eos_token_id=None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # so that tokens differ enough to spread over the experts
    return model.eval().requires_grad_(False)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    model, results, failures = random_model(arguments.shape, arguments.layers), {}, []
    card = torch.cuda.get_device_name() if model.device.type == "cuda" else "CPU"
    setup = (
        f"{arguments.shape}, {model.config.num_hidden_layers} layers, prompts of {arguments.prompt}, {card}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(f"Tokens a second: {setup}\n\n| form | {' | '.join(f'batch {each}' for each in arguments.batches)} |")
    print("|---|" + "--:|" * len(arguments.batches))

    def row(form: str, **options: Any) -> None:
        if arguments.only and not any(word in form for word in arguments.only):
            return
        steps = arguments.steps if options else max(arguments.steps // 4, 1)
        with surviving(form, failures):
            for batch in arguments.batches:
                torch.compiler.reset()  # each case is compiled for its own sizes
                results.setdefault(form, []).append(speed(model, batch, arguments.prompt, steps, **options))
            print(f"| {form} | {' | '.join(f'{each:,.0f}' for each in results[form])} |", flush=True)

    def static_rows(form: str) -> None:
        row(f"{form}, captured", cache_implementation="static")
        if arguments.whole:
            row(f"{form}, compiled whole", cache_implementation="static", compile_config=transformers.CompileConfig())

    gemm8.models.capture_(model)
    row("bf16")
    if hasattr(model.config, "num_experts"):
        for name in ("grouped_mm", "batched_mm"):
            model.set_experts_implementation(register_experts(name, max(arguments.batches)))
            static_rows(f"bf16, {name}")
    else:
        static_rows("bf16")
    gemm8.models.quantize_(model, arguments.scheme)
    row("gemm8")
    gemm8.models.fuse_(model)
    row("gemm8, fused")
    static_rows("gemm8, fused")
    return {"setup": setup, "batches": arguments.batches, "results": results, "failures": failures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, help="only tiny runs on a CPU")
    parser.add_argument("--scheme", default="fp8", help="default %(default)s")
    parser.add_argument("--layers", type=int, help="default: all; with fewer, the bf16 head and the host weigh more")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=48, help="steps to time; a quarter of them without a graph")
    parser.add_argument("--whole", action="store_true", help="also have transformers compile the whole: minutes")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="just the forms whose names hold one of these")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and arguments.shape != "tiny":
        parser.error("there is no GPU: only tiny runs on a CPU")
    report = measure(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
