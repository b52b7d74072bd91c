"""Check a pruned model before it is returned, and warn of the tensors that could not be checked.

The analysis cannot see everything that a model's code does with a size: `if channels != 3:` takes
another branch only once a group shrinks to 3. So the pruned model is traced on the example input,
and `comparison.py` compares that run with the original's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing import models
from modflow.editing.pruning.comparison import Comparison, compare_with_copy
from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.plans import Plan
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import AttributeFacts, OpFacts, RunFacts, facts_of, run_facts
from modflow.tracing.modules.sites import Site
from modflow.tracing.ops.channels.system import Axis
from modflow.tracing.recording.call_site import warn
from modflow.wording import some

_ADVICE = "Keep another number of units in the groups that this code uses, or skip those groups."


def check_pruned_model(
    pruned: nn.Module, analysis: ChannelAnalysis, new_size: Callable[[Axis], int]
) -> None:
    """Trace the pruned model, and raise unless it runs the original's ops on tensors of its own.

    Args:
        new_size: Returns the size of an axis after pruning.
    """
    run_axes = analysis.run_axes
    outcome, found = compare_with_copy(analysis, pruned, new_size)
    _check_is_independent(run_facts(outcome.graph), analysis.model)
    if outcome.error:
        cause = str(outcome.error).partition("\n")[0]
        raise ModflowError(f"The pruned model fails: {cause} {_ADVICE}") from outcome.error
    if found.other_branch:
        raise ModflowError(f"The pruned model takes another branch {found.other_branch}. {_ADVICE}")
    for node, (old, new) in lasting_changes(analysis, found).items():
        raise ModflowError(
            f"The code in {run_axes.places[node]} computes a number from a size that was pruned: "
            f"{node.name} gets {argument_text(new)} where it got {argument_text(old)}. Compute "
            "that number in __init__, or skip the groups that this code uses."
        )


def lasting_changes(analysis: ChannelAnalysis, found: Comparison) -> dict[fx.Node, tuple[Any, Any]]:
    """Return a comparison's changed arguments, without those that differ in every run.

    Such a number, as the time is, does not come from a size.
    """
    if not found.changed:
        return {}
    old_size = analysis.run_axes.system.sizes.__getitem__
    _, rerun = compare_with_copy(analysis, analysis.model, old_size)
    return {node: change for node, change in found.changed.items() if node not in rerun.changed}


def check_inequalities(analysis: ChannelAnalysis, new_size: Callable[[Axis], int]) -> None:
    """Raise if an axis that an op needs to be shorter than another would no longer be."""
    names = {group.number: repr(group.name) for group in analysis.groups}
    for (short, long), requirement in analysis.run_axes.system.inequalities.items():
        if new_size(short) >= new_size(long):
            groups = [names[each] for each in analysis.units.groups_in(long) if each in names]
            raise ModflowError(
                f"The pruned model would not be valid: {requirement}, and they would be "
                f"{new_size(short)} and {new_size(long)}. Keep more units of {some(groups)}."
            )


def argument_text(argument: Any) -> str:
    """Return an op's argument as a short line for a message."""
    return " ".join(str(argument).split())[:60]


def _check_is_independent(run: RunFacts, original: nn.Module) -> None:
    """Raise if a pruned model's run read the memory of one of the original's tensors."""
    tensors = {id(tensor): tensor for _, _, tensor in models.slots(original)}
    owners = {torch_compat.storage_of(tensor): key for key, tensor in tensors.items()}
    owners.pop(None, None)
    for facts in map(facts_of, run.nodes):
        if isinstance(facts, AttributeFacts) and isinstance(facts.value, Tensor):
            key = owners.get(torch_compat.storage_of(facts.value), id(facts.value))
            if key in tensors:
                raise ModflowError(
                    f"The pruned model would still use the original's "
                    f"{models.tensor_paths(original)[key]} in {facts.call.scope}, so training it "
                    "would change the original. The code reaches that tensor through something "
                    "that a copy shares, such as a class. Reach it through self."
                )


def warn_of_unused_tensors(analysis: ChannelAnalysis, plan: Plan, verb: str = "prune") -> None:
    """Warn of the layers and tensors that the run did not use and that may depend on the plan.

    Their axes are unknown, so a tensor is named if it has the old size of an axis in which units
    were removed or reordered. A buffer or a plain tensor is passed over if its module ran and
    never met such an axis, as a table of positions does not.
    """
    unused = [*analysis.unused_tensors, *analysis.unused_plain_tensors()]
    if not unused:
        return
    changed = _changed_axes(analysis, plan)
    changed_sizes = {analysis.run_axes.system.sizes[axis] for axis in changed}
    called = {call.site for call in analysis.run_axes.run.calls}
    unaffected = called - _sites_that_use(analysis, changed)
    paths: dict[str, None] = {}
    for site, name, tensor in unused:
        is_spare = site in unaffected and not isinstance(tensor, nn.Parameter)
        if is_spare or tensor.is_nested or changed_sizes.isdisjoint(tensor.shape):
            continue
        # Name the outermost module that did not run, or the tensor itself if its module did.
        path = site.join(name)
        while site.parent and site not in called and site.layer not in called:
            path, site = site.path, site.parent
        paths[str(path)] = None
    if paths:
        warn(
            f"{some(list(paths))} did not run in the trace, and may depend on the channels that "
            f"changed. They were left as they are. To {verb} them too, trace with an input and a "
            "mode in which they run, such as mode='train'. Clear any that is a cache."
        )


def _changed_axes(analysis: ChannelAnalysis, plan: Plan) -> set[Axis]:
    """Return the axes in which the plan removes or reorders units."""
    changed = {group.number for group, units in plan.items() if units != list(range(group.size))}
    axes = range(len(analysis.run_axes.system.sizes))
    return {axis for axis in axes if not changed.isdisjoint(analysis.units.groups_in(axis))}


def _sites_that_use(analysis: ChannelAnalysis, axes: set[Axis]) -> set[Site]:
    """Return the modules in whose calls an op takes or makes a tensor with one of these axes."""
    run_axes, calls = analysis.run_axes, set()
    for node in run_axes.run.nodes:
        facts = facts_of(node)
        if isinstance(facts, OpFacts) and any(
            not axes.isdisjoint(run_axes.axes_of(each)) for each in (node, *facts.operands)
        ):
            calls.add(facts.call)
    return {outer.site for call in calls for outer in enclosing(call)}
