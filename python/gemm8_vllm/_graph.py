"""Reading and editing a graph of ATen operators, as Inductor hands it to a pass."""

import operator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
_VIEWS = aten.reshape, aten.view, aten._unsafe_view, aten.alias, aten.squeeze, aten.unsqueeze


def name_of(node: Any) -> str:
    """The operator that a node calls, such as ``aten.add``; also where it is wrapped because it writes an argument."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    target = node.args[0] if node.target is auto_functionalized else node.target
    return str(getattr(target, "overloadpacket", ""))


def arguments(node: Any) -> dict[str, Any]:
    """A call's arguments by name, without those left at their defaults."""
    if node.target is auto_functionalized:
        return dict(node.kwargs)
    names = (argument.name for argument in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == b.dim() and all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def keeps_rows(node: Any) -> bool:
    """Whether the node is a view that only regroups the leading dimensions."""
    if getattr(node.target, "overloadpacket", None) not in _VIEWS:
        return False
    before, after = value(node.args[0]), value(node)
    widths = [tensor.shape[-1] for tensor in (before, after) if tensor.dim()]
    return before.dtype == after.dtype and len(widths) == 2 and statically_known_true(widths[0] == widths[1])


def behind_views(node: Any) -> list[Any]:
    """The node, and then what each view on the way is a view of."""
    return [node, *behind_views(node.args[0])] if keeps_rows(node) else [node]


def producer(node: Any, index: int = 0) -> Any:
    """The call of which the node is this result, or None."""
    return node.args[0] if node.target is operator.getitem and node.args[1] == index else None


def result(call: fx.Node, index: int) -> fx.Node | None:
    return next((user for user in call.users if producer(user, index)), None)


def tidy(graph: fx.Graph) -> None:
    """Sorts the nodes, and leaves a value no readers but those that need its contents."""
    inputs = graph.find_nodes(op="placeholder")
    sizes = {str(size): node for node in inputs if isinstance(size := node.meta.get("val"), torch.SymInt)}
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if size := sizes.get(str(value(node))):
            node.replace_all_uses_with(size)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def insert(before: fx.Node, target: Any, *given: Any, **named: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, given, named)
    fake_given, fake_named = fx.map_arg((given, named), value)
    node.meta["val"] = target(*fake_given, **fake_named)
    return node


def replace_call(old: fx.Node, target: Any, named: dict[str, Any], outputs: list[fx.Node | None]) -> None:
    """Calls ``target`` where ``old`` stands, and has its results take the place of ``outputs``.

    The graph is sound throughout, but for the order of its nodes: the last step alone changes what it computes.
    """
    given = [named.get(argument.name) for argument in target._schema.arguments]
    while given[-1] is None:
        given.pop()
    call, pairs = insert(old, target, *given), []
    for index, output in enumerate(outputs):
        if output is not None:
            new = insert(old, operator.getitem, call, index)
            if not same_shape(value(new), value(output)):
                sizes = [size if isinstance(size, int) else -1 for size in value(output).shape]
                new = insert(old, aten.reshape.default, new, sizes)
            pairs.append((output, new))
    for output, new in pairs:
        output.replace_all_uses_with(new)
