"""Defines `Record`, which holds one run of a model as tables of plain data.

Rows refer to each other by index, and a parent or a source always comes before the rows that refer
to it. `modules`, `weights` and `buffers` describe the model. `calls`, `steps` and `operations`
describe the run: its module calls, its layers with the ops between them, and all of its ops.

Files of version 1 lack dtypes and `operations`, and those before version 3 lack `source` and
`unsaved`. These are then None.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import networkx as nx

from modflow.errors import ModflowError
from modflow.record.constants import find_constants
from modflow.record.names import call_name, class_name, item_size

Shape = tuple[int, ...]
Result = tuple[int, int]  # A row of `steps` or `operations`, and the index of one of its results.


class TensorType(NamedTuple):
    """A tensor's shape and dtype. A symbolic run knows neither; a ragged tensor has no shape."""

    shape: Shape | None
    dtype: str | None


@dataclass(slots=True)
class Module:
    """A module under one path. A module with two names has two entries."""

    path: str | None  # None when it is not registered in the model
    classes: tuple[str, ...]  # qualified names: its own class, then its bases
    config: str  # its `extra_repr`, such as "in_features=4, out_features=2, bias=True"
    role: str  # "layer", "leaf" (folded like an op), "container" or "part" (inside a layer)
    parent: int | None
    same: int  # the first row for the same module object; its own index unless it is shared
    weights: tuple[int, ...]  # the parameters it holds itself
    buffers: tuple[int, ...]
    # the attribute names of `weights`, followed by those of `buffers`
    names: tuple[str, ...] | None
    forward_class: int | None  # the index in `classes` of the class that defines `forward`
    unsaved: tuple[str, ...] | None = None  # the names of the buffers that `state_dict` leaves out

    @property
    def type(self) -> str:
        return class_name(self.classes[0])

    @property
    def function(self) -> str | None:
        """The name of the function that this module merely wraps, or None if it wraps none."""
        name = self.config.removesuffix("()")
        return name if name != self.config and name.isidentifier() else None


@dataclass(slots=True)
class Weight:
    """A parameter or a buffer. One tensor is one row, however many modules hold it."""

    path: str | None
    size: int
    trainable: bool
    shape: Shape | None
    dtype: str | None
    same_memory: int | None  # the first row whose values begin at the same place in memory


@dataclass(slots=True)
class Call:
    """One call of a module. The first row is the call of the model itself."""

    id: str  # such as "fc", or "fc:2" for the second call
    module: int
    number: int  # 1 for the first call under this name, 2 for the second, and so on
    parent: int | None
    in_shapes: tuple[Shape, ...]
    out_shapes: tuple[Shape, ...]
    functional: bool  # The module's weights were used without calling it, as in `x @ fc.weight.T`.
    out_dtypes: tuple[str, ...] | None
    source: str | None = None  # the line that made the call, as in "package/model.py:96"


@dataclass(slots=True)
class Step:
    """A node of the graph that views are made from. A layer is one step, whatever it runs."""

    kind: str  # "input", "output", "layer", "parameter" or "op"
    name: str  # the node's id; for an op, its function
    call: int  # a layer's own call; for anything else, the call it happened in
    inputs: tuple[Result, ...] = ()
    in_shapes: tuple[Shape, ...] = ()
    out_shapes: tuple[Shape, ...] = ()
    out_dtypes: tuple[str, ...] | None = None
    weights: tuple[int, ...] = ()  # parameters used other than through a module's call
    floating: bool = True  # for an input or an op: whether its first result is float or complex
    source: str | None = None  # the line that called the layer or ran the op

    @property
    def kept_slot(self) -> int:
        """The result index for tensors that a layer stores or writes to, but does not return."""
        return max(1, len(self.out_shapes))


@dataclass(slots=True)
class Operation:
    """One op, inside a layer or not, or an input, weight, buffer, constant or output.

    docs/formats.md lists the kinds.
    """

    kind: str
    name: str
    call: int
    step: int | None  # the step that it belongs to; None if it only prepares a weight
    results: tuple[TensorType, ...]
    operands: tuple[Result | None, ...] = ()  # as they were passed; None for a symbolic size
    reads: tuple[Result, ...] = ()  # the results whose values reach it, including writes
    arguments: dict[str, Any] | None = None
    grad_enabled: bool = True
    held: int | None = None  # its row in `weights` or `buffers`
    macs: int | None = 0  # None if they are not known
    # For an op that only rearranges: the operand's dimension behind each of the result's, or None.
    axes: tuple[int | None, ...] | None = None
    patterns: tuple[int, ...] = ()  # the operands of which it takes only a shape, dtype or device
    writes: tuple[int, ...] = ()  # the operands that it changes
    detaches: bool = False
    sized_by_values: bool = False  # its results may have other shapes with other weights or inputs
    source: str | None = None  # the line that ran it

    @property
    def writers(self) -> list[Result]:
        """The earlier in-place writes to its operands, which it reads without being passed them."""
        passed = set(self.operands)
        return [result for result in self.reads if result not in passed]


@dataclass(eq=False, repr=False)
class Record:
    """Everything that is known of one run. It never changes, so its lookups can be cached.

    The methods take and return indices: a `module` is a row of `modules`, a `call` a row of
    `calls`, and a `weight` a row of `weights`.
    """

    modules: list[Module]
    weights: list[Weight]
    buffers: list[Weight]
    calls: list[Call]
    steps: list[Step]
    operations: list[Operation] | None
    rearranging: list[str]  # the names of the ops that only move or cast values
    run: str  # "real", "shapes" or "symbolic"
    mode: str | None
    notes: list[str]

    @property
    def name(self) -> str:
        return self.modules[0].type

    @cached_property
    def op_graph(self) -> nx.DiGraph[int]:
        """The graph of steps. Its nodes are their indices in execution order, with a `kind`."""
        graph: nx.DiGraph[int] = nx.DiGraph()
        for index, step in enumerate(self.steps):
            graph.add_node(index, kind=step.kind)
            for source, _ in step.inputs:
                graph.add_edge(source, index)
        return graph

    @cached_property
    def call_ids(self) -> dict[tuple[str, int], str]:
        """The id of each true call, by its module's name and by its number among those calls.

        The two numbers differ after a functional call. If `emb.weight` was used before `emb` was
        called, `("emb", 1)` has the id "emb:2".
        """
        counts: Counter[str] = Counter()
        ids = {}
        for call in self.calls:
            if not call.functional:
                module = self.modules[call.module]
                counts[name := call_name(module.path, module.type)] += 1
                ids[name, counts[name]] = call.id
        return ids

    @cached_property
    def constants(self) -> set[int]:
        """The steps that depend on no input and no weight, such as those that build a mask."""
        return find_constants(self.op_graph)

    @property
    def has_shapes_and_ops(self) -> bool:
        return self.operations is not None and self.run != "symbolic"

    def require_ops(self, question: str) -> list[Operation]:
        """Return `operations`, or raise if this record lacks them or their shapes.

        `question` names the query that needs them, and begins the error message.
        """
        if self.operations is None:
            raise ModflowError(
                f"{question} needs the model's ops, which a file of version 1 does not hold. "
                "Trace the model again."
            )
        if self.run == "symbolic":
            raise ModflowError(
                f"{question} needs shapes and dtypes, and a symbolic run has none. Trace the "
                "model again with an input, as in layer_graph(model, (1, 3, 224, 224))."
            )
        return self.operations

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """The operations that read each operation, in order. Unread operations have no entry."""
        readers: dict[int, list[int]] = {}
        for at, row in enumerate(self.operations or ()):
            for source, _ in row.reads:
                readers.setdefault(source, []).append(at)
        return readers

    @cached_property
    def step_macs(self) -> list[int] | None:
        """The multiply-adds of each step, or None if the record lacks shapes or ops.

        An op that only prepares a weight counts towards the first step that uses its result.
        """
        if self.operations is None or not self.has_shapes_and_ops:
            return None
        macs = [0] * len(self.steps)
        for at, row in enumerate(self.operations):
            if row.macs and macs:
                user = at
                while self.operations[user].step is None and user in self.readers:
                    user = self.readers[user][0]
                macs[self.operations[user].step or 0] += row.macs
        return macs

    @cached_property
    def unknown_costs(self) -> list[str]:
        """The names of the ops whose multiply-adds are not known."""
        operations = (self.has_shapes_and_ops and self.operations) or ()
        return list(dict.fromkeys([row.name for row in operations if row.macs is None]))

    @cached_property
    def shared_memory(self) -> set[int]:
        """The weights, as `memory_of` gives them, that are held under several paths."""
        held = Counter([self.memory_of(at) for module in self.modules for at in module.weights])
        return {weight for weight, count in held.items() if count > 1}

    @cached_property
    def _holders(self) -> dict[int, set[int]]:
        """The module objects that hold each weight's memory."""
        holders = defaultdict(set)
        for module in self.modules:
            for weight in module.weights:
                holders[self.memory_of(weight)].add(module.same)
        return holders

    def memory_of(self, weight: int) -> int:
        """Return the first weight that starts at the same place in memory as this one."""
        same = self.weights[weight].same_memory
        return weight if same is None else same

    def is_tied(self, module: int) -> bool:
        """Tell whether another module object holds one of this module's own weights."""
        return any(
            len(self._holders[self.memory_of(at)]) > 1 for at in self.modules[module].weights
        )

    @cached_property
    def children(self) -> dict[int | None, list[int]]:
        """The children of each module that has any. The key None lists those without a parent."""
        children = defaultdict(list)
        for index, module in enumerate(self.modules):
            children[module.parent].append(index)
        return dict(children)

    @cached_property
    def paths_of_shared(self) -> dict[int, list[int]]:
        """All rows of each module that has several names, keyed by its first row."""
        shared: dict[int, list[int]] = {}
        for index, module in enumerate(self.modules):
            if module.same != index:
                shared.setdefault(module.same, [module.same]).append(index)
        return shared

    def aliases(self, module: int) -> list[str]:
        """Return the other paths under which the same module object is registered."""
        entries = self.paths_of_shared.get(self.modules[module].same, ())
        return [self.modules[other].path or "" for other in entries if other != module]

    def local_name(self, module: int) -> str:
        """Return the attribute name under which a module's parent holds it."""
        row = self.modules[module]
        parent = "" if row.parent is None else self.modules[row.parent].path
        return (row.path or "").removeprefix(f"{parent}.")

    def subtree(self, module: int) -> Iterator[int]:
        """Yield a module and all its descendants, each parent before its children."""
        pending = [module]
        while pending:
            yield (index := pending.pop())
            pending += reversed(self.children.get(index, ()))

    def weights_under(self, module: int) -> set[int]:
        """Return the parameters of a module and of all its descendants."""
        if module not in self.children:
            return set(self.modules[module].weights)
        return {weight for index in self.subtree(module) for weight in self.modules[index].weights}

    def weight_paths(self, module: int) -> list[str | None]:
        """Return the paths of a module's own parameters. A tied one gets this module's path."""
        row = self.modules[module]
        if row.names is None or row.path is None:
            return [self.weights[weight].path for weight in row.weights]
        return [f"{row.path}.{name}".lstrip(".") for name in row.names[: len(row.weights)]]

    def weights_of(self, step: Step) -> set[int]:
        """Return all the parameters of a layer, or those that another kind of step uses."""
        if step.kind == "layer":
            return self.weights_under(self.calls[step.call].module)
        return set(step.weights)

    def count(self, weights: Iterable[int]) -> tuple[int, int]:
        """Return the number of elements in these weights: in total, and trainable."""
        total = trainable = 0
        for index in weights:
            weight = self.weights[index]
            total += weight.size
            trainable += weight.size * weight.trainable
        return total, trainable

    def bytes_of(self, weights: Iterable[int]) -> int | None:
        """Return the size of these weights in bytes, or None for a file of version 1."""
        if self.operations is None:
            return None
        return sum(map(self._weight_bytes.__getitem__, weights))

    @cached_property
    def _weight_bytes(self) -> list[int]:
        return [row.size * item_size(row.dtype or "") for row in self.weights]

    def module_of(self, call: int) -> Module:
        return self.modules[self.calls[call].module]

    def enclosing(self, call: int | None) -> Iterator[int]:
        """Yield this call and the calls around it, from the inside out."""
        while call is not None:
            yield call
            call = self.calls[call].parent

    def scope(self, call: int | None) -> str:
        """Return the path of the innermost registered module at a call, or the model's class."""
        return self.name if call is None else self._scopes[call]

    @cached_property
    def _scopes(self) -> list[str]:
        scopes: list[str] = []
        for call in self.calls:
            path = self.modules[call.module].path
            scopes.append(path or (self.name if call.parent is None else scopes[call.parent]))
        return scopes
