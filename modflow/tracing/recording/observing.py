"""Telling an `Observer` what the tracer sees. A run without an observer uses none of this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import fx

from modflow.record import call_name
from modflow.tracing.facts import ModuleCall, OpFacts, facts_of
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.observer import ModuleEvent, Observer, OpEvent
from modflow.tracing.ops import Op
from modflow.tracing.recording.builder import GraphBuilder
from modflow.tracing.recording.recorder import OpHandler


class Observing:
    """Turns the tracer's module calls and ops into events for one observer.

    Args:
        call_ids: The ids that an earlier trace gave to the calls, as in `Record.call_ids`. Counting
            the calls is not enough, since a use of a layer's weight without a call takes a number
            too. A call that is not listed is numbered by counting.
    """

    def __init__(
        self,
        observer: Observer,
        call_ids: Mapping[tuple[str, int], str],
        calls: CallStack,
        builder: GraphBuilder,
    ) -> None:
        self._observer, self._known_ids = observer, call_ids
        self._calls, self._nodes = calls, builder.all_nodes
        self._ids: list[str] = []  # by the call's index
        self._counts: Counter[str] = Counter()

    def report_module(
        self, call: ModuleCall, node: fx.Node | None, args: Any, kwargs: Any, result: Any
    ) -> None:
        self._observer.after_module(ModuleEvent(self._id(call), call, node, args, kwargs, result))

    def run_op(self, handle: OpHandler, op: Op, func: Any, args: Any, kwargs: Any) -> Any:
        """Have the recorder `handle` an op, and ask the observer before and after."""
        start = len(self._nodes)
        result = handle(op, func, *self._observer.before_op(op, args, kwargs))
        nodes = [node for node in self._nodes[start:] if isinstance(facts_of(node), OpFacts)]
        call_id = self._id(self._calls.current)
        return self._observer.after_op(OpEvent(call_id, op, func, nodes, args, kwargs, result))

    def _id(self, call: ModuleCall) -> str:
        for each in self._calls.all[len(self._ids) : call.index + 1]:
            name = call_name(each.site.path, each.site.cls.__name__)
            self._counts[name] += 1
            number = self._counts[name]
            counted = name if number == 1 else f"{name}:{number}"
            self._ids.append(self._known_ids.get((name, number), counted))
        return self._ids[call.index]
