"""How much of a model a run did not reach."""

from __future__ import annotations

from collections import defaultdict

from modflow.tracing.facts import RunFacts, WeightFacts, facts_of
from modflow.wording import some

_LARGE = 0.05  # of the parameters
_MANY = 24  # weights in one part, such as the vision tower of a far larger language model


def idle_parts(run: RunFacts) -> dict[str, list[int]]:
    """The sizes of the weights in each outermost module of which nothing ran or was read."""
    modules = run.modules
    used = {facts.row for facts in map(facts_of, run.nodes) if isinstance(facts, WeightFacts)}
    active = {call.site.index for call in run.calls}
    for index, module in enumerate(modules):  # a parent comes before its children
        if module.role == "part" and module.parent in active:
            active.add(index)
        if index in active and module.role in ("layer", "part"):
            used.update(module.weights)
    for index, module in reversed(list(enumerate(modules))):
        if module.parent is not None and (index in active or not used.isdisjoint(module.weights)):
            active.update((index, module.parent))

    parts = defaultdict(list)
    outermost: dict[int | None, str] = {}
    for index, module in enumerate(modules):
        if index not in active:
            outermost[index] = outermost.get(module.parent) or module.path or ""
        for at in set(module.weights) - used:
            used.add(at)
            weight = run.weights[at]
            parts[outermost.get(index) or weight.path or ""].append(weight.size)
    return parts


def note_on_idle_parts(run: RunFacts) -> list[str]:
    parts = idle_parts(run)
    share = sum(map(sum, parts.values())) / (sum(weight.size for weight in run.weights) or 1)
    if share <= _LARGE:
        parts = {path: sizes for path, sizes in parts.items() if len(sizes) >= _MANY}
    if not parts:
        return []
    names = some(sorted(parts, key=lambda path: -sum(parts[path])))
    return [
        f"{names} never ran on the input that modflow chose, which leaves out {share:.1%} of the "
        "parameters; give an input that reaches them"
    ]
