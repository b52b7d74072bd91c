"""Decide how many units each group keeps: for a ratio, or for a budget of parameters or MACs.

The axes give the shape of every tensor at any numbers of units, and the cost formulas give each
op's multiply-adds for those shapes. So a budget is met without a further trace. A bisection finds
the smallest ratio that fits. Each group then gets one more step of units if that still fits,
starting with the group that has lost the largest share.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import gcd, lcm, prod
from typing import Any

from modflow.editing.pruning.groups import ChannelAnalysis, Group
from modflow.errors import ModflowError
from modflow.options import is_count
from modflow.tracing.facts import OpFacts, facts_of
from modflow.tracing.lowering.operations import macs_of

Counts = dict[Group, int]  # how many units each group keeps
Shapes = tuple[tuple[int, ...], ...]

_BISECTIONS = 24


def unit_counts(
    analysis: ChannelAnalysis,
    groups: list[Group],
    ratio: Any,
    budgets: Mapping[str, Any],
    round_to: Any,
) -> Counts:
    """Return the number of units that each group keeps.

    Args:
        budgets: `max_macs` or `max_params` or both, by name. It is empty if `ratio` is given.
    """
    if not is_count(round_to, 1):
        raise ModflowError(f"round_to must be a whole number such as 8, not {round_to!r}.")
    steps = {group: _step(group, round_to) for group in groups}

    def at(ratio: float) -> Counts:
        counts = {group: _kept(group.size, ratio, steps[group]) for group in groups}
        # An LSTM's hidden state must stay wider than its projection.
        for long in [long for _, long in analysis.run_axes.system.inequalities]:
            for group in (x for x in groups if x.number in analysis.units.groups_in(long)):
                while counts[group] < group.size and not is_valid(counts, long):
                    counts[group] = min(counts[group] + steps[group], group.size)
        return counts

    def is_valid(counts: Counts, only_for: int | None = None) -> bool:
        pairs = [x for x in analysis.run_axes.system.inequalities if only_for in (None, x[1])]
        by_number = {group.number: count for group, count in counts.items() if pairs}
        size = partial(analysis.units.new_size, unit_counts=by_number)
        return all(size(short) < size(long) for short, long in pairs)

    if not budgets:
        if not (_is_number(ratio) and 0 <= ratio <= 1):
            raise ModflowError(
                f"ratio is the share of units to remove, from 0 to 1, not {ratio!r}."
            )
        return at(float(ratio))
    costs = {name: _Cost(analysis, name) for name in budgets}
    for name, budget in budgets.items():
        if not (_is_number(budget) and budget > 0):
            raise ModflowError(f"{name} must be a positive number, such as 1e9, not {budget!r}.")
        if (least := costs[name](at(1))) > budget:
            raise ModflowError(
                f"{name}={budget:,} cannot be met: the least that these groups can reach is "
                f"{least:,}, from {costs[name]({}):,}. Raise the budget, or prune more groups."
            )

    def fits(counts: Counts) -> bool:
        return all(costs[name](counts) <= budget for name, budget in budgets.items())

    low, high = 0.0, 0.0 if fits(at(0)) else 1.0
    for _ in range(_BISECTIONS if high else 0):
        middle = (low + high) / 2
        low, high = (low, middle) if fits(at(middle)) else (middle, high)
    counts = at(high)
    for group in sorted(groups, key=lambda group: counts[group] / group.size):
        larger = counts | {group: min(counts[group] + steps[group], group.size)}
        counts = larger if fits(larger) and is_valid(larger) else counts
    return counts


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _step(group: Group, round_to: int) -> int:
    """Return the fewest units whose channels are a multiple of `round_to` in every layer."""
    widths = (member.rows.shape[1] for member in group.members if member.role != "elementwise")
    return lcm(*(round_to // gcd(round_to, width) for width in widths))


def _kept(size: int, ratio: float, step: int) -> int:
    """Return how many of a group's units stay: all, or the nearest multiple of `step`."""
    exact = max(1, size - int(size * ratio + 0.5))
    lower = max(step, exact // step * step)
    return min((min(lower + step, size), min(lower, size)), key=lambda count: abs(count - exact))


class _Cost:
    """The model's parameters or multiply-adds, as a function of the groups' numbers of units.

    It is a sum of terms, one for each parameter or op. A call computes only those anew whose groups
    have changed since the call before.
    """

    def __init__(self, analysis: ChannelAnalysis, budget: str) -> None:
        self._units, run_axes = analysis.units, analysis.run_axes
        self._terms: list[tuple[list[tuple[int, ...]], Callable[[Shapes], int]]] = []
        if budget == "max_params":
            for weight in analysis.model.parameters():
                if state := run_axes.state.get(id(weight)):
                    self._terms.append(([state.axes], lambda shapes: prod(shapes[0])))
                else:
                    self._terms.append(([], partial(_constant, weight.numel())))
        for node in run_axes.run.nodes if budget == "max_macs" else ():
            if isinstance(facts := facts_of(node), OpFacts) and macs_of(facts):
                axes = [run_axes.axes_of(each) for each in (*facts.operands, node)]
                self._terms.append((axes, partial(_macs, facts)))
        self._terms_of: dict[int, set[int]] = {}
        for at, (tensors, _) in enumerate(self._terms):
            for group in {g for axes in tensors for x in axes for g in self._units.groups_in(x)}:
                self._terms_of.setdefault(group, set()).add(at)
        self._counts: dict[int, int] = {}
        self._values = [0] * len(self._terms)
        self._update(set(range(len(self._terms))))

    def __call__(self, counts: Counts) -> int:
        before, self._counts = self._counts, {group.number: n for group, n in counts.items()}
        changed = {group for group, _ in before.items() ^ self._counts.items()}
        self._update({at for group in changed for at in self._terms_of.get(group, ())})
        return sum(self._values)

    def _update(self, terms: set[int]) -> None:
        size = cache(partial(self._units.new_size, unit_counts=self._counts))
        for at in terms:
            tensors, cost = self._terms[at]
            self._values[at] = cost(tuple(tuple(map(size, axes)) for axes in tensors))


def _constant(value: int, shapes: Shapes) -> int:
    return value


def _macs(facts: OpFacts, shapes: Shapes) -> int:
    return macs_of(facts, shapes) or 0
