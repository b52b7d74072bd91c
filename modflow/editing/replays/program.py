"""An fx graph as a flat list, which pickles whatever its length and its ops.

fx itself saves source code and traces it again on loading, which fails on most real models.
"""

from __future__ import annotations

import hashlib
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from modflow.saved import Reference, Saved, tag_of
from modflow.tracing import torch_compat


@dataclass(frozen=True)
class Earlier(Saved):
    """Stands for the result of the instruction with this name."""

    name: str


class Instruction(NamedTuple):
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any

    def arguments(self, values: dict[str, Any]) -> Any:
        def value(item: Any) -> Any:
            return values[item.name] if type(item) is Earlier else item

        return fx.node.map_aggregate((self.args, self.kwargs), value)

    def __reduce__(self) -> Any:
        return Reference(Instruction), (
            self.name,
            self.op,
            _by_name(self.target),
            self.args,
            self.kwargs,
        )


def instruction(node: fx.Node, target: Any, args: Any, kwargs: Any) -> Instruction:
    def earlier(source: fx.Node) -> Any:
        return Earlier(source.name)

    args, kwargs = fx.node.map_arg((args, kwargs), earlier)
    return Instruction(node.name, node.op, target, args, kwargs)


def flatten(nodes: Iterable[fx.Node]) -> list[Instruction]:
    return [instruction(node, node.target, node.args, node.kwargs) for node in nodes]


def to_graph(program: Sequence[Instruction]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for each in program:
        args, kwargs = each.arguments(nodes)
        nodes[each.name] = graph.create_node(each.op, each.target, args, kwargs, each.name)
    return graph


def run(program: Sequence[Instruction], values: dict[str, Any]) -> None:
    """Carry out functions and methods. `values` has the placeholders, and gets each result."""
    for each in program:
        args, kwargs = each.arguments(values)
        if each.op == "call_method":
            values[each.name] = getattr(args[0], each.target)(*args[1:], **kwargs)
        else:
            values[each.name] = each.target(*args, **kwargs)


def digest(program: Iterable[Instruction]) -> str:
    """Equal for programs that do the same."""
    parts = [
        each._replace(target=getattr(each.target, "__name__", each.target)) for each in program
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@dataclass(frozen=True)
class _Name:
    path: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.path,)


def _by_name(target: Any) -> Any:
    """Pickle finds neither dispatcher ops nor the functions that torch makes in a closure."""
    if tag_of(target):
        return Reference(target)
    if torch_compat.overloads(target):
        return _Name(f"torch:ops.{target}")
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
    is_found = module in sys.modules and vars(sys.modules[module]).get(name) is target
    return _Name(f"{module}:{name}") if is_found else target
