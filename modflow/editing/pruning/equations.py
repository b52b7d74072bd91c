"""Which groups the numbers in the code allow to change, and which attributes must then follow."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from modflow.editing.pruning.following import Count, Following
from modflow.editing.pruning.numbers import Attribute, Size, leaves_of, value_of
from modflow.editing.pruning.units import Tie, Units
from modflow.tracing.ops.channels.system import Axis


def find_units(following: Following, pins: Mapping[Axis, str]) -> Units:
    """Try other sizes for all groups. Where the code would not follow, tie or pin, and repeat."""
    pins, ties = dict(pins), list[Tie]()
    tied: set[int] = set()
    for count in following.counts:
        if len(count.axes) == 1 and not leaves_of(count.number):
            pins.setdefault(count.axes[0], _why(count))
    while True:
        units = Units(following.system, pins, ties)
        draw = random.Random(0).randrange
        # Larger sizes serve as well as smaller ones, and meet by chance less often.
        counts = {group: size + draw(1, 2**12) for group, size in enumerate(units.sizes)}
        solution = Solution(following, units, counts)
        if not any(map(solution.axes_behind, solution.broken)):
            return units
        touched: set[int] = set()
        for at in solution.broken:
            count, axes = following.counts[at], solution.axes_behind(at)
            groups = sorted({group for axis in axes for group in units.shares(axis)})
            if not touched.isdisjoint(groups):
                continue  # what was done for another may mend this one too
            touched.update(groups)
            if len(groups) > 1 and at not in tied and (new := units.tie(groups)):
                tied.add(at)
                ties += new
            else:
                own = [axis for axis in count.axes if units.shares(axis)]
                pins.update(dict.fromkeys(own or axes, _why(count)))


def _why(count: Count) -> str:
    return f"the number {int(count.number)} pins them, in {count.place}"


class Solution:
    """The attributes that fit these numbers of units, and the counts that none fit."""

    def __init__(self, following: Following, units: Units, counts: Mapping[int, int]) -> None:
        self.values: dict[Attribute, int] = {}
        self._following, self._units, self._counts = following, units, counts
        self._settled_by: dict[Attribute, int] = {}
        self._sizes: dict[Axis, int] = {}
        self.broken: list[int] = []
        by_unknowns = defaultdict(list)
        for at, count in enumerate(following.counts):
            unknowns = len(self._attributes(count))
            # An attribute that stands alone as a size is that size, whatever else is said of it.
            is_direct = count.axes and len(leaves_of(count.number)) == 1
            by_unknowns[unknowns, not is_direct].append(at)
        for key in sorted(by_unknowns):
            self.broken += [at for at in by_unknowns[key] if not self._settle(at)]

    def axes_behind(self, at: int) -> list[Axis]:
        """The free axes that a count depends on, through attributes too."""
        found: list[Axis] = []
        seen, pending = {at}, [at]
        while pending:
            count = self._following.counts[pending.pop()]
            leaves = leaves_of(count.number) | leaves_of(count.other)
            found += (*count.axes, *(self._axis(leaf) for leaf in leaves if type(leaf) is Size))
            earlier = {self._settled_by[leaf] for leaf in self._attributes(count)} - seen
            seen |= earlier
            pending += earlier
        return [axis for axis in found if self._units.shares(axis)]

    def _settle(self, at: int) -> bool:
        count = self._following.counts[at]
        unknowns = [leaf for leaf in self._attributes(count) if leaf not in self.values]
        for leaf in unknowns:
            self.values[leaf], self._settled_by[leaf] = leaf.value, at
        if self._holds(count):
            return True
        for leaf in sorted(unknowns, key=lambda leaf: (leaf.value, leaf)):  # heads, not their size
            for guess in self._guesses(leaf, count):
                self.values[leaf] = guess
                if self._holds(count):
                    return True
            self.values[leaf] = leaf.value
        return False

    def _guesses(self, leaf: Attribute, count: Count) -> Iterator[int]:
        """Code adds to, multiplies and divides a size, so these find it if it can be found."""
        left, right = self._sides(count)
        if left and right:
            guesses = [leaf.value * right // left, leaf.value * left // right]
            guesses += [leaf.value + right - left, leaf.value + left - right]
            yield from (guess for guess in guesses if guess > 0)

    def _holds(self, count: Count) -> bool:
        left, right = self._sides(count)
        return left == right and left is not None

    def _sides(self, count: Count) -> tuple[Any, Any]:
        try:
            total = count.sign * sum(map(self._size, count.axes))
            return value_of(count.number, self._lookup), total + value_of(count.other, self._lookup)
        except (ArithmeticError, RecursionError):
            return None, None

    def _lookup(self, leaf: Any) -> int:
        return self.values[leaf] if type(leaf) is Attribute else self._size(self._axis(leaf))

    def _axis(self, leaf: Size) -> Axis:
        return self._following.axes_of(leaf.node)[leaf.dim]

    def _size(self, axis: Axis) -> int:
        if axis not in self._sizes:
            self._sizes[axis] = self._units.resized(axis, self._counts)
        return self._sizes[axis]

    @staticmethod
    def _attributes(count: Count) -> list[Attribute]:
        leaves = leaves_of(count.number) | leaves_of(count.other)
        return [leaf for leaf in leaves if type(leaf) is Attribute]
