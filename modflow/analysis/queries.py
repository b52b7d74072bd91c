"""Answer the questions about connectivity and names: `producers`, `upstream`, `find` and the like.

Each question resolves the user's names to steps of the record, walks the graph of steps, and
returns the ids of the nodes that it met. That graph has every op and every skip connection, so the
answers include edges that a reduced view hides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from modflow.analysis.patterns import Pattern, is_of_class, matches_glob
from modflow.errors import ModflowError, suggestion
from modflow.record import Record, class_name


class Queries:
    """Answers questions about one record, and caches the lookup tables that they share."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.steps = record.steps

    def neighbours(
        self, name: str, *, forward: bool, of: Pattern | Sequence[Pattern] | None = None
    ) -> list[str]:
        """Return the nearest nodes that `name` feeds (`forward`), or is fed by.

        Args:
            of: The patterns of the nodes to return. The walk passes through all other nodes. If
                None, it passes through ops alone.
        """
        starts, is_container = self._resolve(name)
        if of is None:
            found = self._walk(starts, forward, lambda index: self.steps[index].kind == "op")
        else:
            wanted = {index for pattern in _as_patterns(of) for index in self._matching(pattern)}
            found = self._walk(starts, forward, lambda index: index not in wanted) & wanted
        return self._ids(found - starts if is_container else found)

    def reach(self, name: str, *, forward: bool) -> list[str]:
        """Return all nodes downstream (`forward`) or upstream of `name`."""
        starts, is_container = self._resolve(name)
        found = self._walk(starts, forward)
        return self._ids(found - starts if is_container else found)

    def between(self, a: str, b: str) -> list[str]:
        """Return the nodes that lie on a path from `a` to `b`, without `a` and `b`."""
        first, last = self._resolve(a)[0], self._resolve(b)[0]
        return self._ids((self._walk(first, True) & self._walk(last, False)) - first - last)

    def find(self, patterns: tuple[Pattern, ...]) -> list[str]:
        """Return the nodes that match any of the patterns, in execution order."""
        if not patterns:
            raise ModflowError("find needs a glob, a class or a class name: find('layer1.*').")
        flat = [one for each in patterns for one in (each if isinstance(each, tuple) else (each,))]
        found = {index for pattern in flat for index in self._matching(pattern)}
        return self._ids(found)

    def _matching(self, pattern: Pattern) -> list[int]:
        """Return the steps that one class, class name or glob matches.

        A glob that matches no node is tried on class names. If that fails too and the glob does not
        end in `*`, it is tried on the parameters and modules inside layers, and selects those
        layers.
        """
        record = self.record
        nodes = {at: step for at, step in enumerate(self.steps) if step.kind != "op"}
        layers = {at: record.module_of(s.call) for at, s in nodes.items() if s.kind == "layer"}
        found = [at for at, module in layers.items() if is_of_class(module, pattern)]
        if not isinstance(pattern, str):
            return found

        found += [
            at
            for at, step in nodes.items()
            if matches_glob(pattern, step.name, (at in layers and layers[at].path) or None)
        ]
        found = found or [
            at for at, row in layers.items() if matches_glob(pattern, *map(class_name, row.classes))
        ]
        if found or pattern.endswith("*"):
            return found
        holders = {
            layer for path, layer in self._layers_holding.items() if matches_glob(pattern, path)
        }
        return [at for layer in holders for at in self._calls_of.get(layer, ())]

    def steps_reaching_output(self) -> set[int]:
        """Return the steps from which a path leads to an output of the model."""
        outputs = {index for index, step in enumerate(self.steps) if step.kind == "output"}
        return self._walk(outputs, False)

    def parameter_names(self, nodes: str | Iterable[str]) -> list[str]:
        """Return the paths of the parameters of the named nodes, modules or parameters."""
        record = self.record
        if not isinstance(nodes, Iterable):
            raise ModflowError(f"parameter_names takes node ids or paths, not {nodes!r}.")
        weights: dict[int, None] = {}
        for name in [nodes] if isinstance(nodes, str) else nodes:
            if isinstance(name, str) and name in self._modules:  # It need not have run.
                held = record.weights_under(self._modules[name])
            elif isinstance(name, str) and name in self._weights:
                held = {self._weights[name]}
            else:
                steps = (self.steps[index] for index in self._resolve(name)[0])
                held = set().union(*map(record.weights_of, steps))
            weights.update(dict.fromkeys(sorted(held)))
        return [path for weight in weights if (path := record.weights[weight].path)]

    @cached_property
    def _modules(self) -> dict[str | None, int]:
        """Map each module's path to its row in `record.modules`."""
        return {module.path: at for at, module in enumerate(self.record.modules) if module.path}

    @cached_property
    def _weights(self) -> dict[str | None, int]:
        """Map each path of a parameter to its row in `record.weights`; a tied one has several."""
        return {
            path: weight
            for at, module in enumerate(self.record.modules)
            for path, weight in zip(self.record.weight_paths(at), module.weights, strict=True)
        }

    def _walk(
        self, starts: Iterable[int], forward: bool, passable: Callable[[int], bool] | None = None
    ) -> set[int]:
        """Return the steps that can be reached from `starts` over one edge or more.

        Args:
            forward: Whether to follow the edges in their direction, or against it.
            passable: Says whether the walk continues beyond a step. None passes every step.
        """
        graph = self.record.op_graph
        neighbours = graph.succ if forward else graph.pred
        seen: set[int] = set()
        pending = list(starts)
        while pending:
            for index in neighbours[pending.pop()]:
                if index not in seen:
                    seen.add(index)
                    if passable is None or passable(index):
                        pending.append(index)
        return seen

    def _ids(self, indices: Iterable[int]) -> list[str]:
        """Return the node ids of these steps in execution order, leaving out the ops."""
        steps = (self.steps[index] for index in sorted(indices))
        return [step.name for step in steps if step.kind != "op"]

    @cached_property
    def _calls_of(self) -> dict[str, list[int]]:
        """Map each node id to its steps. A layer's path stands for all calls of the layer."""
        steps_by_name: dict[str, list[int]] = {}
        for index, step in enumerate(self.steps):
            if step.kind != "op":
                steps_by_name.setdefault(step.name, []).append(index)
            if step.kind == "layer":
                path = self.record.module_of(step.call).path
                if path and path != step.name:
                    steps_by_name.setdefault(path, []).append(index)
        return steps_by_name

    def _resolve(self, name: str) -> tuple[set[int], bool]:
        """Return the steps that a user's name stands for, and whether it names a container."""
        if not isinstance(name, str):
            raise ModflowError(f"A node is named by a string, such as 'layer1.0', not {name!r}.")
        if name in self._calls_of:
            return set(self._calls_of[name]), False
        first = name.removesuffix(":1")
        if first in self._calls_of:
            return set(self._calls_of[first][:1]), False
        if members := self._steps_inside(name):
            return members, True

        if layer := self._layers_holding.get(name):
            return self._resolve(layer)
        for index, module in enumerate(self.record.modules):
            if module.path == name:
                aliases = self.record.aliases(index)
                also = f" Its other names: {', '.join(aliases)}." if aliases else ""
                raise ModflowError(f"{name!r} ran no op in this trace, so it has no edges.{also}")
        known = [*self._calls_of, *(module.path for module in self.record.modules if module.path)]
        hint = suggestion(name, known) or " find('*') lists all nodes."
        raise ModflowError(f"There is no node or module {name!r}.{hint}")

    @cached_property
    def _layers_holding(self) -> dict[str, str]:
        """Map the path of each parameter and module inside a layer to the path of that layer."""
        record, layers = self.record, {}
        for index, layer in enumerate(record.modules):
            if layer.role == "layer" and layer.path is not None:
                for part in record.subtree(index):
                    inside = [record.modules[part].path] if part != index else []
                    paths = [*inside, *record.weight_paths(part)]
                    layers.update({path: layer.path or "<model>" for path in paths if path})
        return layers

    def _steps_inside(self, name: str) -> set[int]:
        """Return the steps that run inside the container `name`, and those of its parameters."""
        record, prefix = self.record, name + "."
        inside: list[bool] = []
        for call in record.calls:
            path = record.modules[call.module].path or ""
            is_meant = name in (path, call.id, call.id + ":1") or path.startswith(prefix)
            inside.append(is_meant or (call.parent is not None and inside[call.parent]))
        return {
            index
            for index, step in enumerate(self.steps)
            if (step.name.startswith(prefix) if step.kind == "parameter" else inside[step.call])
        }


def _as_patterns(of: object) -> list[str | type]:
    """Return the globs, classes and class names in the argument `of`, or raise if it has others."""
    if isinstance(of, str | type):
        return [of]
    if isinstance(of, tuple | list) and of:
        return [pattern for each in of for pattern in _as_patterns(each)]
    raise ModflowError(
        f"of takes a glob, a class or a class name, or a tuple of them, not {of!r}. "
        "For example: of=(nn.Conv2d, 'Linear', 'head.*')."
    )
