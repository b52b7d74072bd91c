"""Finds signs that code which a part does not run may change what its later calls compute.

    y = self.head(self.online(x) - self.target(x))      # The part ends here.
    self.steps += 1
    if self.steps % 1000 == 0:
        self.target.load_state_dict(self.online.state_dict())

The trace does not show that update, and modflow does not force the branch, which might as well
overwrite a checkpoint. It looks for the signs below, and they decide only a warning.

- The rest of a `forward` around the last output depends on a *counter*: a buffer or a Python number
  that the model's call changes.
- It may assign an attribute that the part's modules use, as a scheduler sets a temperature.
- A module that the part does not call holds or is passed the part's weights. It has a counter, or
  it returns no tensor and so is called for its effects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, fx, nn

from modflow.editing.dry_runs import dry_run
from modflow.editing.methods import (
    assigned_in,
    assigned_in_rest,
    code_behind,
    decisive_reads,
    read_before_assigned,
    self_of,
)
from modflow.editing.models import path_of, slots
from modflow.editing.parts.endings import EndWatch
from modflow.editing.parts.needs import Needs, changed_by, paths_of
from modflow.editing.reach import Reach
from modflow.editing.sparing import sparing_stores
from modflow.tracing import nested
from modflow.tracing.attempts import Outcome
from modflow.tracing.dependencies import controls_a_branch, enclosing, sources
from modflow.tracing.facts import AttributeFacts, ModuleCall, RunFacts, facts_of, run_facts
from modflow.tracing.modules.snapshot import is_plain_data, stored_items
from modflow.tracing.observer import LiveRun, ModuleEvent
from modflow.tracing.recording.call_site import users_frames
from modflow.tracing.start import repeat
from modflow.tracing.torch_compat import storage_of

_MAX_DEPTH, _MAX_ITEMS = 3, 100  # of the containers and objects that are searched for numbers


class Triggers(NamedTuple):
    """The signs that were found."""

    counters: list[str]  # their paths
    attributes: list[str]  # likewise
    calls: list[ModuleCall]  # the suspect calls that the part does not make, without inner ones
    is_in_enclosing_code: bool  # A sign lies in the rest of a `forward` around the last output.


def find_triggers(traced: Outcome, needs: Needs, left_out: Collection[ModuleCall]) -> Triggers:
    """Search the code after a part's last output, and the earlier calls in `left_out`."""
    run = run_facts(traced.graph)
    not_run = [call for call in run.calls if call in left_out or needs.is_late(call)]
    branches = _branches_on_buffers(run, needs, left_out)
    watch = _Watch(run, needs)
    around = {type(x.site.module) for end in needs.outputs for x in enclosing(end.call.parent)}
    if (
        run.unrecorded.has_state
        or any(call in branches or not call.results for call in not_run)
        or any(assigned_in(code_behind(cls, ["forward"])) for cls in around)
    ):
        sparing_stores(
            run.model, partial(dry_run, run.model, lambda _: repeat(traced, observer=watch))
        )

    counters = set[str]().union(*(branches.get(call, ()) for call in needs.calls))
    layers = {call.site.path for call in run.calls if call.results}
    numbers = watch.changed_in.get("", ())
    counters |= {x for x in numbers if not watch.reads.isdisjoint(_names_of(x, layers))}
    is_in_enclosing_code, calls = bool(counters or watch.assigned), list[ModuleCall]()
    read = (x.value for x in map(facts_of, needs.nodes) if isinstance(x, AttributeFacts))
    storages = set(map(storage_of, read)) - {None}
    for call in not_run:
        own = branches.get(call, set()) | watch.changed_in.get(call.site.path, set())
        if (own or not call.results) and _reaches(watch.given.get(call.site.path), storages):
            counters |= own
            calls.append([each for each in enclosing(call) if each not in needs.calls][-1])
    calls = list(dict.fromkeys(calls))
    return Triggers(sorted(counters), sorted(watch.assigned), calls, is_in_enclosing_code)


def _names_of(counter: str, layers: Collection[str | None]) -> list[str]:
    """Return the names by which code gets a counter, as `clock` and `steps` for `a.clock.steps`.

    The name of a module among `layers` is left out, since code reads that to call the module.
    """
    names = counter.split(".")
    inside = (at for at in range(len(names)) if ".".join(names[:at]) in layers)
    return names[max(inside, default=0) :]


def _reaches(value: Any, storages: set[Any]) -> bool:
    tensors = (each for each in Reach(value).found.values() if issubclass(type(each), Tensor))
    return not storages.isdisjoint(map(storage_of, tensors))


def _branches_on_buffers(
    run: RunFacts, needs: Needs, left_out: Collection[ModuleCall]
) -> dict[ModuleCall, set[str]]:
    """Return the counters among the buffers, by the call whose code branches on them."""
    changed = {id(each.value): each for each in changed_by(run, run.nodes, with_statistics=False)}
    found, behind = defaultdict[ModuleCall, set[str]](set), dict[fx.Node, set[int]]()
    for position, node in enumerate(run.nodes if changed else ()):
        if isinstance(facts := facts_of(node), AttributeFacts):
            keys = behind[node] = changed.keys() & {id(facts.value)}
        else:
            keys = behind[node] = set[int]().union(*(behind.get(x, ()) for x in sources(node)))
        is_not_run = position >= needs.span.stop or facts.call in left_out
        if keys and is_not_run and controls_a_branch(facts):
            found[facts.call].update(paths_of(map(changed.__getitem__, keys)))
    return dict(found)


class _Watch(EndWatch):
    """Collects what the nodes of a trace do not show. Modules go by their paths.

    Attributes:
        changed_in: For each module, the paths of the Python numbers in it that the run changes.
        reads: The attributes on which the rest of the code around the last output may depend.
        assigned: The paths of the attributes in the part's modules that this code may assign.
        given: For each module, itself and the arguments of its calls, without their activations.
    """

    def __init__(self, run: RunFacts, needs: Needs) -> None:
        super().__init__(run, needs.outputs)
        self._model, self.assigned = run.model, set[str]()
        self._needed = {call.site.path: call.site.module for call in needs.calls}
        self.changed_in, self.reads = dict[str | None, set[str]](), set[str]()
        self.given = defaultdict[str | None, list[Any]](list)

    def start(self, run: LiveRun) -> None:
        super().start(run)
        self._before = dict(_numbers_in(self._model))
        self._weights = {storage_of(each) for _, _, each in slots(self._model)}

    def after_module(self, event: ModuleEvent) -> None:
        super().after_module(event)
        given = self.given[event.call.site.path]
        for value in (event.call.site.module, *event.args, *event.kwargs.values()):
            if not issubclass(type(value), Tensor) or storage_of(value) in self._weights:
                given.append(value)

    def at_end(self) -> None:
        frames = users_frames()
        running = {id(self_of(frame)) for frame in frames}
        for frame in frames:
            self.reads |= decisive_reads(frame)
            names, owner = assigned_in_rest(frame) - {"training"}, self_of(frame)
            # A name that the method's own `self` has is taken for that, and for no other module's.
            own, others = names & read_before_assigned(frame), names - {*dir(owner)}
            for path, module in self._needed.items():
                if module is owner or id(module) not in running:
                    held = vars(module).keys() & (own if module is owner else others)
                    self.assigned.update(path_of(path, name) for name in held)

    def stop(self) -> None:
        for path, value in _numbers_in(self._model):
            names = path.split(".")
            # A new attribute may be a counter, but a new item of a list is none.
            before = self._before.get(path, value if names[-1].isdigit() else None)
            if repr(before) != repr(value):  # NaN is unequal to itself.
                for at in range(len(names)):
                    self.changed_in.setdefault(".".join(names[:at]), set()).add(path)


def _numbers_in(model: nn.Module) -> Iterator[tuple[str, float]]:
    """Yield the path and the value of each int and float in the modules' attributes."""

    def search(prefix: str, items: Any, depth: int) -> Iterator[tuple[str, float]]:
        for key, value in items:
            if type(value) in (int, float) or issubclass(type(value), np.number):
                yield f"{prefix}{key}", value
            elif depth and 0 < len(inner := _items_of(value)) <= _MAX_ITEMS:
                yield from search(f"{prefix}{key}.", inner, depth - 1)

    for path, module in nn.Module.named_modules(model):
        yield from search(path_of(path, ""), vars(module).items(), _MAX_DEPTH)


def _items_of(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and the contents of a list, a dict or a plain object."""
    if type(value) is list:
        return list(enumerate(value[: _MAX_ITEMS + 1]))
    if issubclass(type(value), dict):
        return list(stored_items(value).items())
    is_an_object = not issubclass(type(value), nn.Module) and not nested.is_dead_proxy(value)
    return list(nested.attributes(value).items()) if is_an_object and is_plain_data(value) else []
