"""Find the modules whose output channels feed only layers of a given kind (`LayerGraph.fanouts`).

Quantization methods such as SmoothQuant multiply a norm's output channels by a scale, and divide
the input channels of the next layers by the same scale. The model's output stays the same only if
nothing else sees the scaled values. So the search follows a source's results forward, and tracks
the axis on which the channels lie. It may pass only through ops that rearrange values and keep that
axis whole, and every path must end at a target that reads this axis as its channels.

With `y = norm(x)`, the code `q(y), k(y)` gives `{"norm": ["q", "k"]}`. The code `q(y) + y` gives
nothing, because the addition would see the scale too.
"""

from __future__ import annotations

from collections.abc import Sequence

from ubelt import group_items

from modflow.analysis.behaviour import CallInspector, run_inside_layers
from modflow.analysis.patterns import Pattern, is_of_class, select_modules
from modflow.record import Record, Shape, TensorType

_CHANNELS_FIRST = ("_ConvNd", "_NormBase", "GroupNorm")


def fanouts(record: Record, source: Pattern, target: Pattern) -> dict[str, list[str]]:
    """Return the path of each safe `source` module, with the paths of the targets that it feeds."""
    record.require_ops("fanouts")
    finder = _TargetFinder(record, select_modules(record, target, may_be_absent=True), target)
    sources, found = select_modules(record, source, may_be_absent=True), {}
    for steps in finder.steps_of.values():
        index = record.calls[record.steps[steps[0]].call].module
        path = record.modules[index].path
        if index in sources and path and (targets := finder.targets_of(steps)):
            found[path] = targets
    return found


class _TargetFinder:
    """Follows the results of layers to the targets that they feed.

    `targets` holds the rows of `record.modules` that `pattern` selects. `steps_of` lists the steps
    of each layer, keyed by module object, so that a module with two paths has one entry.
    """

    def __init__(self, record: Record, targets: set[int], pattern: Pattern) -> None:
        self._record, self._targets, self._pattern = record, targets, pattern
        self._operations, self._inspector = record.operations or [], CallInspector(record)
        self._inside_layers = run_inside_layers(record)
        layers = [at for at, step in enumerate(record.steps) if step.kind == "layer"]
        self.steps_of: dict[int, list[int]] = group_items(layers, self._module_object)
        ops = [at for at, row in enumerate(self._operations) if row.kind in ("op", "function")]
        self._rows_of: dict[int | None, list[int]] = group_items(
            ops, lambda at: self._operations[at].step
        )

    def targets_of(self, steps: list[int]) -> list[str] | None:
        """Return the paths of the targets that one module's steps feed, or None if it is unsafe."""
        fed: set[int] = set()
        for step in steps:
            reached = self._reached_targets(step) if self._owns_weights(step) else None
            if reached is None:
                return None
            fed |= reached
        if any(not fed.issuperset(self.steps_of[self._module_object(step)]) for step in fed):
            return None  # A target is also called on a tensor that would not be scaled.
        modules = (self._record.module_of(self._record.steps[step].call) for step in sorted(fed))
        return list(dict.fromkeys(module.path or "" for module in modules))

    def _reached_targets(self, source: int) -> set[int] | None:
        """Return the target steps that the step `source` feeds.

        Return None if its results also go elsewhere, if its channels are split or land on the wrong
        axis, or if one of the targets has another input.
        """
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
        has_no_other_input = all(
            other in passed for step in fed for other, _ in record.steps[step].inputs
        )
        return fed if has_no_other_input else None

    def _is_target(self, step: int) -> bool:
        """Return whether a layer step is a selected target whose weights can absorb a scale."""
        call = self._record.steps[step].call
        index = self._record.calls[call].module
        by_class = is_of_class(self._record.modules[index], self._pattern)
        is_plain = not by_class or self._inspector.behaves_like(call, self._pattern)
        return index in self._targets and is_plain and self._owns_weights(step)

    def _owns_weights(self, step: int) -> bool:
        """Return whether a layer's weights can be changed without affecting another layer."""
        call = self._record.calls[self._record.steps[step].call]
        is_shared = self._module_object(step) in self._inside_layers
        return not (call.functional or is_shared or self._record.is_tied(call.module))

    def _channel_axis(
        self, step: int, results: Sequence[TensorType], *, is_input: bool = False
    ) -> int | None:
        """Return the axis of `results[0]` on which a layer has its channels, or None if unknown.

        `results` are the layer's own results or, with `is_input`, those of the op that feeds it.
        """
        record, call = self._record, self._record.steps[step].call
        shape: Shape = results[0].shape or () if results else ()
        weights = [record.weights[at].shape or () for at in record.module_of(call).weights]
        if self._inspector.derives_from_torch(call, "_ConvNd") and weights:
            return len(shape) - len(weights[0]) + 1
        if self._inspector.derives_from_torch(call, *_CHANNELS_FIRST):
            return 1
        if (
            is_input
            or not weights
            or self._inspector.derives_from_torch(call, "Linear", "Embedding")
        ):
            return len(shape) - 1
        # A norm of any other class has one weight per channel. Take the last axis of that size.
        channels = max(weights[0], default=1)
        return next((at for at in reversed(range(len(shape))) if shape[at] == channels), None)

    def _module_object(self, step: int) -> int:
        """Return a key for the module that a step calls, the same under all its paths."""
        return self._record.module_of(self._record.steps[step].call).same
