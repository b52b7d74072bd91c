"""Find repeated modules in the module hierarchy, for the text style "modules".

Unlike `finder.py`, this looks at no edges, and it includes the modules that never ran. Only
siblings with numbers as names, such as `layers.0` and `layers.1`, can form a repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from modflow.analysis.repeats.subtrees import SubtreeNumbering, repetitions
from modflow.record import Record


class ModuleRepeats:
    """Finds consecutive numbered siblings with equal classes, configurations and weight sizes.

    `shown` takes a row of `record.modules` and returns whatever else the caller prints for that
    module. It must be equal too, so that showing a repeat once hides no difference.
    """

    def __init__(self, record: Record, shown: Callable[[int], Hashable]) -> None:
        self._record, self._shown = record, shown
        self._numbering = SubtreeNumbering(self._facts, self._named_children)

    def runs(self, parent: int) -> Iterator[list[int]]:
        """Yield the children of `parent` in order, with consecutive equal ones in one list."""
        children = self._record.children.get(parent, [])
        numbers = [
            self._numbering.number_of(child) if name.isdecimal() else name
            for name, child in self._named_children(parent)
        ]
        at = 0
        while at < len(children):
            end = max(repetitions(numbers, at, 1), default=at) + 1
            yield children[at:end]
            at = end

    def _facts(self, index: int) -> Hashable:
        """Return the properties that must be equal in two modules, apart from their children."""
        record = self._record
        module = record.modules[index]
        shared = module.same if record.aliases(index) else None
        sizes = tuple(record.weights[weight].size for weight in module.weights)
        return module.classes[0], module.config, shared, sizes, self._shown(index)

    def _named_children(self, index: int) -> list[tuple[str, int]]:
        children = self._record.children.get(index, ())
        return [(self._record.local_name(child), child) for child in children]
