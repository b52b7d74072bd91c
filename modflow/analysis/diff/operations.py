"""Comparing what two traces compute, op by op, within each module call that both have."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from modflow.analysis.diff.tolerance import Tolerance
from modflow.record import Operation, Record, Result
from modflow.wording import shapes_text, shorten

_LONGEST_VALUE = 40  # characters


@dataclass(frozen=True)
class _Source:
    """Where an operand comes from. `key` is None if the other model has no such place."""

    key: Hashable
    name: str

    def differs_from(self, other: _Source) -> bool:
        return None not in (self.key, other.key) and self.key != other.key


@dataclass
class _Op:
    row: Operation
    operands: list[_Source]
    writers: list[_Source]


def differing_ops(
    a: Record,
    b: Record,
    calls: Mapping[int, int],
    nodes: Mapping[str, str],
    explained: Collection[int],
    tolerance: Tolerance,
) -> Iterator[tuple[str, tuple[str, str]]]:
    """The first difference in each call, unless it is one of `b`'s that are `explained` already."""
    before = _Side(a, calls, nodes, tolerance).ops
    same_calls, same_nodes = {at: at for at in calls.values()}, {n: n for n in nodes.values()}
    after = _Side(b, same_calls, same_nodes, tolerance).ops
    for call in sorted(set(calls.values()).difference(explained)):
        for old, new in zip_longest(before.get(call, ()), after.get(call, ())):
            if texts := _difference(old, new, tolerance):
                record, row = (b, new.row) if new else (a, old.row)
                yield record.calls[row.call].id if row.call else record.name, texts
                break


class _Side:
    """One record's ops, by the call in the second record to which they belong."""

    def __init__(
        self,
        record: Record,
        calls: Mapping[int, int],
        nodes: Mapping[str, str],
        tolerance: Tolerance,
    ) -> None:
        self.ops: dict[int, list[_Op]] = {}
        self._record, self._nodes, self._tolerance = record, nodes, tolerance
        self._rows = rows = record.operations or []
        # A call that the other model lacks: with a layer it is reported as such, and else its ops
        # count as its caller's, so that `nn.ReLU` equals `F.relu`.
        owners: list[int | None] = []
        for at, call in enumerate(record.calls):
            inherited = calls[min(calls)] if call.parent is None else owners[call.parent]
            owners.append(
                calls.get(at, None if record.module_of(at).role == "layer" else inherited)
            )
        self._owners = owners
        self._places: dict[int, int] = {}  # among the ops of its owner
        self._exports: dict[int, int] = {}  # among those of its owner's that others read
        counts: dict[int | None, int] = {}
        used = self._used()
        for at, row in enumerate(rows):
            owner = owners[row.call]
            if at not in used or self._is_cast(row):
                continue
            readers = (rows[reader] for reader in self._readers(at) if reader in used)
            if any(owners[each.call] != owner or each.kind == "output" for each in readers):
                self._exports[at] = counts[owner] = counts.get(owner, 0) + 1
            if owner is not None and row.kind in ("op", "function", "output"):
                operands = [
                    each for place, each in enumerate(row.operands) if place not in row.patterns
                ]
                sources = (
                    [self._source(each, owner) for each in part] for part in (operands, row.writers)
                )
                ops = self.ops.setdefault(owner, [])
                self._places[at] = len(ops)
                ops.append(_Op(row, next(sources), next(sources)))

    def _used(self) -> set[int]:
        """The rows that reach an output or a layer's result. The rest only check or count."""
        rows, steps = self._rows, self._record.steps
        last = {row.step: at for at, row in enumerate(rows) if row.kind in ("op", "output")}
        used = {at for step, at in last.items() if step is not None and steps[step].kind != "op"}
        for at in reversed(range(len(rows))):
            if at in used:
                used.update(source for source, _ in rows[at].reads)
        return used

    def _readers(self, at: int) -> Iterator[int]:
        for reader in self._record.readers.get(at, ()):
            yield from self._readers(reader) if self._is_cast(self._rows[reader]) else (reader,)

    def _is_cast(self, row: Operation) -> bool:
        """With dtypes ignored, one model may have a cast where the other needs none."""
        if self._tolerance.sees_dtypes or row.axes is None or row.detaches or len(row.reads) != 1:
            return False
        source, slot = row.reads[0]
        before = [each.shape for each in self._rows[source].results[slot : slot + 1]]
        return before == [row.results[0].shape] and all(
            axis == at or size == 1
            for at, (axis, size) in enumerate(zip(row.axes, before[0] or (), strict=False))
        )

    def _source(self, result: Result | None, owner: int) -> _Source:
        if result is None:
            return _Source(None, "?")
        record, (at, slot) = self._record, result
        row = self._rows[at]
        if self._is_cast(row):
            return self._source(row.reads[0], owner)
        step = record.steps[row.step] if row.step is not None else None
        if step and step.kind in ("input", "parameter"):
            return _Source(self._nodes.get(step.name), step.name)
        if row.kind in ("weight", "buffer"):
            path = (record.weights if row.kind == "weight" else record.buffers)[row.held or 0].path
            is_tied = (
                row.kind == "weight" and record.memory_of(row.held or 0) in record.shared_memory
            )
            name = (path or "").rpartition(".")[2]
            return _Source(None if is_tied else (row.kind, name), path or row.kind)
        if row.kind == "constant":
            return _Source(row.kind, "a constant")
        name = step.name if step and step.kind != "op" else row.name
        origin = self._owners[row.call]
        if origin == owner:
            return _Source((self._places.get(at), slot), name)
        is_known = origin is not None and self._is_common(row.call)
        return _Source((origin, self._exports.get(at), slot) if is_known else None, name)

    def _is_common(self, call: int) -> bool:
        """Whether the nearest call that is more than an activation is in both models."""
        record = self._record
        while call and record.module_of(call).role == "leaf":
            call = record.calls[call].parent or 0
        parent = record.calls[call].parent
        return parent is None or self._owners[call] != self._owners[parent]


def _difference(old: _Op | None, new: _Op | None, tolerance: Tolerance) -> tuple[str, str] | None:
    if old is None or new is None or old.row.kind != new.row.kind:
        return _name(old), _name(new)
    before, after, name = old.row, new.row, _name(new)
    if _name(old) != name:
        return _name(old), name
    arguments = [_plain_arguments(row, tolerance) for row in (before, after)]
    for key in arguments[0] | arguments[1]:
        values = [each.get(key, "default") for each in arguments]
        if not tolerance.same(*values):
            return f"{name} {key}={_text(values[0])}", f"{name} {key}={_text(values[1])}"
    for first, second, word in (
        (old.operands, new.operands, "of"),
        (old.writers, new.writers, "after"),
    ):
        pairs = zip(first, second, strict=False)
        if len(first) != len(second) or any(x.differs_from(y) for x, y in pairs):
            texts = (
                ", ".join(source.name for source in each) or "nothing" for each in (first, second)
            )
            return f"{name} {word} {next(texts)}", f"{name} {word} {next(texts)}"
    if (before.grad_enabled, before.detaches) != (after.grad_enabled, after.detaches):
        return _with_gradients(before), _with_gradients(after)
    dtypes = [", ".join(str(each.dtype) for each in row.results) for row in (before, after)]
    if tolerance.sees_dtypes and dtypes[0] != dtypes[1]:
        return f"{name} in {dtypes[0]}", f"{name} in {dtypes[1]}"
    shapes = [[each.shape or () for each in row.results] for row in (before, after)]
    if not tolerance.same(*shapes):
        return f"{name} to {shapes_text(shapes[0])}", f"{name} to {shapes_text(shapes[1])}"
    return None


def _name(op: _Op | None) -> str:
    if op is None:
        return "nothing"
    # An `autograd.Function` may have been imported another way.
    return "output" if op.row.kind == "output" else op.row.name.rpartition(".")[2]


def _with_gradients(row: Operation) -> str:
    return row.name + ("" if row.grad_enabled and not row.detaches else " without gradients")


def _plain_arguments(row: Operation, tolerance: Tolerance) -> dict[str, Any]:
    return {k: v for k, v in (row.arguments or {}).items() if k not in tolerance.unseen_arguments}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return shorten(f"({', '.join(map(_text, value))})", _LONGEST_VALUE)
    if isinstance(value, dict) and "slice" in value:
        return ":".join(
            "" if part is None else _text(part) for part in value["slice"]
        ).removesuffix(":")
    return "a tensor" if isinstance(value, dict) else str(value)
