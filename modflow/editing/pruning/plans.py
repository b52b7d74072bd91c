"""Choose the units to keep by their scores, and validate a choice that a user made.

Users see a plan as plain data, such as `{"conv1": [0, 2, 3]}`: the units that stay in each group,
in their new order. `validate_plan` turns that into the `Plan` that `surgery.py` carries out.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from modflow.editing.pruning.groups import Group
from modflow.errors import ModflowError, suggestion

Plan = Mapping[Group, list[int]]


@dataclass(frozen=True)
class PlanOptions:
    """The arguments of `Trace.pruning_plan`, as the user gave them."""

    ratio: Any = None
    max_macs: Any = None
    max_params: Any = None
    scores: Any = None
    round_to: Any = 1
    only: Any = ()
    skip: Any = ()

    @property
    def budgets(self) -> dict[str, Any]:
        named = {"max_macs": self.max_macs, "max_params": self.max_params}
        return {name: budget for name, budget in named.items() if budget is not None}

    def check(self, keep: Any = None) -> None:
        """Raise unless exactly one of a ratio, a budget and `keep` says how much to prune."""
        if (self.ratio is not None) + bool(self.budgets) + (keep is not None) != 1:
            raise ModflowError(
                "Say how much to prune in one way: give either ratio=, such as 0.25, a budget in "
                "max_macs= or max_params=, or for prune keep=, such as a plan from pruning_plan()."
            )
        chooses = self.scores is not None or self.round_to != 1 or self.only or self.skip
        if keep is not None and chooses:
            raise ModflowError(
                "keep= lists the units already. Pass scores, round_to, only and skip to "
                "pruning_plan(), or to prune() with a ratio or a budget."
            )


def best_units(scores: torch.Tensor, count: int) -> list[int]:
    """Return the `count` units with the highest scores, in order. Of equal ones, the first stay."""
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def validate_plan(groups: list[Group], keep: Any) -> Plan:
    """Return the user's `keep` with groups in place of names, or raise if it is not valid."""
    plan = validate_units_by_group(groups, keep, "keep")
    for group, units in plan.items():
        if not units or len(set(units)) < len(units):
            raise ModflowError(
                f"Group {group.name!r} must keep at least one unit, and list no unit twice."
            )
    return plan


def validate_units_by_group(groups: list[Group], given: Any, option: str) -> dict[Group, list[int]]:
    """Return a user's units by group. `option` is the name of the argument that holds them."""
    if not isinstance(given, Mapping):
        raise ModflowError(
            f"{option} maps a group's name to a list of units, as in {{'conv1': [0, 2, 3]}}, "
            f"but a {type(given).__name__} was given."
        )
    by_name, found = {group.name: group for group in groups}, {}
    for name, units in given.items():
        group = by_name.get(name) or find_group(groups, name)
        if group.fixed:
            raise ModflowError(
                f"The channels of {name!r} cannot change: {group.fixed}. "
                f"Leave this group out of {option}."
            )
        found[group] = _validate_units(group, units, "keep" if option == "keep" else "reset")
    return found


def _validate_units(group: Group, given: Any, verb: str) -> list[int]:
    """Return some units as a list of integers. `given` may also be a tensor or an array."""
    name = group.name
    try:
        listed = given.tolist() if hasattr(given, "tolist") else list(given)
        # Booleans are refused, since a mask would otherwise pass as the units 0 and 1.
        units = [operator.index(None if type(unit) is bool else unit) for unit in listed]  # type: ignore[arg-type]
    except TypeError:
        raise ModflowError(
            f"The units of {name!r} must be a list of whole numbers, such as [0, 2, 3]. For a "
            "boolean mask, pass mask.nonzero().flatten()."
        ) from None
    if missing := [unit for unit in units if not 0 <= unit < group.size]:
        raise ModflowError(
            f"Group {name!r} has units 0 to {group.size - 1}, so it cannot {verb} unit "
            f"{missing[0]}."
        )
    return units


def find_group(groups: list[Group], name: object) -> Group:
    """Return the group with this name, or raise an error that suggests the one that was meant."""
    for group in groups:
        if group.name == name:
            return group
    # Users often name a layer whose outputs belong to an earlier layer's group, as after a sum.
    owners = [
        group.name
        for group in groups
        if any(state.site.path == name and dim == 0 for state, dim, *_ in group.members)
    ]
    if owners:
        hint = f" Its outputs belong to {owners[0]!r}."
    else:
        hint = suggestion(name, [group.name for group in groups])
    raise ModflowError(f"There is no group {name!r}.{hint} channel_groups() lists all groups.")
