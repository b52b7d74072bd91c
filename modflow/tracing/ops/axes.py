"""Rules for where each dimension goes in an op that only rearranges values.

A rule takes the shape and strides of the operand and of the result. For each dimension of the
result, it returns the operand's dimension that lies there whole and in order, or None. Reshaping
(2, 3, 4) to (2, 12) gives (0, None). The record stores these; pruning uses `channels/` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

Sizes = Sequence[int]
Axes = tuple[int | None, ...]


def by_strides(shape: Sizes, strides: Sizes, new_shape: Sizes, new_strides: Sizes) -> Axes:
    """Match the dimensions of a view by their size and stride.

    A dimension of size 1 can have any stride, so it is never matched.
    """
    pairs = enumerate(zip(shape, strides, strict=True))
    places = {pair: axis for axis, pair in pairs if pair[0] > 1}
    return tuple(map(places.get, zip(new_shape, new_strides, strict=True)))


def by_position(shape: Sizes, strides: Sizes, new_shape: Sizes, new_strides: Sizes) -> Axes:
    """Match the dimensions of a copy or a cast, which stay where they are."""
    return tuple(range(len(shape))) if shape == new_shape else (None,) * len(new_shape)


def by_order(shape: Sizes, strides: Sizes, new_shape: Sizes, new_strides: Sizes) -> Axes:
    """Match the dimensions of a reshape by their size and the number of elements after them."""
    steps = ([prod(each[at + 1 :]) for at in range(len(each))] for each in (shape, new_shape))
    return by_strides(shape, next(steps), new_shape, next(steps))
