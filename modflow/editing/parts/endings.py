"""Finds the moment at which a part would stop, in a further trace of the whole model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from modflow.editing.parts.places import Place
from modflow.tracing.facts import OpFacts, RunFacts, facts_of
from modflow.tracing.observer import LiveRun, ModuleEvent, Observer, OpEvent


class EndWatch(Observer):
    """An observer that knows whether the run has made all of a part's outputs.

    The run may take other branches than `run`, in which `outputs` lie. So each output is found as
    the part finds it: by counting the calls of its module, and the ops in that call.

    Attributes:
        has_ended: Whether the code that runs now comes after the part's last output.
    """

    def __init__(self, run: RunFacts, outputs: Sequence[Place]) -> None:
        self.has_ended, self._outputs = False, set[Any]()
        for place in outputs:
            path, up_to_it = place.call.site.path, run.calls[: place.call.index + 1]
            self._outputs.add((path, sum(call.site.path == path for call in up_to_it), place.op))

    def start(self, run: LiveRun) -> None:
        self.has_ended, self._pending = False, set(self._outputs)
        self._returns, self._ops = Counter[str | None](), Counter[Any]()

    def after_op(self, event: OpEvent) -> Any:
        for facts in map(facts_of, event.nodes):
            if type(facts) is OpFacts:
                path, name = facts.call.site.path, facts.signature.op.name
                self._ops[facts.call, name] += 1
                self._note((path, self._returns[path] + 1, (name, self._ops[facts.call, name])))
        return event.result

    def after_module(self, event: ModuleEvent) -> None:
        self._returns[path := event.call.site.path] += 1
        self._note((path, self._returns[path], None))

    def at_end(self) -> None:
        """Look at the model just after the part's last output. Subclasses may override this."""

    def _note(self, result: Any) -> None:
        self._pending.discard(result)
        if not (self._pending or self.has_ended):
            self.has_ended = True
            self.at_end()
