"""Finds signs that code which a part does not run may update its weights in a later call.

    y = self.head(self.online(x) - self.target(x))      # The part ends here.
    self.steps += 1
    if self.steps % 1000 == 0:
        self.target.load_state_dict(self.online.state_dict())

The trace does not show that update. modflow does not force the branch either, since such a branch
may as well overwrite a checkpoint. It looks for two signs:

- The code branches on a *counter*: a buffer or a Python number that the model's call changes.
- The code calls a module that returns no tensor, and that holds or is passed the part's weights.

Python numbers leave no nodes. To see a branch on one, the model is traced again with a stand-in
from `counters.py` in its place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from modflow.editing.parts.counters import followed, numbers_in, plain
from modflow.editing.parts.endings import EndWatch
from modflow.editing.parts.needs import Needs, changed_by, paths_of
from modflow.editing.reach import Reach
from modflow.editing.sparing import sparing_stores
from modflow.tracing import nested, torch_compat
from modflow.tracing.attempts import Outcome
from modflow.tracing.dependencies import controls_a_branch, enclosing, upstream
from modflow.tracing.facts import AttributeFacts, ModuleCall, RunFacts, facts_of, run_facts
from modflow.tracing.observer import Arguments, LiveRun, ModuleEvent, Observer
from modflow.tracing.ops import Op
from modflow.tracing.start import repeat

_Path = str | None  # of a module; None for one that is not registered


class Triggers(NamedTuple):
    """The signs that were found."""

    counters: list[str]  # their paths
    calls: list[ModuleCall]  # that a part must run in order to keep the code with any such sign


def find_triggers(traced: Outcome, needs: Needs, left_out: Collection[ModuleCall]) -> Triggers:
    """Search the code after a part's last output, and the earlier calls in `left_out`."""
    run = run_facts(traced.graph)
    not_run = [call for call in run.calls if call in left_out or needs.is_late(call)]
    needed = {call.site.path for call in needs.calls}
    without_result = {call.site.path for call in not_run if not call.results}
    branches = _branches_on_buffers(run, needs, left_out)
    watch = _BranchWatch(run, needs, {call.site.path for call in left_out} - needed, branches)
    watch.suspects |= without_result
    if run.unrecorded.has_state or without_result or branches.keys() - needed:
        sparing_stores(run.model, partial(_trace_again, traced, watch))
    read = (x.value for x in map(facts_of, needs.nodes) if isinstance(x, AttributeFacts))
    storages = set(map(torch_compat.storage_of, read)) - {None}

    def gets_at_weights(path: _Path) -> bool:
        tensors = (
            x for x in Reach(watch.given[path]).found.values() if issubclass(type(x), Tensor)
        )
        return not storages.isdisjoint(map(torch_compat.storage_of, tensors))

    # A module without a result may hand its decision to its caller, as a bool.
    deciding = {x for x in branches if x in needed or x in without_result or gets_at_weights(x)}
    paths = deciding | set(filter(gets_at_weights, without_result - deciding))
    suspects = (call for call in not_run if call.site.path in paths)
    calls = [[x for x in enclosing(call) if x not in needs.calls][-1] for call in suspects]
    calls += run.calls[:1] if deciding & needed or any(map(needs.is_late, calls)) else ()
    counters = {counter for path in deciding for counter in branches[path]}
    return Triggers(sorted(counters), list(dict.fromkeys(calls)))


def _trace_again(traced: Outcome, watch: _BranchWatch) -> None:
    """Find the Python numbers that are counters, and trace the model for `watch`."""

    def trace(observer: Observer) -> None:
        repeat(replace(traced, options=replace(traced.options, observer=observer)))

    if (run := run_facts(traced.graph)).unrecorded.has_state:
        trace(changes := _ChangeWatch(run.model))
        watch.counters = changes.changed
    if watch.counters or watch.suspects:
        trace(watch)


def _branches_on_buffers(
    run: RunFacts, needs: Needs, left_out: Collection[ModuleCall]
) -> defaultdict[_Path, set[str]]:
    """Return the counters among the buffers, by the module whose code branches on them."""
    found = defaultdict[_Path, set[str]](set)
    changed = cache(partial(changed_by, run, run.nodes, with_statistics=False))
    for position, node in enumerate(run.nodes):
        facts = facts_of(node)
        if controls_a_branch(facts) and (position >= needs.span.stop or facts.call in left_out):
            sources = map(facts_of, upstream([node]) if changed() else ())
            deciding = {id(each.value) for each in sources if isinstance(each, AttributeFacts)}
            for path in paths_of(each for each in changed() if id(each.value) in deciding):
                found[facts.call.site.path].add(path)
    return found


class _ChangeWatch(Observer):
    """Finds the paths of the Python numbers that a run changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.changed = model, set[str]()

    def start(self, run: LiveRun) -> None:
        self._before = self._values()

    def stop(self) -> None:
        now = self._values()
        self.changed = {path for path, x in self._before.items() if now.get(path, x) != x}

    def _values(self) -> dict[str, float]:
        return {path: table[key] for path, table, key in numbers_in(self._model)}


class _BranchWatch(EndWatch):
    """Adds to `branches` those on Python numbers, and notes what the suspect modules are passed.

    Args:
        left_out: The paths of the modules that run before the last output, but not in the part.

    Attributes:
        counters: The paths of the numbers to follow.
        suspects: The paths of the modules for which to fill `given`.
        given: The module and the arguments of each of their calls.
    """

    def __init__(
        self,
        run: RunFacts,
        needs: Needs,
        left_out: set[_Path],
        branches: defaultdict[_Path, set[str]],
    ) -> None:
        super().__init__(run, needs.outputs)
        self._model, self._left_out, self._branches = run.model, left_out, branches
        self.counters, self.suspects = set[str](), set(branches)
        self.given = defaultdict[_Path, list[Any]](list)

    def start(self, run: LiveRun) -> None:
        super().start(run)
        self._current_call: Callable[[], ModuleCall] | None = run.current_call
        for path, table, key in list(numbers_in(self._model)):
            if path in self.counters:  # The tracer puts the plain number back.
                table[key] = followed(table[key], frozenset({path}), self._note_branch)

    def before_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        numbers: list[Any] = []
        nested.map_operands((args, kwargs), lambda tensor: tensor, numbers.append)
        if any(plain(each) is not each for each in numbers):  # torch takes no stand-in for a bool.
            args, kwargs = nested.map_operands((args, kwargs), lambda tensor: tensor, plain)
        return args, kwargs

    def after_module(self, event: ModuleEvent) -> None:
        super().after_module(event)
        if (site := event.call.site).path in self.suspects:
            self.given[site.path].append((site.module, event.args, event.kwargs))

    def stop(self) -> None:
        self._current_call = None

    def _note_branch(self, counters: frozenset[str]) -> None:
        if self._current_call is not None:
            path = self._current_call().site.path
            if self.has_ended or path in self._left_out:
                self._branches[path] |= counters
                self.suspects.add(path)
