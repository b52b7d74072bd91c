"""Sources whose channels go to given targets and nowhere else, as quantization tools need them."""

from __future__ import annotations

from collections.abc import Sequence

from ubelt import group_items

from modflow.analysis.behaviour import Behaviour
from modflow.analysis.patterns import Pattern, is_of_class, select_modules
from modflow.record import Record, Shape, TensorType

_CHANNELS_FIRST = ("_ConvNd", "_NormBase", "GroupNorm")


def fanouts(record: Record, source: Pattern, target: Pattern) -> dict[str, list[str]]:
    record.require_ops("fanouts")
    finder = _Finder(record, select_modules(record, target, may_be_absent=True), target)
    sources, found = select_modules(record, source, may_be_absent=True), {}
    for steps in finder.steps_of.values():
        index = record.calls[record.steps[steps[0]].call].module
        path = record.modules[index].path
        if index in sources and path and (targets := finder.targets_of(steps)):
            found[path] = targets
    return found


class _Finder:
    def __init__(self, record: Record, targets: set[int], pattern: Pattern) -> None:
        self._record, self._targets, self._pattern = record, targets, pattern
        self._operations, self._behaviour = record.operations or [], Behaviour(record)
        layers = [at for at, step in enumerate(record.steps) if step.kind == "layer"]
        self.steps_of: dict[int, list[int]] = group_items(layers, self._object)
        ops = [at for at, row in enumerate(self._operations) if row.kind in ("op", "function")]
        self._rows_of: dict[int | None, list[int]] = group_items(
            ops, lambda at: self._operations[at].step
        )

    def targets_of(self, steps: list[int]) -> list[str] | None:
        """The paths that the calls of one module feed, or None if they also go elsewhere."""
        fed: set[int] = set()
        for step in steps:
            reached = self._reached(step) if self._is_separate(step) else None
            if reached is None:
                return None
            fed |= reached
        if any(not fed.issuperset(self.steps_of[self._object(step)]) for step in fed):
            return None  # a target is also called on something else
        modules = (self._record.module_of(self._record.steps[step].call) for step in sorted(fed))
        return list(dict.fromkeys(module.path or "" for module in modules))

    def _reached(self, source: int) -> set[int] | None:
        record, operations = self._record, self._operations
        own = self._rows_of.get(source, [])
        pending = [(at, self._channel_axis(source, operations[at].results)) for at in own]
        fed, passed = set(), {source}
        while pending:
            at, axis = pending.pop()
            for reader in record.readers.get(at, ()):
                row = operations[reader]
                if row.step == source:
                    continue
                if row.step is None or axis is None:
                    return None
                if record.steps[row.step].kind == "layer":
                    wanted = self._channel_axis(row.step, operations[at].results, is_input=True)
                    if axis != wanted or not self._is_target(row.step):
                        return None
                    fed.add(row.step)
                elif row.axes is not None and axis in row.axes and len(row.reads) == 1:
                    passed.add(row.step)
                    pending.append((reader, row.axes.index(axis)))
                else:
                    return None
        is_sole = all(other in passed for step in fed for other, _ in record.steps[step].inputs)
        return fed if is_sole else None

    def _is_target(self, step: int) -> bool:
        call = self._record.steps[step].call
        index = self._record.calls[call].module
        by_class = is_of_class(self._record.modules[index], self._pattern)
        is_plain = not by_class or self._behaviour.is_like(call, self._pattern)
        return index in self._targets and is_plain and self._is_separate(step)

    def _is_separate(self, step: int) -> bool:
        """Whether its weights can be changed without changing another layer."""
        call = self._record.calls[self._record.steps[step].call]
        return not call.functional and not self._record.is_tied(call.module)

    def _channel_axis(
        self, step: int, results: Sequence[TensorType], *, is_input: bool = False
    ) -> int | None:
        record, call = self._record, self._record.steps[step].call
        shape: Shape = results[0].shape or () if results else ()
        weights = [record.weights[at].shape or () for at in record.module_of(call).weights]
        if self._behaviour.is_stock(call, "_ConvNd") and weights:
            return len(shape) - len(weights[0]) + 1
        if self._behaviour.is_stock(call, *_CHANNELS_FIRST):
            return 1
        if is_input or not weights or self._behaviour.is_stock(call, "Linear", "Embedding"):
            return len(shape) - 1
        # A norm of another class has one weight for each channel, and those come last if they can.
        channels = max(weights[0], default=1)
        return next((at for at in reversed(range(len(shape))) if shape[at] == channels), None)

    def _object(self, step: int) -> int:
        return self._record.module_of(self._record.steps[step].call).same
