"""Runs of modules that are safe to fuse."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from modflow.analysis.behaviour import Behaviour
from modflow.analysis.patterns import Pattern, is_of_class, no_such_class
from modflow.errors import ModflowError
from modflow.record import Record


def chains(record: Record, links: tuple[Pattern, ...]) -> list[tuple[str, ...]]:
    if len(links) < 2:
        raise ModflowError("chains needs two or more classes: chains(nn.Conv2d, nn.BatchNorm2d).")
    _check_names(record, links)
    steps_of: dict[int, list[int]] = defaultdict(list)  # by call of a layer or a stateless leaf
    for index, step in enumerate(record.steps):
        if step.kind == "layer" or (
            step.kind == "op" and record.module_of(step.call).role == "leaf"
        ):
            steps_of[step.call].append(index)
    calls_of: dict[int, set[int]] = defaultdict(set)  # by module object, whatever its name
    for call in steps_of:
        calls_of[record.module_of(call).same].add(call)
    following = _sole_consumers(record, steps_of)
    behaviour, watched = Behaviour(record), _seen_from_outside(record)
    sharing = _with_buffers_read_outside(record)

    runs: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for call in steps_of:
        run = [call]
        while len(run) < len(links) and run[-1] in following:
            run.append(following[run[-1]])
        modules = [record.module_of(each) for each in run]
        if (
            len(run) == len(links)
            and all(
                module.path and not record.calls[each].functional and behaviour.is_like(each, link)
                for module, link, each in zip(modules, links, run, strict=True)
            )
            and all(
                _is_sound(record, behaviour, first, second) and first not in watched
                for first, second in pairwise(run)
            )
            and all(module.same not in sharing for module in modules)
        ):
            runs[tuple(module.same for module in modules)].append(run)

    found = {}
    for objects, same_runs in runs.items():
        columns = zip(objects, zip(*same_runs, strict=True), strict=True)
        if all(calls_of[module] == set(calls) for module, calls in columns):
            for run in same_runs:
                found[steps_of[run[0]][0]] = tuple(record.module_of(c).path or "" for c in run)
    return list(dict.fromkeys(found[position] for position in sorted(found)))


def _is_sound(record: Record, behaviour: Behaviour, first: int, second: int) -> bool:
    """A batch norm folds into a layer only as a fixed scale on that layer's channels."""
    if not behaviour.is_stock(second, "_BatchNorm"):
        return True
    norms = [row.arguments or {} for row in behaviour.ops(second) if row.name == "batch_norm"]
    if any(
        "running_mean" not in each or (each.get("training") and record.mode == "eval")
        for each in norms
    ):
        return False
    if not norms and "track_running_stats=False" in record.module_of(second).config:
        return False
    module, shapes = record.module_of(first), record.calls[second].in_shapes
    if behaviour.is_stock(first, "_ConvTransposeNd") and "groups=" in module.config:
        return False  # its output channels lie along two dimensions of its weight
    ranks = {"Linear": 2, "Conv1d": 3, "ConvTranspose1d": 3, "Conv2d": 4, "ConvTranspose2d": 4}
    rank = next((rank for name, rank in ranks.items() if behaviour.is_stock(first, name)), None)
    if rank == 2 and not shapes:
        record.require_ops("Whether a norm runs over a Linear's features")
    return rank is None or not shapes or len(shapes[0]) == rank


def _seen_from_outside(record: Record) -> set[int]:
    """The calls whose results Python reads. Fusing would change what it gets."""
    operations = record.operations or []
    escapes = (row for row in operations if row.kind == "escape")
    return {
        operations[at].call
        for row in escapes
        for at, _ in row.reads
        if operations[at].call != row.call
    }


def _with_buffers_read_outside(record: Record) -> set[int]:
    """Fusing drops a norm's statistics, so nothing else may read them."""
    holder = {buffer: module.same for module in record.modules for buffer in module.buffers}
    return {
        holder[row.held]
        for row in record.operations or ()
        if row.kind == "buffer" and row.held in holder
        if record.module_of(row.call).same != holder[row.held]
    }


def _sole_consumers(record: Record, steps_of: dict[int, list[int]]) -> dict[int, int]:
    """For each call whose results go to one other call, which takes nothing else: that call."""
    graph = record.op_graph
    call_at = {index: call for call, indices in steps_of.items() for index in indices}

    def outside(call: int, forward: bool) -> set[int | None]:
        neighbours = graph.succ if forward else graph.pred
        return {call_at.get(other) for index in steps_of[call] for other in neighbours[index]} - {
            call
        }

    following = {}
    for call in steps_of:
        consumers = outside(call, True)
        consumer = consumers.pop() if len(consumers) == 1 else None
        if consumer is not None and outside(consumer, False) == {call}:
            following[call] = consumer
    return following


def _check_names(record: Record, links: tuple[Pattern, ...]) -> None:
    """A class that the model lacks simply has no chains, but a name may be mistyped."""
    for link in links:
        is_found = any(is_of_class(module, link) for module in record.modules)
        if isinstance(link, str) and not is_found:
            raise no_such_class(record, link)
