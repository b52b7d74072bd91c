"""Which units stay: choosing them by weight norm, and checking a choice."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from modflow.editing.pruning.groups import Group
from modflow.errors import ModflowError, suggestion


def by_norm(groups: list[Group], ratio: Any, skip: str | Collection[str]) -> dict[str, list[int]]:
    if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real) or not 0 <= float(ratio) <= 1:
        raise ModflowError(f"ratio is the share of units to remove, from 0 to 1, not {ratio!r}.")
    skipped = {_find(groups, name).name for name in ([skip] if isinstance(skip, str) else skip)}
    plan = {}
    for group in groups:
        if not group.fixed and group.name not in skipped:
            count = max(1, group.size - int(group.size * float(ratio) + 0.5))
            order = _squared_norms(group).argsort(descending=True, stable=True)
            plan[group.name] = sorted(order[:count].tolist())
    return plan


def checked(groups: list[Group], keep: Any) -> dict[Group, list[int]]:
    if not isinstance(keep, Mapping):
        raise ModflowError(
            "keep maps a group's name to the units that stay, as in {'conv1': [0, 2, 3]}; "
            f"this is a {type(keep).__name__}."
        )
    by_name, plan = {group.name: group for group in groups}, {}
    for name, given in keep.items():
        group = by_name.get(name) or _find(groups, name)
        if group.fixed:
            raise ModflowError(f"The channels of {name!r} cannot change: {group.fixed}.")
        try:
            listed = given.tolist() if hasattr(given, "tolist") else list(given)
            units = [operator.index(None if type(unit) is bool else unit) for unit in listed]  # type: ignore[arg-type]
        except TypeError:
            raise ModflowError(f"The units of {name!r} must be a list of whole numbers.") from None
        if wrong := [unit for unit in units if not 0 <= unit < group.size]:
            raise ModflowError(f"{name!r} has units 0 to {group.size - 1}, and no {wrong[0]}.")
        if not units or len(set(units)) < len(units):
            raise ModflowError(f"{name!r} must keep at least one unit, and none twice.")
        plan[group] = units
    return plan


def _find(groups: list[Group], name: object) -> Group:
    found = next((group for group in groups if group.name == name), None)
    if found is None:
        holding = (
            g for g in groups for held, dim, _ in g.members if held.site.path == name and not dim
        )
        hint = next((f" Its outputs belong to {group.name!r}." for group in holding), None)
        raise ModflowError(
            f"There is no group {name!r}.{hint or suggestion(name, [g.name for g in groups])} "
            "channel_groups() lists them."
        )
    return found


def _squared_norms(group: Group) -> torch.Tensor:
    """Of each unit's weights. Without weights all are equal, and so the first units stay."""
    total = torch.zeros(group.size, dtype=torch.float64, device="cpu")
    weights = [member for member in group.members if isinstance(member[0].tensor, nn.Parameter)]
    for held, dim, rows in [each for each in weights if each[0].tensor.ndim > 1] or weights:
        if not held.tensor.is_meta:
            slices = held.tensor.detach().movedim(dim, 0).reshape(held.tensor.shape[dim], -1)
            dtype = torch.promote_types(slices.dtype, torch.float32)
            norms = torch.linalg.vector_norm(slices, dim=1, dtype=dtype).cpu().double()
            total += norms.square()[torch.from_numpy(rows)].sum(1)
    return total
