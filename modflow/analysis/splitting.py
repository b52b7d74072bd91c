"""Where a model can be cut, and the best cuts for a pipeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from ubelt import group_items

from modflow.analysis.balancing import Piece, balance
from modflow.analysis.patterns import Pattern, select_modules
from modflow.errors import ModflowError, check_choice
from modflow.options import MEASURES, is_count
from modflow.record import Record, Result, Shape


@dataclass(frozen=True)
class Cut:
    """A place where one activation, of this `shape`, carries everything onward.

    `after` and `before` are the layers on either side. `split_point` is the module at whose
    beginning the cut lies, or None when that is not a module with a single call.
    """

    after: str
    before: str
    split_point: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Stage:
    """The layers and parameters between two cuts. The first stage has no `split_point`."""

    nodes: list[str]
    params: int
    split_point: str | None
    # Not compared, so that a stage still equals one that is made from the first three fields.
    macs: int | None = field(default=None, compare=False)
    weight_bytes: int | None = field(default=None, compare=False)


def cuts(record: Record) -> list[Cut]:
    return list(_cuts_by_position(record).values())


def stages(record: Record, n: int, by: str, keep_whole: Pattern | Sequence[Pattern]) -> list[Stage]:
    if not is_count(n, 1):
        raise ModflowError(f"The number of stages must be a whole number from 1, not {n!r}.")
    check_choice("by", by, MEASURES)
    if by == "macs" or (by == "bytes" and record.operations is None):
        record.require_ops(f"stages(by={by!r})")
    found = _cuts_outside(record, select_modules(record, keep_whole))  # type: ignore[arg-type]
    if n > len(found) + 1:
        where = " outside what is kept whole" if keep_whole else ""
        raise ModflowError(
            f"The model has {len(found)} cuts{where}, so at most {len(found) + 1} stages, not {n}. "
            "cuts() lists them."
        )
    macs = record.step_macs

    def weights_in(start: int, end: int) -> set[int]:
        return set().union(*map(record.weights_of, record.steps[start:end]))

    def piece(start: int, end: int) -> Piece:
        if macs is not None and by == "macs":
            return {start: sum(macs[start:end])}
        if by == "bytes":
            return {at: record.bytes_of([at]) or 0 for at in weights_in(start, end)}
        return {at: record.weights[at].size for at in weights_in(start, end)}

    bounds = [0, *found, len(record.steps)]
    starts = [bounds[at] for at in balance([piece(*ends) for ends in pairwise(bounds)], n)]
    return [
        Stage(
            [step.name for step in record.steps[start:end] if step.kind in ("layer", "parameter")],
            record.count(weights := weights_in(start, end))[0],
            found[start].split_point if start else None,
            None if macs is None else sum(macs[start:end]),
            record.bytes_of(weights),
        )
        for start, end in pairwise([*starts, len(record.steps)])
    ]


def _cuts_outside(record: Record, whole: set[int]) -> dict[int, Cut]:
    """The cuts that part no layers of any of these modules."""
    found = _cuts_by_position(record)
    if not whole:
        return found
    inside = {
        part: index for index in sorted(whole, reverse=True) for part in record.subtree(index)
    }
    spans: dict[int, list[int]] = {}
    for index, step in enumerate(record.steps):
        if step.kind == "layer" and (module := record.calls[step.call].module) in inside:
            spans.setdefault(inside[module], [index, index])[1] = index
    covered = {at for first, last in spans.values() for at in range(first + 1, last + 1)}
    return {position: cut for position, cut in found.items() if position not in covered}


def _cuts_by_position(record: Record) -> dict[int, Cut]:
    """The cuts, by the index of the first step behind each. Two layers have at most one."""
    steps = record.steps
    carriers = _sole_carriers(record)
    first_step: dict[int, int] = {}
    for index, step in enumerate(steps):
        for call in takewhile(lambda call: call not in first_step, record.enclosing(step.call)):
            first_step[call] = index
    calls_of = Counter(record.modules[call.module].same for call in record.calls)

    def split_point(call: int) -> str | None:
        module = record.module_of(call)
        is_single = calls_of[module.same] == 1 and not record.calls[call].functional
        return module.path if is_single else None

    found = {}
    layers = [index for index, step in enumerate(steps) if step.kind == "layer"]
    for previous, index in pairwise(layers):
        beginning = [
            call
            for call in record.enclosing(steps[index].call)
            if first_step[call] > previous and first_step[call] in carriers
        ]
        if beginning:
            call = next(filter(split_point, reversed(beginning)), beginning[-1])  # the outermost
            source, slot = carriers[first_step[call]]
            shape = next(iter(steps[source].out_shapes[slot:]), None)
            cut = Cut(steps[previous].name, steps[index].name, split_point(call), shape)
            found[first_step[call]] = cut
    return found


def _sole_carriers(record: Record) -> dict[int, Result]:
    """For each step before which exactly one activation is still needed: that activation."""
    steps, activations, needed = record.steps, _activations(record), _needed(record)
    last_use = {
        tensor: index
        for index, step in enumerate(steps)
        if index in needed
        for tensor in step.inputs
        if tensor[0] in activations
    }
    born, dying = group_items(last_use, lambda t: t[0]), group_items(last_use, last_use.get)
    carriers = {}
    alive: set[Result] = set()
    for index in range(len(steps)):
        if len(alive) == 1:
            ((source, slot),) = alive
            if steps[source].kind != "layer" or slot < steps[source].kept_slot:
                carriers[index] = source, slot
        alive.difference_update(dying.get(index, ()))
        alive.update(born.get(index, ()))
    return carriers


def _needed(record: Record) -> set[int]:
    """Layers, ops where flows meet, and what feeds these. The rest is only on its way out."""
    needed: set[int] = set()
    for index, step in enumerate(record.steps):
        sources = [tensor for tensor in step.inputs if tensor[0] not in record.constants]
        if step.kind == "layer" or (step.kind == "op" and len(sources) > 1):
            needed.add(index)
    for index in reversed(range(len(record.steps))):
        if index in needed:
            needed.update(source for source, _ in record.steps[index].inputs)
    return needed


def _activations(record: Record) -> set[int]:
    """Steps that carry the data itself, unlike masks and positions.

    That is whatever an input has brought through a weight, and before that, the float values on
    the way from an input to the first argument of a layer with weights.
    """
    steps = record.steps
    from_input: set[int] = set()
    weighted: set[int] = set()
    entries: set[int] = set()
    for index, step in enumerate(steps):
        sources = [source for source, _ in step.inputs]
        if step.kind == "input" or not from_input.isdisjoint(sources):
            from_input.add(index)
            if not weighted.isdisjoint(sources):
                weighted.add(index)
            elif record.weights_of(step) or any(steps[s].kind == "parameter" for s in sources):
                weighted.add(index)
                entries.add(next(source for source in sources if source in from_input))
    for index in reversed(range(len(steps))):
        if index in entries:
            entries.update(source for source, _ in steps[index].inputs)

    raw: set[int] = set()
    for index, step in enumerate(steps):
        is_data = step.kind == "input" and (index in entries or not weighted)
        if step.floating and (is_data or any(source in raw for source, _ in step.inputs)):
            raw.add(index)
    return weighted | raw
