"""Note how the code in a probe compares sizes, so that further probes can find its branches.

Probes at the lengths 24 and 96 both miss the padding in

    if 26 <= x.size(1) < 64:
        x = pad_to(x, 64)

But 24 is below the first number that it is compared with, and 96 is above it. So `probes.py` knows
that a branch begins between the two, and bisects until it has probed both sides of that point.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing.standalone.numbers import (
    Symbolic,
    SymbolicFloat,
    SymbolicInt,
    is_symbolic,
    plain,
    shadow,
    shadow_conversions,
)
from modflow.tracing.recording import call_site
from modflow.undo import UndoLog


class _Periodic(SymbolicInt):
    """A number such as `8 - n % 8`. It rises and falls with a size, which defeats bisection."""


class _Remainder(_Periodic):
    """A number such as `n % 8`. Probes at 8 and at two neighbouring sizes show it as zero and not."""


class Comparisons:
    """The `Follower` of the symbolic sizes in one probe.

    Attributes:
        signs: For each comparison, -1, 0 or 1 as its first number was less, equal or greater.
        fixed: The numbers whose uses cannot be followed, as in `range(n)` or `n % 64 > 40`.
        divisors: The 8 of each `n % 8`, which is a size worth a probe.
    """

    def __init__(self) -> None:
        self.signs, self.fixed, self.divisors = list[int](), list[float](), set[int]()

    def track(self, value: Any) -> Any:
        """Return a number or a shape with symbolic numbers, and any other value as it is."""
        if type(value) is torch.Size:
            return torch.Size(map(self.track, value))
        kind = {int: SymbolicInt, float: SymbolicFloat}.get(type(value))
        return kind(value, None, frozenset(), self) if kind else value

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        numbers = plain(operands)
        value = function(*numbers)
        if function is operator.mod and type(operands[1]) is int:
            self.divisors.add(operands[1])
        is_periodic = all(isinstance(each, _Periodic) for each in filter(is_symbolic, operands))
        if type(value) is int and (is_periodic or function is operator.mod):
            kind = _Remainder if function is operator.mod else _Periodic
            return kind(value, None, frozenset(), self)
        if is_periodic and not _compares_a_remainder_with_zero(operands):
            self.fixed += numbers
        elif not is_periodic and type(value) is bool and len(numbers) == 2:
            self.signs.append((numbers[0] > numbers[1]) - (numbers[0] < numbers[1]))
        return self.track(value)

    def fix(self, number: Symbolic, *, is_key: bool = False, what: str | None = None) -> None:
        self.fixed.append(number.value)


def _compares_a_remainder_with_zero(operands: tuple[Any, ...]) -> bool:
    return type(operands[0]) is _Remainder and type(operands[-1]) is int and operands[-1] == 0


def shadow_builtins(model: nn.Module, log: UndoLog) -> None:
    """Keep sizes symbolic through `len`, `int` and the like, in the files of a model's modules."""
    methods = {inspect.unwrap(type(module).forward) for module in model.modules()}
    spaces = {
        id(method.__globals__): method.__globals__
        for method in filter(inspect.isfunction, methods)
        if call_site.is_users_file(method.__code__.co_filename)
    }
    for space in spaces.values():
        shadow_conversions(space, log)
        for original, stand_in in ((len, _length), (isinstance, _is_instance)):
            if space.get(original.__name__, original) is original:
                shadow(space, original.__name__, stand_in, log)


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.dim() else len(value)


def _is_instance(value: Any, kind: Any) -> bool:
    """Hide that a size is a `torch.SymInt`, since code may then take a branch meant for export."""
    return isinstance(value.value if is_symbolic(value) else value, kind)
