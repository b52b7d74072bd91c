"""From what holds between axes to units: the sets of indices that go or stay together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import Any

import numpy as np

from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem

Array = np.ndarray[Any, Any]
FIXED = -1  # in place of a unit or a group
Tie = tuple[Axis, Array, Axis, Array]  # these indices of one axis go with those of another


class Units:
    """Owns the unit of every index, and the group of every unit.

    The units of a group are alike: each has as many indices in every axis as any other.
    """

    def __init__(self, system: AxisSystem, pins: Mapping[Axis, str], ties: Sequence[Tie]) -> None:
        self._system, root = system, system.root
        self._pins = {ONE: "a size of 1 pins them"}
        self._joins = {(root(whole), *map(root, parts)): None for whole, parts in system.joins}
        self._products = {
            (root(whole), *map(root, parts)): None for whole, parts in system.products
        }
        self._around = defaultdict(list)
        for is_join, relations in ((True, self._joins), (False, self._products)):
            for relation in relations:
                for axis in set(relation):
                    self._around[axis].append((is_join, relation))
        self._pin([(root(axis), why) for axis, why in (*system.pins.items(), *pins.items())])
        self._choose_factors()

        # Each index is an element. The first few stand for the reasons why some are fixed.
        self._reasons = list(dict.fromkeys(self._pins.values()))
        self._reason_at = {why: at for at, why in enumerate(self._reasons)}
        self._free = [a for a in range(len(system.sizes)) if root(a) == a and a not in self._pins]
        sizes = np.array([system.sizes[axis] for axis in self._free], dtype=np.int64)
        self._starts = len(self._reasons) + np.concatenate([[0], np.cumsum(sizes)])
        self._start = dict(zip(self._free, self._starts.tolist(), strict=False))
        self._labels = _components(int(self._starts[-1]), self._edges(ties))
        self._group_units(sizes)
        self._shares: dict[Axis, dict[int, int]] = {}

    def of(self, axis: Axis) -> Array:
        """The unit of each index. Those of fixed indices are in the group `FIXED`."""
        return self._labels[self._elements(axis)]

    def reason(self, unit: int) -> str:
        return self._reasons[unit]

    def shares(self, axis: Axis) -> dict[int, int]:
        """For each free group in an axis: how many of its indices each unit has."""
        axis = self._system.root(axis)
        if axis in self._pins:
            return {}
        if axis not in self._shares:
            groups = self.groups[self.of(axis)]
            found, counts = (groups[:1], np.array([len(groups)]))
            if groups.min() != groups.max():
                found, counts = np.unique(groups, return_counts=True)
            pairs = zip(found.tolist(), counts.tolist(), strict=True)
            self._shares[axis] = {g: n // self.sizes[g] for g, n in pairs if g != FIXED}
        return self._shares[axis]

    def resized(self, axis: Axis, counts: Mapping[int, int]) -> int:
        """The size of an axis if these groups had these numbers of units."""
        shares = self.shares(axis).items()
        change = sum(share * (counts[g] - self.sizes[g]) for g, share in shares if g in counts)
        return self._system.sizes[axis] + change

    def tie(self, groups: Iterable[int]) -> list[Tie]:
        """What makes one group of these, so that all shrink in proportion. Nothing, if none can."""
        units = [np.flatnonzero(self.groups == group) for group in groups]
        count = gcd(*map(len, units))
        if count == 1:
            return []
        leaders = self._place(units[0][:: len(units[0]) // count])
        return [
            (leaders[0], np.repeat(leaders[1], len(each) // count), *self._place(each))
            for each in units
        ]

    def _place(self, units: Array) -> tuple[Axis, Array]:
        """A unit is named after its first element, and those of a group lie in one axis."""
        at = int(np.searchsorted(self._starts, units[0], side="right")) - 1
        return self._free[at], units - self._starts[at]

    def _pin(self, pending: list[tuple[Axis, str]]) -> None:
        pending.reverse()
        while pending:
            axis, why = pending.pop()
            if axis in self._pins:
                continue
            self._pins[axis] = why
            for _, (whole, *parts) in self._around.get(axis, ()):
                if whole == axis:
                    pending += [(part, why) for part in parts]
                elif all(part in self._pins for part in parts):
                    pending.append((whole, why))

    def _choose_factors(self) -> None:
        """A tensor must stay a box, so only one factor may change: the outermost, as heads are."""
        for _, *factors in self._products:
            free = [factor for factor in factors if factor not in self._pins]
            why = "they lie inside the units of another group"
            self._pin([(factor, why) for factor in free[1:]])

    def _elements(self, axis: Axis) -> Array:
        axis, size = self._system.root(axis), self._system.sizes[axis]
        if axis in self._pins:
            return np.full(size, self._reason_at[self._pins[axis]])
        return np.arange(self._start[axis], self._start[axis] + size)

    def _edges(self, ties: Sequence[Tie]) -> list[tuple[Array, Array]]:
        edges, sizes = [], self._system.sizes
        for whole, *parts in self._joins:
            if whole not in self._pins:
                edges.append((self._elements(whole), np.concatenate([*map(self._elements, parts)])))
        for whole, *factors in self._products:
            if whole not in self._pins:
                at = next(at for at, factor in enumerate(factors) if factor not in self._pins)
                outer, inner = (
                    prod(sizes[f] for f in part) for part in (factors[:at], factors[at + 1 :])
                )
                spread = np.tile(np.repeat(self._elements(factors[at]), inner), outer)
                edges.append((self._elements(whole), spread))
        return edges + [(self._elements(a)[i], self._elements(b)[j]) for a, i, b, j in ties]

    def _group_units(self, sizes: Array) -> None:
        """Each axis gets a random number, and a unit the sum of those of its indices."""
        reasons, count = len(self._reasons), len(self._labels)
        marks = np.random.default_rng(0).integers(1, 2**62, len(sizes))
        sums = np.zeros(count, dtype=np.int64)
        np.add.at(sums, self._labels[reasons:], np.repeat(marks, sizes))
        units = reasons + np.flatnonzero(self._labels[reasons:] == np.arange(reasons, count))
        own = sums[units]
        starts = np.flatnonzero(np.diff(own, prepend=own[:1] + 1))  # of runs, which are few
        groups = np.unique(own[starts], return_inverse=True)[1]
        self.groups = np.full(count, FIXED)
        self.groups[units] = np.repeat(groups, np.diff(starts, append=len(own)))
        self.sizes: list[int] = np.bincount(self.groups[units]).tolist()


def _components(count: int, edges: Sequence[tuple[Array, Array]]) -> Array:
    """For each element the lowest that it is connected to."""
    labels = np.arange(count)
    if not edges:
        return labels
    first, second = (np.concatenate(side) for side in zip(*edges, strict=True))
    touched = np.concatenate([first, second])
    while (apart := labels[first] != labels[second]).any():
        first, second = first[apart], second[apart]
        ends = labels[first], labels[second]
        np.minimum.at(labels, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(jumped := labels[labels[touched]], labels[touched]):
            labels[touched] = jumped
    return labels
