"""Mark as fixed the channels whose count Python turns into a number, such as a scale.

A `TrackedInt` sees `n ** -0.5` and `math.sqrt(n)`, but Python and NumPy evaluate `1.0 / n` and
`np.sqrt(n)` without asking it. Such uses are found by experiment: a copy of the model with all free
groups halved is traced, and `comparison.py` lists the ops whose other arguments changed.

If there are any, further copies tell which groups are the cause. Each halves the groups whose
position has a certain bit set or clear. A group is ruled out as the cause if an op stays the same
while the group is halved. Of four groups, an op that changes with {1, 3} and {2, 3} but not with
{0, 2} or {0, 1} depends on group 3. So 1,000 groups take about 20 traces, and one more for each
group that stays a suspect because an op depends on several.
"""

from __future__ import annotations

from functools import cache

from torch import fx

from modflow.editing.pruning.comparison import Comparison, compare_with_copy
from modflow.editing.pruning.groups import ChannelAnalysis, Group
from modflow.editing.pruning.surgery import new_sizes, pruned_copy
from modflow.errors import ModflowError


def fix_groups_behind_numbers(analysis: ChannelAnalysis) -> None:
    """Fix each free group whose size decides an argument of an op that is no size."""
    # Fixing a group may free the axis inside its units, so the search is repeated.
    while analysis.numbers.has_computed_numbers and (reasons := _find_causes(analysis)):
        analysis.fix_groups(reasons)


def _find_causes(analysis: ChannelAnalysis) -> dict[Group, str]:
    """Return the groups whose size changes a number, each with the reason to fix it."""
    groups = tuple(group for group in analysis.groups if not group.fixed and group.size > 1)

    @cache
    def halve(chosen: tuple[Group, ...]) -> Comparison:
        plan = {group: list(range(group.size // 2)) for group in chosen}
        try:
            pruned = pruned_copy(analysis, plan, only_shapes=True)
        except (ModflowError, RuntimeError):
            return Comparison()  # `prune` cannot make this copy either, and gives the reason.
        return compare_with_copy(analysis, pruned, new_sizes(analysis, plan))[1]

    if not groups or not halve(groups).changed:
        return {}
    # A number that differs even in an unpruned copy, such as the time, does not come from a size.
    suspects: dict[fx.Node, set[Group]] = {
        node: set(groups) for node in halve(groups).changed if node in halve(()).unchanged
    }
    for bit in range((len(groups) - 1).bit_length() if suspects else 0):
        for value in (0, 1):
            half = tuple(group for at, group in enumerate(groups) if at >> bit & 1 == value)
            for node in suspects.keys() & halve(half).unchanged:
                suspects[node].difference_update(half)

    reasons: dict[Group, str] = {}
    for node, remaining in suspects.items():
        reason = f"a number is computed from their count, in {analysis.run_axes.places[node]}"
        for group in remaining:
            if len(remaining) == 1 or node in halve((group,)).changed:
                reasons.setdefault(group, reason)
    return reasons
