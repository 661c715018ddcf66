"""Expert layers in one call: ``gemm8.moe`` also routes the tokens, and in a compiled graph normalizes them first."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear, rms_norm

import gemm8

from ._experts import Gemm8Experts
from ._operators import define, read
from ._report import family, log_counted
from ._vllm import (
    LayerName,
    MoERunner,
    RoutedExperts,
    SharedExpertsOrder,
    current_config,
    padding_mask,
    quantization,
    runner_named,
)

# Only these very classes are known to do nothing but what is done here in their place.
_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"
_GATES = "GateLinear", "ReplicatedLinear"
_MOST_EXPERTS, _MOST_GROUPS, _MOST_SLOTS = 1024, 32, 32  # gemm8.Router's limits


def _refusal(runner: Any) -> str | None:
    """Why vLLM must route this layer's tokens, if so."""
    router, stack, parallel = runner.router, runner.routed_experts, runner.moe_config.moe_parallel_config
    groups, experts = getattr(router, "num_expert_group", 1), stack.global_num_experts
    if type(runner) is not MoERunner or type(stack).forward_modular is not RoutedExperts.forward_modular:
        return "the model runs its experts in a way of its own"
    if not type(stack.quant_method).apply.__module__.startswith(quantization.__name__):
        return f"it does not stand in for {type(stack.quant_method).__name__}"
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.use_all2all_kernels or parallel.is_sequence_parallel:
        return "tokens are exchanged between ranks"
    if router.eplb_state is not None:
        return "vLLM balances the experts' load"
    if current_config().aux_output_config.enable_return_routed_experts:
        return "vLLM records which experts are chosen"
    if type(router).__name__ not in _ROUTERS:
        return f"it has nothing like {type(router).__name__}"
    if router.scoring_func not in ("softmax", "sigmoid"):
        return f"it has no {router.scoring_func} scores"
    if getattr(router, "_hash_indices_table", None) is not None or getattr(router, "bias_vl", None) is not None:
        return "the routing depends on the tokens' ids"
    if runner.shared_expert_gate is not None or getattr(router, "num_fused_shared_experts", 0) > 0:
        return "shared experts are among the routed ones"
    if stack.apply_router_weight_on_input:
        return "the routing weights multiply the experts' input"
    eligible = experts // groups * getattr(router, "topk_group", 1)
    if (
        experts % groups
        or not groups < experts <= _MOST_EXPERTS
        or groups > _MOST_GROUPS
        or router.top_k > min(_MOST_SLOTS, eligible)
    ):
        return f"it cannot pick {router.top_k} of {experts} experts in {groups} groups"
    return None


class _Layer:
    """Stands in for a runner's ``_forward_impl``. It keeps no tensor, since a reload may replace any."""

    def __init__(self, runner: Any) -> None:
        self.runner, self.router, self.stack, gate = runner, runner.router, runner.routed_experts, runner.gate
        self.scoring = self.router.scoring_func, self.router.renormalize
        self.groups = getattr(self.router, "num_expert_group", 1), getattr(self.router, "topk_group", 1)
        self.factor = getattr(self.router, "routed_scaling_factor", 1.0)
        in_float = type(gate).__name__ in _GATES and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        self.gate = gate if in_float and not gate.skip_bias_add else None
        self.can_score = self.gate is gate  # so vLLM holds no router that gemm8 cannot apply

    def is_watched(self) -> bool:
        """Whether something has asked for the experts' ids since the model was loaded."""
        return self.router.capture_fn is not None or self.router._routing_replay_out is not None

    def run(self, x: Tensor, scores: tuple[Any, Any, Any], norm: Any = None, residual: Tensor | None = None) -> Any:
        """``scores`` are the logits, weight and bias of a router that the model applies by itself."""
        if self.gate is not None:
            scores = None, self.gate.weight, self.gate.bias
        correction = getattr(self.router, "e_score_correction_bias", None)
        router = gemm8.Router(
            self.router.top_k, *scores, *self.scoring, correction, *self.groups, self.factor,
            padding=padding_mask(x.shape[0]),
        )  # fmt: skip
        # A module's own search for a parameter is slow enough to show in each step.
        stack, weights = self.stack, self.stack._parameters
        return stack.quant_method.moe_kernel.fused_experts.run(
            x, weights["w13_weight"], weights["w2_weight"],
            router=router, expert_map=stack.expert_map, norm=norm, residual=residual,
        )  # fmt: skip

    def __call__(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        runner, shared = self.runner, self.runner.shared_experts
        if self.is_watched():
            return MoERunner._forward_impl(runner, hidden_states, router_logits, shared_experts_input, input_ids)
        overlapping = shared is not None and shared.maybe_forward_async(shared_experts_input)
        if shared is not None:
            shared(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        if not self.can_score:
            router_logits, _ = runner.gate(hidden_states)
        y = self.run(hidden_states, (router_logits, None, None))
        if overlapping:
            shared.wait()
        return y if shared is None else (shared.output, y)


def take_routing(model: Any) -> None:
    """Lets gemm8 route the tokens of each expert layer that it runs, where it can."""
    lines = []
    for runner in model.modules():
        kernel = runner.routed_experts.quant_method.moe_kernel if isinstance(runner, MoERunner) else None
        if kernel is None or not isinstance(kernel.fused_experts, Gemm8Experts):
            continue
        name = family(runner.layer_name)
        if refusal := _refusal(runner):
            lines.append(("does not fuse", name, f"vLLM routes the tokens, since {refusal}"))
            continue
        layer = runner._forward_impl = _Layer(runner)
        runner.gemm8_whole = name if layer.can_score else ""
        lines.append(("fuses", name, "top-k, experts" if layer.gate is None else "router, top-k, experts"))
    log_counted(lines)


def _experts(
    x: Tensor,
    layer_name: LayerName,
    settings: str,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
) -> list[Tensor]:
    _, epsilon, offset = read(settings)
    layer = runner_named(getattr(layer_name, "value", layer_name))._forward_impl
    rows = x if x.dim() == 2 else x.flatten(0, -2)
    added = residual if residual is None or rows is x else residual.flatten(0, -2)
    if isinstance(layer, _Layer) and layer.can_score and not layer.is_watched():
        normalizer = None if norm is None else gemm8.RmsNorm(norm, epsilon, offset)
        results = layer.run(rows, (None, gate, gate_bias), normalizer, added)
        results = [results] if added is None else [*results]
    else:  # the graph was compiled before anything asked for the experts' ids
        states = total = rows if added is None else rows + added
        if norm is not None:
            states = rms_norm(total.float(), norm.shape, norm.float() + offset, epsilon).to(x.dtype)
        logits = states if gate is None else linear(states, gate, gate_bias)
        results = [layer(states, logits, None), total][: 1 if added is None else 2]
    return results if rows is x else [result.view(x.shape) for result in results]


define("experts", _experts)
