"""Shards a small Llama's embedding and MLPs over ranks, and compares its logits with one rank's.

torchrun --standalone --nproc-per-node 3 examples/python/tensor_parallel.py
"""

import os
import sys

import torch
import torch.distributed as dist
import transformers

import gemm8.models
from gemm8.parallel import ColumnLinear, Embedding, RowLinear

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

torch.manual_seed(0)  # so that every rank makes the same model and input
config = transformers.LlamaConfig(
    vocab_size=1001, hidden_size=256, intermediate_size=700, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False).to(device)
ids = torch.randint(config.vocab_size, (4, 8)).to(device)
gemm8.models.quantize_(model, "int8")  # quantize first, then shard
whole = model(ids).logits

model.model.embed_tokens = Embedding.shard(model.model.embed_tokens)
for layer in model.model.layers:
    layer.mlp.gate_proj = ColumnLinear.shard(layer.mlp.gate_proj)
    layer.mlp.up_proj = ColumnLinear.shard(layer.mlp.up_proj)
    layer.mlp.down_proj = RowLinear.shard(layer.mlp.down_proj, share_scales=True)
sharded = model(ids).logits

# The ranks' sum is rounded in another order, which now and then moves a code of the next layer to its neighbour.
errors = (sharded - whole).norm(dim=-1) / whole.norm(dim=-1)
matches = bool(errors.median() < 1e-5 and errors.max() < 0.03)
if dist.get_rank() == 0:
    verdict = "match" if matches else "DO NOT match"
    print(f"{dist.get_world_size()} ranks {verdict} one: median error {errors.median():.1e}, worst {errors.max():.1e}")
dist.destroy_process_group()
sys.exit(0 if matches else 1)
