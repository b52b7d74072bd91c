"""Keep the node of each value that a running model holds, and assert what its code decides.

`recorder.py` intercepts each call that an opened module's code makes. For each, `argument` finds
the nodes behind what is passed. `results.py` then ties what comes back to the call's node.

If no node can produce a value, a dummy node is added whose `Origin.problem` says why. Extraction
fails only if the part needs that node.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import Origin, PartGraph, origin_of
from modflow.editing.standalone.holders import SEQUENCES, contents
from modflow.editing.standalone.numbers import (
    Symbolic,
    SymbolicFloat,
    SymbolicInt,
    is_symbolic,
    plain,
)
from modflow.editing.standalone.plan import Plan, Trouble, trouble_in
from modflow.editing.standalone.shells import shell_of
from modflow.editing.stores import is_library
from modflow.tracing import nested, torch_compat
from modflow.tracing.dependencies import upstream
from modflow.tracing.recording import call_site
from modflow.tracing.recording.call_site import users_frames

ON_A_SIZE, ON_VALUES = "depends on a size or a count", "depends on a tensor's values"
ALL_LINES = "*"  # in `Plan.fixed_lines`

UNCHANGING = (type, enum.Enum, range, frozenset, bytes, torch.finfo, torch.iinfo)


@dataclasses.dataclass(frozen=True)
class Known:
    """What existed before the run."""

    model: nn.Module
    paths: dict[int, str]  # of the modules, parameters and buffers, by id
    objects: Mapping[int, Any]  # all else that the model or its arguments lead to, by id
    generators: list[Any]  # the random generators among those
    leading_to_model: set[int]  # the ids in `paths`, and of the objects that lead to those
    users_modules: set[int]  # the ids of the modules of which those in `model` are copies
    storages: dict[Any, str]  # the paths of the parameters and buffers, by storage


class Recording(PartGraph):
    """The graph of one run, with the node of each value that the model's code holds.

    Attributes:
        scope: The path of the innermost opened module that is running.
        troubles: What the next recording should avoid; see `plan.py`.
        writers: For each storage, and the id of each mutable object, the nodes that wrote to it.
        possible_writers: For each storage, the whole calls that may write to it on another branch,
            with their name for the tensor.
        length_checks: For each node that gives a container, the assertion of its length or keys.
        is_paused: Whether a call is running whose inside is not recorded.
    """

    def __init__(self, plan: Plan, known: Known) -> None:
        super().__init__()
        self.scope, self.is_paused, self.has_keys = "", False, False
        self.troubles: list[Trouble] = []
        self.writers: dict[Any, list[fx.Node]] = defaultdict(list)
        self.possible_writers: dict[Any, dict[fx.Node, str]] = defaultdict(dict)
        self.length_checks: dict[fx.Node, fx.Node] = {}
        self.originals: dict[int, Any] = {}  # the helper behind each stand-in, by the stand-in's id
        self.plan, self.known = plan, known
        # By id: the value, which keeps the id in use, its node, and a container's items back then.
        self._nodes: dict[int, tuple[Any, fx.Node, list[Any]]] = {}
        self._shells: dict[int, fx.Node] = {}  # by the id of their module
        self._computed: dict[Any, Any] = {}
        self._value_reads: set[fx.Node] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def here(self) -> Origin:
        """Return an origin for the line of the model's code that is running."""
        name = self.scope or type(self.known.model).__name__
        return Origin(self.scope, f"{name} at {call_site.users_line()}")

    def note_trouble(self, *, uses_a_number: bool = False, lines: Any = frozenset()) -> None:
        self.troubles.append(trouble_in(users_frames(), uses_a_number=uses_a_number, lines=lines))

    def problem(self, clause: str, *, is_kept: bool = False) -> fx.Node:
        """Add a node for something that no graph can do, and return it."""
        self.note_trouble()
        origin = dataclasses.replace(self.here(), problem=clause, is_kept=is_kept)
        return self.add(origin, "call_function", print)

    def call_on_attribute(
        self, function: Callable[..., Any], owner: Any, name: str, *value: Any
    ) -> fx.Node:
        """Add a call of `getattr`, `hasattr` or `setattr`."""
        args = self.shell_or_argument(owner), name, *self.argument(value)
        node = self.call(self.here(), function, *args)
        origin_of(node).is_helper = True
        return node

    def decide(self, condition: fx.Node, answer: Any, what: str | None = None) -> None:
        """Add an assertion that a node gives the answer on which the running code may branch."""
        self.note_trouble(uses_a_number=True)
        sources = upstream([condition], lambda node: node.all_input_nodes)
        what = what or (ON_A_SIZE if sources.isdisjoint(self._value_reads) else ON_VALUES)
        if what == ON_A_SIZE and type(answer) is bool and condition.target not in _OPPOSITES:
            name = getattr(condition.target, "__name__", condition.target)
            name = condition.args[1] if condition.target is getattr else name
            what = f"depends on the answer of {name}"
        if what == ON_VALUES and any(origin_of(node).is_random for node in sources):
            self.problem("branches on random numbers", is_kept=True)
            return
        origin = self.here()
        # Export fails on `(n > 16) == False`. But a tensor's value may be NaN, and so neither.
        opposites = _OPPOSITES if sources.isdisjoint(self._value_reads) else _EQUALITIES
        if type(answer) is bool and (answer or condition.target in opposites):
            if not answer:
                condition = self.call(origin, opposites[condition.target], *condition.args)
            assertion = self.require(origin, condition, what)
        else:
            assertion = self.require_equal(origin, condition, answer, what)
        origin_of(assertion).is_check = call_site.is_only_a_check()

    def note_value_read(self, node: fx.Node) -> None:
        self._value_reads.add(node)

    # What symbolic numbers call

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return `function(*operands)`, as a symbolic number or as a truth that is asserted."""
        try:
            value = function(*plain(operands))
        except (ArithmeticError, ValueError):  # The model may catch it, and take another branch.
            for each in filter(is_symbolic, operands):
                self.fix(each)
            raise
        args = [each.source if is_symbolic(each) else each for each in operands]
        key = function, *((type(each), each) for each in args)
        if self.is_paused and type(value) is not bool:
            return function(*(each.fixed() if is_symbolic(each) else each for each in operands))
        if key not in self._computed:
            node = self.call(self.here(), function, *args)
            origins = frozenset().union(*(each.origins for each in filter(is_symbolic, operands)))
            self._computed[key] = self.track_literal(value, node, origins)
        return self._computed[key]

    def fix(self, number: Symbolic, *, is_key: bool = False, what: str | None = None) -> None:
        """Add an assertion that a number keeps its value."""
        if is_key:
            self.note_trouble(lines=number.origins)
        if (key := ("fixed", number.source)) not in self._computed:
            self._computed[key] = True
            self.decide(number.source, number.value, what)

    # From values to nodes

    def argument(self, value: Any) -> Any:
        """Return a value as the argument of a node: a node, a literal, or a container of those."""
        kind: Any = type(value)
        if kind in nested.LITERALS:
            return value
        if is_symbolic(value):
            return value.source
        if isinstance(value, np.generic):
            return value.item()
        if (node := self.node_of(value)) is not None:
            return node
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if kind in SEQUENCES:
            return (list if kind is list else tuple)(map(self.argument, value))
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self.argument(item) for key, item in value.items()}
        if isinstance(value, Tensor):
            return self._older_tensor(value)
        return self._object(self.originals.get(id(value), value))

    def shell_or_argument(self, value: Any) -> Any:
        """Return `argument(value)`, or for an opened module the node of its shell.

        The caller must make sure that the shell will do. `argument` refuses an opened module.
        """
        if id(value) not in self.plan.opened:
            return self.argument(value)
        if id(value) not in self._shells:
            self._shells[id(value)] = self.get_attr(
                value, shell_of(value, self.known.leading_to_model)
            )
        return self._shells[id(value)]

    def reference(self, holder: Any) -> fx.Node:
        """Return a node that gives this very list or dict, where `argument` would describe one."""
        if id(holder) in self.known.objects:
            return self.get_attr(holder)
        return self._nodes[id(holder)][1] if self.is_bound(holder) else self._object(holder)

    def node_of(self, value: Any) -> fx.Node | None:
        """Return the node that gave a value, unless the model has changed its items since."""
        _, node, items = self._nodes.get(id(value), (None, None, []))
        now = items_of(value) if node else []
        return node if len(now) == len(items) and all(map(operator.is_, now, items)) else None

    def _older_tensor(self, tensor: Tensor) -> fx.Node:
        """Return the node for a tensor that no recorded call has returned."""
        storage = torch_compat.storage_of(tensor)
        is_an_array = storage is not None and not storage.resizable()  # from `torch.from_numpy`
        if id(tensor) in self.known.paths or id(tensor) in self.known.objects or is_an_array:
            return self._constant(tensor)
        return self.problem("uses a tensor that it did not get from an op or as a module's result")

    def _object(self, value: Any) -> fx.Node:
        """Return the node for an object that is neither a tensor nor a plain container."""
        kind, parts = type(value), nested.fields(value)
        if id(value) in self.plan.opened:
            return self.problem(f"passes on the enclosing {kind.__name__} inside another object")
        if isinstance(value, nn.Module):
            return self._constant(value)
        is_importable = isinstance(value, FunctionType) and "<" not in value.__qualname__
        if id(value) in self.known.objects or is_importable or isinstance(value, UNCHANGING):
            return self._constant(value)
        if isinstance(value, SimpleNamespace | Namespace):
            parts = [(("attr", name), item) for name, item in vars(value).items()]
        if parts is not None:
            items = {key: self.argument(item) for (_, key), item in parts}
            origin = dataclasses.replace(self.here(), is_helper=True)
            nodes = (each for each in items.values() if isinstance(each, fx.Node))
            origin.problem = next(filter(None, (origin_of(each).problem for each in nodes)), None)
            if (
                hasattr(value, "_make")
                or dataclasses.is_dataclass(value)
                or not isinstance(value, Collection)
            ):
                self.bind(value, node := self.add(origin, "call_function", kind, (), items))
                return node
            whole = items if isinstance(value, Mapping) else list(items.values())
            factory = [self.argument(value.default_factory)] if type(value) is defaultdict else []
            return self.add(origin, "call_function", kind, (*factory, whole))
        if isinstance(kind.__init__, FunctionType) and not is_library(kind):
            self.plan.classes.add(kind)  # The next recording sees how it is made.
        elif (
            not (callable(value) or isinstance(value, MethodType) or nested.tensors_in(value))
            or getattr(torch, getattr(value, "__name__", ""), None) is value
        ):
            return self._constant(value)
        return self.problem(f"passes on a {kind.__name__} that it has made, which no graph can")

    def _constant(self, value: Any) -> fx.Node:
        """Return the `get_attr` node for something that is the same in every call."""
        self.bind(value, node := self.get_attr(value))
        return node

    def get_attr(self, value: Any, held: Any = None) -> fx.Node:
        """Add a `get_attr` node for a value. If `held` is given, the part holds that instead."""
        target = self.known.paths.get(id(value)) if held is None else None
        if not target:
            name = "constant" if isinstance(value, Tensor) else type(value).__name__
            target = f"_{name}_{len(self.held)}".lower()
            target = f"{self.scope}.{target}" if self.scope else target
        self.held[target] = value if held is None else held
        origin = self.here()
        if id(value) in self.known.leading_to_model and id(value) not in self.known.paths:
            # The part's copy of this object would bring weights that the part does not list.
            origin.problem = f"passes on a {type(value).__name__} that refers back to the model"
            self.note_trouble()
        return self.add(origin, "get_attr", target)

    # From nodes to values

    def bind(self, value: Any, node: fx.Node) -> None:
        self._nodes[id(value)] = value, node, items_of(value)

    def is_bound(self, value: Any) -> bool:
        return id(value) in self._nodes

    def track_literal(self, value: Any, node: fx.Node, origins: frozenset[str]) -> Any:
        """Return a symbolic number for a number that a node gives. Other literals are asserted."""
        origin_of(node).is_literal, is_number = True, type(value) in (int, float)
        if is_number and self.plan.fixed_lines.isdisjoint({*origins, ALL_LINES}):
            return (SymbolicInt if type(value) is int else SymbolicFloat)(
                value, node, origins, self
            )
        if value is not None:
            self.decide(node, value)
        return value


_EQUALITIES: dict[Any, Any] = {operator.eq: operator.ne, operator.ne: operator.eq}
_OPPOSITES = _EQUALITIES | {
    operator.lt: operator.ge,
    operator.le: operator.gt,
    operator.gt: operator.le,
    operator.ge: operator.lt,
}


def items_of(value: Any) -> list[Any]:
    """Return the items of a container, or nothing for any other value."""
    if isinstance(value, dict):
        return list(contents(value).values())
    return list(value) if isinstance(value, tuple | list) else []
