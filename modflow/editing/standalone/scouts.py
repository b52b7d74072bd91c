"""Find out whether the code before a cut branches on a size, so that probes could miss a branch.

Probes at the lengths 24 and 96 both miss the padding in

    if 26 <= x.size(1) < 64:
        x = pad_to(x, 64)

A *scout* is a run on `meta` that goes before each probe, and records how each comparison of a size
comes out. `26 <= n` is false in the trace and true at 96, so the search ends and the tail takes
`x`. It ends at the comparison itself, since `if n > self.max_len` may go on to change state.

A scout gives no samples, because its sizes are of a subclass of `int`, for which the model might
act differently. A size that becomes a plain number or text, as in `int(n)`, `n * 0.5` or `str(n)`,
counts as a branch too. But C code may read an `int` without calling any of its methods, so the
scout misses uses such as `range(n)`, `math.log2(n)` and `0.5 * n`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from modflow.editing.standalone.probe_modes import MetaRun, Stopped
from modflow.tracing import ops
from modflow.tracing.recording import call_site

_SUMS = ("__pos__", "__neg__", "__add__", "__radd__", "__sub__", "__rsub__")


class Scout(MetaRun):
    """A run on `meta` that records what the code before the cut asks about sizes.

    Args:
        branch: What `if tensor:` gets.
        expected: The `answers` of a scout at the traced size, if there has been one.

    Attributes:
        answers: An entry for each use of a size. Each is chosen so that if two scouts agree on it,
            the sizes between theirs take the same branch too.
        is_over: Whether the cut has been passed. A size then acts as any `int` does.
    """

    def __init__(
        self, branch: bool, device: torch.device, max_work: int, expected: Sequence[Any]
    ) -> None:
        super().__init__(branch, device, max_work)
        self.answers, self.is_over, self._expected = list[Any](), False, expected

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return super().__call__(function, *args)
        finally:
            self.is_over = True

    def pass_the_cut(self) -> None:
        self.is_over = True

    def note(self, answer: Any) -> None:
        if not self.is_over:
            self.answers.append(answer)

    def note_ordering(self, answer: bool) -> None:
        """Note the answer to a `<` or the like, and stop if it leads to an untraced branch."""
        at = len(self.answers)
        is_new = not self.is_over and at < len(self._expected) and answer != self._expected[at]
        if is_new and not call_site.is_only_a_check():  # A check may go on, and show a limit.
            raise Stopped
        self.note(int(answer))

    def tracked(self, value: Any) -> Any:
        """Return an integer or a shape with `_Size`s, and any other value as it is."""
        if type(value) is torch.Size:
            return torch.Size(map(self.tracked, value))
        if type(value) is int and not self.is_over:
            value = _Size(value)
            value.scout = self
        return value

    def _carry_out(self, op: ops.Op, call: Any, tensors: list[Tensor]) -> Any:
        result = super()._carry_out(op, call, tensors)
        if op.name in ("len", "stride") and not call_site.is_in_torch_internals():
            # Python makes a plain `int` of a length, and a stride is a product of sizes.
            self.note(result)
        is_tracked = op.kind is ops.Kind.SIZE and not call_site.is_in_torch_internals()
        return self.tracked(result) if is_tracked else result


class _Size(int):
    """An `int` that reports to a scout. So do its sums, differences, products and quotients.

    Attributes:
        is_scaled: Whether it is more than a sum or a difference of sizes and constants.
        is_mixed: Whether it combines two sizes in such a way. It may then both rise and fall as the
            input grows, as `n - n // 64 * 64` does, so a comparison says nothing of other sizes.
    """

    scout: Scout
    is_scaled = is_mixed = False

    def __eq__(self, other: object) -> Any:
        """Note on which side of a constant this is, since it may equal it between two scouts."""
        if type(other) is _Size:  # Both may vary, so only a constant difference rules that out.
            self.scout.note(_plain(self) - _plain(other))
        elif isinstance(other, Real) and not self.is_mixed:
            self.scout.note(0 if _plain(self) == other else 1 if other < _plain(self) else -1)
        else:
            _lose_track(self, other)
        return _plain(self) == (_plain(other))

    def __ne__(self, other: object) -> Any:
        return self.__eq__(other) == 0  # Unlike `not`, this also works for a tensor or an array.

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __hash__(self) -> int:
        """Refuse to be a key. A lookup would branch unseen, and a cache would keep this object."""
        if not self.scout.is_over:
            raise TypeError("unhashable type: '_Size'")
        return hash(_plain(self))

    def __reduce__(self) -> Any:
        """Make copies and pickles plain integers."""
        return int, (_plain(self),)


@dataclass(eq=False)
class _Sides:
    """Two compared sizes. They cross at most once if one of them, or their gap, is fixed."""

    left: int
    right: int

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Sides):
            return False
        left, right = self.left - other.left, self.right - other.right
        return 0 in (left, right, left - right)


def _plain(value: Any) -> Any:
    return int.__index__(value) if type(value) is _Size else value


def _lose_track(size: _Size, *operands: Any) -> None:
    """Note a use whose result cannot be followed, by taking the size itself for the answer.

    If the size varies, two scouts then disagree, and the tail takes the input.
    A use with a tensor is only an op, and the scout follows the sizes of its result.
    """
    if not any(isinstance(each, Tensor) for each in operands):
        size.scout.note(_plain(size))


def _ordering(name: str) -> Callable[[_Size, Any], Any]:
    def compare(size: _Size, other: Any) -> Any:
        answer = getattr(operator, name)(_plain(size), _plain(other))
        if isinstance(other, Real):
            size.scout.note_ordering(bool(answer))
        if size.is_mixed or not isinstance(other, Real):
            _lose_track(size, other)
        if type(other) is _Size:
            size.scout.note(_Sides(_plain(size), _plain(other)))
            if other.is_mixed:
                _lose_track(other)
        return answer

    return compare


def _remainder(name: str) -> Callable[[_Size, Any], Any]:
    """A remainder, such as `n % 8` or `n & 7`, rises and falls, so it cannot be followed.

    Zero is the exception. Odd sizes are probed too, so if it stays zero, the model rejects them.
    """

    def divide(size: _Size, other: Any) -> Any:
        if (rest := getattr(int, name)(size, other)) == 0:
            size.scout.note(0)
        else:
            _lose_track(size, other)
        return rest

    return divide


def _conversion(name: str) -> Callable[..., Any]:
    def convert(size: _Size, *other: Any) -> Any:
        _lose_track(size, *other)
        return getattr(int, name)(size, *other)

    return convert


def _text(name: str) -> Callable[..., str]:
    def write(size: _Size, *spec: str) -> str:
        if not (size.scout.is_over or call_site.is_only_a_message()):
            _lose_track(size)
        return str(getattr(_plain(size), name)(*spec))

    return write


def _arithmetic(name: str) -> Callable[..., Any]:
    def compute(size: _Size, *other: Any) -> Any:
        if (result := getattr(int, name)(size, *other)) is NotImplemented:
            _lose_track(size, *other)  # The other operand, such as a float, takes over.
        if type(result := size.scout.tracked(result)) is _Size:
            sizes = [each for each in (size, *other) if type(each) is _Size]
            result.is_scaled = name not in _SUMS or any(each.is_scaled for each in sizes)
            result.is_mixed = size.is_mixed or (len(sizes) > 1 and result.is_scaled)
        return result

    return compute


for _make, _names in (
    (_ordering, "lt le gt ge"),
    (_remainder, "mod rmod and rand divmod"),
    (_conversion, "int float truediv rtruediv pow rpow rdivmod ceil floor round trunc"),
    (_conversion, "or ror xor rxor rlshift rrshift"),
    (_text, "repr format"),
    (_arithmetic, "pos neg invert add radd sub rsub mul rmul floordiv rfloordiv lshift rshift"),
):
    for _name in _names.split():
        setattr(_Size, f"__{_name}__", _make(f"__{_name}__"))
for _name in ("bit_length", "bit_count"):
    setattr(_Size, _name, _conversion(_name))
