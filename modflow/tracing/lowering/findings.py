"""The notes that can only be found from a finished record, such as an input that goes unused."""

from __future__ import annotations

from collections.abc import Iterator

from modflow.record import Record
from modflow.wording import plural, some


def dead_ends(record: Record) -> Iterator[str]:
    """Yield a note for each input that reaches no layer or output, and one if no output exists."""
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
    """Yield a note if modules seem to have read a cached result in place of their weights.

    The sign is a module that reads a float tensor from before the run, which is neither a parameter
    nor a buffer, while some of its weights go unread. The edges from those weights are then
    missing.
    """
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
