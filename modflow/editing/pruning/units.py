"""Turn the relations between axes into units: the sets of indices that go or stay together.

Every index of every free axis is an *element* of a graph. A concatenation connects each index of
the whole with the index of the piece that it came from. A product, as from a `view`, connects each
index of the whole with an index of the one factor that may shrink. The units are the connected
components. Units that have equally many indices in each axis form a group.

Suppose that Q (size 6) is viewed as H × D (2 heads of 3 channels), and C is Q concatenated with R
(size 2). Only H, the outer factor, may shrink, so D is fixed. That leaves four units:

    H[0]  Q[0:3]  C[0:3]      a group of two heads
    H[1]  Q[3:6]  C[3:6]
    R[0]  C[6]                a group of two single channels
    R[1]  C[7]

Each reason for fixing an axis is one more element, and stands for all indices that it fixes. If R
were the model's input, C[6] and C[7] would be connected to that reason, and so be fixed too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem

Array = np.ndarray[Any, Any]
Edges = tuple[Array, Array]  # Each element in the first is connected to its partner in the second.
FIXED = -1  # the group number of the indices that cannot change


class Tie(NamedTuple):
    """A requirement that indices of two axes go or stay together, pair by pair."""

    axis: Axis
    indices: Array
    other_axis: Axis
    other_indices: Array


class Units:
    """The unit of every index, and the group of every unit.

    A unit is identified by the number of its lowest element. Groups are numbered from 0.

    Args:
        fixed: Axes to fix besides those that `system` has fixed, each with the reason.
        ties: Connections to make besides those that follow from `system`.

    Attributes:
        group_of: Indexed by a unit, gives its group or `FIXED`.
        group_sizes: The number of units in each group.
    """

    def __init__(self, system: AxisSystem, fixed: Mapping[Axis, str], ties: Sequence[Tie]) -> None:
        self._system, root = system, system.root
        self._joins = _distinct_relations(system, system.joins)
        self._products = _distinct_relations(system, system.products)
        self._relations_of = defaultdict(list)
        for relation in (*self._joins, *self._products):
            for axis in set(relation):
                self._relations_of[axis].append(relation)

        self._fixed = {ONE: "a size of 1 pins them"}
        self._fix(
            [(root(axis), reason) for axis, reason in (*system.reasons.items(), *fixed.items())]
        )
        self._fix_inner_factors()

        # The elements are numbered: first the reasons, then the indices of each free axis in turn.
        self._reasons = list(dict.fromkeys(self._fixed.values()))
        self._reason_element = {reason: element for element, reason in enumerate(self._reasons)}
        self._free_axes = [
            axis
            for axis in range(len(system.sizes))
            if root(axis) == axis and axis not in self._fixed
        ]
        axis_sizes = np.array([system.sizes[axis] for axis in self._free_axes], dtype=np.int64)
        self._starts = len(self._reasons) + np.concatenate([[0], np.cumsum(axis_sizes)])
        self._start_of = dict(zip(self._free_axes, self._starts.tolist(), strict=False))

        self._unit_of = _connected_components(int(self._starts[-1]), self._edges(ties))
        self.group_of, self.group_sizes = self._group_alike_units(axis_sizes)
        self._groups_in: dict[Axis, dict[int, int]] = {}

    def along(self, axis: Axis) -> Array:
        """Return the unit of each index of an axis."""
        return self._unit_of[self._elements(axis)]

    def reason(self, unit: int) -> str:
        """Return why a unit whose group is `FIXED` cannot change."""
        return self._reasons[unit]

    def groups_in(self, axis: Axis) -> dict[int, int]:
        """Return the free groups in an axis, each with the number of indices per unit there."""
        axis = self._system.root(axis)
        if axis in self._fixed:
            return {}
        if axis not in self._groups_in:
            groups = self.group_of[self.along(axis)]
            if groups.min() == groups.max():  # the usual case, which needs no sorting
                distinct, counts = groups[:1], np.array([len(groups)])
            else:
                distinct, counts = np.unique(groups, return_counts=True)
            self._groups_in[axis] = {
                group: count // self.group_sizes[group]
                for group, count in zip(distinct.tolist(), counts.tolist(), strict=True)
                if group != FIXED
            }
        return self._groups_in[axis]

    def new_size(self, axis: Axis, unit_counts: Mapping[int, int]) -> int:
        """Return the size of an axis if the groups in `unit_counts` had that many units each."""
        change = sum(
            per_unit * (unit_counts[group] - self.group_sizes[group])
            for group, per_unit in self.groups_in(axis).items()
            if group in unit_counts
        )
        return self._system.sizes[axis] + change

    def ties_to_merge(self, groups: Iterable[int]) -> list[Tie]:
        """Return the ties that merge several groups into one, so that they shrink in proportion.

        Groups of 4 and 6 units become one group of 2, whose units hold 2 of the first and 3 of the
        second.
        """
        units_by_group = [np.flatnonzero(self.group_of == group) for group in groups]
        merged_size = gcd(*map(len, units_by_group))
        first = units_by_group[0]
        axis, anchors = self._locate(first[:: len(first) // merged_size])  # one per merged unit
        return [
            Tie(axis, np.repeat(anchors, len(units) // merged_size), *self._locate(units))
            for units in units_by_group
        ]

    def _locate(self, units: Array) -> tuple[Axis, Array]:
        """Return the axis and the indices of the lowest elements of some units of one group.

        Since the units of a group are alike, their lowest elements all lie in the same axis.
        """
        position = int(np.searchsorted(self._starts, units[0], side="right")) - 1
        return self._free_axes[position], units - self._starts[position]

    def _fix(self, axes_and_reasons: list[tuple[Axis, str]]) -> None:
        """Fix these axes and those that follow from them. An axis keeps its first reason.

        A fixed whole fixes all its parts or factors, and a whole is fixed once all of those are.
        """
        pending = axes_and_reasons[::-1]
        while pending:
            axis, reason = pending.pop()
            if axis in self._fixed:
                continue
            self._fixed[axis] = reason
            for whole, *parts in self._relations_of.get(axis, ()):
                if whole == axis:
                    pending += [(part, reason) for part in parts]
                elif all(part in self._fixed for part in parts):
                    pending.append((whole, reason))

    def _fix_inner_factors(self) -> None:
        """Leave only the outermost free factor of each product free, as heads are in attention.

        An index of the whole can belong to only one unit. So either whole heads are removed, or the
        same channel of every head, but not both.
        """
        for _, *factors in self._products:
            free = [factor for factor in factors if factor not in self._fixed]
            reason = "they lie inside the units of another group"
            self._fix([(factor, reason) for factor in free[1:]])

    def _elements(self, axis: Axis) -> Array:
        """Return the element of each index of an axis. In a fixed axis, all have its reason's."""
        axis, size = self._system.root(axis), self._system.sizes[axis]
        if axis in self._fixed:
            return np.full(size, self._reason_element[self._fixed[axis]])
        return np.arange(self._start_of[axis], self._start_of[axis] + size)

    def _edges(self, ties: Sequence[Tie]) -> list[Edges]:
        """Return the connections between elements that concatenations, products and ties make."""
        edges = []
        for whole, *parts in self._joins:
            if whole not in self._fixed:
                edges.append((self._elements(whole), np.concatenate([*map(self._elements, parts)])))
        for whole, *factors in self._products:
            if whole not in self._fixed:
                edges.append((self._elements(whole), self._free_factor_elements(factors)))
        for axis, indices, other, other_indices in ties:
            edges.append((self._elements(axis)[indices], self._elements(other)[other_indices]))
        return edges

    def _free_factor_elements(self, factors: Sequence[Axis]) -> Array:
        """Return, for each index of a flattened product, the element of its one free factor."""
        free = next(at for at, factor in enumerate(factors) if factor not in self._fixed)
        sizes = [self._system.sizes[factor] for factor in factors]
        outer, inner = prod(sizes[:free]), prod(sizes[free + 1 :])
        return np.tile(np.repeat(self._elements(factors[free]), inner), outer)

    def _group_alike_units(self, axis_sizes: Array) -> tuple[Array, list[int]]:
        """Return the group of each unit, and the number of units in each group.

        Units are alike if they have equally many indices in every axis. Comparing those counts
        directly would take a table of units by axes, so they are hashed: each axis gets a random
        62-bit number, and a unit's hash is the sum of the numbers for all its indices.
        """
        first, count = len(self._reasons), len(self._unit_of)  # the range of the axes' elements
        axis_hashes = np.random.default_rng(0).integers(1, 2**62, len(axis_sizes))
        sums = np.zeros(count, dtype=np.int64)
        np.add.at(sums, self._unit_of[first:], np.repeat(axis_hashes, axis_sizes))
        free_units = first + np.flatnonzero(self._unit_of[first:] == np.arange(first, count))
        hashes = sums[free_units]

        # Neighbouring units are nearly always alike, so only the first hash of each run is sorted.
        run_starts = np.flatnonzero(np.diff(hashes, prepend=hashes[:1] + 1))
        run_groups = np.unique(hashes[run_starts], return_inverse=True)[1]
        group_of = np.full(count, FIXED)
        group_of[free_units] = np.repeat(run_groups, np.diff(run_starts, append=len(hashes)))
        return group_of, np.bincount(group_of[free_units]).tolist()


def _distinct_relations(
    system: AxisSystem, relations: Iterable[tuple[Axis, list[Axis]]]
) -> list[tuple[Axis, ...]]:
    """Return each relation once, as `(whole, *parts)`, with merged axes replaced by their root."""
    root = system.root
    return list(dict.fromkeys((root(whole), *map(root, parts)) for whole, parts in relations))


def _connected_components(count: int, edges: Sequence[Edges]) -> Array:
    """Return, for each of `count` elements, the lowest element that it is connected to.

    This is union-find on whole arrays. Each round points the higher root of every edge at the lower
    one, and then shortens the chains of pointers until each element points at a root.
    """
    roots = np.arange(count)
    if not edges:
        return roots
    first, second = (np.concatenate(side) for side in zip(*edges, strict=True))
    connected = np.concatenate([first, second])
    while (apart := roots[first] != roots[second]).any():
        first, second = first[apart], second[apart]
        ends = roots[first], roots[second]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(shortened := roots[roots[connected]], roots[connected]):
            roots[connected] = shortened
    return roots
