"""Split a fused projection, such as `qkv` or `gate_up`, into the pieces that go different ways.

The result's elements are labelled with their channel, and the labels are moved as the model moved
the result. For two heads of width 2 that are laid out by head, `view(T, 2, 3, 2).unbind(2)` gives
the channels {0, 1, 6, 7}, {2, 3, 8, 9} and {4, 5, 10, 11}. These are the rows of q, k and v.

A rotary embedding also slices its input, but joins the slices again. So channels that are
concatenated and then reach the same places are one piece.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from ubelt import group_items

from modflow.analysis.matching import moves
from modflow.analysis.matching.moves import Labels
from modflow.analysis.matching.operands import (
    shape_of,
)
from modflow.analysis.matching.uses import ATTENTION_OPS
from modflow.record import Record, Result


@dataclass
class Pieces:
    """The rows of each piece, and the pieces in each value that is sliced from the projection."""

    rows: list[Labels]
    found_in: dict[Result, set[int]]


class Splitter:
    """Finds the pieces of a record's maps."""

    def __init__(self, record: Record) -> None:
        self._record, self._rows = record, record.operations or []
        self._has_input: set[int] = set()
        self._has_parameter: set[int] = set()
        for at, row in enumerate(self._rows):
            for kind, found in (("input", self._has_input), ("weight", self._has_parameter)):
                if row.kind == kind or any(source in found for source, _ in row.reads):
                    found.add(at)

    def pieces(self, start: int, channel_dims: tuple[int, ...]) -> Pieces | None:
        """Return the pieces of the map in row `start`, or None if its result stays together."""
        walk = self._slicing_ops(start)
        if not walk:
            return None
        shape = shape_of(self._record, (start, 0))
        sizes = [n if dim - len(shape) in channel_dims else 1 for dim, n in enumerate(shape)]
        count = int(np.prod(sizes))
        labels = {(start, 0): np.broadcast_to(np.arange(count).reshape(sizes), shape)}
        for at, source in walk.items():
            row = self._rows[at]
            results = moves.move(row, labels[source]) if moves.is_move(row) else [labels[source]]
            if results is None:
                return None
            labels.update({(at, slot): each for slot, each in enumerate(results)})
        present = {result: _present(each, count) for result, each in labels.items()}
        ends = [result for result in labels if self._leaves(result, walk)]
        if not ends or all(present[end].all() for end in ends):
            return None
        # An atom is a set of channels that no slice parts. Each slice refines the atoms.
        atom_of = np.zeros(count, int)
        for end in ends:
            _, atom_of = np.unique(2 * atom_of + present[end], return_inverse=True)
        carried = {end: set(np.unique(atom_of[present[end]]).tolist()) for end in ends}
        groups = self._rejoined(carried, walk)
        if len(groups) < 2:
            return None
        rows = [np.flatnonzero(np.isin(atom_of, atoms)) for atoms in groups]
        rows.sort(key=lambda each: int(each[0]))
        found_in = {
            result: {at for at, each in enumerate(rows) if mask[each].any()}
            for result, mask in present.items()
        }
        return Pieces(rows, found_in)

    def _slicing_ops(self, start: int) -> dict[int, Result]:
        """Return the moves and pointwise ops after a map, each with the value that it takes.

        Returns nothing if some other op takes the result whole, which is the usual case.
        """
        is_sliced, walk = {start: False}, {}
        for at in self._following([start], is_sliced):
            row = self._rows[at]
            own = [read for read in row.reads if read[0] in is_sliced]
            if len(own) == 1 and (moves.is_move(row) or self._is_pointwise(at, own[0])):
                is_sliced[at] = is_sliced[own[0][0]] or row.name in moves.SELECTIONS
                walk[at] = own[0]
            elif not all(is_sliced[source] for source, _ in own):
                return {}
        return walk if any(is_sliced.values()) else {}

    def _is_pointwise(self, at: int, operand: Result) -> bool:
        """Tell whether an op is an activation, or adds a bias or a constant."""
        row = self._rows[at]
        others = {source for source, _ in row.reads} - {operand[0]}
        return (
            row.name in moves.POINTWISE
            and others.isdisjoint(self._has_input)
            and (row.name == "add" or others.isdisjoint(self._has_parameter))
            and shape_of(self._record, (at, 0)) == shape_of(self._record, operand)
        )

    def _leaves(self, result: Result, walk: dict[int, Result]) -> bool:
        """Tell whether an op outside `walk` reads a result."""
        readers = self._record.readers.get(result[0], ())
        return any(at not in walk and result in self._rows[at].reads for at in readers)

    def _rejoined(
        self, carried: dict[Result, set[int]], walk: dict[int, Result]
    ) -> list[list[int]]:
        """Group the atoms that are concatenated again and feed the same operands.

        Args:
            carried: The atoms in each slice. It is extended up to the next weight or product.
        """
        places: dict[int, list[tuple[int, int]]] = {a: [] for x in carried.values() for a in x}
        joined, reached = set[int](), dict.fromkeys([source for source, _ in carried], True)
        for at in self._following(list(reached), reached):
            if at in walk:
                continue
            row = self._rows[at]
            parts = [carried.get(read, set()) for read in row.reads]
            atoms = set[int]().union(*parts)
            others = [read[0] for read in row.reads if read not in carried]
            is_product = row.name in ATTENTION_OPS or (
                row.name in ("mul", "div") and len({frozenset(x) for x in parts if x}) > 1
            )
            if is_product or row.kind != "op" or not self._has_parameter.isdisjoint(others):
                for position, part in enumerate(parts):
                    for atom in part:
                        places[atom].append((at, position))
            elif atoms:
                joined |= atoms if row.name in (*moves.JOINS, "setitem") else set()
                carried.update({(at, slot): atoms for slot in range(max(1, len(row.results)))})
                reached[at] = True
        groups = group_items(places, lambda atom: tuple(places[atom]) if atom in joined else atom)
        return list(groups.values())

    def _following(self, starts: list[int], followed: dict[int, bool]) -> Iterator[int]:
        """Yield the ops downstream of `starts` in execution order.

        The search goes on past an op only if the caller adds that op to `followed`.
        """
        readers = self._record.readers
        pending = sorted({reader for start in starts for reader in readers.get(start, ())})
        seen = set(pending)
        while pending:
            yield (at := heapq.heappop(pending))
            for reader in readers.get(at, ()) if at in followed else ():
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(pending, reader)


def _present(labels: Labels, count: int) -> Labels:
    """Return, for each channel, whether it is among the labels."""
    found = np.zeros(count, bool)
    found[labels[tuple(slice(None if step else 1) for step in labels.strides)]] = True
    return found
