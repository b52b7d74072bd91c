"""An integer that remembers the tensor sizes and module attributes that it was computed from.

A traced graph has `view(1, 197, 12, 64)`. Whether heads can be removed depends on where the 12 and
the 64 came from. If the code is

    x.view(1, 197, self.num_heads, x.shape[-1] // self.num_heads)

and both `self.num_heads` and `x.shape[-1]` are `TrackedInt`s, then the 64 is one too. Its *leaves*
are that attribute and that size, and it can recompute itself for other values of them: with 6 heads
and a size of 384 it is still 64.

Some uses of an integer cannot be recomputed, such as `self.num_heads == 12` or `head_dim ** -0.5`.
These are reported as an equality that must still hold after pruning. `number_trace.py` makes the
leaves and collects the equalities.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx


class Attribute(NamedTuple):
    """An integer attribute of a module, or one integer in a tuple or list attribute."""

    module: int  # the module's position in `walk(model)`, which is the same in a copy of the model
    name: str
    item: int | None  # the index in the tuple or list; None if the attribute itself is the integer
    value: int  # before pruning


class TensorSize(NamedTuple):
    """The size of one dimension of the tensor that a node returns."""

    node: fx.Node
    dim: int


Leaf = Attribute | TensorSize
LeafValues = Callable[[Leaf], int]


class RequireEqual(Protocol):
    """A callback that records that two integers must still be equal after pruning."""

    def __call__(self, first: int, second: int, *, is_key: bool = False) -> None:
        """Record the equality. `is_key` says that `first` is being hashed, as for a dict key.

        If the two differ, they are recorded as a pair that should go on differing.
        """


class TrackedInt(int):
    """An `int` that can be recomputed for other values of the sizes and attributes behind it.

    Attributes:
        compute: Returns this integer's value, given a function that returns each leaf's value.
        leaves: The sizes and attributes that it was computed from.
        require_equal: Is called when the model uses it in a way that `compute` cannot repeat.
    """

    compute: Callable[[LeafValues], int]
    leaves: frozenset[Leaf]
    require_equal: RequireEqual

    @classmethod
    def make(
        cls,
        value: int,
        compute: Callable[[LeafValues], int],
        leaves: frozenset[Leaf],
        require_equal: RequireEqual,
    ) -> TrackedInt:
        number = cls(value)
        number.compute, number.leaves, number.require_equal = compute, leaves, require_equal
        return number

    def require_unchanged(self) -> None:
        """Record that this integer must have the same value after pruning."""
        self.require_equal(self, int(self))

    def __eq__(self, other: object) -> bool:
        """Compare as an `int` does. Pruning must not change the answer."""
        is_equal = int(self) == (int(other) if type(other) is TrackedInt else other)
        if isinstance(other, int):
            self.require_equal(self, other)
        return is_equal

    def __ne__(self, other: object) -> bool:
        is_equal = self == other  # This is a tensor or an array if `other` is one.
        return not is_equal if isinstance(is_equal, bool) else is_equal == 0

    def __hash__(self) -> int:
        self.require_equal(self, int(self), is_key=True)
        return hash(int(self))

    def __float__(self) -> float:
        self.require_unchanged()
        return float(int(self))

    def __neg__(self) -> int:
        return 0 - self

    def __reduce__(self) -> Any:
        """Make copies and pickles plain integers."""
        return int, (int(self),)


def tracked_leaf(
    leaf: Leaf, value: int, require_equal: RequireEqual = lambda *_, **__: None
) -> TrackedInt:
    """Return a tracked integer that stands for one size or attribute."""
    return TrackedInt.make(value, lambda values: values(leaf), frozenset([leaf]), require_equal)


def _arithmetic(op: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """Return `op(first, second)`, as a `TrackedInt` if the result is an integer.

    At least one operand is tracked. A float result, such as the scale `head_dim ** -0.5`, cannot be
    tracked, so its operands must keep their values.
    """
    if not isinstance(first, int | float) or not isinstance(second, int | float):
        return NotImplemented
    tracked = [each for each in (first, second) if type(each) is TrackedInt]
    result = op(*(int(each) if type(each) is TrackedInt else each for each in (first, second)))
    if type(result) is not int:
        for operand in tracked:
            operand.require_unchanged()
        return result

    def compute(leaf_values: LeafValues) -> int:
        value: int = op(evaluate(first, leaf_values), evaluate(second, leaf_values))
        return value

    leaves = leaves_of(first) | leaves_of(second)
    return TrackedInt.make(result, compute, leaves, tracked[0].require_equal)


def _compare(op: Callable[[Any, Any], bool], number: TrackedInt, other: Any) -> bool:
    """Return the result of `<`, `<=`, `>` or `>=`, and fix `number` if pruning could flip it.

    Pruning may shrink a size as far as 1. So `channels > 0` leaves `channels` free, while
    `channels > 16` fixes it if it is 64. Comparing two tracked integers fixes neither.
    """
    if type(other) is TrackedInt:
        return op(int(number), int(other))
    result = op(int(number), other)
    if type(result) is bool and result != op(min(1, int(number)), other):
        number.require_unchanged()
    return result


for _name in ("lt", "le", "gt", "ge"):
    _op = getattr(operator, _name)
    setattr(TrackedInt, f"__{_name}__", lambda a, b, op=_op: _compare(op, a, b))
for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
    _op = getattr(operator, _name)
    setattr(TrackedInt, f"__{_name}__", lambda a, b, op=_op: _arithmetic(op, a, b))
    setattr(TrackedInt, f"__r{_name}__", lambda a, b, op=_op: _arithmetic(op, b, a))


def evaluate(number: Any, leaf_values: LeafValues) -> int:
    """Return the value of an integer for other values of its leaves. A plain one is a constant."""
    return number.compute(leaf_values) if type(number) is TrackedInt else int(number)


def leaves_of(number: float) -> frozenset[Leaf]:
    """Return the sizes and attributes that a number was computed from. A plain one has none."""
    return number.leaves if type(number) is TrackedInt else frozenset()


def map_ints(value: Any, change: Callable[[int], Any]) -> Any:
    """Return `value` with `change` applied to each integer in its tuples, lists, dicts and slices.

    Booleans are left alone, and a `torch.Size` becomes a tuple. The order of the visits depends
    only on the structure, so an integer's position in that order identifies it among an op's
    arguments.
    """
    kind = type(value)
    if kind is int or kind is TrackedInt:
        return change(value)
    if kind is tuple or kind is list or kind is torch.Size:
        items = [map_ints(item, change) for item in value]
        return items if kind is list else tuple(items)
    if kind is slice:
        return slice(*map_ints((value.start, value.stop, value.step), change))
    if kind is dict:
        return {key: map_ints(item, change) for key, item in value.items()}
    return value
