"""Whole models in vLLM's offline LLM, compiled and in CUDA graphs, against transformers in float32.

Run as a program, this file is the user's script.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import MXFP4_SCHEMES, SCHEMES
from models import VOCABULARY, allow_old_pytorch, save_model

# Asked on import, whether there is a GPU would break vLLM's fork.
pytestmark = [pytest.mark.slow, pytest.mark.skipif("not torch.cuda.is_available()", reason="no GPU")]
NEW_TOKENS = 12
PROMPTS = [[(7 * length + 31 * i * i) % VOCABULARY for i in range(length)] for length in (5, 40, 90)]


def generate(folder):
    from vllm import LLM, SamplingParams

    allow_old_pytorch()
    llm = LLM(
        folder, skip_tokenizer_init=True, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=256,
        gpu_memory_utilization=0.05, kv_cache_memory_bytes=2**26, attention_backend="TRITON_ATTN",
        **json.loads(os.environ.get("GEMM8_TEST_LLM_ARGUMENTS", "{}")),
    )  # fmt: skip
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=20, ignore_eos=True, detokenize=False)
    answers = [r.outputs[0] for r in llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling)]
    steps = [[[[token, p.logprob] for token, p in step.items()] for step in answer.logprobs] for answer in answers]
    with open(f"{folder}/answers.json", "w") as file:
        json.dump(list(zip([list(answer.token_ids) for answer in answers], steps, strict=True)), file)


def generated_log(folder):
    """Runs the user's script, and returns its log."""
    environment = {"VLLM_CACHE_ROOT": str(folder / "cache"), **os.environ, "GEMM8_VLLM": "1"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    with open(folder / "log", "w") as log:
        status = subprocess.call([sys.executable, __file__, folder], env=environment, stdout=log, stderr=log)
    log = (folder / "log").read_text()
    assert status == 0, log
    return log


def check_answers(model, folder):
    errors = []
    for prompt, (tokens, steps) in zip(PROMPTS, json.loads((folder / "answers.json").read_text()), strict=True):
        expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        errors += [abs(got - row[token]) for row, step in zip(expected, steps, strict=True) for token, got in step]
    error = torch.tensor(errors).mean().item()
    print(f"log-probabilities differ by {error:.3f} on average")
    assert error < 0.2  # the logits' standard deviation is 1.5


@pytest.mark.parametrize(
    ("name", "has_experts"),
    [("fp8-block", True), ("ct-int8-channel", True), ("ct-fp8-tensor-static", False), ("ct-int8-channel-azp", False)],
)
def test_generation(name, has_experts, tmp_path):
    model = save_model(tmp_path, SCHEMES[name], "qwen3_moe" if has_experts else "qwen3")
    log = generated_log(tmp_path)
    for layer in "self_attn.qkv_proj", "self_attn.o_proj", "mlp.experts" if has_experts else "mlp.down_proj":
        assert log.count(f"gemm8 runs model.layers.*.{layer} (x2):") == 1, log
    assert "self_attn.qkv_proj: add, RMSNorm, linear" in log, log
    check_answers(model, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_generation_with_mxfp4_experts(model_type, tmp_path, monkeypatch):
    arguments = json.loads(os.environ.get("GEMM8_TEST_LLM_ARGUMENTS", "{}"))
    arguments["quantization_config"] = {"moe": {"activation": "fp8_per_block_dynamic"}}
    monkeypatch.setenv("GEMM8_TEST_LLM_ARGUMENTS", json.dumps(arguments))
    model = save_model(tmp_path, MXFP4_SCHEMES["mxfp4"], model_type)
    log = generated_log(tmp_path)
    assert "gemm8 runs model.layers.*.mlp.experts (x2): MXFP4" in log, log
    assert "mlp.experts: add, RMSNorm, router, top-k, experts" in log, log
    check_answers(model, tmp_path)


if __name__ == "__main__":
    generate(sys.argv[1])
