"""Choose the groups that a plan prunes, by the user's `only` and `skip`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from modflow.analysis.patterns import matches_glob, select_modules
from modflow.editing.pruning.groups import ChannelAnalysis, Group
from modflow.editing.pruning.plans import find_group
from modflow.errors import ModflowError
from modflow.record import Record
from modflow.tracing.facts import OpFacts, facts_of


def select_groups(analysis: ChannelAnalysis, record: Record, only: Any, skip: Any) -> list[Group]:
    """Return the free groups that `only` matches, or all if it is empty, without those in `skip`.

    The rank of a low-rank adapter is left out, unless a name or a glob in `only` matches it.
    """
    groups, wanted = analysis.groups, _patterns("only", only)
    if not wanted and not isinstance(only, tuple):
        raise ModflowError("only is empty, so there is nothing to prune. Leave it out for all.")
    chosen = {group for each in wanted for group in _matching(groups, record, each)}
    if wanted and all(group.fixed for group in chosen):
        first = next(group for group in groups if group in chosen)
        raise ModflowError(
            f"only= matches no group that can be pruned. The channels of {first.name!r} cannot "
            f"change: {first.fixed}."
        )
    left_out = {x for each in _patterns("skip", skip) for x in _matching(groups, record, each)}
    for group in _adapter_ranks(analysis):
        if not any(isinstance(each, str) and matches_glob(each, group.name) for each in wanted):
            left_out.add(group)
    return [x for x in groups if not (x.fixed or x in left_out) and (x in chosen or not wanted)]


def _patterns(option: str, given: Any) -> list[str | type]:
    """Return an option's value as a flat list of patterns."""
    if isinstance(given, str | type):
        return [given]
    if isinstance(given, Collection) and not hasattr(given, "forward"):
        return [pattern for each in given for pattern in _patterns(option, each)]
    raise ModflowError(
        f"{option} takes names of groups, globs such as '*.mlp.*' and classes such as nn.Conv2d, "
        f"not a {type(given).__name__}."
    )


def _matching(groups: list[Group], record: Record, pattern: str | type) -> list[Group]:
    """Return the group of that name, or those named after a layer in a module that matches."""
    if exact := [group for group in groups if group.name == pattern]:
        return exact
    paths: set[str | None] = set()
    with suppress(ModflowError):
        paths = {record.modules[at].path for at in select_modules(record, pattern)}
    found = [
        group
        for group in groups
        if not paths.isdisjoint(_with_parents(group.name))
        or (isinstance(pattern, str) and matches_glob(pattern, group.name))
    ]
    if not found and isinstance(pattern, type):
        raise ModflowError(f"No group is named after a layer of the class {pattern.__name__}.")
    return found or [find_group(groups, pattern)]


def _with_parents(name: str) -> Iterator[str]:
    parts = name.partition(":")[0].split(".")
    return (".".join(parts[:count]) for count in range(len(parts) + 1))


def _adapter_ranks(analysis: ChannelAnalysis) -> Iterator[Group]:
    """Yield the groups that are the rank of an adapter, as in LoRA's `W(x) + B(A(x))`.

    Such a group lies between two weights with no op in between, and another weight maps the same
    inputs to the same outputs.
    """
    run_axes, root = analysis.run_axes, analysis.run_axes.system.root
    pairs = [group for group in analysis.groups if not group.fixed and len(group.members) == 2]
    mapped = {
        frozenset(map(root, state.axes[:2]))
        for state in run_axes.state.values()
        if len(state.axes) > 1
    }
    computing = Counter(
        root(axis)
        for node in (run_axes.run.nodes if pairs else ())
        if type(facts := facts_of(node)) is OpFacts and not facts.signature.op.memory.is_view
        for axis in {axis for each in facts.operands for axis in run_axes.axes_of(each)}
        if node not in run_axes.out_channels and analysis.roles.sources.of(node) is None
    )
    for group in pairs:
        if all(dim < 2 <= len(state.axes) for state, dim, *_ in group.members):
            ends = frozenset(root(state.axes[1 - dim]) for state, dim, *_ in group.members)
            state, dim, *_ = group.members[0]
            if ends in mapped and not computing[root(state.axes[dim])]:
                yield group
