"""The axes of a run's tensors, and the relations that must hold when indices are removed.

An axis is a list of indices, shared by all the dimensions that must lose the same ones. A channel
rule can state six things about axes:

| method    | meaning                                  | example                                  |
|-----------|------------------------------------------|------------------------------------------|
| `same`    | two axes are one                         | the channels of `a` and `b` in `a + b`   |
| `join`    | an axis is others laid end to end        | 48 = 16 + 32 in `cat([a, b], 1)`         |
| `product` | an axis is others flattened together     | 768 = 12 × 64 in `view(1, 197, 12, 64)`  |
| `count`   | an argument is the size of some axes     | the 12 and the 64 in that `view`         |
| `fix`     | an axis is fixed: it keeps every index   | the height that a convolution slides on  |
| `smaller` | an axis must stay shorter than another   | an LSTM's `proj_size` and `hidden_size`  |

This file only collects the statements. `editing/pruning/` solves them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from modflow.tracing.ops.calling import require

Axis = int  # A position in `AxisSystem.sizes`.
ONE: Axis = 0  # The axis of every dimension of size 1. It cannot shrink, and it broadcasts.


@dataclass(frozen=True, slots=True)
class Dims:
    """Stands for a tensor in a rule's arguments, with the axis and the size of each dimension."""

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def ndim(self) -> int:
        return len(self.axes)


class AxisSystem:
    """Collects what the channel rules state about the axes of one run.

    A statement that the sizes contradict raises `UnsupportedCall`. That is how a rule declines a
    call such as a `chunk` into unequal parts.
    """

    def __init__(self) -> None:
        self.sizes = [1]  # The number of indices in each axis.
        self.reasons: dict[Axis, str] = {}  # Each fixed axis, with the first reason for it.
        self.joins: list[tuple[Axis, list[Axis]]] = []  # An axis, and its consecutive parts.
        self.products: list[tuple[Axis, list[Axis]]] = []  # An axis, and its factors.
        self.inequalities: dict[tuple[Axis, Axis], str] = {}  # See `smaller`.

        # The caller sets these before each rule.
        self.reason = ""  # The reason to record for the axes that the rule fixes.
        self.uses_indices = False  # Whether the model uses a later result, such as `max`'s indices.
        # The caller empties these before each rule, and reads them afterwards.
        self.size_arguments: list[tuple[Any, Sequence[Axis], int]] = []  # See `count`.
        self.in_channels: list[Axis] = []  # See `transforms`.
        self.out_channels: list[Axis] = []

        self._parents = [ONE]  # A union-find forest of the axes that `same` has merged.

    def root(self, axis: Axis) -> Axis:
        """Return the one axis that stands for all those that were merged with this one."""
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = axis = parents[parents[axis]]
        return axis

    def new(self, size: int) -> Axis:
        """Return a new axis that is tied to nothing, or `ONE` for a size of 1."""
        if size == 1:
            return ONE
        self.sizes.append(size)
        self._parents.append(axis := len(self._parents))
        if not size:
            self.fix(axis)
        return axis

    def new_fixed(self, shape: Iterable[int]) -> tuple[Axis, ...]:
        """Return a new fixed axis for each size."""
        axes = tuple(map(self.new, shape))
        self.fix(*axes)
        return axes

    def fix(self, *axes: Axis) -> None:
        """Fix these axes, so that pruning removes none of their indices."""
        for axis in axes:
            self.reasons.setdefault(axis, self.reason)

    def same(self, first: Axis, second: Axis) -> Axis:
        """Merge two axes index by index, and return the result. `ONE` merges with nothing."""
        if first == ONE or second == ONE:
            return first or second
        require(self.sizes[first] == self.sizes[second], "axes of equal size")
        low, high = sorted((self.root(first), self.root(second)))
        self._parents[high] = low
        return first

    def broadcast(self, *tensors: Sequence[Axis]) -> tuple[Axis, ...]:
        """Merge the tensors' axes as broadcasting aligns them, and return the result's axes."""
        axes = [ONE] * max(map(len, tensors), default=0)
        for tensor in tensors:
            for at, axis in enumerate(tensor, len(axes) - len(tensor)):
                axes[at] = self.same(axes[at], axis)
        return tuple(axes)

    def join(self, whole: Axis, parts: Sequence[Axis]) -> Axis:
        """State that `whole` is the parts laid end to end, and return `whole`."""
        parts = [part for part in parts if self.sizes[part]]
        require(sum(self.sizes[part] for part in parts) == self.sizes[whole], "parts that add up")
        if len(parts) == 1:
            self.same(whole, parts[0])
        elif parts:
            self.joins.append((whole, parts))
        return whole

    def product(self, whole: Axis, factors: Sequence[Axis]) -> Axis:
        """State that `whole` is the factors flattened, outermost first, and return `whole`.

        Pruning lets one of the factors lose indices, and keeps the others whole.
        """
        factors = [factor for factor in factors if factor != ONE]
        size = prod([self.sizes[factor] for factor in factors])
        require(size == self.sizes[whole], "factors that multiply up")
        if len(factors) == 1:
            self.same(whole, factors[0])
        elif factors and size:
            self.products.append((whole, factors))
        return whole

    def smaller(self, short: Axis, long: Axis, requirement: str) -> None:
        """State that `short` must keep fewer indices than `long`.

        Both stay free. A plan that breaks the requirement is an error, which quotes that text.
        """
        self.inequalities[short, long] = requirement

    def count(self, number: Any, *axes: Axis, sign: int = 1) -> None:
        """State that an argument must equal the summed sizes of these axes, also after pruning.

        `number` must be the very object from the call's arguments, because the caller tells from it
        which argument is meant. `sign` is -1 for a position that counts from the end.
        """
        self.size_arguments.append((number, axes, sign))

    def transforms(self, read: Axis, *made: Axis) -> None:
        """Note that the op does a layer's work: it sums over `read`, and produces `made`."""
        self.in_channels.append(read)
        self.out_channels += made
