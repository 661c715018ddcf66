"""The pass that rewrites vLLM's compiled graph into gemm8's fused operators.

It runs after vLLM's own passes, so a norm that those have fused with an all-reduce is no longer there to be taken. It
takes a value only if nothing else reads it. The residual stream is the exception, which the operators also return.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from . import going_without
from ._formula import recognize, steps_before
from ._graph import arguments, behind_views, name_of, producer, replace_call, result, same_shape, tidy, value
from ._operators import LINEAR, MLP, Settings, announce
from ._vllm import InductorPass, StockPassManager

_HALVES = torch.bfloat16, torch.float16
_ONLY_IN_LINEAR = "amax_limit", "zero_point", "weight_sums"


class _Apart(Exception):
    """Why a fusion does not apply."""


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise _Apart(reason)


def _read(call: fx.Node) -> tuple[dict[str, Any], Settings]:
    given = arguments(call)
    return given, Settings.decode(given["settings"])


def _note(call: Any, reason: object) -> None:
    given, settings = _read(call)
    apart = "; ".join(filter(None, (settings.apart, str(reason))))
    call.update_arg(list(given).index("settings"), replace(settings, apart=apart).encode())


def _join_mlp(down: fx.Node) -> None:
    second, settings2 = _read(down)
    steps, sources = steps_before(second["x"])
    if len(sources) != 1:
        return
    [source] = sources
    up = producer(source)
    if up is None or up.target is not LINEAR:
        return
    first, settings = _read(up)
    readers = {user for node in steps | sources for user in node.users}
    _require(readers <= steps | {down}, "the values before or after its activation have other readers")
    same = replace(settings, name=settings2.name, apart="") == settings2 and value(first["x"]).dtype in _HALVES
    _require(same, f"its scheme is not that of {settings.name}")
    special = any(given.get(name) for given in (first, second) for name in _ONLY_IN_LINEAR)
    _require(not special, "an MLP takes no zero points and no limit on its scales")
    _require(settings.options.get("granularity_a") != "tensor", "an MLP takes no dynamic scale for a whole tensor")
    (_, hidden), (width, inner) = value(first["w"]).shape, value(second["w"]).shape
    multiple = 128 if settings.options.get("granularity_a") == "group" else 16
    _require(width == hidden, "its result is not as wide as the MLP's input")
    _require(inner % multiple == hidden % 16 == 0, f"its {hidden} x {inner} weight has no fast kernel in an MLP")
    activation = recognize(source, steps, second["x"])
    if activation is None:
        raise _Apart("its activation is none of gemm8's")
    kind = f"{'gated ' * activation.gated}{activation.function}"
    name = f"{settings.name} + {settings2.name.rpartition('.')[2]}"
    joined = replace(settings, name=name, activation=activation._asdict(), fused=("linear", kind, "linear"), apart="")
    named = {"x": first["x"], "scale_x": first.get("scale_x"), "scale_hidden": second.get("scale_x")}
    for suffix, given in ("13", first), ("2", second):
        named |= {f"w{suffix}": given["w"], f"scale{suffix}": given["scale_w"], f"bias{suffix}": given.get("bias")}
    replace_call(down, MLP, named | {"settings": joined.encode()}, [result(down, 0)])


def _norm_weight(weight: Any) -> tuple[fx.Node, float]:
    """A norm's stored weight, and what is added to it in fp32: Gemma's norms multiply by ``1 + weight``."""
    offset = 0.0
    if name_of(weight) == "aten.add" and isinstance(weight.args[1], int | float) and not weight.kwargs:
        weight, offset = weight.args[0], float(weight.args[1])
    if name_of(weight) == "prims.convert_element_type" and value(weight).dtype == torch.float32:
        weight = weight.args[0]
    return weight, offset


def _is_residual_add(node: Any) -> bool:
    if name_of(node) != "aten.add" or node.kwargs or not all(isinstance(term, fx.Node) for term in node.args):
        return False
    total, terms = value(node), [value(term) for term in node.args]
    return all(torch.is_tensor(term) and term.dtype == total.dtype and same_shape(term, total) for term in terms)


def _join_norm(call: fx.Node) -> None:
    """Replaces the call by one that starts from the input of the norm before it."""
    given, settings = _read(call)
    views = behind_views(given["x"])
    norm = producer(views[-1]) or views[-1]
    _require(
        name_of(norm) in ("vllm_ir.rms_norm", "vllm_ir.fused_add_rms_norm"), "no RMSNorm of vLLM's comes before it"
    )
    alone = all(set(view.users) == {reader} for view, reader in zip(views, [call, *views], strict=False))
    _require(alone, "the normalized values have other readers")
    normed = arguments(norm)
    x, residual, total = normed["x"], normed.get("x_residual"), result(norm, 1)
    _require(normed["weight"] is not None, "the norm before it has no weight")
    _require(normed.get("variance_size") is None, "the norm before it reads only part of each row")
    if residual is None and _is_residual_add(added := behind_views(x)[-1]):
        (residual, x), total = added.args, added
    terms = [value(term) for term in (x, residual) if term is not None]
    plain = all(term.dtype == value(x).dtype and same_shape(term, value(x)) for term in terms)
    _require(plain and value(x).dtype in _HALVES, "the residual stream is not in the model's 16-bit type")
    weight, offset = _norm_weight(normed["weight"])
    fits = value(weight).shape == value(x).shape[-1:] and value(weight).dtype == value(x).dtype
    _require(fits, "the norm's weight is not one 16-bit number for each channel")
    fused = ("add",) * (residual is not None) + ("RMSNorm", *(settings.fused or ["linear"]))
    settings = replace(settings, epsilon=normed["epsilon"], offset=offset, fused=fused)
    named = given | {"x": x, "norm": weight, "residual": residual, "settings": settings.encode()}
    replace_call(call, call.target, named, [result(call, 0), total])


def _router_before(call: fx.Node) -> dict[str, Any] | None:
    """The weight and bias of the router that the graph applies to the experts' input, if that is all it does."""
    given = arguments(call)
    product = given["router_logits"]
    if name_of(product) not in ("aten.mm", "aten.addmm") or set(product.users) != {call} or product.kwargs:
        return None
    operands = arguments(product)
    x, bias = (operands["mat1"], operands["self"]) if "mat1" in operands else (operands["self"], None)
    if behind_views(x)[-1] is not behind_views(given["hidden_states"])[-1]:
        return None
    if name_of(operands["mat2"]) != "aten.permute" or list(operands["mat2"].args[1]) != [1, 0]:
        return None
    weight = operands["mat2"].args[0]
    plain = value(weight).is_contiguous() and (bias is None or value(bias).shape == value(weight).shape[:1])
    return {"gate": weight, "gate_bias": bias} if plain else None


def _join_router(call: fx.Node, name: str) -> None:
    """vLLM's operator is handed the hidden states in place of logits when it holds the router's weight."""
    given = arguments(call)
    router = {} if given["router_logits"] is given["hidden_states"] else _router_before(call)
    plain = given["shared_experts_input"] is None and not given["hidden_dim_unpadded"]
    if router is None:
        announce(
            "does not fuse", name, "its logits are not one plain GEMM of its input, so norm and router stay vLLM's"
        )
    elif plain and result(call, 1) is None:
        settings = Settings(name, "", {}, fused=("router", "top-k", "experts"))
        named = {"x": given["hidden_states"], "layer_name": given["layer_name"], "settings": settings.encode()}
        replace_call(call, torch.ops.gemm8_vllm.experts.default, named | router, [result(call, 0)])


class FusionPass(InductorPass):
    def __init__(self, experts: str) -> None:
        """``experts`` names the model's expert layers if gemm8 can run all from the router on, or is empty."""
        self.experts = experts

    def uuid(self) -> str:
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        return hashlib.sha256(sources + self.experts.encode()).hexdigest()

    def __call__(self, graph: fx.Graph) -> None:
        with going_without("fusion of some layers"):
            tidy(graph)
            for call in [node for node in graph.nodes if self.experts and name_of(node) == "vllm.moe_forward"]:
                _join_router(call, self.experts)
            for join, targets in (_join_mlp, ["linear"]), (_join_norm, ["linear", "mlp", "experts"]):
                tidy(graph)
                for call in [node for node in graph.nodes if name_of(node).removeprefix("gemm8_vllm.") in targets]:
                    try:
                        join(call)
                    except _Apart as reason:
                        _note(call, reason)
        tidy(graph)


class PassManager(StockPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        layers = config.compilation_config.static_forward_context
        names = {getattr(layers[name], "gemm8_whole", "") for name in config.compilation_config.static_all_moe_layers}
        self.add(FusionPass(" + ".join(sorted(names)) if all(names) else ""))
