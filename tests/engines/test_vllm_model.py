"""Whole models in vLLM's offline LLM, compiled and in CUDA graphs, against transformers in float32.

Run as a program, this file is the user's script.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import SCHEMES

VOCABULARY, NEW_TOKENS = 1024, 12
PROMPTS = [[(7 * length + 31 * i * i) % VOCABULARY for i in range(length)] for length in (5, 40, 90)]


def save_model(folder, scheme, has_experts):
    """A Qwen3 of two layers with random 8-bit weights. Returns the same model in float32."""
    import transformers
    from safetensors.torch import save_file

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    if has_experts:  # every token takes every expert, so no rounding can change the routing
        sizes |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if has_experts else "qwen3", vocab_size=VOCABULARY, num_hidden_layers=2, head_dim=128, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    tensors = {}

    def quantized(name, weight):
        stored, values = scheme.tensors(*weight.shape, input_range=(-8, 8))
        weight.copy_(values)
        tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})

    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            quantized(name.removesuffix(".weight"), weight)
        elif ".experts." in name:
            prefix, fused = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
            for expert, matrix in enumerate(weight):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    quantized(f"{prefix}.{expert}.{part}", rows)
        else:
            if weight.dim() == 2:
                weight.normal_(0, 1 if "embed" in name else 1.5 / weight.shape[1] ** 0.5)
            tensors[name] = weight.copy_(weight.bfloat16()).bfloat16()
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.quantization_config = scheme.config(["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(2))])
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model


def generate(folder):
    from vllm import LLM, SamplingParams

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


@pytest.mark.slow
@pytest.mark.skipif("not torch.cuda.is_available()", reason="no GPU")  # asked on import, it would break vLLM's fork
@pytest.mark.parametrize(
    ("name", "has_experts"),
    [("fp8-block", True), ("ct-int8-channel", True), ("ct-fp8-tensor-static", False), ("ct-int8-channel-azp", False)],
)
def test_generation(name, has_experts, tmp_path):
    model = save_model(tmp_path, SCHEMES[name], has_experts)
    environment = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), **os.environ, "GEMM8_VLLM": "1"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    with open(tmp_path / "log", "w") as log:
        status = subprocess.call([sys.executable, __file__, tmp_path], env=environment, stdout=log, stderr=log)
    log = (tmp_path / "log").read_text()
    assert status == 0, log
    for layer in "self_attn.qkv_proj", "self_attn.o_proj", "mlp.experts" if has_experts else "mlp.down_proj":
        assert log.count(f"gemm8 runs model.layers.*.{layer} (x2):") == 1, log

    errors = []
    for prompt, (tokens, steps) in zip(PROMPTS, json.loads((tmp_path / "answers.json").read_text()), strict=True):
        expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        errors += [abs(got - row[token]) for row, step in zip(expected, steps, strict=True) for token, got in step]
    error = torch.tensor(errors).mean().item()
    print(f"{name}: log-probabilities differ by {error:.3f} on average")
    assert error < 0.2  # the logits' standard deviation is 1.5


if __name__ == "__main__":
    generate(sys.argv[1])
