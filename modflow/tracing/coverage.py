"""Finds the parts of a model that a run did not reach, such as an unused vision tower.

When modflow chooses the input itself, `start.py` uses this to compare candidate inputs, and to tell
the user if the best one still leaves out much of the model.
"""

from __future__ import annotations

from collections import defaultdict

from modflow.tracing.facts import RunFacts, WeightFacts, facts_of
from modflow.wording import some

# Idle parts get a note if together they hold more than this share of the parameters.
_NOTABLE_SHARE = 0.05
# Below that share, a part still gets a note if it has this many weights. A vision tower can be tiny
# beside its language model.
_NOTABLE_WEIGHT_COUNT = 24


def idle_parts(run: RunFacts) -> dict[str, list[int]]:
    """Return the sizes of the weights that the run did not use, grouped by path.

    A module is idle if nothing in it was called and none of its weights was read. Its weights are
    listed under the path of the outermost idle module. An unused weight of an active module is
    listed under its own path. Calling a layer counts as using all the weights inside the layer.
    """
    modules = run.modules
    used = {facts.row for facts in map(facts_of, run.nodes) if isinstance(facts, WeightFacts)}
    active = {call.site.index for call in run.calls}
    for index, module in enumerate(modules):  # A parent comes before its children.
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
    """Return a list with one note that names the large idle parts, or an empty list."""
    parts = idle_parts(run)
    share = sum(map(sum, parts.values())) / (sum(weight.size for weight in run.weights) or 1)
    if share <= _NOTABLE_SHARE:
        parts = {
            path: sizes for path, sizes in parts.items() if len(sizes) >= _NOTABLE_WEIGHT_COUNT
        }
    if not parts:
        return []
    names = some(sorted(parts, key=lambda path: -sum(parts[path])))
    return [
        f"{names} never ran on the input that modflow chose, which leaves out {share:.1%} of the "
        "parameters; give an input that reaches them, or trace in train mode if only training does"
    ]
