"""What a layer may do around its GEMMs: a norm, an activation and a router."""

from typing import Any, Literal, NamedTuple

from ._frameworks import Array

Function = Literal["silu", "gelu_tanh", "gelu", "relu2", "relu", "situ"]


class RmsNorm(NamedTuple):
    """``h / sqrt(mean(h²) + epsilon) * (offset + weight)``. The weight has the type of ``h``; Gemma's offset is 1."""

    weight: Array
    epsilon: float = 1e-6
    offset: float = 0.0


class Activation(NamedTuple):
    """``function(min(gate, limit)) * (clamp(up, -limit, limit) + beta)``, between a layer's two GEMMs.

    Attributes:
        function: ``"silu"`` is ``g * sigmoid(alpha * g)``, and ``"relu2"`` is ``max(g, 0)²``. ``"situ"`` is
            ``cap(g, softcap) * sigmoid(g)``, with ``cap(up, up_softcap)`` for ``up`` and ``cap(g, c) = c tanh(g / c)``.
        gated: Without a gate, the function of the first GEMM's result is all, and that weight has I rows.
        interleaved: The first weight's rows alternate between gate and up, in place of two halves.
        clamp_after: The limit bounds the function's value, in place of its argument.
    """

    function: Function = "silu"
    gated: bool = True
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    interleaved: bool = False
    clamp_after: bool = False
    softcap: float | None = None
    up_softcap: float | None = None


class Router(NamedTuple):
    """Picks each token's ``top_k`` experts among E. Ties go to the lowest id.

    Attributes:
        logits: ``[T, E]`` floats. Or else:
        weight, bias: ``[E, H]`` and ``[E]`` floats, which are applied to ``x`` after any norm.
        renormalize: Divides the winners' scores by their sum. They are then multiplied by ``scaling_factor``.
        correction_bias: ``[E]`` floats. They are added to the scores to pick the winners, but not to weigh them.
        groups, top_groups: The winners come from the best ``top_groups`` of ``groups`` equal runs of experts.
        shared_experts: How many more experts end the stacks. Every token takes them, at weight 1.
        padding: ``[T]`` bools. A true row takes no expert, and its result is zero.
    """

    top_k: int
    logits: Array | None = None
    weight: Array | None = None
    bias: Array | None = None
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    correction_bias: Array | None = None
    groups: int = 1
    top_groups: int = 1
    scaling_factor: float = 1.0
    shared_experts: int = 0
    padding: Array | None = None


_NO_NORM = None, None, None
_NO_ROUTER = None, None, None, None, None, False, None, None, None, None, None, None


def fields_of(operator: str, argument: str, part: Any, kind: type) -> tuple[Any, ...]:
    """An optional norm or router, as the binding takes it."""
    if isinstance(part, kind):
        if part[0] is None:  # type: ignore[index]
            raise TypeError(f"{operator}: {argument}.{'weight' if kind is RmsNorm else 'top_k'} is None")
        return part  # type: ignore[return-value]
    if part is not None:
        raise TypeError(f"{operator}: {argument} is {type(part).__name__}: expected a gemm8.{kind.__name__}")
    return _NO_NORM if kind is RmsNorm else _NO_ROUTER


def activation_of(operator: str, activation: Activation | Function) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"{operator}: activation is {type(activation).__name__}: expected a str or a gemm8.Activation")
    return Activation(activation)
