"""How much of a model a run did not reach."""

from __future__ import annotations

from collections import Counter

from modflow.tracing.facts import RunFacts, facts_of
from modflow.wording import some

LARGE = 0.05  # of the parameters


def idle_parts(run: RunFacts) -> Counter[str]:
    """The share of the parameters in each outermost module of which nothing ran or was read."""
    modules = run.modules
    used = {facts.row for facts in map(facts_of, run.nodes) if facts.role == "weight"}
    active = {call.site.index for call in run.calls}
    for index, module in enumerate(modules):  # a parent comes before its children
        if module.role == "part" and module.parent in active:
            active.add(index)
        if index in active and module.role in ("layer", "part"):
            used.update(module.weights)
    for index, module in reversed(list(enumerate(modules))):
        if module.parent is not None and (index in active or not used.isdisjoint(module.weights)):
            active.update((index, module.parent))

    parts: Counter[str] = Counter()
    outermost: dict[int | None, str] = {}
    total = sum(weight.size for weight in run.weights)
    for index, module in enumerate(modules):
        if index not in active:
            outermost[index] = outermost.get(module.parent) or module.path or ""
        for at in set(module.weights) - used:
            used.add(at)
            weight = run.weights[at]
            parts[outermost.get(index) or weight.path or ""] += weight.size / (total or 1)  # type: ignore[assignment]
    return parts


def note_on_idle_parts(run: RunFacts) -> list[str]:
    parts = idle_parts(run)
    if parts.total() <= LARGE:
        return []
    return [
        f"{some([path for path, _ in parts.most_common()])} never ran on the input that modflow "
        f"chose, and {'holds' if len(parts) == 1 else 'hold'} {parts.total():.0%} of the "
        "parameters; give an input that reaches them"
    ]
