"""Measures how far quantized language models stray from a float one."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gemm8.nn import Linear, _schemes


class Imitation(torch.nn.Module):
    """A layer's scheme in plain fp32 PyTorch, to tell the loss of the scheme from that of the kernels."""

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.layer = layer

    def _input_scale(self, x: torch.Tensor, largest_code: int) -> torch.Tensor:
        layer = self.layer
        if layer.input_scale is not None:
            return layer.input_scale
        if layer.granularity_a == "group":
            amax = torch.cat([each.abs().amax(-1, True).expand_as(each) for each in x.split(_schemes.CELL, -1)], -1)
        else:
            amax = x.abs().amax(-1, keepdim=True) if layer.granularity_a == "row" else x.abs().amax()
        return (amax.clamp(max=layer.amax_limit or math.inf) / largest_code).clamp(min=2.0**-126)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer, wide = self.layer, x.float()
        integer = layer.weight.codes.dtype == torch.int8
        scale = self._input_scale(wide, 127 if integer else 448)
        zero: Any = 0 if layer.input_zero_point is None else layer.input_zero_point
        if not layer.symmetric and layer.input_scale is None:
            low, high = wide.aminmax(dim=-1, keepdim=True)
            scale = ((high - low) / 255).clamp(min=2.0**-126)
            zero = (-128 - low / scale).round()
        ratio = wide / scale
        codes = (
            (ratio.round() + zero).clamp(-128, 127) - zero
            if integer
            else ratio.clamp(-448, 448).to(layer.weight.codes.dtype).float()
        )
        cells = _schemes.by_rows(layer.weight_scale, layer.granularity_w, layer.out_features)
        if layer.granularity_w in ("block", "group"):
            cells = cells.repeat_interleave(_schemes.CELL, 1)[:, : layer.in_features]
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(codes * scale, layer.weight.codes.float() * cells, bias).to(x.dtype)


def imitate(model: torch.nn.Module) -> torch.nn.Module:
    """A model that shares this one's tensors, with each 8-bit linear layer imitated."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())})
    for name, module in list(twin.named_modules(remove_duplicate=False)):
        if isinstance(module, Linear):
            twin.set_submodule(name, Imitation(module))
    return twin


def _log_probabilities(output: Any) -> torch.Tensor:
    logits: torch.Tensor = output.logits[0, :-1]
    return logits.float().log_softmax(-1)


def _squares(states: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.tensor([state.square().sum().item() for state in states])


@torch.no_grad()
def compare(
    reference: torch.nn.Module, models: dict[str, torch.nn.Module], windows: Iterable[torch.Tensor]
) -> dict[str, Any]:
    """Scores each token of each [1, tokens] window but the first."""
    totals: dict[str, dict[str, Any]] = {name: defaultdict(float) for name in models}
    tokens, reference_loss, norms = 0, 0.0, torch.tensor(0.0)
    for window in windows:
        targets = window[0, 1:]
        expected = reference(window, output_hidden_states=True, use_cache=False)
        truth = _log_probabilities(expected)
        probabilities, best = truth.exp(), truth.argmax(-1)
        # The first token's states are often a hundred times the others' (an attention sink), and would hide them.
        states = [state[0, 1:].float() for state in expected.hidden_states[1:]]
        tokens += len(targets)
        reference_loss += torch.nn.functional.nll_loss(truth, targets, reduction="sum").item()
        norms = norms + _squares(states)
        for name, model in models.items():
            total, output = totals[name], model(window, output_hidden_states=True, use_cache=False)
            if output.logits.shape != expected.logits.shape or len(output.hidden_states) != len(states) + 1:
                raise ValueError(f"{name} has another vocabulary or depth than the float model")
            guess = _log_probabilities(output)
            total["loss"] += torch.nn.functional.nll_loss(guess, targets, reduction="sum").item()
            total["agreements"] += int((guess.argmax(-1) == best).sum())
            total["divergence"] += (probabilities * (truth - guess)).sum().item()
            pairs = zip(output.hidden_states[1:], states, strict=True)
            total["errors"] += _squares(own[0, 1:] - state for own, state in pairs)
    return {
        "tokens": tokens,
        "perplexity": math.exp(reference_loss / tokens),
        "models": {
            name: {
                "perplexity": math.exp(total["loss"] / tokens),
                "perplexity_ratio": math.exp((total["loss"] - reference_loss) / tokens),
                "kl_divergence": total["divergence"] / tokens,
                "top1_agreement": total["agreements"] / tokens,
                "layer_errors": (total["errors"] / norms).sqrt().tolist(),
            }
            for name, total in totals.items()
        },
    }


def table(report: dict[str, Any]) -> str:
    width = max(map(len, ["model", *report["models"]]))
    lines = [
        f"{report['tokens']} tokens; the float model's perplexity is {report['perplexity']:.3f}",
        f"{'model':{width}}  perplexity ratio  KL divergence  top-1 agreement",
    ]
    for name, row in report["models"].items():
        ratio, divergence, agreement = row["perplexity_ratio"], row["kl_divergence"], row["top1_agreement"]
        lines.append(f"{name:{width}}  {ratio:16.4f}  {divergence:13.4f}  {agreement:15.1%}")
    return "\n".join(lines)


def plot(report: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(7, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, row in report["models"].items():
        axes.plot(range(1, len(row["layer_errors"]) + 1), row["layer_errors"], marker=".", label=name)
    axes.set(title=title, xlabel="layer (the last includes the final norm)", ylabel="error of the hidden states")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path)
