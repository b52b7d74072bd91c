"""Works out what one call of an op reads and writes, from its arguments that are not tensors.

Most calls in a model repeat an earlier one on other tensors. `x.add_(y, alpha=2)` becomes
`add_(Operand(0), Operand(1), alpha=2)`, which reads both operands and writes to the first,
whichever tensors they are. That pattern is a `Signature`, and `signature_of` builds each one once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modflow.tracing.nested import LITERALS, TENSORS, map_operands
from modflow.tracing.ops.binding import Operand, bind
from modflow.tracing.ops.entry import Op, Reads

# 1, 1.0 and True are equal but give different dtypes, so a cache key must include their types.
_NUMBERS = frozenset({bool, float, complex})
_KEYED_BY_VALUE = LITERALS - _NUMBERS
# These arguments say where or how an op runs, and not what it computes.
_INCIDENTAL = frozenset({"inplace", "device", "non_blocking", "cudnn_enable", "cudnn_enabled"})
_MOST_KEPT = 2**10  # signatures of one op


class Signature:
    """What all calls of one op with the same non-tensor arguments have in common.

    Operands are given by position: 0 is the first tensor that the call was passed.

    Attributes:
        arguments: The arguments by name, with defaults, and with an `Operand` for each tensor.
        is_bound: Whether those names can be relied on: an overload fits, or the op is a view.
        places: The indices in `args` of the tensors, if every other argument is a literal and
            no tensor is nested or a keyword. Otherwise None.
        read: The operands whose values reach the result. `reads_all` is whether all do.
        written: The operands that the call writes to, in place or as `out`.
        updated: The operands that it changes as a side effect, such as running statistics.
            These writes make no edges.
        patterns: The operands that give only a shape, dtype or device.
        sizes: The operands whose values torch uses as sizes, as in `x[:length]` or `zeros(n)`.
        has_index_list: Whether an index is a sequence, an array or a bool, so indexing copies.
        draws: Whether the call draws random numbers.
    """

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        positions = count()

        def operand(item: Any) -> Any:
            return Operand(next(positions)) if isinstance(item, (*TENSORS, Operand)) else item

        args = map_operands(tuple(args), operand, operand)
        kwargs = map_operands(kwargs, operand, operand) if kwargs else {}
        every = range(next(positions))
        parameters, given = bind(op, args, kwargs)
        self.op, self._given, self._pattern = op, given, (args, kwargs)
        self.is_bound = bool(parameters) or op.memory.is_view
        self._defaults = {p.name: p.default for p in parameters if p.default is not ...}
        self.arguments = given | {k: v for k, v in self._defaults.items() if k not in given}
        is_flat = all(type(item) is Operand or _is_literal(item) for item in args)
        is_flat = is_flat and all(map(_is_literal, kwargs.values()))
        self.places = [at for at, a in enumerate(args) if type(a) is Operand] if is_flat else None

        first = next(iter(given), "")
        outs = ["out", *(p.name for p in parameters if p.is_written and p.position is None)]
        targets = [p.name for p in parameters if p.is_written and p.position is not None]
        if op.memory.in_place or given.get("inplace"):
            targets = [first, *targets]
        self.written = self._positions([*targets, *outs])
        self.updated = (
            self._positions(op.memory.updates(self.arguments)) if op.memory.updates else ()
        )

        unread = self._positions(outs)
        if op.reads is Reads.FIRST:
            unread = tuple(every[1:])
        elif op.reads is Reads.ALL_BUT_FIRST or (
            op.memory.in_place and op.memory.overwrites and op.memory.overwrites(self.arguments)
        ):
            unread += self._positions([first])
        self.read = tuple(position for position in every if position not in unread)
        self.patterns = tuple(position for position in unread if position not in self.written)
        self.has_index_list = op.values.check_indices is not None and any(
            isinstance(part, Sequence | np.ndarray | bool)
            for item in args[1:]
            for part in (item if type(item) is tuple else (item,))
        )
        self.reads_all = len(self.read) == len(every)
        numbers = [given.get(each.name) for each in parameters if "int" in each.type]
        slices = [item for item in _flattened(args) if type(item) is slice]
        bounds = [(each.start, each.stop, each.step) for each in slices]
        self.sizes = [
            item.position for item in _flattened((numbers, bounds)) if type(item) is Operand
        ]
        is_random = op.values.is_random and not _has_a_rate_of_zero(self.arguments)
        is_training = self.arguments.get("training", self.arguments.get("train", True))
        self.draws = is_random and bool(is_training)

    def with_arguments(self, change: Callable[[Any], Any]) -> Signature:
        """Return the signature of the same op with other non-tensor arguments.

        `change` takes and returns the pair `(args, kwargs)`, and must keep the operands.
        """
        return Signature(self.op, *change(self._pattern))

    def named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the arguments by name, with `tensors` in place of the operands."""
        return {name: _with_tensors(item, tensors) for name, item in self.arguments.items()}

    def spelled(self, operands: Sequence[Any], other: Callable[[Any], Any]) -> Any:
        """Return the call's `args` and `kwargs`, with `operands` in place of its tensors.

        Each argument that is neither a tensor nor a literal is replaced by `other(argument)`.
        """
        return map_operands(
            self._pattern,
            other,
            lambda item: operands[item.position] if type(item) is Operand else other(item),
        )

    @cached_property
    def plain_arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults and affect the result, as JSON values."""
        plain = {
            name: value
            for name, given in self._given.items()
            if name not in _INCIDENTAL and not name.startswith("_")
            if (value := _to_json(given)) != _to_json(self._defaults.get(name))
        }
        return plain | {"reflected": True} if self.op.spelling.is_reflected else plain

    def _positions(self, names: Iterable[str]) -> tuple[int, ...]:
        """Return the positions of the operands that were passed for these parameters."""
        found: dict[int, None] = {}
        for name in names:
            given = self._given.get(name)
            for item in given if isinstance(given, tuple | list) else (given,):
                if type(item) is Operand:
                    found[item.position] = None
        return tuple(found)


def signature_of(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    """Return a call's signature, and its tensors in order.

    How plain arguments bind follows from the op's schema alone, so a signature is kept for as long
    as its `Op`. It holds no tensor. One that holds some other object is not kept.
    """
    tensors: list[Any] = []
    key = _cache_key(args, tensors, [])
    if kwargs:
        key = _cache_key(kwargs.values(), tensors, [key, *kwargs])
    known = op.signatures
    signature = known.get(key)
    if signature is None:
        signature = Signature(op, args, kwargs)
        if not any(type(item) is object for item in _flattened(key)):
            if len(known) >= _MOST_KEPT:
                known.clear()
            known[key] = signature
    return signature, tensors


def _cache_key(values: Iterable[Any], tensors: list[Any], key: list[Any]) -> tuple[Any, ...]:
    """Extend `key` with the arguments and return it as a tuple. Append the tensors to `tensors`.

    This runs for every op, so it walks the arguments itself. It must meet the tensors in the same
    order as `map_operands` does.
    """
    for value in values:
        kind = type(value)
        if kind in _KEYED_BY_VALUE:
            key.append(value)
        elif kind in _NUMBERS:
            key.append((kind, value or str(value)))  # 0.0 equals -0.0
        elif kind is tuple:
            key.append(_cache_key(value, tensors, [tuple]))
        elif isinstance(value, TENSORS):
            tensors.append(value)
            key.append(Tensor)
        elif isinstance(value, (tuple, list)):
            key.append(_cache_key(value, tensors, [kind]))
        elif kind is slice:
            key.append(_cache_key((value.start, value.stop, value.step), tensors, [slice]))
        elif isinstance(value, dict):
            key.append(_cache_key(value.values(), tensors, [dict, *value]))
        else:
            key.append(object())  # It equals nothing else, so this call is never a cache hit.
    return tuple(key)


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _flattened(value)
        else:
            yield value


def _is_literal(value: Any) -> bool:
    return type(value) in LITERALS or (type(value) is tuple and all(map(_is_literal, value)))


def _has_a_rate_of_zero(arguments: dict[str, Any]) -> bool:
    """Tell whether an op such as dropout draws nothing in either mode."""
    rates = (arguments.get(name) for name in ("dropout", "dropout_p", "p"))
    return any(type(rate) in (int, float) and not rate for rate in rates)


def _with_tensors(value: Any, tensors: Sequence[Any]) -> Any:
    kind = type(value)
    if kind is Operand:
        return tensors[value.position]
    if kind is tuple or kind is list:
        return kind([_with_tensors(item, tensors) for item in value])
    return value


def _to_json(value: Any) -> Any:
    """Return an argument as a JSON value. An object that has no such form becomes its name."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is Operand:
        return {"operand": value.position}
    if isinstance(value, float | np.number):
        number = value.item() if isinstance(value, np.number) else value
        return number if not isinstance(number, complex) and math.isfinite(number) else str(number)
    if isinstance(value, tuple | list):
        return list(map(_to_json, value))
    if kind is slice:
        return {"slice": _to_json((value.start, value.stop, value.step))}
    if kind is torch.device:
        return "device"
    if kind in LITERALS:
        return "..." if value is ... else str(value).removeprefix("torch.")
    return f"<{getattr(value, '__name__', kind.__name__)}>"
