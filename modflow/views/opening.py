"""Which module calls a view opens. Each of the others is shown as one layer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from ubelt import group_items

from modflow.errors import ModflowError, suggestion
from modflow.options import ViewOptions
from modflow.record import Record

_MOST_NODES = 32  # under `depth="auto"`
_WRAPPER = 0.8  # of the model's layer calls
_WORTH_OPENING = 0.3  # of the layer calls in the largest modules that stay closed


def opened_calls(record: Record, options: ViewOptions) -> set[int] | None:
    """None if all are."""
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
    """The calls of these modules, and those around them."""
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
            raise ModflowError(f"open names {name!r}, and {record.name} has no such module.{hint}")
        # A `ModuleList` is never called. Opening it shows its items.
        inside = {part for module in modules for part in record.subtree(module)}
        if not calls:
            within = {at for at, call in enumerate(record.calls) if call.module in inside}
            calls = [*{record.calls[at].parent or 0 for at in within} - within]
        found.update(outer for call in calls for outer in record.enclosing(call))
    return found


class Outline:
    """How much there is to see in each call."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._layers: Counter[int] = Counter()  # in each call, itself included
        self._own: Counter[int] = Counter()  # the nodes that opening it shows, besides calls
        for step in record.steps:
            if step.kind == "layer":
                self._layers.update(record.enclosing(step.call))
            elif step.kind != "op":
                self._own[step.call] += 1
        self._children = group_items(
            [at for at in sorted(self._layers) if at], lambda at: record.calls[at].parent
        )

    def nodes(self, opened: Collection[int]) -> int:
        return sum(self._own[at] + len(self._children.get(at, ())) - bool(at) for at in opened)

    def wrappers(self) -> set[int]:
        """The model, and the calls that hold nearly all of it."""
        least = _WRAPPER * self._layers[0]
        large = {at for at in self._children if at and self._layers[at] >= least}
        return {0, *large}

    def open_while(self, opened: set[int], fits: Callable[[set[int]], bool]) -> None:
        """Add to `opened` where most is hidden. Modules that are alike go together."""
        refused: set[tuple[str, str]] = set()
        while True:
            closed = [at for outer in opened for at in self._children.get(outer, ())]
            closed = [at for at in sorted(closed) if at not in opened and at in self._children]
            alike = group_items(closed, self._kind)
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

    def _kind(self, call: int) -> tuple[str, str]:
        module = self._record.module_of(call)
        return re.sub(r"\d+", "#", (module.path or "").rpartition(".")[0]), module.type


def _levels(record: Record) -> list[int]:
    """A module made on the spot is no level. Nor is the model itself, when its method calls it."""
    levels: list[int] = []
    for index, call in enumerate(record.calls):
        is_level = bool(record.module_of(index).path)
        levels.append(0 if call.parent is None else levels[call.parent] + is_level)
    return levels
