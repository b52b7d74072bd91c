"""Find the values of a run that are computed from weights alone, and which weights are in them.

A model seldom passes a weight straight to an op. It may transpose it, join three biases or divide
by a norm first. Such a value is *prepared*. For `F.linear(x, torch.cat([self.q, self.k]) * 2)`, the
second operand is prepared from `q` and `k`, and each of them has gone through `mul`.

A weight is a parameter here, or a floating-point buffer that the state dict holds. Other buffers,
such as masks and indices, count as constants.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modflow.analysis.matching.moves import JOINS, Labels, is_move, move
from modflow.analysis.matching.operands import (
    is_second_term,
    shape_of,
)
from modflow.record import Operation, Record, Result, Weight


class Held(NamedTuple):
    """One of a model's tensors, as a row of the record's `weights` or `buffers`."""

    kind: str  # "weight" or "buffer"
    row: int


class Origin(NamedTuple):
    """How a weight gets into a prepared value."""

    row: int  # the operation that stands for the weight itself
    arithmetic: tuple[str, ...] = ()  # the ops on its way, but for moves; "neg" if it is subtracted


class Weights:
    """A record's weights, and the values that are prepared from them.

    Attributes:
        prepared: The weights in each prepared operation. It grows as `visit` is called in order.
    """

    def __init__(self, record: Record) -> None:
        self.record, self.rows = record, record.operations or []
        self.prepared: dict[int, dict[Held, Origin]] = {}

    def info(self, held: Held) -> Weight:
        return (self.record.weights if held.kind == "weight" else self.record.buffers)[held.row]

    @cached_property
    def holders(self) -> dict[Held, list[tuple[int, str]]]:
        """Each tensor of the state dict, with the modules that hold it and their names for it."""
        found: dict[Held, list[tuple[int, str]]] = {}
        for at, module in enumerate(self.record.modules):
            tensors = [Held("weight", row) for row in module.weights]
            tensors += [Held("buffer", row) for row in module.buffers]
            for held, name in zip(tensors, module.names or (), strict=False):
                if module.path is not None and name not in (module.unsaved or ()):
                    found.setdefault(held, []).append((at, name))
        return found

    def keys(self, held: Held) -> list[str]:
        """Return a tensor's keys in the state dict. A tied tensor has several."""
        modules = self.record.modules
        return [f"{modules[at].path}.{name}".lstrip(".") for at, name in self.holders.get(held, ())]

    def visit(self, at: int) -> None:
        """Note the weights in an operation that reads nothing but weights and constants."""
        row = self.rows[at]
        is_float = any("float" in (each.dtype or "") for each in row.results)
        found: dict[Held, Origin] = {}
        if row.held is not None:
            held = Held(row.kind, row.held)
            if row.kind == "weight" or (is_float and held in self.holders):
                found[held] = Origin(at)
        for read in row.reads:
            names: tuple[str, ...] = (row.name,)
            if is_move(row) or row.name in JOINS:
                names = ()
            elif row.name == "sub" and is_second_term(row, read):
                names = ("neg",)
            for held, origin in self.prepared.get(read[0], {}).items():
                if is_float or held.kind == "weight":  # `mask == 0` is a constant.
                    found.setdefault(held, Origin(origin.row, origin.arithmetic + names))
        if found:
            self.prepared[at] = found

    def labels(self, result: Result, order: Sequence[Held]) -> Labels | None:
        """Return the element of a weight that lies at each place of a prepared value.

        Elements are counted in the flattened and concatenated weights of `order`, and a constant is
        -1. Returns None if the value mixes several weights by arithmetic.
        """
        row, shape = self.rows[result[0]], shape_of(self.record, result)
        if result[0] not in self.prepared:
            return np.broadcast_to(-1, shape)
        if row.held is not None:
            before = order[: order.index(Held(row.kind, row.held))]
            start = sum(self.info(held).size for held in before)
            return np.arange(start, start + math.prod(shape)).reshape(shape)
        if not self.has_layout(result):
            return None
        sources = row.operands if row.name in JOINS else self._prepared_reads(row)
        parts = [self.labels(source, order) for source in sources if source is not None]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        if row.name in JOINS:
            join = np.concatenate if row.name == "cat" else np.stack
            return join([part for part in known if part.size], (row.arguments or {}).get("dim", 0))
        if not is_move(row):
            return known[0]
        moved = move(row, known[0])
        return None if moved is None else moved[result[1]]

    def has_layout(self, result: Result) -> bool:
        """Tell whether each element of a prepared value comes from one element of one weight."""
        row = self.rows[result[0]]
        reads = self._prepared_reads(row)
        if reads and row.name not in JOINS and not is_move(row):
            shapes = {shape_of(self.record, each) for each in (result, *reads)}
            if len(reads) > 1 or len(shapes) > 1:
                return False
        return all(map(self.has_layout, reads))

    def spelling(self, result: Result) -> Hashable:
        """Return a value that is equal for two prepared values if they are made by the same ops."""
        row = self.rows[result[0]]
        sources = tuple(map(self.spelling, self._prepared_reads(row)))
        arguments = {k: v for k, v in (row.arguments or {}).items() if k != "dtype"}
        return row.name, str(arguments), result[1], shape_of(self.record, result), sources

    def _prepared_reads(self, row: Operation) -> list[Result]:
        return [read for read in dict.fromkeys(row.reads) if read[0] in self.prepared]
