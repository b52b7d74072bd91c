"""Run the channel analysis of a model, and give each group its name, its members and its cost.

`units.py` knows groups only as numbers, and indices only as positions along axes. This file finds
the dimensions of parameters and buffers that lie on those axes, which are a group's *members*, and
names each group after the first layer that produces it. For

    self.c(torch.cat([self.a(x), self.b(x)], -1))    # a has 2 outputs, and b has 3

the columns of `c.weight` are one axis with two groups in it, and so a member of both:

    group "a"   a.weight, dim 0: [[0], [1]]        c.weight, dim 1: [[0], [1]]
    group "b"   b.weight, dim 0: [[0], [1], [2]]   c.weight, dim 1: [[2], [3], [4]]

Each member has one row of indices for each unit. The fixed indices of an axis are reported as a
group too, with one unit for each index, so that users can see why they cannot change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx, nn

from modflow.channels import ChannelGroup, Member, Role
from modflow.editing import models
from modflow.editing.pruning.branches import may_lead_to, value_reads
from modflow.editing.pruning.descriptive import equations_by_class
from modflow.editing.pruning.equations import find_units
from modflow.editing.pruning.following import RunAxes, StateTensor
from modflow.editing.pruning.number_trace import trace_numbers
from modflow.editing.pruning.roles import Roles
from modflow.editing.pruning.units import FIXED, Array
from modflow.options import Limits
from modflow.record import Ids
from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import AttributeFacts, OpFacts, RunFacts, facts_of
from modflow.tracing.inputs.example import Example
from modflow.tracing.lowering.operations import macs_of
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops.channels.system import ONE, Axis

# A free group goes by its number. Fixed indices go by their axis and the unit of the first one.
GroupKey = int | tuple[Axis, int]

_MODULE_FIELDS = frozenset(vars(nn.Module()))  # torch's own tables of weights, children and hooks


class GroupMember(NamedTuple):
    """One dimension of a parameter or buffer that a group spans."""

    state: StateTensor
    dim: int
    rows: Array  # `rows[unit]` are the indices along `dim` that belong to that unit
    role: Role


@dataclass(eq=False)
class Group:
    """The internal form of a `ChannelGroup`, whose members hold tensors instead of paths."""

    number: int  # its number in `Units`, or `FIXED`
    name: str
    fixed: str | None
    members: list[GroupMember]
    macs: int = 0

    @property
    def size(self) -> int:
        """The number of units."""
        return len(self.members[0].rows)


class ChannelAnalysis:
    """Everything that is known about a model's channels. Creating one traces the model again.

    Attributes:
        numbers: The second trace, with the origins of its integers.
        run_axes: The axes of every tensor in that trace.
        roles: What each dimension of a weight does with its channels.
        units: The unit and the group of every index of those axes.
        groups: The groups that a layer produces, in execution order, and then those that layers
            only consume, such as the channels of an input.
    """

    def __init__(self, run: RunFacts, example: Example, limits: Limits) -> None:
        self.model, self.example, self.limits = run.model, example, limits
        models.check_can_be_copied(self.model, "Finding channel groups")
        self.numbers = trace_numbers(run, example, limits)
        self.run_axes = RunAxes(self.numbers, self.model, example)
        self.run_axes.equations += equations_by_class(self.numbers.modules, self.run_axes)
        self.roles = Roles(self.run_axes)
        self._fixed = dict(self._axes_of_untaken_branches())
        self._find_groups()

    def fix_groups(self, reasons: Mapping[Group, str]) -> None:
        """Fix some free groups, each for its reason, and find all groups anew."""
        by_number = {group.number: reason for group, reason in reasons.items()}
        axes: dict[int, list[Axis]] = defaultdict(list)
        for axis in range(len(self.run_axes.system.sizes)):
            for number in self.units.groups_in(axis).keys() & by_number.keys():
                axes[number].append(axis)
        for number, found in axes.items():
            # An axis that the group shares, as after `cat`, would fix the other groups too.
            own = [axis for axis in found if len(self.units.groups_in(axis)) == 1]
            self._fixed |= dict.fromkeys(own or found, by_number[number])
        self._find_groups()

    def _find_groups(self) -> None:
        self.units = find_units(self.run_axes, self._fixed)
        self._layouts: dict[Axis, dict[GroupKey, Array]] = {}
        groups = self._name_groups(self._members_by_group())
        self._add_macs(groups)
        self.groups = list(groups.values())

    def public_groups(self) -> list[ChannelGroup]:
        """Return the groups as plain data, for `Trace.channel_groups`."""
        # Most members have the same indices as many others, so equal ones share one list.
        shared_lists: dict[Hashable, list[list[int]]] = {}

        def public_member(member: GroupMember) -> Member:
            key = member.rows.shape, member.rows.tobytes()
            if key not in shared_lists:
                shared_lists[key] = member.rows.tolist()
            return Member(
                self._paths[id(member.state.tensor)], member.dim, shared_lists[key], member.role
            )

        return [
            ChannelGroup(
                group.name,
                group.size,
                [public_member(member) for member in group.members],
                group.fixed,
                _count_parameters(group),
                group.macs,
            )
            for group in self.groups
        ]

    @cached_property
    def unused_tensors(self) -> list[tuple[Site, str, Tensor]]:
        """The parameters and buffers that the run did not use, each with its module and name."""
        return [
            (site, name, tensor)
            for site, name, tensor in _tensors_under(self.run_axes.run.calls[0].site)
            if id(tensor) not in self.run_axes.state
        ]

    def unused_plain_tensors(self) -> Iterator[tuple[Site, str, Tensor]]:
        """Yield the tensors in ordinary attributes that the run neither read nor replaced.

        Each comes with its module and its attribute, which may be a container or another object.
        """
        run_axes = self.run_axes
        read = (facts_of(node) for node in run_axes.run.nodes)
        seen = {id(facts.value) for facts in read if isinstance(facts, AttributeFacts)}
        seen |= {id(tensor) for tensor, _ in run_axes.recomputed} | self._paths.keys()
        for site in _sites_under(run_axes.run.calls[0].site):
            for name, value in vars(site.module).items():
                if name not in _MODULE_FIELDS and type(value) not in nested.LITERALS:
                    tensors = nested.tensors_in(value)
                    yield from ((site, name, each) for each in tensors if id(each) not in seen)

    @cached_property
    def _paths(self) -> dict[int, str]:
        """The path of each tensor by its id. A tied weight has its name in `named_parameters`."""
        return models.tensor_paths(self.model)

    def _axes_of_untaken_branches(self) -> Iterator[tuple[Axis, str]]:
        """Yield the axes that a layer on an untaken branch may use, each with a reason to fix it.

        A module that branches on values, such as a router of experts, may choose a layer after
        pruning that did not run in the trace. That layer's axes are unknown. To be safe, each
        dimension of a weight in the module is fixed if an unused tensor there has the same size.
        """
        unused = {id(tensor): site for site, _, tensor in self.unused_tensors}
        if not unused:
            return
        run, state = self.run_axes.run, self.run_axes.state
        reads_by_site = defaultdict(list)
        for read in value_reads(run):
            reads_by_site[facts_of(read).call.site].append(read)
        read_sizes = {read.reader.site for read in run.unrecorded.sizes_from_values}
        for site in dict.fromkeys(call.site for call in run.calls):
            if site not in read_sizes and site not in reads_by_site:
                continue
            tensors = [tensor for _, _, tensor in _tensors_under(site)]
            unused_by_size = {
                size: unused[id(tensor)]
                for tensor in tensors
                if id(tensor) in unused
                for size in tensor.shape
            }
            at_risk = [
                (axis, f"{unused_by_size[size].path} may use them, and values chose not to run it")
                for used in (state[id(tensor)] for tensor in tensors if id(tensor) in state)
                for axis, size in zip(used.axes, used.tensor.shape, strict=True)
                if size in unused_by_size
            ]
            if at_risk and (
                site in read_sizes
                or may_lead_to(unused, reads_by_site[site], run, self.example, self.limits)
            ):
                yield from at_risk

    def _members_by_group(self) -> dict[GroupKey, list[GroupMember]]:
        """Return the members of each group, in the order in which the run first uses them."""
        members = defaultdict(list)
        for state in self.run_axes.state.values():
            for dim, axis in enumerate(state.axes):
                for key, rows in self.layout(axis).items():
                    members[key].append(
                        GroupMember(state, dim, rows, self.roles.of(state.tensor, dim))
                    )
        return members

    def _name_groups(self, members: dict[GroupKey, list[GroupMember]]) -> dict[GroupKey, Group]:
        """Return the groups that have members and that some op produces or consumes as channels."""
        ids = Ids()
        groups: dict[GroupKey, Group] = {}
        for node, axis, input_name in self._channel_axes():
            for key in self.layout(axis):
                if key not in members or key in groups:
                    continue
                if input_name is None:
                    path = self._layer_path(node, members[key][0].state)
                else:
                    path = f"<input:{input_name}>"
                name, _ = ids.next(path, is_path=True)
                if isinstance(key, int):
                    groups[key] = Group(key, name, None, members[key])
                else:
                    groups[key] = Group(FIXED, name, self.units.reason(key[1]), members[key])
        return groups

    def _channel_axes(self) -> Iterator[tuple[fx.Node, Axis, str | None]]:
        """Yield each op with each axis that it produces, and then with each that it consumes.

        The third item is the name of the model's input that a consumed axis belongs to, or None.
        """
        run_axes, root = self.run_axes, self.run_axes.system.root
        for node, axes in run_axes.out_channels.items():
            yield from ((node, axis, None) for axis in axes)
        input_names = {root(axis): name for axis, name in run_axes.input_names.items()}
        for node, axes in run_axes.in_channels.items():
            yield from ((node, axis, input_names.get(root(axis))) for axis in axes)

    def _layer_path(self, node: fx.Node, first_member: StateTensor) -> str:
        """Return the path of the layer that an op runs in, to name a group after.

        For an op outside any layer, such as `x @ self.weight`, it is the layer that holds the
        group's first member, or that tensor's own path if no layer holds it.
        """
        site = facts_of(node).call.site
        if site.role != "layer":
            if first_member.site.layer is None:
                return self._paths[id(first_member.tensor)]
            site = first_member.site.layer
        return site.path or "<model>"

    def _add_macs(self, groups: dict[GroupKey, Group]) -> None:
        """Add to each group its share of the multiply-adds of every op that mixes channels.

        The share is the largest fraction that the group takes up of any axis of the op's tensors.
        """
        run_axes = self.run_axes
        for node in run_axes.out_channels:
            facts = facts_of(node)
            assert isinstance(facts, OpFacts)
            axes = {axis for each in (*facts.operands, node) for axis in run_axes.axes_of(each)}
            shares: dict[GroupKey, float] = {}
            for axis in axes:
                for key, rows in self.layout(axis).items():
                    shares[key] = max(shares.get(key, 0), rows.size / run_axes.system.sizes[axis])
            macs = macs_of(facts) or 0
            for key in shares.keys() & groups.keys():
                groups[key].macs += round(macs * shares[key])

    def layout(self, axis: Axis) -> dict[GroupKey, Array]:
        """Return the groups in an axis, each with a row of indices for each of its units.

        Free groups come in the order of their first index, and the fixed indices come last.
        """
        axis, units = self.run_axes.system.root(axis), self.units
        if axis not in self._layouts:
            layout = self._layouts[axis] = {}
            unit_at = units.along(axis) if axis != ONE else np.zeros(0, dtype=int)
            group_at = units.group_of[unit_at]
            free = {group: np.flatnonzero(group_at == group) for group in units.groups_in(axis)}
            for group, indices in sorted(free.items(), key=lambda item: item[1][0]):
                by_unit = indices[np.argsort(unit_at[indices], kind="stable")]
                layout[group] = by_unit.reshape(units.group_sizes[group], -1)
            if len(fixed := np.flatnonzero(group_at == FIXED)):
                layout[axis, int(unit_at[fixed[0]])] = fixed[:, None]
        return self._layouts[axis]


def _count_parameters(group: Group) -> int:
    """Return how many parameter values would go if all units of a group were removed.

    This subtracts what would remain, since a sum over the members would count some values twice
    in a weight that has the group in both its rows and its columns.
    """
    tensors = {id(member.state.tensor): member.state.tensor for member in group.members}
    remaining_shapes = {key: list(tensor.shape) for key, tensor in tensors.items()}
    for state, dim, rows, _ in group.members:
        remaining_shapes[id(state.tensor)][dim] -= rows.size
    return sum(
        tensor.numel() - prod(remaining_shapes[key])
        for key, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter)
    )


def _sites_under(root: Site) -> Iterator[Site]:
    """Yield a module and its submodules, each under every name that it has."""
    pending = [root]
    while pending:
        yield (site := pending.pop())
        pending += reversed(site.children.values())


def _tensors_under(root: Site) -> Iterator[tuple[Site, str, Tensor]]:
    """Yield each parameter and buffer of a module and its submodules, with its module and name."""
    for site in _sites_under(root):
        for _, name, tensor in torch_compat.own_slots(site.module):
            yield site, name, tensor
