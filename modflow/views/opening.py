"""Chooses which module calls a view opens, from the options `depth` and `open`.

An open call shows the layers and calls inside it, and a closed call is shown as one layer. A number
as `depth` opens that many levels. `depth="auto"` opens the calls that hide the most layers, for as
long as the view stays small.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from fnmatch import fnmatchcase

from ubelt import group_items

from modflow.errors import ModflowError, suggestion
from modflow.options import ViewOptions
from modflow.record import Record

_MOST_NODES = 32  # The size up to which `depth="auto"` opens further calls.
_WRAPPER_SHARE = 0.8  # A call with this share of the model's layer calls is always opened.
# A group of calls is opened only if it hides at least this share of the layer calls that the
# largest closed group hides.
_WORTH_OPENING = 0.3
_MAIN_SHARE = 0.1  # A main kind of block holds at least this share of the model's layer calls.


def opened_calls(record: Record, options: ViewOptions) -> set[int] | None:
    """Return the indices of the calls that a view opens, or None if it opens all of them."""
    asked = asked_for(record, options.open)
    if options.depth is None:
        return None
    if isinstance(options.depth, int):
        return asked | {at for at, level in enumerate(_levels(record)) if level < options.depth}
    outline = Outline(record)
    opened = outline.wrappers()
    outline.open_while(opened, lambda more: outline.nodes(more) <= _MOST_NODES)
    return opened | asked


def asked_for(record: Record, names: Collection[str]) -> set[int]:
    """Return the calls that the option `open` names, and the calls around them.

    A name is a module's path, a class name, a glob pattern for paths, or a call's id. A name that
    matches nothing raises `ModflowError`.
    """
    found: set[int] = set()
    for name in names:
        modules = {
            at
            for at, module in enumerate(record.modules)
            if module.path
            and (name in (module.path, module.type) or fnmatchcase(module.path, name))
        }
        calls = [
            at for at, call in enumerate(record.calls) if call.module in modules or call.id == name
        ]
        if not modules and not calls:
            hint = suggestion(name, filter(None, (module.path for module in record.modules)))
            raise ModflowError(f"Cannot open {name!r}: {record.name} has no such module.{hint}")
        # A `ModuleList` is never called. Opening it shows its items.
        inside = {part for module in modules for part in record.subtree(module)}
        if not calls:
            within = {at for at, call in enumerate(record.calls) if call.module in inside}
            calls = [*{record.calls[at].parent or 0 for at in within} - within]
        found.update(outer for call in calls for outer in record.enclosing(call))
    return found


class Outline:
    """Counts the layer calls inside each module call, to choose the calls worth opening."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._layers: Counter[int] = Counter()  # The layer calls in each call, itself included.
        self._own: Counter[int] = Counter()  # The inputs, outputs and parameters in each call.
        for step in record.steps:
            if step.kind == "layer":
                self._layers.update(record.enclosing(step.call))
            elif step.kind != "op":
                self._own[step.call] += 1
        self._children = group_items(
            [at for at in sorted(self._layers) if at], lambda at: record.calls[at].parent
        )

    def nodes(self, opened: Collection[int]) -> int:
        """Return the number of nodes in a view that opens these calls, not counting ops."""
        return sum(self._own[at] + len(self._children.get(at, ())) - bool(at) for at in opened)

    def wrappers(self) -> set[int]:
        """Return the model's own call, and the calls that hold nearly all of its layer calls."""
        least = _WRAPPER_SHARE * self._layers[0]
        large = {at for at in self._children if at and self._layers[at] >= least}
        return {0, *large}

    def open_while(self, opened: set[int], fits: Callable[[set[int]], bool]) -> None:
        """Add calls to `opened`, starting with those that hide the most layers.

        Similar calls, such as the blocks of one stack, are opened together or not at all.

        Args:
            fits: Tells whether the view is still small enough with a given set of calls open.
        """
        refused: set[tuple[str, str]] = set()
        while True:
            closed = [at for outer in opened for at in self._children.get(outer, ())]
            closed = [at for at in sorted(closed) if at not in opened and at in self._children]
            alike = group_items(closed, self._likeness)
            hidden = {kind: sum(self._layers[at] for at in calls) for kind, calls in alike.items()}
            kind = max(
                (each for each in alike if each not in refused),
                key=hidden.__getitem__,
                default=None,
            )
            if kind is None or hidden[kind] < _WORTH_OPENING * max(hidden.values()):
                return
            if fits(opened | {*alike[kind]}):
                opened.update(alike[kind])
            else:
                refused.add(kind)

    def open_each_kind(self, opened: set[int], fits: Callable[[set[int]], bool]) -> None:
        """Add calls to `opened`, so that each main kind of block is open in one place.

        A kind is a class together with the classes of its children, whatever their sizes and
        number. Sibling calls of one kind with equally many parameters are opened together, since a
        picture shows them once, as a repeat. The kinds that hold the most layers are opened first.
        `fits` is as in `open_while`.
        """
        kinds = {at: self._kind(at) for at in self._children if at}
        layers: Counter[Hashable] = Counter()
        for at, kind in kinds.items():
            layers[kind] += self._layers[at]
        done = {kinds[at] for at in opened if at}
        done |= {kind for kind, count in layers.items() if count < _MAIN_SHARE * self._layers[0]}
        first_of = {at: at for at in opened}  # For each open call, the first of its run.
        while closed := [
            at
            for outer in sorted(opened)
            for at in self._children.get(outer, ())
            if at in kinds and at not in opened and kinds[at] not in done
        ]:
            kind = max((kinds[at] for at in closed), key=layers.__getitem__)
            done.add(kind)
            places = group_items(
                [at for at in closed if kinds[at] == kind],
                lambda at: (first_of[self._record.calls[at].parent or 0], self._params(at)),
            )
            run = max(places.values(), key=lambda calls: sum(self._layers[at] for at in calls))
            if fits(opened | {*run}):
                opened.update(run)
                first_of.update(dict.fromkeys(run, run[0]))

    def _params(self, call: int) -> int:
        return self._record.count(self._record.weights_under(self._record.calls[call].module))[0]

    def _kind(self, call: int) -> Hashable:
        types = (self._record.module_of(at).type for at in self._children[call])
        return self._record.module_of(call).type, frozenset(types)

    def _likeness(self, call: int) -> tuple[str, str]:
        """Return a key for similar calls: the parent's path without numbers, and the class."""
        module = self._record.module_of(call)
        return re.sub(r"\d+", "#", (module.path or "").rpartition(".")[0]), module.type


def _levels(record: Record) -> list[int]:
    """Return the nesting level of each call, where the model's own call is 0.

    An unregistered module adds no level, and nor does the model when one of its methods calls it.
    """
    levels: list[int] = []
    for index, call in enumerate(record.calls):
        is_level = bool(record.module_of(index).path)
        levels.append(0 if call.parent is None else levels[call.parent] + is_level)
    return levels
