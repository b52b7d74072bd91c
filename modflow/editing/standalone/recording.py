"""Turn the values of a running model into nodes, and the results of nodes into values.

`recorder.py` intercepts each call that an opened module's code makes. For each, `argument` finds
the nodes behind what is passed, and `track` ties what comes back to the call's node:

    y, (h, w) = self.embed(x)   # `y` is tied to `embed[0]`; `h` and `w` become symbolic numbers

A value that Python can branch on unseen, such as a bool or the length of a tuple, gets an
assertion. If no node can produce a value, a dummy node is added whose `Origin.problem` says why.
Extraction fails only if the part needs that node.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing.standalone.graph import Origin, PartGraph, origin_of
from modflow.editing.standalone.holders import CONTAINERS, can_be_watched, contents
from modflow.editing.standalone.numbers import (
    DICTS,
    Symbolic,
    SymbolicFloat,
    SymbolicInt,
    is_symbolic,
    plain,
    with_items,
)
from modflow.editing.standalone.plan import Plan, Trouble, trouble_in, users_frames
from modflow.tracing import nested, torch_compat
from modflow.tracing.dependencies import upstream
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording import call_site
from modflow.wording import plural

ON_A_SIZE, ON_VALUES = "depends on a size", "depends on a tensor's values"
ALL_LINES = "*"  # in `Plan.fixed_lines`

_SEQUENCES = (tuple, list, torch.Size)
_UNCHANGING = (type, enum.Enum, range, frozenset, bytes, torch.finfo, torch.iinfo)


@dataclasses.dataclass(frozen=True)
class Known:
    """What existed before the run."""

    model: nn.Module
    paths: dict[int, str]  # of the modules, parameters and buffers, by id
    objects: Mapping[int, Any]  # all else that the model or its arguments lead to, by id
    generators: list[Any]  # NumPy's and Python's among those


class Recording(PartGraph):
    """The graph of one run, with the node of each value that the model's code holds.

    Args:
        alias: Returns a second tensor object on a tensor's memory.
        answer: Takes a node and the None that it gave, and returns what the model is to get.

    Attributes:
        scope: The path of the innermost opened module that is running.
        troubles: What the next recording should avoid; see `plan.py`.
        writers: For each storage, and the id of each mutable object, the nodes that wrote to it.
        is_paused: Whether a call is running whose inside is not recorded.
        on_object: Is told of each object that a node gives, if its attributes can be watched.
    """

    def __init__(
        self,
        plan: Plan,
        known: Known,
        alias: Callable[[Tensor], Tensor],
        answer: Callable[[fx.Node, Any], Any],
    ) -> None:
        super().__init__()
        self.scope, self.is_paused = "", False
        self.on_object: Callable[[Any], None] = lambda value: None
        self.troubles: list[Trouble] = []
        self.writers: dict[Any, list[fx.Node]] = defaultdict(list)
        self.originals: dict[int, Any] = {}  # the helper behind each stand-in, by the stand-in's id
        self._plan, self._known, self._alias, self._answer = plan, known, alias, answer
        # By id: the value, which keeps the id in use, its node, and a container's items back then.
        self._nodes: dict[int, tuple[Any, fx.Node, list[Any]]] = {}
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
        name = self.scope or type(self._known.model).__name__
        return Origin(self.scope, f"{name} at {call_site.users_line()}")

    def note_trouble(self, *, uses_a_number: bool = False, lines: Any = frozenset()) -> None:
        self.troubles.append(trouble_in(users_frames(), uses_a_number=uses_a_number, lines=lines))

    def problem(self, clause: str, *, is_kept: bool = False) -> fx.Node:
        """Add a node for something that no graph can do, and return it."""
        self.note_trouble()
        origin = dataclasses.replace(self.here(), problem=clause, is_kept=is_kept)
        return self.add(origin, "call_function", print)

    def call_helper(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        """Add a call of a Python function such as `getattr`, with the model's values as arguments."""
        node = self.call(self.here(), function, *self.argument(args))
        origin_of(node).is_helper = True
        return node

    def decide(self, condition: fx.Node, answer: Any, what: str | None = None) -> None:
        """Add an assertion that a node gives the answer on which the running code may branch."""
        self.note_trouble(uses_a_number=True)
        sources = upstream([condition], lambda node: node.all_input_nodes)
        what = what or (ON_A_SIZE if sources.isdisjoint(self._value_reads) else ON_VALUES)
        if what == ON_A_SIZE and type(answer) is bool and condition.target not in _COMPARISONS:
            name = getattr(condition.target, "__name__", condition.target)
            name = condition.args[1] if condition.target is getattr else name
            what = f"depends on the answer of {name}"
        if what == ON_VALUES and any(origin_of(node).is_random for node in sources):
            self.problem("branches on random numbers", is_kept=True)
            return
        origin = self.here()
        if type(answer) is bool and (answer or condition.target in _OPPOSITES):
            if not answer:
                condition = self.call(origin, _OPPOSITES[condition.target], *condition.args)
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
            self._computed[key] = self._track_literal(value, node, origins)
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
        if kind is fx.Node:  # from `call_helper`
            return value
        if isinstance(value, np.generic):
            return value.item()
        if (node := self.node_of(value)) is not None:
            return node
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if kind in _SEQUENCES:
            return (list if kind is list else tuple)(map(self.argument, value))
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self.argument(item) for key, item in value.items()}
        if isinstance(value, Tensor):
            return self._older_tensor(value)
        return self._object(self.originals.get(id(value), value))

    def reference(self, holder: Any) -> fx.Node:
        """Return a node that gives this very list or dict, where `argument` would describe one."""
        if id(holder) in self._known.objects:
            return self._held(holder)
        return self._nodes[id(holder)][1] if self.is_bound(holder) else self._object(holder)

    def node_of(self, value: Any) -> fx.Node | None:
        """Return the node that gave a value, unless the model has changed its items since."""
        _, node, items = self._nodes.get(id(value), (None, None, []))
        now = _items(value) if node else []
        return node if len(now) == len(items) and all(map(operator.is_, now, items)) else None

    def _older_tensor(self, tensor: Tensor) -> fx.Node:
        """Return the node for a tensor that no recorded call has returned."""
        storage = torch_compat.storage_of(tensor)
        is_an_array = storage is not None and not storage.resizable()  # from `torch.from_numpy`
        if id(tensor) in self._known.paths or id(tensor) in self._known.objects or is_an_array:
            return self._constant(tensor)
        return self.problem("uses a tensor that it did not get from an op or as a module's result")

    def _object(self, value: Any) -> fx.Node:
        """Return the node for an object that is neither a tensor nor a plain container."""
        kind, parts = type(value), nested.fields(value)
        if isinstance(value, nn.Module):
            if id(value) in self._plan.opened:
                return self._constant(value, _without_weights(value))
            return self._constant(value)
        is_importable = isinstance(value, FunctionType) and "<" not in value.__qualname__
        if id(value) in self._known.objects or is_importable or isinstance(value, _UNCHANGING):
            return self._constant(value)
        if parts is not None:
            items = {key: self.argument(item) for (_, key), item in parts}
            origin = dataclasses.replace(self.here(), is_helper=True)
            if dataclasses.is_dataclass(value) or hasattr(value, "_make"):
                self.bind(value, node := self.add(origin, "call_function", kind, (), items))
                return node
            whole = items if isinstance(value, Mapping) else list(items.values())
            return self.add(origin, "call_function", kind, (whole,))
        if isinstance(kind.__init__, FunctionType) and not _is_torchs(kind):
            self._plan.classes.add(kind)  # The next recording sees how it is made.
        elif (
            not (callable(value) or isinstance(value, MethodType) or nested.tensors_in(value))
            or getattr(torch, getattr(value, "__name__", ""), None) is value
        ):
            return self._constant(value)
        return self.problem(f"passes on a {kind.__name__} that it has made, which no graph can")

    def _constant(self, value: Any, held: Any = None) -> fx.Node:
        """Return the `get_attr` node for something that is the same in every call."""
        self.bind(value, node := self._held(value, held))
        return node

    def _held(self, value: Any, held: Any = None) -> fx.Node:
        """Add a `get_attr` node for a value. The part holds `held` in its place, if that is given."""
        target = self._known.paths.get(id(value)) if held is None else None
        if not target:
            name = "constant" if isinstance(value, Tensor) else type(value).__name__
            target = f"_{name}_{len(self.held)}".lower()
            target = f"{self.scope}.{target}" if self.scope else target
        self.held[target] = value if held is None else held
        return self.add(self.here(), "get_attr", target)

    # From nodes to values

    def bind(self, value: Any, node: fx.Node) -> None:
        self._nodes[id(value)] = value, node, _items(value)

    def is_bound(self, value: Any) -> bool:
        return id(value) in self._nodes

    def track(self, value: Any, node: fx.Node, *, rebinds: bool = False) -> Any:
        """Tie a call's result to its node, and return what the model is to get in its place.

        Args:
            rebinds: Whether a tensor that has a node already is tied to this one from now on.
                Otherwise the model gets an alias, since the call may not return its argument for
                every input, or in every mode.
        """
        if isinstance(value, Tensor):
            if not rebinds and (self.is_bound(value) or id(value) in self._known.paths):
                value = self._alias(value)
            self.bind(value, node)
            return value
        if is_symbolic(value) or type(value) in nested.LITERALS:
            return self._track_literal(plain(value), node, frozenset([call_site.users_line()]))
        if type(value) in (*_SEQUENCES, *DICTS) or hasattr(value, "_make"):
            value = self._track_items(value, node, rebinds=rebinds)
        elif isinstance(value, tuple):  # such as the result of `max`
            value = type(value)(self._track_items(tuple(value), node, rebinds=rebinds))
        elif self._is_a_choice(value):
            self.require_same(value, node, f"depends on getting the same {type(value).__name__}")
            return value
        elif isinstance(value, np.ndarray) and id(value) not in self._known.objects:
            self.problem("gets a NumPy array from a call", is_kept=True)
        elif isinstance(value, FunctionType):
            value = self._for_passing_on(value)
        else:
            self._track_object(value, node, rebinds=rebinds)
        self.bind(value, node)
        return value

    def _track_object(self, value: Any, node: fx.Node, *, rebinds: bool) -> None:
        """Have the reads of an object's attributes followed, and assert what cannot be."""
        if not can_be_watched(value):
            self.require_same(value, node, f"depends on what is in a {type(value).__name__}")
        else:
            self.on_object(value)
            for key, item in contents(value).items() if isinstance(value, CONTAINERS) else ():
                if type(key) in (str, int) and type(item) in nested.LITERALS:
                    picked = self.call(origin_of(node), operator.getitem, node, key)
                    self.require_same(item, picked, f"depends on the item {key!r} of a result")
        self.track_contents(value, node, rebinds=rebinds)

    def _for_passing_on(self, function: Any) -> Any:
        """Return a stand-in for a function that a call has made. Only whole calls may call it."""

        @wraps(function)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if not self.is_paused:
                self.problem("calls a function that another call has made", is_kept=True)
            return function(*args, **kwargs)

        return stand_in

    def track_contents(self, value: Any, node: fx.Node, *, rebinds: bool = False) -> None:
        """Tie the new tensors inside an object, such as a model's output class, to its node."""
        for keys, tensor in nested.leaves(value):
            if rebinds or not self.is_bound(tensor):
                picked = node
                for how, key in keys:
                    pick = operator.getitem if how == "item" else getattr
                    picked = self.call(origin_of(node), pick, picked, key)
                    origin_of(picked).after += self.writers.get(id(value), ())
                self.bind(tensor, picked)

    def length(self, value: Any) -> Any:
        """Return `len(value)`, as a symbolic number for a tensor or for a result of a node."""
        if not self.is_paused and isinstance(value, Tensor) and value.dim():
            return value.size(0)
        if self.is_paused or (node := self.node_of(value)) is None or node.op == "get_attr":
            return len(value)
        count = self.call(self.here(), len, node)
        origin_of(count).after += self.writers.get(id(value), ())
        return self.track(len(value), count)

    def require_same(self, value: Any, node: fx.Node, what: str) -> None:
        """Assert that a node gives what is in a value now, apart from new tensors."""
        origin = dataclasses.replace(self.here(), is_kept=False)
        if isinstance(value, Tensor) or (
            can_be_watched(value) and not isinstance(value, CONTAINERS)
        ):
            if id(value) in self._known.objects:
                self.require(
                    origin, self.call(origin, operator.is_, node, self.argument(value)), what
                )
        elif isinstance(value, set):
            self.require_equal(origin, node, self._held(value.copy()), what)
        elif type(value) in nested.LITERALS or is_symbolic(value) or self._is_a_choice(value):
            self.require_equal(origin, node, self.argument(value), what)
        elif isinstance(value, SimpleNamespace):
            self.require_same(vars(value), self.call_helper(vars, node), what)
        elif isinstance(value, (*CONTAINERS, tuple)):
            origin_of(self._require_same_keys(value, node)).is_kept = True
            for key, item in contents(value).items():
                self.require_same(
                    item, self.call(origin, operator.getitem, node, self.argument(key)), what
                )

    def _is_a_choice(self, value: Any) -> bool:
        """Tell whether a value selects what the code does, as an enum, a module or a function may."""
        if isinstance(value, set | frozenset):
            return all(type(each) in nested.LITERALS for each in value)
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return "<" not in value.__qualname__ or id(value) in self._known.objects
        return isinstance(value, (*_UNCHANGING, np.generic)) or (
            isinstance(value, nn.Module) and id(value) in self._known.paths
        )

    def _require_same_keys(self, container: Any, node: fx.Node) -> fx.Node:
        """Add an assertion of a container's keys or length, which stays only if it is needed."""
        origin, count = origin_of(node), len(container)
        if isinstance(container, dict) and all(type(key) in (str, int) for key in container):
            asked, answer, what = list, [*container], f"the keys {[*container]}"
        else:
            asked, answer, what = len, count, plural(count, "result")
        query = self.call(origin, asked, node)
        origin_of(query).after += self.writers.get(id(container), ())
        assertion = self.require_equal(origin, query, answer, f"depends on getting {what}")
        origin_of(assertion).is_kept = False
        return assertion

    def _track_items(self, container: Any, node: fx.Node, *, rebinds: bool) -> Any:
        """Tie each item of a tuple, list or dict to a node. Using one asserts their number."""
        origin, items = origin_of(node), []
        assertion = self._require_same_keys(container, node)
        # The code may depend on which items a whole call has returned, even if it takes none.
        call = node
        while call.target is operator.getitem and isinstance(call.args[0], fx.Node):
            call = call.args[0]
        if call.op == "call_module" or origin_of(call).is_helper:
            origin_of(assertion).goes_with = call
        for key, item in contents(container).items():
            picked = self.call(origin, operator.getitem, node, self.argument(key))
            origin_of(picked).after += [assertion, *self.writers.get(id(container), ())]
            is_none = item is None
            items.append(
                self._answer(picked, None) if is_none else self.track(item, picked, rebinds=rebinds)
            )
        is_unchanged = all(map(operator.is_, items, _items(container)))
        return container if is_unchanged else with_items(container, items)

    def _track_literal(self, value: Any, node: fx.Node, origins: frozenset[str]) -> Any:
        is_number = type(value) in (int, float)
        if is_number and self._plan.fixed_lines.isdisjoint({*origins, ALL_LINES}):
            return (SymbolicInt if type(value) is int else SymbolicFloat)(
                value, node, origins, self
            )
        if value is not None:
            self.decide(node, value)
        return value


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_OPPOSITES: dict[Any, Any] = {operator.eq: operator.ne, operator.ne: operator.eq}


def _items(value: Any) -> list[Any]:
    """Return the items of a container, or nothing for any other value."""
    if isinstance(value, dict):
        return list(contents(value).values())
    return list(value) if isinstance(value, tuple | list) else []


def _is_torchs(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _without_weights(module: nn.Module) -> nn.Module:
    """Return a module with the same class and settings, for a helper that is passed an opened one.

    It has no parameters, buffers, hooks or tensors. Its submodules are alike, and are plain
    attributes, so that the part does not list them.
    """
    twins = {id(each): object.__new__(type(each)) for each in walk(module)}
    for each in walk(module):
        state = {
            name: item
            for name, item in vars(each).items()
            if name not in ("forward", torch_compat.CALL) and not isinstance(item, Tensor)
        }
        twin = twins[id(each)]
        vars(twin).update(plain(state) | vars(nn.Module()), training=each.training)
        for name, child in torch_compat.children(each):
            table = vars(twin) if each is module else getattr(twin, torch_compat.CHILDREN)
            table[name] = twins[id(child)]
    vars(twins[id(module)])["extra_repr"] = str  # The class's own may ask for a weight.
    return twins[id(module)]
