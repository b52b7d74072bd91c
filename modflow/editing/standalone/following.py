"""Record the opened code until the graph follows all that it can, and asserts the rest.

One recording shows sizes and values. What else the code depends on is found by changing one
circumstance, recording again and comparing the graphs. There are three outcomes:

    the graphs are equal                    the code does not depend on it
    only some constant arguments differ     those arguments become nodes, as in `.to(x.dtype)`
    other nodes differ                      the part asserts that the circumstance is as traced

The circumstances are each dtype, device and optional result that the code has looked at, the number
of items in a result, the grad mode and autocast. `modes.py` does the same for the two modes.
"""

from __future__ import annotations

import operator
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from modflow.editing.dry_runs import dry_run
from modflow.editing.standalone.graph import (
    Origin,
    PartGraph,
    Unfollowable,
    leaves_of,
    origin_of,
    set_leaves,
)
from modflow.editing.standalone.plan import Plan, trouble_in
from modflow.editing.standalone.recorder import Recorder
from modflow.editing.standalone.recording import ALL_LINES, Known, Recording
from modflow.editing.standalone.rehearsals import (
    Answer,
    Diverged,
    Executor,
    Rehearsal,
    noting_counts,
)
from modflow.tracing import torch_compat
from modflow.tracing.inputs.example import Example
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.recording import call_site
from modflow.undo import UndoLog

DOES_NOT_RUN = "does not run, or only inside a reentrant checkpoint or an autograd.Function"
_MAX_RECORDINGS = 12  # for one plan to settle
_DTYPES = (
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
    torch.uint8,
    torch.long,
    torch.bool,
)
Difference = tuple[fx.Node, int, Any]  # a node, a position in its `leaves_of`, and the other leaf
Setup = Callable[[UndoLog], object]


@dataclass
class Subject:
    """What is recorded: a copy of the model on the traced input."""

    known: Known
    plan: Plan
    example: Example
    outputs: list[str]
    as_dict: bool
    needs_gradients: bool


@dataclass
class Take:
    """One recorded run of the model: its graph, its arguments and the results of its calls."""

    recording: Recording
    executor: Executor
    arguments: dict[str, Any]
    mode: str | None  # that the model was put into; None if it was left as it is
    error: Exception | None  # what ended the run before its last output

    def compared_nodes(self) -> list[fx.Node]:
        return self.recording.needed(answer.node for answer in self.executor.answers)


def record(
    subject: Subject,
    mode: str | None,
    *,
    rehearsing: Take | None = None,
    other_answers: Mapping[int, Any] | None = None,
    setup: Setup = lambda log: None,
) -> Take:
    """Record the model once, in the grad mode of the trace unless `setup` changes it."""
    model, example = subject.known.model, subject.example
    arguments = rehearsing.arguments if rehearsing else example.make(on_meta=False)

    def run(log: UndoLog) -> Take:
        Snapshot(log).keep(arguments)
        prepare.set_mode(list(walk(model)), mode, Snapshot(log))
        torch_compat.set_inference_mode(False, log)
        torch.set_grad_enabled(subject.needs_gradients)
        setup(log)
        executor = Rehearsal(rehearsing.executor, other_answers or {}) if rehearsing else Executor()
        recorder = Recorder(subject.plan, subject.known, executor)
        take = Take(recorder.recording, executor, arguments, mode, None)
        try:
            recorder.record(arguments, len(example.args), example.method, log)
            if missing := [name for name in subject.outputs if name not in recorder.outputs]:
                raise Unfollowable(f"{missing[0]!r} {DOES_NOT_RUN}")
        except Exception as error:
            return replace(take, error=error)
        outputs = {name: recorder.outputs[name] for name in subject.outputs}
        result = outputs if subject.as_dict else outputs[subject.outputs[0]]
        take.recording.add(Origin("", "", is_kept=True), "output", "output", (result,))
        return take

    return dry_run(model, run)


def settled_takes(subject: Subject, modes: list[str | None]) -> list[Take]:
    """Record the model in each mode until the plan stops changing, and return the last takes."""
    plan, takes = subject.plan, dict[str | None, Take]()
    for _ in range(_MAX_RECORDINGS):
        before = plan.fingerprint()
        for mode in modes:
            take = takes[mode] = record(subject, mode)
            plan.learn(take.recording.troubles)
            if plan.fingerprint() == before and take.error:
                _learn_from_failure(plan, take)
            if plan.fingerprint() != before:
                break
        else:
            return [takes[mode] for mode in modes]
    raise Unfollowable("the model runs other code in every call")


def _learn_from_failure(plan: Plan, take: Take) -> None:
    """Blame the symbolic numbers: keep the failing helper whole, or else use plain numbers."""
    assert take.error is not None
    frames = [frame for frame, _ in traceback.walk_tb(take.error.__traceback__)]
    lines = frozenset([ALL_LINES] if take.mode is None else [])
    plan.learn([trouble_in(list(filter(call_site.is_users, reversed(frames))), lines=lines)])


def follow_circumstances(subject: Subject, take: Take) -> PartGraph:
    """Return a take's graph, with a node or an assertion for each circumstance that matters."""
    if isinstance(take.error, Unfollowable):
        raise take.error
    if take.error:
        place = call_site.innermost(traceback.walk_tb(take.error.__traceback__))
        raise Unfollowable(f"{place} raises {take.error!r}") from take.error
    graph = take.recording
    graph.raise_problems()
    nodes = take.compared_nodes()

    def compare(setup: Setup = lambda log: None, **answers: Any) -> list[Difference] | Exception:
        """Return the differences from another recording, or what it raised, or `Unfollowable`."""
        try:
            other = record(subject, take.mode, rehearsing=real, setup=setup, **answers)
        except Diverged:
            return Unfollowable()
        if other.error or any(origin_of(node).problem for node in other.recording.needed()):
            return other.error or Unfollowable()
        found = differences(nodes, other.compared_nodes())
        return Unfollowable() if found is None else found

    real: Take | None = take
    if compare() != []:  # The whole modules have effects that a rehearsal lacks, as hooks do.
        real = None
    changes: list[
        Callable[[], object]
    ] = []  # They wait, since all comparisons need the first graph.
    for position, answer in enumerate(take.executor.answers):
        rehearse = (lambda value, at=position: compare(other_answers={at: value})) if real else None
        changes += _follow_answer(graph, answer, rehearse)
    first = next(node for node in nodes if node.op != "placeholder")
    for setup, query, traced, what in _settings(subject):
        if compare(setup) != []:
            changes.append(partial(_require_setting, graph, first, query, traced, what))
    for change in changes:
        change()
    return graph


def differences(nodes: list[fx.Node], others: list[fx.Node]) -> list[Difference] | None:
    """Return the arguments in which two graphs differ, or None if they differ in more than those.

    A node among the other graph's arguments is given as the one at its position in `nodes`.
    """
    if len(nodes) != len(others):
        return None
    twins, found = dict(zip(others, nodes, strict=True)), []
    for other, node in twins.items():
        if (node.op, node.target, _layout(node)) != (other.op, other.target, _layout(other)):
            return None
        for at, (own, leaf) in enumerate(zip(leaves_of(node), leaves_of(other), strict=True)):
            leaf = twins[leaf] if isinstance(leaf, fx.Node) else leaf
            if own is not leaf and (type(own), repr(own)) != (type(leaf), repr(leaf)):
                found.append((node, at, leaf))
    return found


def _layout(node: fx.Node) -> Any:
    return fx.node.map_aggregate((node.args, node.kwargs), lambda _: None)


def _follow_answer(
    graph: Recording, answer: Answer, rehearse: Callable[[Any], Any] | None
) -> Iterator[Callable[[], object]]:
    """Yield the changes to the graph that make it right for another answer than the traced one."""
    node, value = answer
    if isinstance(value, tuple | list | dict):
        check, is_a_module = graph.length_checks[node], node.op == "call_module"
        if check in graph.needed():
            if graph.cuts and _is_counted(value, rehearse):
                graph.counted.add(check)
        # For an unneeded submodule, an assertion of any loop would pull it into the part.
        elif _matters_if_empty(answer, rehearse) if is_a_module else _is_counted(value, rehearse):
            yield partial(setattr, origin_of(check), "is_kept", True)
        return
    others = _other_answers(value)
    followed, uses = [value], set()
    for other in others:
        found = rehearse(other) if rehearse else Unfollowable()
        if other is None and isinstance(found, AttributeError | TypeError):
            found = []  # The model itself cannot do without the tensor.
        stand_in = node if isinstance(other, Tensor) else other
        if not isinstance(found, Exception) and all(leaf == stand_in for _, _, leaf in found):
            followed.append(other)
            uses |= {(user, at) for user, at, _ in found if other is not None}
    yield from (partial(_set_leaf, user, at, node) for user, at in uses)
    if len(followed) == 1 or len(followed) <= len(others):
        yield partial(_require_answer, graph, answer, followed)


def _is_otherwise_unused(node: fx.Node) -> bool:
    """Tell whether no op and no call takes a container or one of its items."""
    return all(
        user.target in (len, list)
        or (user.target is operator.getitem and _is_otherwise_unused(user))
        for user in node.users
    )


def _matters_if_empty(answer: Answer, rehearse: Callable[[Any], Any] | None) -> bool:
    """Tell whether the code may do nothing with a container but ask whether it is empty."""
    node, container = answer
    if not _is_otherwise_unused(node):
        return False
    found = rehearse(type(container)()) if rehearse and container else Unfollowable()
    return found != [] and not isinstance(found, LookupError | ValueError)  # It cannot be empty.


def _is_counted(container: Any, rehearse: Callable[[Any], Any] | None) -> bool:
    """Tell whether the code loops over a tuple or a list, or learns its length unrecorded."""
    uses: list[str] = []
    if isinstance(container, dict) or not rehearse:
        return not isinstance(container, dict)
    found = rehearse(lambda items: noting_counts(items * 2, uses))
    # A ValueError comes from unpacking, as in `q, k = x.chunk(2)`, which allows no other number.
    return bool(uses) and not isinstance(found, ValueError)


def _other_answers(value: Any) -> list[Any]:
    """Return the answers to try in place of this one."""
    if isinstance(value, torch.dtype):
        return [dtype for dtype in _DTYPES if dtype != value]
    if isinstance(value, torch.device):
        return [torch.device("cuda", 0) if value.type == "cpu" else torch.device("cpu")]
    if isinstance(value, Tensor | None):
        return [torch.empty(0) if value is None else None]
    return [not value] if type(value) is bool else []


def _set_leaf(node: fx.Node, position: int, leaf: Any) -> None:
    set_leaves(node, (leaf if at == position else x for at, x in enumerate(leaves_of(node))))


def _require_answer(graph: PartGraph, answer: Answer, allowed: list[Any]) -> None:
    """Assert that an answer is one of those for which the graph is known to hold."""
    node, value = answer
    origin = origin_of(node)
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    if node.op == "call_module" and type(value) is bool:  # from `PartGraph.flag`
        name = "training"
    name = "a result" if node.target is operator.getitem else name
    with graph.graph.inserting_before(node.next):
        if isinstance(value, Tensor):
            condition = graph.call(origin, operator.is_not, node, None)
            graph.require(origin, condition, f"depends on whether {name} returns None")
        elif len(allowed) > 1:
            condition = graph.call(origin, operator.contains, tuple(allowed), node)
            graph.require(origin, condition, f"depends on {name}")
        else:
            graph.require_equal(origin, node, value, f"depends on {name} being {value}")


def _settings(subject: Subject) -> Iterator[tuple[Setup, Any, bool, str]]:
    """Yield how to change each of torch's settings, how to ask for it, its value and its name."""
    was_on = subject.needs_gradients
    switch_gradients = partial(torch.set_grad_enabled, not was_on)
    yield lambda log: switch_gradients(), (torch.is_grad_enabled,), was_on, "the grad mode"
    if not was_on:
        enter = partial(torch_compat.set_inference_mode, True)
        yield enter, (torch.is_inference_mode_enabled,), False, "inference mode"
    # The code may ask about any device: a bare `is_autocast_enabled()` means CUDA.
    for device in dict.fromkeys((subject.example.device.type, "cpu", "cuda")):
        is_on = torch.is_autocast_enabled(device)
        switch = partial(_set_autocast, device, not is_on)
        yield switch, (torch.is_autocast_enabled, device), is_on, "autocast"


def _set_autocast(device: str, is_on: bool, log: UndoLog) -> None:
    torch.set_autocast_enabled(device, is_on)


def _require_setting(graph: PartGraph, first: fx.Node, query: Any, traced: bool, what: str) -> None:
    origin = Origin("", "The code around the cut")
    with graph.graph.inserting_before(first):
        asked = graph.call(origin, *query)
        graph.require_equal(origin, asked, traced, f"depends on {what}")
