"""Carry out a plan: copy the model with sliced tensors and with the attributes that fit them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from modflow.editing import copying, models
from modflow.editing.pruning.checks import check_pruned_model, warn_of_unused_layers
from modflow.editing.pruning.descriptive import descriptive_attributes
from modflow.editing.pruning.equations import AttributeSolver
from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.plans import Plan
from modflow.editing.pruning.tracked_int import Attribute
from modflow.editing.pruning.units import Array
from modflow.errors import ModflowError
from modflow.tracing.modules.layers import walk
from modflow.wording import some


def prune(analysis: ChannelAnalysis, plan: Plan) -> nn.Module:
    """Return a checked copy of the model in which the plan's groups have only the listed units."""
    unit_counts = {group.number: len(units) for group, units in plan.items()}
    new_size = partial(analysis.units.new_size, unit_counts=unit_counts)
    solved = _solve_attributes(analysis, plan, unit_counts)
    kept = _kept_indices(plan)
    tensors = {
        id(tensor): _sliced_copy(tensor, kept.get(id(tensor), {}))
        for _, _, tensor in models.slots(analysis.model)
    }
    pruned = copying.ModelCopier(tensors).copy(analysis.model)
    guessed = descriptive_attributes(analysis.numbers.modules, analysis.run_axes, new_size)
    _set_attributes(pruned, guessed | solved)
    check_pruned_model(pruned, analysis, new_size)
    warn_of_unused_layers(analysis, plan)
    return pruned


def _solve_attributes(
    analysis: ChannelAnalysis, plan: Plan, unit_counts: Mapping[int, int]
) -> dict[Attribute, int]:
    """Return new values for the attributes that `forward` uses, or raise if no values fit."""
    solver = AttributeSolver(analysis.run_axes, analysis.units, unit_counts)
    if solver.unsolved:
        index = solver.unsolved[0]
        axes = solver.free_axes_involved(index)
        involved = {group for axis in axes for group in analysis.units.groups_in(axis)}
        names = [repr(group.name) for group in plan if group.number in involved]
        raise ModflowError(
            f"The code in {analysis.run_axes.equations[index].place} does not work with the new "
            f"sizes of {some(names)}. Keep another number of units in these groups, or skip them."
        )
    return solver.values


def _kept_indices(plan: Plan) -> dict[int, dict[int, Array]]:
    """Return the indices to keep, in their new order, by a tensor's id and then by dimension.

    A dimension may hold several groups. So the kept units of a group fill the positions that they
    had before, in their new order. If a group has the indices 0 to 2 of five, keeping its units
    [2, 0] gives [2, 0, 3, 4].
    """
    removed = -1
    sources: dict[int, dict[int, Array]] = defaultdict(dict)
    for group, units in plan.items():
        for state, dim, rows in group.members:
            source = sources[id(state.tensor)].setdefault(dim, np.arange(state.tensor.shape[dim]))
            source[rows] = removed
            source[rows[sorted(units)]] = rows[units]
    return {
        key: {dim: source[source != removed] for dim, source in by_dim.items()}
        for key, by_dim in sources.items()
    }


def _sliced_copy(tensor: Tensor, indices_by_dim: Mapping[int, Array]) -> Tensor:
    """Return a copy of a parameter or buffer that has only these indices along these dimensions."""
    if not indices_by_dim:
        # `deepcopy` refuses a tensor that has an autograd history.
        return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()
    sliced = tensor.detach()
    for dim, indices in indices_by_dim.items():
        sliced = sliced.index_select(dim, torch.from_numpy(indices).to(tensor.device))
    if tensor.ndim == 4 and not tensor.is_contiguous():
        sliced = sliced.contiguous(memory_format=torch.channels_last)
    if isinstance(tensor, nn.Parameter):
        sliced = nn.Parameter(sliced, tensor.requires_grad)
    vars(sliced).update(vars(tensor))  # Libraries mark weights with attributes of their own.
    return sliced


def _set_attributes(model: nn.Module, values: Mapping[Attribute, int]) -> None:
    """Write new values to the integer attributes of a model's modules."""
    modules = list(walk(model))
    for (position, name, item, old), new in values.items():
        state = vars(modules[position])
        if item is None:
            state[name] = new
        elif new != old:
            state[name] = type(state[name])([*state[name][:item], new, *state[name][item + 1 :]])
