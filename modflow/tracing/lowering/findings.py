"""Notes that follow from the finished record."""

from __future__ import annotations

from collections.abc import Iterator

from modflow.record import Record
from modflow.wording import plural, some


def dead_ends(record: Record) -> Iterator[str]:
    """Inputs whose values reach nothing, and outputs that are not there."""
    steps = record.steps
    useful: set[int] = set()
    for index in reversed(range(len(steps))):
        if index in useful or steps[index].kind in ("layer", "output"):
            useful.update([source for source, _ in steps[index].inputs])
    for index, step in enumerate(steps):
        if step.kind == "input" and index not in useful:
            yield f"{step.name} reaches no layer and no output"
    if not any(step.inputs for step in steps if step.kind == "output"):
        yield "the model returned no tensor that could be followed"


def warm_caches(record: Record) -> Iterator[str]:
    """A module that reads a tensor from an earlier run, and not all its weights, may cache them."""
    operations = record.operations or []
    if not any(row.kind == "constant" for row in operations):
        return
    sources = [operations[source] for row in operations for source, _ in row.reads]
    read = {row.held for row in sources if row.kind == "weight"}
    callers = [
        row.call
        for row in sources
        if (row.kind, row.name) == ("constant", "tensor")
        if row.results[0].shape and "float" in (row.results[0].dtype or "")
    ]
    unread = {
        record.scope(call): weights
        for call in dict.fromkeys(callers)
        if (weights := record.weights_under(record.calls[call].module) - read)
    }
    if unread:
        count = len(set().union(*unread.values()))
        yield (
            f"{some(list(unread))}: a tensor from before this run was read, and "
            f"{plural(count, 'weight')} went unread; if it is a cache, trace a fresh model"
        )
