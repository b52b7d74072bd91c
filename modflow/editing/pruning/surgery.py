"""Copy a model with sliced tensors and with the attributes that fit them. Nothing is checked here.

`prune.py` checks such a copy before a user gets it, and `scales.py` makes some only to trace them.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modflow.editing import copying, models
from modflow.editing.pruning.descriptive import update_descriptive_attributes
from modflow.editing.pruning.equations import AttributeSolver
from modflow.editing.pruning.following import WeightNorm
from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.plans import Plan
from modflow.editing.pruning.tracked_int import Attribute, evaluate, leaves_of
from modflow.editing.pruning.units import Array
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.ops.channels.system import Axis
from modflow.wording import some


def pruned_copy(analysis: ChannelAnalysis, plan: Plan, *, only_shapes: bool = False) -> nn.Module:
    """Return a copy of the model in which the plan's groups have only the listed units.

    Args:
        only_shapes: Whether the parameters need only have the right shapes. They then borrow the
            memory of the original's, so the copy is fit for nothing but a trace.
    """
    solved, run_axes = _solve_attributes(analysis, plan), analysis.run_axes
    units_by_group = {group.number: units for group, units in plan.items()}
    kept_along = cache(partial(_kept_indices, analysis, units_by_group))
    axes = {key: state.axes for key, state in run_axes.state.items()}
    originals = {id(tensor): tensor for _, _, tensor in models.slots(analysis.model)}
    for tensor, tensor_axes in run_axes.recomputed:
        originals[id(tensor)], axes[id(tensor)] = tensor, tensor_axes
    kept = {
        key: {dim: at for dim, axis in enumerate(each) if (at := kept_along(axis)) is not None}
        for key, each in axes.items()
    }
    make = _borrowing_copy if only_shapes else _sliced_copy
    tensors = {key: make(tensor, kept.get(key, {})) for key, tensor in originals.items()}
    if not only_shapes:
        for norm in run_axes.weight_norms.values():
            _keep_scale(norm, tensors, kept[id(norm.magnitude)])
        for module in analysis.numbers.modules:
            for weight, left, right, dim in torch_compat.spectral_norms(module):
                _keep_singular_value(weight, left, right, dim, tensors)
    pruned = copying.ModelCopier(tensors).copy(analysis.model)
    _set_attributes(pruned, solved)
    new_size = new_sizes(analysis, plan)
    update_descriptive_attributes(pruned, analysis.numbers, solved, run_axes, new_size)
    _keep_differences(pruned, analysis.numbers.differences, solved)
    return pruned


def _keep_differences(
    pruned: nn.Module, differences: list[tuple[int, int]], solved: Mapping[Attribute, int]
) -> None:
    """Give descriptive attributes their old values back if the new ones would flip a comparison.

    `if self.dim != self.dim_out:` must still choose the projection when pruning makes them equal.
    """
    modules = list(walk(pruned))

    def present(leaf: Any) -> int:
        value = vars(modules[leaf.module]).get(leaf.name, leaf.value)
        return int(value if leaf.item is None else value[leaf.item])

    for first, second in differences:
        leaves = leaves_of(first) | leaves_of(second)
        attributes = [leaf for leaf in leaves if isinstance(leaf, Attribute)]
        with suppress(ArithmeticError, TypeError):
            if len(attributes) == len(leaves) and evaluate(first, present) == evaluate(
                second, present
            ):
                changed = (leaf for leaf in attributes if leaf not in solved and leaf.item is None)
                _set_attributes(pruned, {leaf: leaf.value for leaf in changed})


def new_sizes(analysis: ChannelAnalysis, plan: Plan) -> Callable[[Axis], int]:
    """Return a function that gives the size of an axis after a plan is carried out."""
    return cache(partial(analysis.units.new_size, unit_counts=_unit_counts(plan)))


def _unit_counts(plan: Plan) -> dict[int, int]:
    return {group.number: len(units) for group, units in plan.items()}


def _solve_attributes(analysis: ChannelAnalysis, plan: Plan) -> dict[Attribute, int]:
    """Return new values for the attributes that `forward` uses, or raise if no values fit."""
    solver = AttributeSolver(analysis.run_axes, analysis.units, _unit_counts(plan))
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


def _kept_indices(
    analysis: ChannelAnalysis, units_by_group: Mapping[int, list[int]], axis: Axis
) -> Array | None:
    """Return the indices of an axis to keep, in their new order; None if no planned group is in it.

    An axis may hold several groups. So the kept units of a group fill the positions that they
    had before, in their new order. If a group has the indices 0 to 2 of five, keeping its units
    [2, 0] gives [2, 0, 3, 4].
    """
    planned = [group for group in analysis.units.groups_in(axis) if group in units_by_group]
    if not planned:
        return None
    removed, source = -1, np.arange(analysis.run_axes.system.sizes[axis])
    for group in planned:
        rows, units = analysis.layout(axis)[group], units_by_group[group]
        source[rows] = removed
        source[rows[sorted(units)]] = rows[units]
    kept: Array = source[source != removed]
    return kept


def _sliced_copy(tensor: Tensor, indices_by_dim: Mapping[int, Array]) -> Tensor:
    """Return a copy of a tensor that has only these indices along these dimensions."""
    if not indices_by_dim:
        # `deepcopy` refuses a tensor that has an autograd history.
        whole = copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone()
        vars(whole).update(vars(tensor) | vars(whole))  # It also drops a parameter's attributes.
        return whole
    sliced = tensor.detach()
    for dim, indices in indices_by_dim.items():
        sliced = sliced.index_select(dim, torch.from_numpy(indices).to(tensor.device))
    if tensor.ndim == 4 and not tensor.is_contiguous():
        sliced = sliced.contiguous(memory_format=torch.channels_last)
    if isinstance(tensor, nn.Parameter):
        sliced = nn.Parameter(sliced, tensor.requires_grad)
    vars(sliced).update(vars(tensor))  # Libraries mark weights with attributes of their own.
    return sliced


def _borrowing_copy(tensor: Tensor, indices_by_dim: Mapping[int, Array]) -> Tensor:
    """Return a parameter of the sliced shape on the start of the original's memory.

    Buffers and parameters of an unusual kind are sliced as usual.
    """
    if type(tensor) is not nn.Parameter or tensor.layout is not torch.strided:
        return _sliced_copy(tensor, indices_by_dim)
    shape = [len(indices_by_dim.get(dim, range(size))) for dim, size in enumerate(tensor.shape)]
    borrowed = tensor.detach().flatten()[: prod(shape)].view(shape)
    parameter = nn.Parameter(borrowed, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter


def _keep_scale(norm: WeightNorm, copies: Mapping[int, Tensor], kept: Mapping[int, Array]) -> None:
    """Adjust the sliced tensors of a weight norm so that the remaining weights keep their values.

    The weight is `magnitude * direction / |direction|`. Removing an input shortens the direction,
    so the magnitude must shrink by the same factor.

    Args:
        copies: The sliced tensors, by the ids of the originals.
        kept: The indices that the magnitude has kept, by dimension.
    """
    direction, magnitude = copies[id(norm.direction)].data, copies[id(norm.magnitude)].data
    dims = norm.dims
    if direction.is_meta or all(direction.shape[at] == norm.direction.shape[at] for at in dims):
        return
    dtype = torch.promote_types(direction.dtype, torch.float32)
    length = partial(torch.linalg.vector_norm, dim=dims, keepdim=True, dtype=dtype)
    before, after = _sliced_copy(length(norm.direction.detach()), kept), length(direction)
    magnitude.mul_((after / before).reshape(magnitude.shape))
    direction.masked_fill_(after == 0, 1)  # The magnitude is 0 there, and 0 / 0 would be NaN.


def _keep_singular_value(
    weight: Tensor, left: Tensor, right: Tensor, dim: int, copies: Mapping[int, Tensor]
) -> None:
    """Scale the sliced `right` vector of a spectral norm so that the weight keeps its divisor.

    The divisor is `left @ weight @ right`, with `dim` as the weight's rows. The next step of
    training estimates both vectors anew.
    """

    def divisor(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return left @ weight.detach().movedim(dim, 0).flatten(1) @ right

    sliced = [copies[id(each)] for each in (weight, left, right)]
    if not weight.is_meta and sliced[0].shape != weight.shape and (after := divisor(*sliced)):
        sliced[2].mul_(divisor(weight, left, right) / after)


def _set_attributes(model: nn.Module, values: Mapping[Attribute, int]) -> None:
    """Write new values to the integer attributes of a model's modules."""
    modules = list(walk(model))
    for (position, name, item, old), new in values.items():
        state = vars(modules[position])
        if item is None:
            state[name] = new
        elif new != old:
            state[name] = type(state[name])([*state[name][:item], new, *state[name][item + 1 :]])
