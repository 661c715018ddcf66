"""The gemm8-vllm command. Without a GPU vLLM's engine cannot start, so a table of bigrams stands in for it."""

import json
from types import SimpleNamespace

import pytest
import torch
from checkpoints import SCHEMES
from vllm_support import engine, reported

# isort: split
from test_vllm_linear import gate_up

from gemm8_vllm import _measure, compare

VOCABULARY = 64


class Bigrams:
    """As vllm.LLM. Its clock advances by a second for each step, and by one for each 100 tokens of prompt."""

    model_config = SimpleNamespace(get_vocab_size=lambda: VOCABULARY, skip_tokenizer_init=True, max_model_len=100)

    def __init__(self, logprobs, speed):
        self.logprobs, self.speed, self.clock = logprobs, speed, 0.0

    def after(self, tokens):
        tops = (self.logprobs[token].topk(20) for token in tokens)
        return [
            {i: SimpleNamespace(logprob=p) for p, i in zip(*(t.tolist() for t in top), strict=True)} for top in tops
        ]

    def generate(self, prompts, sampling, use_tqdm):
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        self.clock += (sum(map(len, prompts)) / 100 + sampling.max_tokens - 1) / self.speed
        results = []
        for prompt in prompts:
            tokens = prompt[-1:]
            for _ in range(sampling.max_tokens):
                tokens.append(self.logprobs[tokens[-1]].argmax().item())
            answer = SimpleNamespace(token_ids=tokens[1:], logprobs=self.after(tokens[:-1]))
            results.append(SimpleNamespace(outputs=[answer], prompt_logprobs=[None, *self.after(prompt[:-1])]))
        return results


@pytest.fixture
def sides(monkeypatch, log):
    """gemm8's side is 1.25 times as fast, and each of its log-probabilities is 0.01 lower."""
    scheme, logprobs = SCHEMES["fp8-block"], torch.randn(VOCABULARY, VOCABULARY).log_softmax(-1)
    with engine(scheme) as config:
        lines = reported(log, gate_up(config, scheme)[0])
    lines += ["gemm8 does not fuse layers.*.o_proj: a reason: with a colon"] * 2

    def run(name, switch, request):
        llm = Bigrams(logprobs - 0.01 * int(switch), 1 + 0.25 * int(switch))
        monkeypatch.setattr(_measure, "time", SimpleNamespace(perf_counter=lambda: llm.clock))
        monkeypatch.setattr(_measure, "_progress", str)
        answer = json.loads(json.dumps(_measure.measure(llm, request)))
        return answer | {"vllm": "0", "device": "none", "log": [f"INFO [file.py:1] {line}" for line in lines]}

    monkeypatch.setattr(compare, "_run", run)


SMALL = ["--sequences", "1", "4", "--prompt-tokens", "20", "--new-tokens", "10"]


def test_the_report(sides, capsys):
    capsys.readouterr()
    assert compare.main(["a/model", "-tp", "2", *SMALL, "--json", "--kv-cache-dtype=fp8"]) == 0
    report = json.loads(capsys.readouterr().out)
    arguments = _measure.engine_arguments(report["arguments"])
    assert (arguments.model, arguments.tensor_parallel_size, arguments.kv_cache_dtype) == ("a/model", 2, "fp8")
    assert [tuple(layer.values()) for layer in report["layers"]] == [
        ("taken", "layers.*.mlp", 1, "FP8 by block, activations with dynamic scales"),
        ("not fused", "layers.*.o_proj", None, "a reason: with a colon"),
    ]
    assert [row["mean"] for row in report["log_probabilities"].values()] == pytest.approx([0.01, 0.01, 0], abs=1e-5)
    assert [row["stock"] for row in report["tokens_per_second"]] == pytest.approx([1, 4, 100, 100])
    assert [row["ratio"] for row in report["tokens_per_second"]] == pytest.approx([1.25] * 4)
    assert report["warnings"] == []
    assert "decode                   4      4      5  1.250x" in compare.render(report).splitlines()


def test_a_stall_of_the_host_does_not_decide_a_short_timing(monkeypatch):
    llm = Bigrams(torch.randn(VOCABULARY, VOCABULARY), speed=10)
    stalls, generate = [0.05] * 4, llm.generate

    def stalling(*given, **named):
        llm.clock += stalls.pop() if stalls else 0
        return generate(*given, **named)

    llm.generate = stalling
    monkeypatch.setattr(_measure, "time", SimpleNamespace(perf_counter=lambda: llm.clock))
    assert _measure._seconds(llm, sequences=1, prompt_tokens=20, new_tokens=1) == pytest.approx(0.02)


def test_decodings_are_compared_until_they_part():
    steps = [{"1": -1.0, "2": -2.0}] * 4
    stock = {"tokens": [[1, 1, 1, 1]], "decode": [steps], "prefill": [steps]}
    ours = stock | {"tokens": [[1, 2, 1, 1]], "decode": [[steps[0], {"1": -2.0, "2": -1.0}, {"3": -9.0}, {"3": -9.0}]]}
    assert compare._distances(stock, ours)["decode"] == {"mean": 0.5, "largest": 1, "same_top": 0.5, "positions": 2}


@pytest.mark.slow
def test_an_argument_that_vllm_refuses_ends_the_run_with_its_message(capsys):
    assert compare.main(["a/model", "--no-such-option"]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert "unrecognized arguments: --no-such-option" in printed.err
    assert printed.err.endswith("the stock run failed, and its log ends as above\n")
