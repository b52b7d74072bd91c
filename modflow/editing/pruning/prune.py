"""Making the smaller model, and checking it."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from modflow.editing import copying
from modflow.editing.pruning.descriptions import descriptions
from modflow.editing.pruning.equations import Solution
from modflow.editing.pruning.groups import Channels, Group
from modflow.editing.pruning.numbers import Attribute
from modflow.editing.pruning.units import Array
from modflow.errors import ModflowError
from modflow.tracing.dependencies import controls_a_branch, downstream
from modflow.tracing.facts import OpFacts, RunFacts, WeightFacts, facts_of, run_facts, shapes_of
from modflow.tracing.modules.layers import walk
from modflow.tracing.ops.channels.system import Axis
from modflow.tracing.start import trace_again
from modflow.wording import shapes_text, some

Plan = Mapping[Group, list[int]]


def prune(channels: Channels, plan: Plan) -> nn.Module:
    counts = {group.number: len(units) for group, units in plan.items()}
    resized = partial(channels.units.resized, counts=counts)
    solution = Solution(channels.following, channels.units, counts)
    if solution.broken:
        at = solution.broken[0]
        behind = {
            group for axis in solution.axes_behind(at) for group in channels.units.shares(axis)
        }
        raise ModflowError(
            f"The code in {channels.following.counts[at].place} does not work with these sizes of "
            f"{some([repr(group.name) for group in plan if group.number in behind])}. "
            "Keep another number of units there, or skip them."
        )
    selections = _selections(plan)
    tensors = {
        id(held): _selected(held, selections.get(id(held), {}))
        for _, _, held in copying.slots(channels.model)
    }
    pruned = copying.ModelCopier(tensors).copy(channels.model)
    described = dict(descriptions(channels.numbered, channels.following, resized))
    _set_attributes(pruned, described | solution.values)
    _check(pruned, channels, resized)
    _warn_of_idle_layers(channels, plan)
    return pruned


def _selections(plan: Plan) -> dict[int, dict[int, Array]]:
    """For each tensor and dimension, the old index of each new one.

    The kept units fill the places that they had, in their new order.
    """
    olds: dict[int, dict[int, Array]] = defaultdict(dict)
    for group, units in plan.items():
        for held, dim, rows in group.members:
            source = olds[id(held.tensor)].setdefault(dim, np.arange(held.tensor.shape[dim]))
            source[rows] = -1
            source[rows[sorted(units)]] = rows[units]
    return {key: {dim: s[s >= 0] for dim, s in dims.items()} for key, dims in olds.items()}


def _selected(held: Tensor, selections: Mapping[int, Array]) -> Tensor:
    if not selections:
        return copy.deepcopy(held) if held.is_leaf else held.detach().clone()
    values = held.detach()
    for dim, indices in selections.items():
        values = values.index_select(dim, torch.from_numpy(indices).to(held.device))
    if held.ndim == 4 and not held.is_contiguous():
        values = values.contiguous(memory_format=torch.channels_last)
    made = nn.Parameter(values, held.requires_grad) if isinstance(held, nn.Parameter) else values
    vars(made).update(vars(held))
    return made


def _set_attributes(model: nn.Module, values: Mapping[Attribute, int]) -> None:
    modules = list(walk(model))
    for (position, name, item, old), new in values.items():
        state = vars(modules[position])
        if item is None:
            state[name] = new
        elif new != old:
            state[name] = type(state[name])([*state[name][:item], new, *state[name][item + 1 :]])


def _check(pruned: nn.Module, channels: Channels, resized: Callable[[Axis], int]) -> None:
    """Run it. Each op must give the shapes that the groups foretell, until values steer."""
    following = channels.following
    outcome = trace_again(pruned, channels.example, following.run, channels.limits)
    advice = "Keep another number of units there, or skip the groups that it uses."
    if outcome.error:
        cause = str(outcome.error).partition("\n")[0]
        raise ModflowError(f"The pruned model fails: {cause} {advice}") from outcome.error
    before, after = (
        [n for n in run.nodes if type(facts_of(n)) is OpFacts]
        for run in (following.run, run_facts(outcome.graph))
    )
    steering = _first_steering(following.run)
    for old, new in zip_longest(before, after):
        if old is not None and old in steering:
            return
        expected = old and [tuple(map(resized, axes)) for axes in following.results[old]]
        found = new and list(shapes_of(facts_of(new).results))
        if expected != found or old.target != new.target:
            raise ModflowError(
                f"The pruned model takes another way in {facts_of(old or new).call.scope}. It has "
                f"{_described(new, found)}, and not {_described(old, expected)}. {advice}"
            )


def _described(node: fx.Node | None, shapes: Any) -> str:
    facts = node and facts_of(node)
    if not isinstance(facts, OpFacts):
        return "no op"
    return f"{facts.signature.op.name} to {shapes_text(shapes)}"


def _first_steering(run: RunFacts) -> set[fx.Node]:
    """The nodes from the first on whose place or size may follow from the values of weights."""
    weighted = downstream(run.nodes, lambda facts: type(facts) is WeightFacts)
    for at, node in enumerate(run.nodes):
        facts = facts_of(node)
        is_sized = isinstance(facts, OpFacts) and facts.sized_by_values
        if node in weighted and (is_sized or controls_a_branch(facts)):
            return set(run.nodes[at:])
    return set()


def _warn_of_idle_layers(channels: Channels, plan: Plan) -> None:
    changed = {group.number for group, units in plan.items() if units != list(range(group.size))}
    axes = enumerate(channels.following.system.sizes) if channels.idle else ()
    sizes = {size for axis, size in axes if not changed.isdisjoint(channels.units.shares(axis))}
    ran = {call.site for call in channels.following.run.calls}
    idle: dict[str, None] = {}
    for site, name, held in channels.idle:
        is_spare_buffer = site in ran and not isinstance(held, nn.Parameter)
        if not is_spare_buffer and not sizes.isdisjoint(held.shape):
            path = site.join(name)
            while site.parent and site not in ran and site.layer not in ran:
                path, site = site.path, site.parent
            idle[str(path)] = None
    if idle:
        warnings.warn(
            f"{some(list(idle))} did not run in the trace, and may depend on the channels that "
            "changed. They were left as they are. To prune them too, trace with an input and a "
            "mode in which they run, such as mode='train'.",
            stacklevel=4,
        )
