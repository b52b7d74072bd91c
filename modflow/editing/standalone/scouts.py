"""Find out whether the code before a cut branches on a size, so that probes could miss a branch.

Probes at the lengths 24 and 96 both miss the padding in

    if 26 <= x.size(1) < 64:
        x = pad_to(x, 64)

A *scout* is a run on `meta` that goes before each probe, and records how each comparison of a size
comes out. `26 <= n` is false in the trace and true at 96, so the search ends and the tail takes
`x`. It ends at the comparison itself, since `if n > self.max_len` may go on to change state.

A scout's sizes are the symbolic numbers of `numbers.py`. A use that it cannot follow, such as
`range(n)`, `0.5 * n` or `str(n)`, counts as a branch too. A scout's results are not used as
samples, because the model might act differently for such numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from modflow.editing.standalone.numbers import Symbolic, SymbolicInt, plain
from modflow.editing.standalone.probe_modes import MetaRun, Path, Stopped
from modflow.tracing import nested, ops
from modflow.tracing.recording import call_site

_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
_SUMS = (operator.add, operator.sub, operator.neg, operator.pos)
_SCALINGS = (operator.mul, operator.floordiv, operator.lshift, operator.rshift)


class Scout(MetaRun):
    """A run on `meta` that records what the code before the cut asks about sizes.

    Args:
        expected: The `answers` of a scout at the traced size, if there has been one.

    Attributes:
        answers: An entry for each use of a size. Each is chosen so that if two scouts agree on it,
            the sizes between theirs take the same branch too.
        is_over: Whether the cut has been passed. A size then reports nothing.
    """

    has_keys = False  # since a `_Size` is unhashable

    def __init__(
        self, path: Path, device: torch.device, max_work: int, expected: Sequence[Any]
    ) -> None:
        super().__init__(path, device, max_work)
        self.answers, self.is_over, self._expected = list[Any](), False, expected
        self._varies = WeakIdKeyDictionary()  # for each tensor that an op has made

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return super().__call__(function, *args)
        finally:
            self.is_over = True

    def pass_the_cut(self) -> None:
        self.is_over = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tuple(args), kwargs
        plain_args = plain(given)
        result = super().__torch_function__(func, types, *plain_args)
        if not self.is_over:
            tensors = nested.tensors_in(plain_args, objects=False)
            varies = plain_args is not given or self._may_vary(tensors)
            for tensor in nested.tensors_in(result, objects=False):
                self._varies[tensor] = varies
        return result

    def _may_vary(self, tensors: list[Tensor]) -> bool:
        """Tell whether a tensor may come from an input or a `_Size`, and not from plain numbers.

        A tensor made only from constants reports plain sizes, because a cache may keep its shape.
        """
        return any(self._varies.get(each, each.is_meta) for each in tensors)

    def _carry_out(self, op: ops.Op, call: Any, tensors: list[Tensor]) -> Any:
        result = super()._carry_out(op, call, tensors)
        if self.is_over or not op.is_metadata or call_site.is_in_torch_internals():
            return result
        if not self._may_vary(tensors):
            return result
        if op.name in ("len", "stride"):  # The model gets these as plain numbers.
            self.answers.append(result)
        elif op.kind is ops.Kind.SIZE and type(result) is torch.Size:
            sizes: list[Any] = [_Size(each, self) for each in result]
            return torch.Size(sizes)
        elif op.kind is ops.Kind.SIZE and type(result) is int:
            return _Size(result, self)
        return result

    # What symbolic numbers call

    def fix(self, number: Symbolic, *, is_key: bool = False, what: str | None = None) -> None:
        """Record the size itself. If it varies, two scouts disagree, and the tail takes `x`."""
        if not self.is_over:
            self.answers.append(number.value)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return `function(*operands)`, and record what the code may learn from it."""
        result = function(*plain(operands))
        if self.is_over:
            return result
        sizes = [each for each in operands if type(each) is _Size]
        if function is operator.abs:
            return -sizes[0] if sizes[0] < 0 else sizes[0]
        if function in (*_SUMS, *_SCALINGS) and type(result) is int:
            size = _Size(result, self)
            size.is_scaled = function in _SCALINGS or any(each.is_scaled for each in sizes)
            size.is_mixed = sizes[0].is_mixed or (len(sizes) > 1 and size.is_scaled)
            return size
        if function in (operator.mod, operator.and_) and result == 0:
            # Odd sizes are probed too, so if a remainder stays zero, the model rejects the others.
            self.answers.append(0)
        elif function in (operator.eq, operator.ne):
            self._note_equality(sizes, *plain(operands))
        elif function in _ORDERINGS:
            self._note_ordering(sizes, bool(result))
        else:
            self.answers.append([each.value for each in sizes])
        return result

    def _note_equality(self, sizes: list[_Size], left: Any, right: Any) -> None:
        """Record on which side of a constant a size is, since it may equal it between two scouts.

        `n == 45` is false at both 24 and 96, but the sides differ, so those scouts disagree.
        For two sizes, or a mixed one, only a constant difference rules that out.
        """
        is_steady = len(sizes) == 1 and not sizes[0].is_mixed
        self.answers.append((left < right, left > right) if is_steady else left - right)

    def _note_ordering(self, sizes: list[_Size], answer: bool) -> None:
        """Record the answer to a `<` or the like, and stop if it leads to an untraced branch."""
        at = len(self.answers)
        is_new = at < len(self._expected) and answer != self._expected[at]
        if is_new and not call_site.is_only_a_check():  # A check may go on, and show a limit.
            raise Stopped
        self.answers += answer, [each.value for each in sizes if each.is_mixed]
        if len(sizes) > 1:
            self.answers.append(_Sides(sizes[0].value, sizes[1].value))


class _Size(SymbolicInt):
    """A size in a scout, or a sum, a difference, a product or a quotient of sizes.

    Attributes:
        is_scaled: Whether it is more than a sum or a difference of sizes and constants.
        is_mixed: Whether it combines two sizes in such a way. It may then both rise and fall as the
            input grows, as `n - n // 64 * 64` does, so a comparison says nothing of other sizes.
    """

    follower: Scout
    is_scaled = is_mixed = False

    def __init__(self, value: int, scout: Scout) -> None:
        self.value, self.follower = value, scout

    def __hash__(self) -> int:
        """Refuse to be a key. A lookup would branch unseen, and a cache would keep this object."""
        raise TypeError("unhashable type: '_Size'")

    def __reduce__(self) -> Any:
        """Make copies and pickles plain integers."""
        return int, (self.fixed(),)


@dataclass(eq=False)
class _Sides:
    """Two compared sizes, which agree with another scout's if they cannot have crossed twice.

    That is so if one of them, or their gap, is the same in both scouts. `(6, 8)` agrees with
    `(6, 32)` and with `(24, 26)`, but not with `(24, 32)`.
    """

    left: int
    right: int

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Sides):
            return False
        left, right = self.left - other.left, self.right - other.right
        return 0 in (left, right, left - right)
