"""Turns an fx graph into a *program*: a flat list of instructions, to save, run or compare.

fx saves a module as source code and traces that again on loading, which fails on most real models.
A program pickles whatever its length and its ops, because an instruction refers to an earlier one
by name. The node for `add = torch.add(fc, 1)` becomes:

    Instruction("add", "call_function", torch.add, args=(Earlier("fc"), 1), kwargs={})
"""

from __future__ import annotations

import hashlib
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from torch import fx

from modflow.saved import Reference, Saved, tag_of
from modflow.tracing import torch_compat


@dataclass(frozen=True)
class Earlier(Saved):
    """Stands for the result of the instruction with this name."""

    name: str


class Instruction(NamedTuple):
    """The fields of an `fx.Node`, with an `Earlier` in the place of each node in its arguments."""

    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any

    def arguments(self, values: dict[str, Any]) -> Any:
        """Return `args` and `kwargs`, with each `Earlier` replaced by its entry in `values`."""

        def value(item: Any) -> Any:
            return values[item.name] if type(item) is Earlier else item

        return fx.node.map_aggregate((self.args, self.kwargs), value)

    def __reduce__(self) -> Any:
        fields = self._replace(target=_picklable(self.target))
        return Reference(Instruction), tuple(fields)


def instruction(node: fx.Node, target: Any, args: Any, kwargs: Any) -> Instruction:
    """Return the instruction for a node that has, or once had, this target and these arguments."""

    def earlier(source: fx.Node) -> Any:
        return Earlier(source.name)

    args, kwargs = fx.node.map_arg((args, kwargs), earlier)
    return Instruction(name=node.name, op=node.op, target=target, args=args, kwargs=kwargs)


def flatten(nodes: Iterable[fx.Node]) -> list[Instruction]:
    """Return the program for these nodes."""
    return [instruction(node, node.target, node.args, node.kwargs) for node in nodes]


def to_graph(program: Sequence[Instruction]) -> fx.Graph:
    """Return the fx graph for a program. This is the reverse of `flatten`."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for each in program:
        args, kwargs = each.arguments(nodes)
        nodes[each.name] = graph.create_node(each.op, each.target, args, kwargs, each.name)
    return graph


def run(each: Instruction, values: dict[str, Any], root: object = None) -> Any:
    """Run an instruction other than a placeholder, add its result to `values`, and return that.

    `values` has the earlier results by name, and `root` the layers and tensors that targets name.
    """
    args, kwargs = each.arguments(values)
    if each.op == "call_function":
        result = each.target(*args, **kwargs)
    elif each.op == "call_method":
        result = getattr(args[0], each.target)(*args[1:], **kwargs)
    elif each.op == "output":
        result = args[0]
    else:
        result = attrgetter(each.target)(root)
        result = result(*args, **kwargs) if each.op == "call_module" else result
    values[each.name] = result
    return result


def digest(program: Iterable[Instruction]) -> str:
    """Return a hash of a program. Functions count by name, so it is the same in any process."""
    parts = [
        each._replace(target=getattr(each.target, "__name__", each.target)) for each in program
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@dataclass(frozen=True)
class _ImportPath:
    """Is unpickled as the object that a path such as "torch:ops.aten.add" leads to."""

    path: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.path,)


def _picklable(target: Any) -> Any:
    """Return an object that is unpickled as this target of an instruction.

    Pickle by itself finds neither dispatcher ops nor the functions that torch makes in a closure.
    modflow's own functions are saved under their tags; see `modflow/saved.py`.
    """
    if tag_of(target):
        return Reference(target)
    if torch_compat.overloads(target):
        return _ImportPath(f"torch:ops.{target}")
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
    is_found = module in sys.modules and vars(sys.modules[module]).get(name) is target
    return _ImportPath(f"{module}:{name}") if is_found else target
