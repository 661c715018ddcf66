"""Small models with random 8-bit weights, saved as published checkpoints are."""

import inspect

import torch
import transformers
from checkpoints import Mxfp4
from safetensors.torch import save_file
from torch.fx.passes import split_module

VOCABULARY = 1024
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
# Every token takes every expert, so no rounding can change the routing.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
_BY_MODEL = {
    "qwen2_moe": _EXPERTS,
    "qwen3_moe": _EXPERTS,
    # On a GPU, Inductor may pad a router whose experts are no multiple of eight, and the pass leaves that one alone.
    "gpt_oss": {"hidden_size": 288, "intermediate_size": 160, "num_local_experts": 8, "num_experts_per_tok": 8},
}


def allow_old_pytorch():
    """vLLM's compiler passes an argument that PyTorch 2.11 lacks."""
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        split_module.split_module = lambda *given, tuple_return=None, **named: split(*given, **named)


def save_model(folder, scheme, model_type, **settings):
    """Returns the same model in transformers, in float32."""
    settings = _SIZES | _HEADS | _BY_MODEL.get(model_type, {}) | settings
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings="gemma" in model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    tensors, unit = {}, config.hidden_size**-0.5

    def quantized(name, weight):
        stored, values = scheme.tensors(*weight.shape, input_range=(-8, 8))
        weight.copy_(values)
        tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})

    def interleaved(name, weight):
        """gpt-oss holds all experts in one tensor, which transformers has transposed."""
        stored, values = zip(*(scheme.tensors(*matrix.T.shape) for matrix in weight), strict=True)
        weight.copy_(torch.stack(values).mT)
        tensors[f"{name}_blocks"] = torch.stack([each["weight"] for each in stored]).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = torch.stack([each["weight_scale"] for each in stored])

    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") and not isinstance(scheme, Mxfp4):
            quantized(name.removesuffix(".weight"), weight)
        elif name.endswith("_proj") and model_type == "gpt_oss":
            interleaved(name, weight)
        elif name.endswith("_proj"):
            prefix, fused = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
            for expert, matrix in enumerate(weight):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    quantized(f"{prefix}.{expert}.{part}", rows)
        else:
            if name.endswith("sinks"):  # which the tests' plain attention lacks
                weight.fill_(-30)
            elif name.endswith("weight") and weight.dim() == 2:
                weight.normal_(0, 1 if "embed" in name and not config.tie_word_embeddings else 1.5 * unit)
            else:  # biases and norms, which must not all be 0 or 1
                weight.add_(torch.rand_like(weight) - 0.5)
            tensors[name] = weight.copy_(weight.bfloat16()).bfloat16()
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    gates = [f"model.layers.{i}.mlp.{name}" for i in range(2) for name in ("gate", "shared_expert_gate")]
    config.quantization_config = scheme.config(["lm_head", *gates])
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model.eval()
