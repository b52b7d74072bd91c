"""Find the sizes at which a model takes another branch, so that `probes.py` can try those too.

Probes at the lengths 24 and 96 both miss the padding in

    if 26 <= x.size(1) < 64:
        x = pad_to(x, 64)

A *scout* is a run on `meta` that records how each comparison of a size comes out. `26 <= n` is
false at 24 and true at 96, so bisection can find where its answer changes.

A scout only proposes sizes, and gives no samples: its sizes are of a subclass of `int`, for which
the model might act differently. It does not see a size that has become a float or a plain `int`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from modflow.editing.standalone.probe_modes import MetaRun
from modflow.tracing import ops
from modflow.tracing.recording import call_site


class Scout(MetaRun):
    """A run on `meta` that records what the code does with the sizes that it reads.

    Attributes:
        signs: For each comparison, -1, 0 or 1 as the size was less, equal or greater.
        divisions: The two numbers of each `n % 8`, without their signs.
        is_over: Whether the run has ended. A size that the model has kept then acts as an `int`.
    """

    def __init__(self, answer: bool, device: torch.device, max_work: int) -> None:
        super().__init__(answer, device, max_work)
        self.signs, self.divisions, self.is_over = list[int](), set[tuple[int, int]](), False

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return super().__call__(function, *args)
        finally:
            self.is_over = True

    def differs_from(self, other: Scout) -> bool:
        """Compare the signs as far as both runs got, since a run that fails ends early."""
        return any(map(operator.ne, self.signs, other.signs))

    def sizes_around_multiples(self, size: int) -> Iterator[int]:
        """Yield sizes near this run's at which a remainder should be zero, or at its largest."""
        for number, divisor in self.divisions:
            stride = max(1, round(size / number))  # The number may be a size after a strided layer.
            below = size - number % divisor * stride
            for multiple in (below, below + divisor * stride):
                yield from (multiple, multiple - stride)

    def watched(self, value: Any) -> Any:
        """Return an integer or a shape with `_Size`s, and any other value as it is."""
        if type(value) is torch.Size:
            return torch.Size(map(self.watched, value))
        if type(value) is int and not self.is_over:
            value = _Size(value)
            value.scout = self
        return value

    def _carry_out(self, op: ops.Op, call: Any, tensors: list[Tensor]) -> Any:
        result = super()._carry_out(op, call, tensors)
        is_watched = op.kind is ops.Kind.SIZE and not call_site.is_in_torch_internals()
        return self.watched(result) if is_watched else result


class _Size(int):
    """An `int` that reports to a scout. So do its sums, differences, products and quotients."""

    scout: Scout

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __mod__(self, divisor: Any) -> Any:
        """Return a plain remainder. It rises and falls with the size, which defeats bisection."""
        if type(divisor) is int and divisor and int(self):
            self.scout.divisions.add((abs(int(self)), abs(divisor)))
        return int(self) % divisor

    def __hash__(self) -> int:
        """Refuse to be a key. A lookup would branch unseen, and a cache would keep this object."""
        if not self.scout.is_over:
            raise TypeError("unhashable type: '_Size'")
        return hash(int(self))

    def __reduce__(self) -> Any:
        """Make copies and pickles plain integers."""
        return int, (int(self),)


def _comparison(name: str) -> Callable[[_Size, Any], Any]:
    def compare(size: _Size, other: Any) -> Any:
        first, second = int(size), int(other) if type(other) is _Size else other
        if isinstance(other, Real) and not size.scout.is_over:
            size.scout.signs.append(int(first > second) - int(first < second))
        return getattr(operator, name)(first, second)

    return compare


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda size, *other: size.scout.watched(getattr(int, name)(size, *other))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(_name))
for _name in ("neg", "add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "rfloordiv"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))
