"""The channel groups of a model: their names, members and costs."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from modflow.channels import ChannelGroup, Member
from modflow.editing import copying
from modflow.editing.pruning.equations import find_units
from modflow.editing.pruning.following import Following, Held
from modflow.editing.pruning.numbers import trace_numbers
from modflow.editing.pruning.units import FIXED, Array
from modflow.options import Limits
from modflow.record import Ids
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import controls_a_branch
from modflow.tracing.facts import OpFacts, RunFacts, facts_of
from modflow.tracing.inputs.example import Example
from modflow.tracing.lowering.operations import macs_of
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops.channels.system import ONE, Axis


@dataclass(eq=False)
class Group:
    """A `ChannelGroup` as it is worked with. Each member has a row of indices for each unit."""

    number: int  # among the groups of `Units`
    name: str
    fixed: str | None
    members: list[tuple[Held, int, Array]] = field(default_factory=list)
    macs: int = 0

    @property
    def size(self) -> int:
        return len(self.members[0][2])


class Channels:
    """All that is known of a model's channels. `groups` are in the order in which they are made."""

    def __init__(self, run: RunFacts, example: Example, limits: Limits) -> None:
        self.model, self.example, self.limits = run.model, example, limits
        copying.check_can_be_copied(self.model, "Following channels")
        self._tensors = [held for _, _, held in copying.slots(self.model)]
        self.numbered = trace_numbers(run, example, limits)
        self.following = Following(self.numbered, self.model)
        self.units = find_units(self.following, dict(self._pins_for_unrouted()))
        self._layouts: dict[Axis, dict[Hashable, Array]] = {}
        self.groups = self._find_groups()

    def is_outdated(self) -> bool:
        now = [held for _, _, held in copying.slots(self.model)]
        return len(now) != len(self._tensors) or any(map(operator.is_not, now, self._tensors))

    def public(self) -> list[ChannelGroup]:
        as_lists: dict[Hashable, list[list[int]]] = {}  # most members of most layers have the same

        def indices(rows: Array) -> list[list[int]]:
            key = rows.shape, rows.tobytes()
            if key not in as_lists:
                as_lists[key] = rows.tolist()
            return as_lists[key]

        return [
            ChannelGroup(
                group.name,
                group.size,
                [
                    Member(self._paths[id(h.tensor)], dim, indices(rows))
                    for h, dim, rows in group.members
                ],
                group.fixed,
                _parameters_in(group),
                group.macs,
            )
            for group in self.groups
        ]

    @cached_property
    def idle(self) -> list[tuple[Site, str, Tensor]]:
        """The parameters and buffers that the trace did not use."""
        return [
            (site, name, held)
            for site in _subtree(self.following.run.calls[0].site)
            for _, name, held in torch_compat.own_slots(site.module)
            if id(held) not in self.following.held
        ]

    @cached_property
    def _paths(self) -> dict[int, str]:
        """A tied weight goes by the name that `named_parameters` gives it."""
        return copying.tensor_paths(self.model)

    def _pins_for_unrouted(self) -> Iterator[tuple[Axis, str]]:
        """Once pruned, a model that chooses by values may choose a layer that did not run."""
        following, run = self.following, self.following.run
        reads = filter(controls_a_branch, map(facts_of, run.nodes))
        calls = {facts.call for facts in reads} | {
            read.reader for read in run.unrecorded.sizes_from_values
        }
        idle = {id(held): (site, name) for site, name, held in self.idle}
        for site in {call.site: None for call in run.calls if call in calls} if idle else ():
            inside = [
                held
                for each in _subtree(site)
                for _, _, held in torch_compat.own_slots(each.module)
            ]
            sizes = {
                size: idle[id(held)][0]
                for held in inside
                if id(held) in idle
                for size in held.shape
            }
            for held in (following.held[id(each)] for each in inside if id(each) in following.held):
                for axis, size in zip(held.axes, held.tensor.shape, strict=True):
                    if size in sizes:
                        yield (
                            axis,
                            f"{sizes[size].path} may use them, and values chose not to run it",
                        )

    def _find_groups(self) -> list[Group]:
        following, ids = self.following, Ids()
        members = defaultdict(list)
        for held in following.held.values():
            for dim, axis in enumerate(held.axes):
                for key, rows in self._layout(axis).items():
                    members[key].append((held, dim, rows))

        groups: dict[Hashable, Group] = {}
        inputs = {following.system.root(axis): name for axis, name in following.inputs.items()}
        for axes_by_op in (following.made, following.read):
            for node, axes in axes_by_op.items():
                for axis in axes:
                    for key in self._layout(axis):
                        if key in members and key not in groups:
                            name = inputs.get(following.system.root(axis))
                            is_input = name is not None and axes_by_op is following.read
                            path = (
                                f"<input:{name}>" if is_input else self._maker(node, members[key])
                            )
                            groups[key] = self._group(
                                key, ids.next(path, is_path=True)[0], members[key]
                            )
        for node in following.made:
            facts = facts_of(node)
            assert isinstance(facts, OpFacts)
            shares: dict[Hashable, float] = {}
            for axis in {
                axis for each in (*facts.operands, node) for axis in following.axes_of(each)
            }:
                for key, rows in self._layout(axis).items():
                    shares[key] = max(shares.get(key, 0), rows.size / following.system.sizes[axis])
            macs = macs_of(facts) or 0
            for key in shares.keys() & groups.keys():
                groups[key].macs += round(macs * shares[key])
        return list(groups.values())

    def _maker(self, node: fx.Node, members: list[tuple[Held, int, Array]]) -> str:
        """The layer that an op works for. Outside a layer, that is the one whose weight it uses."""
        site = facts_of(node).call.site
        if site.role != "layer":
            held = members[0][0]
            if held.site.layer is None:
                return self._paths[id(held.tensor)]
            site = held.site.layer
        return site.path or "<model>"

    def _group(self, key: Any, name: str, members: list[tuple[Held, int, Array]]) -> Group:
        if isinstance(key, int):
            return Group(key, name, None, members)
        return Group(FIXED, name, self.units.reason(key[1]), members)

    def _layout(self, axis: Axis) -> dict[Hashable, Array]:
        """The rows of indices of each group in an axis. Fixed ones go by their axis and reason."""
        axis, units = self.following.system.root(axis), self.units
        if axis not in self._layouts:
            layout = self._layouts[axis] = {}
            own = units.of(axis) if axis != ONE else np.zeros(0, dtype=int)
            groups = units.groups[own]
            found = {group: np.flatnonzero(groups == group) for group in units.shares(axis)}
            for group, places in sorted(found.items(), key=lambda item: item[1][0]):
                ordered = places[np.argsort(own[places], kind="stable")]
                layout[group] = ordered.reshape(units.sizes[group], -1)
            if len(places := np.flatnonzero(groups == FIXED)):
                layout[axis, int(own[places[0]])] = places[:, None]
        return self._layouts[axis]


def _parameters_in(group: Group) -> int:
    """A weight that has the units along two dimensions loses their crossing only once."""
    left: dict[int, list[int]] = {}
    tensors = {id(held.tensor): held.tensor for held, _, _ in group.members}
    for held, dim, rows in group.members:
        left.setdefault(id(held.tensor), list(held.tensor.shape))[dim] -= rows.size
    return sum(
        tensor.numel() - prod(left[key])
        for key, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter)
    )


def _subtree(site: Site) -> Iterator[Site]:
    pending = [site]
    while pending:
        yield (site := pending.pop())
        pending += reversed(site.children.values())
