"""Choose the units to keep by their weight norm, and validate a choice that a user made.

Users see a plan as plain data, such as `{"conv1": [0, 2, 3]}`: the units that stay in each group,
in their new order. `validate_plan` turns that into the `Plan` that `surgery.py` carries out.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from modflow.editing.pruning.groups import Group
from modflow.errors import ModflowError, suggestion

Plan = Mapping[Group, list[int]]


def plan_by_norm(
    groups: list[Group], ratio: Any, skip: str | Collection[str]
) -> dict[str, list[int]]:
    """Return the units with the largest weight norms in each free group, by the group's name.

    Args:
        ratio: The share of each group's units to remove. At least one unit stays.
        skip: The name or names of groups to leave out of the plan.
    """
    if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real) or not 0 <= float(ratio) <= 1:
        raise ModflowError(f"ratio is the share of units to remove, from 0 to 1, not {ratio!r}.")
    skip_names = [skip] if isinstance(skip, str) else skip
    skipped = {_find_group(groups, name).name for name in skip_names}
    plan = {}
    for group in groups:
        if not group.fixed and group.name not in skipped:
            kept_count = max(1, group.size - int(group.size * float(ratio) + 0.5))
            largest_first = _squared_norms(group).argsort(descending=True, stable=True)
            plan[group.name] = sorted(largest_first[:kept_count].tolist())
    return plan


def validate_plan(groups: list[Group], keep: Any) -> Plan:
    """Return the user's `keep` with groups in place of names, or raise if it is not valid."""
    if not isinstance(keep, Mapping):
        raise ModflowError(
            "keep maps a group's name to the units that stay, as in {'conv1': [0, 2, 3]}, "
            f"but a {type(keep).__name__} was given."
        )
    by_name, plan = {group.name: group for group in groups}, {}
    for name, units in keep.items():
        group = by_name.get(name) or _find_group(groups, name)
        if group.fixed:
            raise ModflowError(
                f"The channels of {name!r} cannot change: {group.fixed}. "
                "Leave this group out of keep."
            )
        plan[group] = _validate_units(group, units)
    return plan


def _validate_units(group: Group, given: Any) -> list[int]:
    """Return the units to keep as a list of integers. `given` may also be a tensor or an array."""
    name = group.name
    try:
        listed = given.tolist() if hasattr(given, "tolist") else list(given)
        # Booleans are refused, since a mask would otherwise pass as the units 0 and 1.
        units = [operator.index(None if type(unit) is bool else unit) for unit in listed]  # type: ignore[arg-type]
    except TypeError:
        raise ModflowError(
            f"The units of {name!r} must be a list of whole numbers, such as [0, 2, 3]."
        ) from None
    if missing := [unit for unit in units if not 0 <= unit < group.size]:
        raise ModflowError(
            f"Group {name!r} has units 0 to {group.size - 1}, so it cannot keep unit {missing[0]}."
        )
    if not units or len(set(units)) < len(units):
        raise ModflowError(f"Group {name!r} must keep at least one unit, and list no unit twice.")
    return units


def _find_group(groups: list[Group], name: object) -> Group:
    """Return the group with this name, or raise an error that suggests the one that was meant."""
    for group in groups:
        if group.name == name:
            return group
    # Users often name a layer whose outputs belong to an earlier layer's group, as after a sum.
    owners = [
        group.name
        for group in groups
        if any(state.site.path == name and dim == 0 for state, dim, _ in group.members)
    ]
    if owners:
        hint = f" Its outputs belong to {owners[0]!r}."
    else:
        hint = suggestion(name, [group.name for group in groups])
    raise ModflowError(f"There is no group {name!r}.{hint} channel_groups() lists all groups.")


def _squared_norms(group: Group) -> torch.Tensor:
    """Return the squared L2 norm of each unit's weights.

    Biases and other vectors count only if the group has no weight matrix. Weights on `meta` count
    as zero, so a model without weights keeps its first units.
    """
    total = torch.zeros(group.size, dtype=torch.float64, device="cpu")
    weights = [member for member in group.members if isinstance(member.state.tensor, nn.Parameter)]
    matrices = [member for member in weights if member.state.tensor.ndim > 1]
    for state, dim, rows in matrices or weights:
        if not state.tensor.is_meta:
            slices = state.tensor.detach().movedim(dim, 0).reshape(state.tensor.shape[dim], -1)
            dtype = torch.promote_types(slices.dtype, torch.float32)
            norms = torch.linalg.vector_norm(slices, dim=1, dtype=dtype).cpu().double()
            total += norms.square()[torch.from_numpy(rows)].sum(1)
    return total
