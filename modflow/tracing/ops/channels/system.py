"""The dimensions of a run's tensors, and what must hold between them when indices are removed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Axis = int
ONE: Axis = 0  # every dimension of size 1. It cannot change, and broadcasts to anything.


@dataclass(frozen=True, slots=True)
class Dims:
    """Stands for a tensor in a rule."""

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def ndim(self) -> int:
        return len(self.axes)


class AxisSystem:
    """Collects what the rules find. An axis is a list of indices, and many dimensions share one.

    A rule takes the system, the shapes of the op's results and its arguments. It returns the axes
    of the result, or a list of those. If it raises, nothing that the op touches may change.
    """

    def __init__(self) -> None:
        self.sizes = [1]
        self.pins: dict[Axis, str] = {}  # with the reason
        self.joins: list[tuple[Axis, list[Axis]]] = []  # an axis, and its consecutive parts
        self.products: list[tuple[Axis, list[Axis]]] = []  # an axis, and its factors
        self.reason = ""  # for what the op at hand pins
        # What the op at hand said. Whoever applies the rules takes these away.
        self.counts: list[tuple[Any, Sequence[Axis], int]] = []
        self.read: list[Axis] = []
        self.made: list[Axis] = []
        self.uses_indices = False  # whether its second result is used
        self._parents = [ONE]

    def root(self, axis: Axis) -> Axis:
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = axis = parents[parents[axis]]
        return axis

    def new(self, size: int) -> Axis:
        if size == 1:
            return ONE
        self.sizes.append(size)
        self._parents.append(axis := len(self._parents))
        if not size:
            self.pin(axis)
        return axis

    def fixed(self, shape: Iterable[int]) -> tuple[Axis, ...]:
        axes = tuple(map(self.new, shape))
        self.pin(*axes)
        return axes

    def pin(self, *axes: Axis) -> None:
        for axis in axes:
            self.pins.setdefault(axis, self.reason)

    def same(self, first: Axis, second: Axis) -> Axis:
        """Index i of one goes with index i of the other. A size of 1 goes with all."""
        if first == ONE or second == ONE:
            return first or second
        if self.sizes[first] != self.sizes[second]:
            raise ValueError("the sizes differ")
        low, high = sorted((self.root(first), self.root(second)))
        self._parents[high] = low
        return first

    def broadcast(self, *tensors: Sequence[Axis]) -> tuple[Axis, ...]:
        axes = [ONE] * max(map(len, tensors), default=0)
        for tensor in tensors:
            for at, axis in enumerate(tensor, len(axes) - len(tensor)):
                axes[at] = self.same(axes[at], axis)
        return tuple(axes)

    def join(self, whole: Axis, parts: Sequence[Axis]) -> Axis:
        parts = [part for part in parts if self.sizes[part]]
        if sum(self.sizes[part] for part in parts) != self.sizes[whole]:
            raise ValueError("the parts do not add up")
        if len(parts) == 1:
            self.same(whole, parts[0])
        elif parts:
            self.joins.append((whole, parts))
        return whole

    def product(self, whole: Axis, factors: Sequence[Axis]) -> Axis:
        """`whole` is the factors flattened. One of them may lose indices, and the others stay."""
        factors = [factor for factor in factors if factor != ONE]
        size = 1
        for factor in factors:
            size *= self.sizes[factor]
        if size != self.sizes[whole]:
            raise ValueError("the factors do not multiply up")
        if len(factors) == 1:
            self.same(whole, factors[0])
        elif factors and size:
            self.products.append((whole, factors))
        return whole

    def count(self, number: Any, *axes: Axis, sign: int = 1) -> None:
        """This argument must be the size of these axes together, whatever that becomes."""
        self.counts.append((number, axes, sign))
