"""Decide which groups the integers in the model's code allow to change, and solve for attributes.

`following.py` collects an equation for each integer that an op takes as a size. The unknowns are
the modules' integer attributes, which pruning may overwrite. For 12 heads H of 64 channels D,

    y = x.view(-1, self.heads, self.head_dim)
    z = y.reshape(-1, self.heads * self.head_dim)

gives `heads = size(H)`, `head_dim = size(D)` and `heads * head_dim = size(H × D)`.
`AttributeSolver` takes the equations with the fewest attributes first. If 6 heads are to stay, the
first one reads `12 = 6`, and scaling `heads` by the ratio of the two sides solves it. The other two
then hold as they are.

`find_units` uses the solver to test the groups. It gives every group a random new size, and looks
at the equations that cannot be solved. One that involves several groups, as from
`assert a.shape[1] == b.shape[1]`, may hold if they shrink in proportion, so they are merged.
Otherwise its axes are fixed. This repeats until no unsolved equation involves a free group.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from math import gcd

from modflow.editing.pruning.following import RunAxes, SizeEquation
from modflow.editing.pruning.tracked_int import Attribute, Leaf, TensorSize, evaluate, leaves_of
from modflow.editing.pruning.units import Tie, Units
from modflow.tracing.ops.channels.system import Axis


def find_units(run_axes: RunAxes, fixed: Mapping[Axis, str]) -> Units:
    """Return the units of a run, merged or fixed wherever the model's code could not follow them.

    Args:
        fixed: Further axes that must not change, each with the reason.
    """
    fixed, ties = dict(fixed), list[Tie]()
    for equation in run_axes.equations:
        if len(equation.axes) == 1 and not leaves_of(equation.number):  # a size that is a constant
            fixed.setdefault(equation.axes[0], _reason(equation))
    merged_for: set[int] = set()  # the equations for which merging has been tried
    while True:
        units = Units(run_axes.system, fixed, ties)
        solver = AttributeSolver(run_axes, units, _trial_sizes(units))
        if not any(map(solver.free_axes_involved, solver.unsolved)):
            return units
        fixed_groups: set[int] = set()
        merges = _Merges(units.group_sizes)
        for index in solver.unsolved:
            equation, axes = run_axes.equations[index], solver.free_axes_involved(index)
            groups = sorted({group for axis in axes for group in units.groups_in(axis)})
            # The change made for an earlier equation may solve this one too, so it waits for the
            # next round. A pair of groups need not wait for the merges of either with others: all
            # blocks of a transformer join its residual stream in one round.
            is_touched = any(group in merges.sets for group in groups)
            if not fixed_groups.isdisjoint(groups) or (is_touched and len(groups) != 2):
                continue
            if len(groups) > 1 and index not in merged_for and merges.add(groups):
                merged_for.add(index)
            elif not is_touched:
                fixed_groups.update(groups)
                own_axes = [axis for axis in equation.axes if units.groups_in(axis)]
                fixed.update(dict.fromkeys(own_axes or axes, _reason(equation)))
        for merged in merges.distinct_sets():
            ties += units.ties_to_merge(merged)


class _Merges:
    """The sets of groups that one round of `find_units` merges.

    Attributes:
        sets: For each group that is merged, the list of all groups in its set.
    """

    def __init__(self, group_sizes: list[int]) -> None:
        self.sets: dict[int, list[int]] = {}
        self._sizes = list(group_sizes)  # A set's number of units is kept under its first group.

    def add(self, groups: list[int]) -> bool:
        """Unite the sets of some groups, unless they are one or a single unit would be left.

        Returns whether they were united.
        """
        parts = {part[0]: part for part in (self.sets.get(group, [group]) for group in groups)}
        size = gcd(*(self._sizes[first] for first in parts))
        if len(parts) == 1 or size == 1:
            return False
        largest, *others = sorted(parts.values(), key=len, reverse=True)
        self.sets[largest[0]], self._sizes[largest[0]] = largest, size
        for part in others:
            largest += part
            self.sets |= dict.fromkeys(part, largest)
        return True

    def distinct_sets(self) -> list[list[int]]:
        return [sorted(groups) for first, groups in self.sets.items() if groups[0] == first]


def _trial_sizes(units: Units) -> dict[int, int]:
    """Return a random number of units for each group, the same in every call.

    Growing a group tests the equations just as shrinking it does, and large sizes are less often
    equal by accident.
    """
    draw = random.Random(0).randrange
    return {group: size + draw(1, 2**12) for group, size in enumerate(units.group_sizes)}


def _reason(equation: SizeEquation) -> str:
    """Return the text of `ChannelGroup.fixed` for channels that this equation fixes."""
    return f"the number {int(equation.number)} pins them, in {equation.place}"


class AttributeSolver:
    """The values that the modules' attributes need if the groups get other numbers of units.

    The search is greedy: the first equation that mentions an attribute decides its value.

    Args:
        unit_counts: The new number of units of each group that changes.

    Attributes:
        values: The value of each attribute that occurs in an equation.
        unsolved: The equations that do not hold with these values, as indices into
            `RunAxes.equations`.
    """

    def __init__(self, run_axes: RunAxes, units: Units, unit_counts: Mapping[int, int]) -> None:
        self._run_axes, self._units, self._unit_counts = run_axes, units, unit_counts
        self._equations = run_axes.equations
        self._decided_by: dict[Attribute, int] = {}  # the equation that gave each its value
        self._new_sizes: dict[Axis, int] = {}
        self.values: dict[Attribute, int] = {}
        order = sorted(range(len(self._equations)), key=lambda i: _difficulty(self._equations[i]))
        self.unsolved = [index for index in order if not self._solve(index)]

    def free_axes_involved(self, index: int) -> list[Axis]:
        """Return the free axes in an equation, and in the equations that decided its attributes."""
        axes: list[Axis] = []
        seen, pending = {index}, [index]
        while pending:
            equation = self._equations[pending.pop()]
            axes += equation.axes
            axes += [self._axis(leaf) for leaf in _leaves(equation) if type(leaf) is TensorSize]
            earlier = {self._decided_by[attribute] for attribute in _attributes(equation)} - seen
            seen |= earlier
            pending += earlier
        return [axis for axis in axes if self._units.groups_in(axis)]

    def _solve(self, index: int) -> bool:
        """Give values to an equation's undecided attributes, and return whether it then holds.

        At most one of them changes. The smallest is tried first, so that the number of heads
        changes in `heads * head_dim`, and not their size.
        """
        equation = self._equations[index]
        unknowns = [each for each in _attributes(equation) if each not in self.values]
        for attribute in unknowns:
            self.values[attribute], self._decided_by[attribute] = attribute.value, index
        if self._holds(equation):
            return True
        for attribute in sorted(unknowns, key=lambda each: (each.value, each)):
            for candidate in self._candidates(attribute, equation):
                self.values[attribute] = candidate
                if self._holds(equation):
                    return True
            self.values[attribute] = attribute.value
        return False

    def _candidates(self, attribute: Attribute, equation: SizeEquation) -> list[int]:
        """Return positive values of an attribute that may solve an equation.

        Code usually multiplies, divides, adds or subtracts a size. So the candidates are the old
        value scaled by the ratio of the two sides, or shifted by their difference, both ways.
        Before those, it is scaled as each other number in the equation was. In `width // heads`,
        the division rounds, and only that gives the exact `width`.
        """
        old, sizes, candidates = attribute.value, self._run_axes.system.sizes, []
        for leaf in _leaves(equation) - {attribute}:
            before = leaf.value if isinstance(leaf, Attribute) else sizes[self._axis(leaf)]
            proportional, remainder = divmod(old * self._leaf_value(leaf), before)
            if not remainder:
                candidates.append(proportional)
        candidates.sort()
        left, right = self._sides(equation)
        if left and right:
            candidates += old * right // left, old * left // right
            candidates += old + right - left, old + left - right
        return [candidate for candidate in candidates if candidate > 0]

    def _holds(self, equation: SizeEquation) -> bool:
        left, right = self._sides(equation)
        return left == right and left is not None

    def _sides(self, equation: SizeEquation) -> tuple[int, int] | tuple[None, None]:
        """Return the values of an equation's two sides, or Nones if they cannot be computed."""
        try:
            size = equation.sign * sum(map(self._new_size, equation.axes))
            left = evaluate(equation.number, self._leaf_value)
            return left, size + evaluate(equation.offset, self._leaf_value)
        except (ArithmeticError, RecursionError):
            return None, None

    def _leaf_value(self, leaf: Leaf) -> int:
        if isinstance(leaf, Attribute):
            return self.values[leaf]
        return self._new_size(self._axis(leaf))

    def _axis(self, size: TensorSize) -> Axis:
        return self._run_axes.axes_of(size.node)[size.dim]

    def _new_size(self, axis: Axis) -> int:
        if axis not in self._new_sizes:
            self._new_sizes[axis] = self._units.new_size(axis, self._unit_counts)
        return self._new_sizes[axis]


def _difficulty(equation: SizeEquation) -> tuple[int, bool]:
    """Return a sort key that puts the equations with the fewest attributes first.

    Among those, one that gives the size of axes by a single leaf comes first. An attribute that is
    passed as a size must be that size, whatever a comparison elsewhere says of it.
    """
    is_direct = bool(equation.axes) and len(leaves_of(equation.number)) == 1
    return len(_attributes(equation)), not is_direct


def _leaves(equation: SizeEquation) -> frozenset[Leaf]:
    return leaves_of(equation.number) | leaves_of(equation.offset)


def _attributes(equation: SizeEquation) -> list[Attribute]:
    return [leaf for leaf in _leaves(equation) if type(leaf) is Attribute]
