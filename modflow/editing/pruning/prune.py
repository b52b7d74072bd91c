"""The entry points of the package: analyse a model's channels, and carry out a plan."""

from __future__ import annotations

from functools import partial

from torch import nn

from modflow.editing.models import flatten_rnns
from modflow.editing.pruning.budgets import unit_counts
from modflow.editing.pruning.checks import (
    check_inequalities,
    check_pruned_model,
    warn_of_unused_tensors,
)
from modflow.editing.pruning.configs import update_configs
from modflow.editing.pruning.groups import ChannelAnalysis
from modflow.editing.pruning.plans import Plan, PlanOptions, best_units
from modflow.editing.pruning.scales import fix_groups_behind_numbers
from modflow.editing.pruning.scores import users_scores, weight_norms
from modflow.editing.pruning.selection import select_groups
from modflow.editing.pruning.surgery import new_sizes, pruned_copy
from modflow.editing.sparing import sparing_stores
from modflow.options import Limits
from modflow.record import Record
from modflow.tracing.facts import RunFacts
from modflow.tracing.inputs.example import Example


def analyse(run: RunFacts, example: Example, limits: Limits) -> ChannelAnalysis:
    """Return the channel groups of a traced model as it is now.

    The result holds only until the model, anything that its code reads or the random state
    changes. Not all of that can be watched, so each call of `prune` makes a new analysis.
    """

    def find_groups() -> ChannelAnalysis:
        analysis = ChannelAnalysis(run, example, limits)
        fix_groups_behind_numbers(analysis)
        return analysis

    return sparing_stores(run.model, find_groups)


def make_plan(
    analysis: ChannelAnalysis, record: Record, options: PlanOptions
) -> dict[str, list[int]]:
    """Return the units that stay, by the name of each group that the options choose."""
    groups = select_groups(analysis, record, options.only, options.skip)
    given = options.scores
    scores = [weight_norms(x) if given is None else users_scores(x, given) for x in groups]
    counts = unit_counts(analysis, groups, options.ratio, options.budgets, options.round_to)
    return {x.name: best_units(own, counts[x]) for x, own in zip(groups, scores, strict=True)}


def prune(analysis: ChannelAnalysis, plan: Plan) -> nn.Module:
    """Return a checked copy of the model in which the plan's groups have only the listed units."""
    pruned, new_size = pruned_copy(analysis, plan), new_sizes(analysis, plan)
    check_inequalities(analysis, new_size)
    flatten_rnns(pruned)
    sparing_stores(analysis.model, partial(check_pruned_model, pruned, analysis, new_size))
    warn_of_unused_tensors(analysis, plan)
    update_configs(pruned, analysis, plan)
    return pruned
