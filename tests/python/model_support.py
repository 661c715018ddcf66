"""A tiny random Llama, and a reference for 8-bit layers that shares no code with them."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
SCHEMES = ["fp8", "fp8-block", "int8"]
IDS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(1))


def tiny_llama(dtype=torch.float32, kind="llama", seed=0, **changes):
    sizes = {
        "vocab_size": 300,
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | changes), dtype=dtype
    )
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:  # norms of ones and biases of zeros would hide mistakes
            parameter.add_(torch.randn_like(parameter) / 8)
    return model.eval()


def tiny_moe(**changes):
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return tiny_llama(**{"kind": "qwen3_moe", **experts, "initializer_range": 0.05} | changes)


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids.to(model.device), use_cache=False).logits.float().cpu()


def error(got, expected):
    got, expected = got.double().cpu(), expected.double().cpu()
    assert got.shape == expected.shape
    return ((got - expected).norm() / expected.norm()).item()


def typical_error(got, expected):
    """The median token's. A last bit can move a code to its neighbour, which later layers magnify in a few tokens."""
    assert got.shape == expected.shape
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def by_cell(matrix, rows, columns, dtype, scale_type=torch.float32, limit=None):
    """Quantizes each cell of rows x columns. Gives the codes, their scales, and the values that they stand for."""
    largest = 127 if dtype == torch.int8 else 448
    codes, values, scales = torch.empty(matrix.shape, dtype=dtype), torch.empty(matrix.shape), []
    for top in range(0, matrix.shape[0], rows):
        scales.append([])
        for left in range(0, matrix.shape[1], columns):
            at = slice(top, top + rows), slice(left, left + columns)
            cell = matrix[at].float()
            scale = cell.abs().max().clamp(max=limit or torch.inf) / largest
            scale = 2 ** scale.log2().ceil() if scale_type == torch.float8_e8m0fnu else scale.to(scale_type).float()
            ratio = (cell / scale).clamp(-largest, largest)
            codes[at] = ratio.round() if dtype == torch.int8 else ratio
            values[at] = codes[at].float() * scale
            scales[-1].append(scale)
    return codes, torch.tensor(scales).to(scale_type), values


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert tensor.dtype == second[name].dtype, name
        assert torch.equal(tensor.cpu().float(), second[name].cpu().float()), name


def held_bytes(model):
    storages = [tensor.untyped_storage() for tensor in model.state_dict().values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def claims(folder, layer):
    """Whether a server that reads the config expects codes for the linear layer of that name."""

    def matches(patterns):
        return any(re.match(each[3:], layer) if each[:3] == "re:" else each in (layer, "Linear") for each in patterns)

    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    return not matches(scheme["ignore"]) and any(matches(each["targets"]) for each in scheme["config_groups"].values())


def edit_json(path, edit):
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def edit_tensors(folder, changes):
    """Replaces tensors of a checkpoint, or removes those given as None."""
    path = folder / "model.safetensors"
    tensors = load_file(path, backend="pread") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
