"""Runs of modules that are safe to fuse."""

from __future__ import annotations

from collections import defaultdict

from modflow.analysis.queries import Pattern, is_of_class
from modflow.errors import ModflowError, suggestion
from modflow.record import Record, class_name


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

    runs: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for call in steps_of:
        run = [call]
        while len(run) < len(links) and run[-1] in following:
            run.append(following[run[-1]])
        modules = [record.module_of(each) for each in run]
        if len(run) == len(links) and all(
            is_of_class(module, link) and module.path and not record.calls[each].functional
            for module, link, each in zip(modules, links, run, strict=True)
        ):
            runs[tuple(module.same for module in modules)].append(run)

    found = {}
    for objects, same_runs in runs.items():
        columns = zip(objects, zip(*same_runs, strict=True), strict=True)
        if all(calls_of[module] == set(calls) for module, calls in columns):
            for run in same_runs:
                found[steps_of[run[0]][0]] = tuple(record.module_of(c).path or "" for c in run)
    return list(dict.fromkeys(found[position] for position in sorted(found)))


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
    known = {class_name(name) for module in record.modules for name in module.classes}
    for link in links:
        if not any(is_of_class(module, link) for module in record.modules) and isinstance(
            link, str
        ):
            hint = suggestion(link, known) or f" It has {', '.join(sorted(known))}."
            raise ModflowError(f"The model has no module of a class named {link!r}.{hint}")
