"""Find where a model can be cut, and choose cuts for a pipeline (`LayerGraph.cuts` and `stages`).

A sweep over the steps in execution order tracks the live activations: those that have been computed
and that a later step still needs. Where exactly one is live at the beginning of a module call, the
model can be cut. Masks and positions do not count as activations, because a pipeline can pass them
to every stage.

In `y = a(x); z = b(y); return c(y + z)`, only `y` is live before `b`, and only the sum before `c`,
so there are two cuts. With `y + b2(b1(y))` there is none between `b1` and `b2`, because `y` is live
there too. `balancing.py` chooses among the cuts.
"""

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
    """A place between two layers where a single activation carries all data onward.

    `after` is the layer that the cut comes after, and `before` the layer that it comes before.
    `split_point` is the path of the module at whose beginning the cut lies, or None unless that
    module is called exactly once. `shape` is the activation's shape, or None if it is unknown.
    """

    after: str
    before: str
    split_point: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline: the layers and parameters between two cuts, and their costs.

    `split_point` is that of the `Cut` at which the stage begins, and None for the first stage.
    `macs` and `weight_bytes` are None if the trace does not have them.
    """

    nodes: list[str]
    params: int
    split_point: str | None
    # These are left out of `==`, so that a stage equals `Stage(nodes, params, split_point)`.
    macs: int | None = field(default=None, compare=False)
    weight_bytes: int | None = field(default=None, compare=False)


def cuts(record: Record) -> list[Cut]:
    """Return all cuts in execution order."""
    return list(_cuts_by_position(record).values())


def stages(record: Record, n: int, by: str, keep_whole: Pattern | Sequence[Pattern]) -> list[Stage]:
    """Return the most even split into `n` stages. `LayerGraph.stages` explains the arguments."""
    if not is_count(n, 1):
        raise ModflowError(f"The number of stages must be a whole number from 1, not {n!r}.")
    check_choice("by", by, MEASURES)
    if by == "macs" or (by == "bytes" and record.operations is None):
        record.require_ops(f"stages(by={by!r})")
    found = _cuts_outside(record, select_modules(record, keep_whole))  # type: ignore[arg-type]
    if n > len(found) + 1:
        where = " outside the modules in keep_whole" if keep_whole else ""
        raise ModflowError(
            f"The model has {len(found)} cuts{where}, so at most {len(found) + 1} stages, not {n}. "
            "cuts() lists them."
        )
    macs = record.step_macs

    def weights_in(start: int, end: int) -> set[int]:
        return set().union(*map(record.weights_of, record.steps[start:end]))

    def piece(start: int, end: int) -> Piece:
        """Return the cost of the steps from `start` up to `end`, in the form `balance` takes."""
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
    """Return the cuts, by position, that separate no two layers of a module in `whole`."""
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
    """Return the cuts, keyed by the index of the first step after each.

    There is at most one cut between two consecutive layers. It lies at the outermost call that
    begins there and can serve as a split point, or else at the outermost call that begins there.
    """
    steps = record.steps
    sole_live = _sole_live_activations(record)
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
            if first_step[call] > previous and first_step[call] in sole_live
        ]
        if beginning:
            call = next(filter(split_point, reversed(beginning)), beginning[-1])
            source, slot = sole_live[first_step[call]]
            shape = next(iter(steps[source].out_shapes[slot:]), None)
            cut = Cut(steps[previous].name, steps[index].name, split_point(call), shape)
            found[first_step[call]] = cut
    return found


def _sole_live_activations(record: Record) -> dict[int, Result]:
    """Map each step before which exactly one activation is live to that activation."""
    steps, activations, needed = record.steps, _activations(record), _computing_steps(record)
    last_use = {
        tensor: index
        for index, step in enumerate(steps)
        if index in needed
        for tensor in step.inputs
        if tensor[0] in activations
    }
    produced_at = group_items(last_use, lambda tensor: tensor[0])
    last_used_at = group_items(last_use, last_use.get)
    sole_live = {}
    live: set[Result] = set()
    for index in range(len(steps)):
        if len(live) == 1:
            ((source, slot),) = live
            # A tensor that a layer keeps on `self` is not returned, so no stage could send it on.
            if steps[source].kind != "layer" or slot < steps[source].kept_slot:
                sole_live[index] = source, slot
        live.difference_update(last_used_at.get(index, ()))
        live.update(produced_at.get(index, ()))
    return sole_live


def _computing_steps(record: Record) -> set[int]:
    """Return the layers, the ops that combine several tensors, and all steps that feed these.

    The other steps only pass a tensor on to an output, so their inputs do not block a cut.
    """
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
    """Return the steps whose results are activations, as opposed to masks and positions.

    A result is an activation if it depends on an input and has been through a step that uses a
    weight. Before the first weight, a float result is an activation if it derives from a data
    input. That is an input which reaches the first input-dependent argument of such a step.
    """
    steps = record.steps
    from_input: set[int] = set()
    after_weights: set[int] = set()
    feeding_weights: set[int] = set()
    for index, step in enumerate(steps):
        sources = [source for source, _ in step.inputs]
        if step.kind == "input" or not from_input.isdisjoint(sources):
            from_input.add(index)
            if not after_weights.isdisjoint(sources):
                after_weights.add(index)
            elif record.weights_of(step) or any(steps[s].kind == "parameter" for s in sources):
                after_weights.add(index)
                feeding_weights.add(next(source for source in sources if source in from_input))
    for index in reversed(range(len(steps))):
        if index in feeding_weights:
            feeding_weights.update(source for source, _ in steps[index].inputs)

    input_data: set[int] = set()
    for index, step in enumerate(steps):
        is_data = step.kind == "input" and (index in feeding_weights or not after_weights)
        if step.floating and (is_data or any(source in input_data for source, _ in step.inputs)):
            input_data.add(index)
    return after_weights | input_data
