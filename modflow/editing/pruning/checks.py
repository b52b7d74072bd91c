"""Check a pruned model before it is returned, and warn of the layers that could not be checked.

The analysis cannot see everything that a model's code does with a size: `if channels != 3:` takes
another branch only once a group shrinks to 3. So the pruned model is traced on the example input,
and compared op by op with the shapes that the analysis predicts.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from torch import fx, nn

from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.plans import Plan
from modflow.errors import ModflowError
from modflow.tracing.dependencies import controls_a_branch, downstream
from modflow.tracing.facts import OpFacts, RunFacts, WeightFacts, facts_of, run_facts, shapes_of
from modflow.tracing.ops.channels.system import Axis
from modflow.tracing.start import trace_again
from modflow.wording import shapes_text, some

_ADVICE = "Keep another number of units in the groups that this code uses, or skip those groups."


def check_pruned_model(
    pruned: nn.Module, analysis: ChannelAnalysis, new_size: Callable[[Axis], int]
) -> None:
    """Trace the pruned model, and raise unless it runs the original's ops with predicted shapes.

    The comparison ends where the values of weights first decide a branch or a shape, since pruning
    changes those values. The rest of the run only has to succeed.

    Args:
        new_size: Returns the size of an axis after pruning.
    """
    run_axes = analysis.run_axes
    outcome = trace_again(pruned, analysis.example, run_axes.run, analysis.limits)
    if outcome.error:
        cause = str(outcome.error).partition("\n")[0]
        raise ModflowError(f"The pruned model fails: {cause} {_ADVICE}") from outcome.error
    unpredictable = _unpredictable_nodes(run_axes.run)
    for old, new in zip_longest(_ops_of(run_axes.run), _ops_of(run_facts(outcome.graph))):
        if old in unpredictable:
            return
        expected = old and [tuple(map(new_size, axes)) for axes in run_axes.results[old]]
        actual = new and list(shapes_of(facts_of(new).results))
        if expected != actual or old.target != new.target:
            raise ModflowError(
                f"The pruned model takes another branch in {facts_of(old or new).call.scope}: it "
                f"runs {_op_text(new, actual)} where {_op_text(old, expected)} was expected. "
                f"{_ADVICE}"
            )


def _ops_of(run: RunFacts) -> list[fx.Node]:
    """Return the ops of a run in execution order, without its value reads."""
    return [node for node in run.nodes if type(facts_of(node)) is OpFacts]


def _op_text(node: fx.Node | None, shapes: Any) -> str:
    """Describe an op and the shapes of its results. `node` is None past the end of a run."""
    facts = node and facts_of(node)
    if not isinstance(facts, OpFacts):
        return "no op"
    return f"{facts.signature.op.name} with output {shapes_text(shapes)}"


def _unpredictable_nodes(run: RunFacts) -> set[fx.Node]:
    """Return the first node at which weights decide a branch or a shape, and all later nodes."""
    depends_on_weights = downstream(run.nodes, lambda facts: type(facts) is WeightFacts)
    for position, node in enumerate(run.nodes):
        facts = facts_of(node)
        is_sized_by_values = isinstance(facts, OpFacts) and facts.sized_by_values
        if node in depends_on_weights and (is_sized_by_values or controls_a_branch(facts)):
            return set(run.nodes[position:])
    return set()


def warn_of_unused_layers(analysis: ChannelAnalysis, plan: Plan) -> None:
    """Warn of the layers that did not run and may depend on channels that the plan changes.

    Their axes are unknown, so a layer is named if one of its tensors has the old size of an axis
    that changed.
    """
    if not analysis.unused_tensors:
        return
    changed_sizes = _sizes_of_changed_axes(analysis, plan)
    called = {call.site for call in analysis.run_axes.run.calls}
    paths: dict[str, None] = {}
    for site, name, tensor in analysis.unused_tensors:
        is_spare_buffer = site in called and not isinstance(tensor, nn.Parameter)
        if is_spare_buffer or changed_sizes.isdisjoint(tensor.shape):
            continue
        # Name the outermost module that did not run, or the tensor itself if its module did.
        path = site.join(name)
        while site.parent and site not in called and site.layer not in called:
            path, site = site.path, site.parent
        paths[str(path)] = None
    if paths:
        warnings.warn(
            f"{some(list(paths))} did not run in the trace, and may depend on the channels that "
            "changed. They were left as they are. To prune them too, trace with an input and a "
            "mode in which they run, such as mode='train'.",
            stacklevel=4,  # the caller of `Trace.prune`
        )


def _sizes_of_changed_axes(analysis: ChannelAnalysis, plan: Plan) -> set[int]:
    """Return the old sizes of the axes in which the plan removes or reorders units."""
    changed = {group.number for group, units in plan.items() if units != list(range(group.size))}
    return {
        size
        for axis, size in enumerate(analysis.run_axes.system.sizes)
        if not changed.isdisjoint(analysis.units.groups_in(axis))
    }
