"""One side of a comparison. Run as a program, it starts vLLM's offline engine and answers a request in a JSON file."""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

PROGRESS = "gemm8-vllm: "
_TEXTS = (
    "The rain had not stopped for three days, and the ferry",
    "To keep a sorted list sorted while inserting into it, you can",
    'def parse_date(text):\n    """Returns the year, month and day in an ISO 8601 date."""\n',
    "Question: A train covers 210 km in 1.5 hours. How far does it go in 4 hours?\nAnswer:",
    "Photosynthesis turns light into chemical energy in two stages. In the first,",
    "Le marché ouvre chaque samedi à sept heures, et les premiers clients",
    "SELECT customers.name, SUM(orders.total) FROM",
    "Dear tenants,\n\nThank you for your letter about the roof. We",
)
_SCORED_TOKENS, _CANDIDATES = 48, 20
_FEWEST_RUNS, _FEWEST_SECONDS = 3, 1.0


def _progress(step: str) -> None:
    print(PROGRESS + step, flush=True)


def _generate(llm: Any, prompts: list[list[int]], tokens: int, **more: Any) -> Any:
    from ._vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def _random_prompts(llm: Any, count: int, length: int, seed: str) -> list[list[int]]:
    """The same on both sides, and never the same twice, which would be served from the prefix cache."""
    return [
        random.Random(f"{seed} {i}").choices(range(llm.model_config.get_vocab_size()), k=length) for i in range(count)
    ]


def _plain(positions: Any) -> list[dict[int, float]]:
    return [{token: entry.logprob for token, entry in position.items()} for position in positions]


def _score(llm: Any, continuations: list[list[int]] | None) -> dict[str, Any]:
    """The likeliest tokens at each step of decoding, and at each position when ``continuations`` are prefilled."""
    if llm.model_config.skip_tokenizer_init:
        prompts = _random_prompts(llm, len(_TEXTS), 16, "text")
    else:
        prompts = [llm.get_tokenizer().encode(text) for text in _TEXTS]
    answers = [result.outputs[0] for result in _generate(llm, prompts, _SCORED_TOKENS, logprobs=_CANDIDATES)]
    tokens = [list(answer.token_ids) for answer in answers]
    whole = [prompt + more for prompt, more in zip(prompts, continuations or tokens, strict=True)]
    prefilled = _generate(llm, whole, 1, prompt_logprobs=_CANDIDATES)
    return {
        "tokens": tokens,
        "decode": [_plain(answer.logprobs) for answer in answers],
        "prefill": [_plain(result.prompt_logprobs[-_SCORED_TOKENS:]) for result in prefilled],
    }


def _seconds(llm: Any, sequences: int, prompt_tokens: int, new_tokens: int) -> float:
    """The first run warms up. A short one follows the host's every hiccup, so it is repeated more often."""
    times: list[float] = []
    while len(times) <= _FEWEST_RUNS or sum(times[1:]) < _FEWEST_SECONDS:
        prompts = _random_prompts(llm, sequences, prompt_tokens, f"{sequences} {new_tokens} {len(times)}")
        start = time.perf_counter()
        _generate(llm, prompts, new_tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(llm: Any, request: dict[str, Any]) -> dict[str, Any]:
    prompt_tokens, new_tokens, limit = request["prompt_tokens"], request["new_tokens"], llm.model_config.max_model_len
    if prompt_tokens + new_tokens >= limit:
        raise ValueError(f"--prompt-tokens and --new-tokens must add up to less than the model's {limit} positions")
    _progress("scoring")
    scores, speeds = _score(llm, request["continuations"]), []
    for sequences in request["sequences"]:
        _progress(f"timing a batch of {sequences}")
        prefill, whole = (_seconds(llm, sequences, prompt_tokens, tokens) for tokens in (1, 1 + new_tokens))
        if whole <= prefill:
            raise ValueError(f"{new_tokens} new tokens are too few to be timed beside the prefill: raise --new-tokens")
        speeds.append(
            {"prefill": sequences * prompt_tokens / prefill, "decode": sequences * new_tokens / (whole - prefill)}
        )
    return {"scores": scores, "speeds": speeds}


def engine_arguments(words: list[str]) -> Any:
    from ._vllm import ArgumentParser, EngineArgs

    parser = EngineArgs.add_cli_args(
        ArgumentParser(prog="gemm8-vllm", usage="%(prog)s MODEL [vLLM's engine arguments]")
    )
    return EngineArgs.from_cli_args(parser.parse_args(words))


def main(folder: Path) -> None:
    from ._vllm import LLM, platform, version

    request = json.loads((folder / "request.json").read_text())
    answer = measure(LLM.from_engine_args(engine_arguments(request["arguments"])), request)
    device = "CPU" if platform.is_cpu() else platform.get_device_name()
    (folder / "answer.json").write_text(json.dumps(answer | {"vllm": version, "device": device}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
