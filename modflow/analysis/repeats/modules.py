"""Repeats in the module hierarchy, which also has the modules that never ran."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from modflow.analysis.repeats.signatures import Signatures, repetitions
from modflow.record import Record


class ModuleRepeats:
    """Finds numbered siblings that are alike. `shown` gives what else must be equal in them."""

    def __init__(self, record: Record, shown: Callable[[int], Hashable]) -> None:
        self._record, self._shown = record, shown
        self._signatures = Signatures(self._facts, self._named_children)

    def runs(self, parent: int) -> Iterator[list[int]]:
        """The children in order, with those that are alike in one list."""
        children = self._record.children.get(parent, [])
        signatures = [
            self._signatures.of(child) if name.isdecimal() else name
            for name, child in self._named_children(parent)
        ]
        at = 0
        while at < len(children):
            end = max(repetitions(signatures, at, 1), default=at) + 1
            yield children[at:end]
            at = end

    def _facts(self, index: int) -> Hashable:
        record = self._record
        module = record.modules[index]
        shared = module.same if record.aliases(index) else None
        sizes = tuple(record.weights[weight].size for weight in module.weights)
        return module.classes[0], module.config, shared, sizes, self._shown(index)

    def _named_children(self, index: int) -> list[tuple[str, int]]:
        children = self._record.children.get(index, ())
        return [(self._record.local_name(child), child) for child in children]
