"""The graph of a standalone part while it is being made, and what is known of each node."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from modflow.tracing.dependencies import upstream
from modflow.tracing.nested import Keys

ASSERTION_ADVICE = (
    ", and this standalone part holds only what it did in the trace. Trace the model as you now "
    "call it, or extract without standalone=True."
)
_KEY = "origin"  # in `node.meta`


@dataclass(eq=False)
class Origin:
    """Where a node comes from, and what its arguments do not tell of it.

    Attributes:
        scope: The path of the opened module whose code made the node.
        place: The same for messages, such as "layer1.0 at resnet.py:92".
        after: Nodes that must run first although they are no arguments, such as in-place writes.
        reads: The arguments whose values it takes. None means all.
        is_kept: It stays in the part even if no output depends on it.
        goes_with: It stays in the part if this node does.
        is_helper: It calls a Python function or a class that is no op of torch's.
        is_skipped: It calls a module whose values the outputs do not need.
        hands_back: The nodes of the older tensors in a whole call's result, with None for a weight.
        is_literal: It gives a number, a bool, a string or the like.
        is_random: It draws random numbers.
        is_check: It is an assertion that a tail can do without, as where the model would raise.
        problem: Why no graph can do what the model does here.
    """

    scope: str
    place: str
    after: list[fx.Node] = field(default_factory=list)
    reads: Sequence[fx.Node] | None = None
    is_kept: bool = False
    goes_with: fx.Node | None = None
    is_helper: bool = False
    is_skipped: bool = False
    hands_back: Sequence[fx.Node | None] = ()
    is_literal: bool = False
    is_random: bool = False
    is_check: bool = False
    problem: str | None = None


class Unfollowable(Exception):
    """No graph can do what the model does. The message is a clause that names the place."""


class PartGraph:
    """An fx graph whose nodes each have an `Origin`, with the objects that its targets name.

    Attributes:
        held: The module, tensor or other object for each `call_module` and `get_attr` target.
        cuts: A tail's inputs by name. Until `tails.py` makes them placeholders, each is a node that
            passes on what the model computed there.
        attribute_reads: A node that reads an attribute, the node that wrote it, and its path.
        counted: In a tail, the assertions of a length on which a loop or the like depends.
        modes: The nodes that read another module's `training` flag, with what it was in this run.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.held: dict[str, Any] = {}
        self.cuts: dict[str, fx.Node] = {}
        self.attribute_reads: list[tuple[fx.Node, fx.Node, str]] = []
        self.counted: set[fx.Node] = set()
        self.modes: dict[fx.Node, bool] = {}

    def add(
        self, origin: Origin, op: str, target: Any, args: Any = (), kwargs: Any = None
    ) -> fx.Node:
        """Add a node at the graph's insertion point, and return it."""
        node = self.graph.create_node(op, target, tuple(args), kwargs or {})
        node.meta[_KEY] = origin
        return node

    def first_step(self) -> fx.Node:
        """Return the first node after the placeholders."""
        nodes: Iterable[fx.Node] = self.graph.nodes
        return next(node for node in nodes if node.op != "placeholder")

    def call(self, origin: Origin, function: Callable[..., Any], *args: Any) -> fx.Node:
        """Add a call of a function, with a fresh origin at the same place as `origin`."""
        return self.add(Origin(origin.scope, origin.place), "call_function", function, args)

    def pick(self, origin: Origin, node: fx.Node, keys: Keys) -> fx.Node:
        """Add the nodes that follow a path into a node's value, and return the last."""
        for how, key in keys:
            node = self.call(origin, operator.getitem if how == "item" else getattr, node, key)
        return node

    def flag(self, origin: Origin, path: str, *, is_training: bool) -> fx.Node:
        """Add a node that tells the mode of the opened module at `path`.

        The node calls a module, since fx would turn the read of a flag into a constant on loading.
        """
        target = f"{path}._is_training".lstrip(".")
        if target not in self.held:
            module = self.held[target] = nn.Module().train(is_training)
            vars(module)["forward"] = partial(getattr, module, "training")
        return self.add(Origin(origin.scope, origin.place), "call_module", target)

    def read_attributes(self, node: fx.Node, writers: dict[fx.Node, str]) -> None:
        """Make a node run after those that write the attributes which it reads, given by path."""
        origin_of(node).after += writers
        self.attribute_reads += [(node, writer, path) for writer, path in writers.items()]

    def require(self, origin: Origin, condition: fx.Node, what: str) -> fx.Node:
        """Add an assertion that stays in the part. `what` says what the model's code does there."""
        message = f"{origin.place} {what}{ASSERTION_ADVICE}"
        assertion = self.call(origin, torch._assert, condition, message)
        origin_of(assertion).is_kept = True
        return assertion

    def require_equal(self, origin: Origin, node: fx.Node, value: Any, what: str) -> fx.Node:
        """Add an assertion that a node gives this value."""
        compare = operator.is_ if value is None else operator.eq
        return self.require(origin, self.call(origin, compare, node, value), what)

    def replace(self, node: fx.Node, other: Any) -> None:
        """Let the users of a node use another node or a constant. The node is then not needed."""
        for user in list(node.users):
            set_leaves(user, (other if leaf is node else leaf for leaf in leaves_of(user)))
        if isinstance(other, fx.Node) and origin_of(other) is origin_of(node):
            for origin in map(origin_of, self.graph.nodes):
                origin.after[:] = [other if each is node else each for each in origin.after]
            node.meta[_KEY] = Origin("", "")

    def needed(self, also: Iterable[fx.Node] = ()) -> list[fx.Node]:
        """Return the nodes that the kept ones and those in `also` need, in execution order."""
        kept = [node for node in self.graph.nodes if origin_of(node).is_kept]
        found = upstream([*kept, *also], prerequisites)
        more = [node for node in self.graph.nodes if origin_of(node).goes_with in found]
        found = upstream([*found, *more], prerequisites)
        return [node for node in self.graph.nodes if node in found]

    def raise_problems(self) -> None:
        """Raise `Unfollowable` if a needed node stands for something that no graph can do."""
        for origin in map(origin_of, self.needed()):
            if origin.problem:
                raise Unfollowable(f"{origin.place} {origin.problem}")


def origin_of(node: fx.Node) -> Origin:
    return node.meta[_KEY]  # type: ignore[no-any-return]


def prerequisites(node: fx.Node) -> list[fx.Node]:
    return [*node.all_input_nodes, *origin_of(node).after]


def is_assertion(node: fx.Node) -> bool:
    return node.target is torch._assert


def leaves_of(node: fx.Node) -> list[Any]:
    """Return the nodes and constants in a node's arguments, however deeply they are nested."""
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def set_leaves(node: fx.Node, leaves: Iterable[Any]) -> None:
    """Replace what `leaves_of` returns."""
    pending = iter(leaves)
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda _: next(pending)
    )


def passed_on(value: Any) -> Any:
    """Return the value. A node that calls this marks one of a tail's inputs."""
    return value


def placeholder_name(name: str) -> str:
    """Return the name of the part's argument for a model input or a cut, such as "layer1_0"."""
    return re.sub(r"^(?=\d)|\W+", "_", name)
