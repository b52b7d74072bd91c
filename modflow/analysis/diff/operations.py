"""Compare the ops of two traces, within each module call that both models have.

Row numbers cannot be compared, because one added op shifts all later rows. So each op is assigned
to a call that both models have, its owner, and each operand is identified by where it comes from:
an input, a weight, the n-th op of the same owner, or the n-th result that another owner passes on.
The two lists of ops of each owner are then compared in order, up to the first difference.

`a(x) - b(x)` and `b(x) - a(x)` have the same layers and edges. But the first operand of `sub` comes
from `a` in one and from `b` in the other, which is reported as `sub of a, b → sub of b, a`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from modflow.analysis.diff.spellings import usual_spelling, without_brackets
from modflow.analysis.diff.tolerance import Tolerance
from modflow.record import Operation, Record, Result
from modflow.wording import shapes_text, shorten

_LONGEST_VALUE = 40  # The most characters that are printed of a list argument.


@dataclass(frozen=True)
class OpDifference:
    """The first differing op of a module call."""

    texts: tuple[str, str]  # Its description in the first and in the second model.
    source: str | None  # Its line in the second model, or in the first if only that has the op.
    record: Record  # That model's record, and the step in it that the op belongs to.
    step: int | None


@dataclass(frozen=True)
class _Origin:
    """Where an operand comes from: a `key` to compare between the models, and a `name` to print.

    `key` is None if the origin has no counterpart in the other model. It then matches any origin.
    """

    key: Hashable
    name: str

    def differs_from(self, other: _Origin) -> bool:
        return None not in (self.key, other.key) and self.key != other.key


@dataclass
class _Op:
    """An op with the origins of its operands, and of the in-place writes that it reads."""

    row: Operation
    arguments: dict[str, Any]  # In their usual spelling, and without those that are ignored.
    operands: list[_Origin]
    writers: list[_Origin]


def differing_ops(
    a: Record,
    b: Record,
    calls: Mapping[int, int],
    nodes: Mapping[str, str],
    explained: Collection[int],
    tolerance: Tolerance,
) -> Iterator[tuple[str, OpDifference]]:
    """Yield the first differing op of each call, after the name of the module that ran it.

    Args:
        calls: Maps each call of `a` that both models have to the call of `b`.
        nodes: Maps the name of each node of `a` that both models have to its name in `b`.
        explained: Calls of `b` to skip, because a reported node accounts for their differences.
    """
    before = _ComparableOps(a, calls, nodes, tolerance).ops
    same_calls, same_nodes = {at: at for at in calls.values()}, {n: n for n in nodes.values()}
    after = _ComparableOps(b, same_calls, same_nodes, tolerance).ops
    for call in sorted(set(calls.values()).difference(explained)):
        for old, new in zip_longest(before.get(call, ()), after.get(call, ())):
            if texts := _describe_difference(old, new, tolerance):
                record, row = (b, new.row) if new else (a, old.row)
                module = record.calls[row.call].id if row.call else record.name
                # An output is no op, so an op that is compared with one is only in the first model.
                if old and old.row.kind != "output" and row.kind == "output":
                    record, row = a, old.row
                yield module, OpDifference(texts, row.source, record, row.step)
                break


class _ComparableOps:
    """Prepares one record's ops for the comparison.

    `ops` lists the ops of each owner, keyed by the owner's call in the second record. `calls` and
    `nodes` translate this record's calls and node names to those of the second record.
    """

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
        # A layer that the other model lacks has no owner, since it is reported as added or removed.
        # The ops of any other such call belong to its caller, so that `nn.ReLU` equals `F.relu`.
        owners: list[int | None] = []
        for at, call in enumerate(record.calls):
            inherited = calls[min(calls)] if call.parent is None else owners[call.parent]
            owners.append(
                calls.get(at, None if record.module_of(at).role == "layer" else inherited)
            )
        self._owners = owners
        self._places: dict[int, int] = {}  # Each row's position among the ops of its owner.
        # Each row's position among the results that its owner passes to other calls or outputs.
        self._exports: dict[int, int] = {}
        counts: dict[int | None, int] = {}
        used = self._used_rows()
        for at, row in enumerate(rows):
            owner = owners[row.call]
            if at not in used or self._is_ignored_cast(row):
                continue
            readers = (rows[reader] for reader in self._readers(at) if reader in used)
            if any(owners[each.call] != owner or each.kind == "output" for each in readers):
                self._exports[at] = counts[owner] = counts.get(owner, 0) + 1
            if owner is not None and row.kind in ("op", "function", "output"):
                arguments, order = usual_spelling(row, rows)
                arguments = {
                    k: v for k, v in arguments.items() if k not in tolerance.ignored_arguments
                }
                by_place = dict(enumerate(row.operands))
                operands = [by_place.get(place) for place in order if place not in row.patterns]
                sources = (
                    [self._origin(each, owner) for each in part] for part in (operands, row.writers)
                )
                ops = self.ops.setdefault(owner, [])
                self._places[at] = len(ops)
                ops.append(_Op(row, arguments, next(sources), next(sources)))

    def _used_rows(self) -> set[int]:
        """Return the rows that contribute to an output or to a layer's result.

        The other rows, such as assertions and counters, are not compared.
        """
        rows, steps = self._rows, self._record.steps
        last = {row.step: at for at, row in enumerate(rows) if row.kind in ("op", "output")}
        used = {at for step, at in last.items() if step is not None and steps[step].kind != "op"}
        for at in reversed(range(len(rows))):
            if at in used:
                used.update(source for source, _ in rows[at].reads)
        return used

    def _readers(self, at: int) -> Iterator[int]:
        """Yield the rows that read row `at`, looking through ignored casts."""
        for reader in self._record.readers.get(at, ()):
            yield from (
                self._readers(reader) if self._is_ignored_cast(self._rows[reader]) else (reader,)
            )

    def _is_ignored_cast(self, row: Operation) -> bool:
        """Return whether dtypes are ignored and the op keeps its operand's shape and axes.

        A model in one dtype may have a cast where the same model in another dtype needs none.
        """
        if (
            self._tolerance.compares_dtypes
            or row.axes is None
            or row.detaches
            or len(row.reads) != 1
        ):
            return False
        source, slot = row.reads[0]
        before = [each.shape for each in self._rows[source].results[slot : slot + 1]]
        return before == [row.results[0].shape] and all(
            axis == at or size == 1
            for at, (axis, size) in enumerate(zip(row.axes, before[0] or (), strict=False))
        )

    def _origin(self, result: Result | None, owner: int) -> _Origin:
        """Return where `result` comes from, as seen from an op of the call `owner`."""
        if result is None:
            return _Origin(None, "?")
        record, (at, slot) = self._record, result
        row = self._rows[at]
        if self._is_ignored_cast(row):
            return self._origin(row.reads[0], owner)
        step = record.steps[row.step] if row.step is not None else None
        if step and step.kind in ("input", "parameter"):
            return _Origin(self._nodes.get(step.name), step.name)
        if row.kind in ("weight", "buffer"):
            path = (record.weights if row.kind == "weight" else record.buffers)[row.held or 0].path
            is_tied = (
                row.kind == "weight" and record.memory_of(row.held or 0) in record.shared_memory
            )
            name = (path or "").rpartition(".")[2]
            return _Origin(None if is_tied else (row.kind, name), path or row.kind)
        if row.kind == "constant":
            return _Origin(row.kind, "a constant")
        name = step.name if step and step.kind != "op" else row.name
        origin = self._owners[row.call]
        if origin == owner:
            return _Origin((self._places.get(at), slot), name)
        is_known = origin is not None and self._is_common(row.call)
        return _Origin((origin, self._exports.get(at), slot) if is_known else None, name)

    def _is_common(self, call: int) -> bool:
        """Return whether both models have this call or, for a stateless module, its caller."""
        record = self._record
        while call and record.module_of(call).role == "leaf":
            call = record.calls[call].parent or 0
        parent = record.calls[call].parent
        return parent is None or self._owners[call] != self._owners[parent]


def _describe_difference(
    old: _Op | None, new: _Op | None, tolerance: Tolerance
) -> tuple[str, str] | None:
    """Return the texts for before and after of the first way in which two ops differ, or None.

    The order is: name, arguments, operands, gradients, dtypes and shapes. `old` or `new` is None
    where one model has run out of ops.
    """
    if old is None or new is None or old.row.kind != new.row.kind:
        return _name(old), _name(new)
    before, after, name = old.row, new.row, _name(new)
    if _name(old) != name:
        return _name(old), name
    for key in old.arguments | new.arguments:
        values = [each.arguments.get(key, "default") for each in (old, new)]
        if not tolerance.same(*map(without_brackets, values)):
            return (
                f"{name} {key}={argument_text(values[0])}",
                f"{name} {key}={argument_text(values[1])}",
            )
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
    if tolerance.compares_dtypes and dtypes[0] != dtypes[1]:
        return f"{name} in {dtypes[0]}", f"{name} in {dtypes[1]}"
    shapes = [[each.shape or () for each in row.results] for row in (before, after)]
    if not tolerance.same(*shapes):
        return f"{name} to {shapes_text(shapes[0])}", f"{name} to {shapes_text(shapes[1])}"
    return None


def _name(op: _Op | None) -> str:
    """Return the name under which an op is compared and printed, or "nothing" for a missing op."""
    if op is None:
        return "nothing"
    # The prefix is dropped, because the import path of an `autograd.Function` may have changed.
    return "output" if op.row.kind == "output" else op.row.name.rpartition(".")[2]


def _with_gradients(row: Operation) -> str:
    return row.name + ("" if row.grad_enabled and not row.detaches else " without gradients")


def argument_text(value: Any) -> str:
    """Return a short text for an argument as the record stores it, such as `(1, 2)` or `1:5`."""
    if isinstance(value, list):
        return shorten(f"({', '.join(map(argument_text, value))})", _LONGEST_VALUE)
    if isinstance(value, dict) and "slice" in value:
        return ":".join(
            "" if part is None else argument_text(part) for part in value["slice"]
        ).removesuffix(":")
    return "a tensor" if isinstance(value, dict) else str(value)
