"""Rules for the ops that only move values, or make new tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import torch

from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem, Dims

Shapes = Sequence[tuple[int, ...]]
Axes = tuple[Axis, ...]


def same(s: AxisSystem, out: Shapes, /, input: Dims, **_: Any) -> Axes:
    return input.axes


def permute(s: AxisSystem, out: Shapes, /, input: Dims, dims: Sequence[int]) -> Axes:
    return tuple(input.axes[dim] for dim in dims)


def transpose(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> Axes:
    first, second = [int(dim) for dim in given.values() if dim is not None] or (-2, -1)
    axes = list(input.axes)
    axes[first], axes[second] = axes[second], axes[first]
    return tuple(axes)


def reverse(s: AxisSystem, out: Shapes, /, input: Dims, **_: Any) -> Axes:
    return input.axes[::-1]


def movedim(s: AxisSystem, out: Shapes, /, input: Dims, source: Any, destination: Any) -> Axes:
    order = torch.empty(range(input.ndim), device="meta").movedim(source, destination).shape
    return tuple(input.axes[dim] for dim in order)


def squeeze(s: AxisSystem, out: Shapes, /, input: Dims, **_: Any) -> Axes:
    others = (axis for axis in input.axes if axis != ONE)
    return tuple(ONE if size == 1 else next(others) for size in out[0])


def reshape(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> Axes:
    axes = [ONE] * len(out[0])
    for before, after in _blocks(input.shape, out[0]):
        factors = [input.axes[dim] for dim in before]
        whole = factors[0]
        if len(factors) > 1:
            whole = s.product(s.new(prod(input.shape[dim] for dim in before)), factors)
        for dim in after:
            axes[dim] = whole if len(after) == 1 else s.new(out[0][dim])
        if len(after) > 1:
            s.product(whole, [axes[dim] for dim in after])
    if other := given.get("other"):
        s.broadcast(axes, other.axes)
    sizes = given.get("size", given.get("shape", given.get("sizes", ())))
    start = given["dim"] % input.ndim if "sizes" in given else 0
    _count_each(s, sizes, axes[start:])
    return tuple(axes)


def _blocks(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions on each side that hold the same elements."""
    if prod(before) != prod(after) or not prod(before):
        raise ValueError("it is no plain reshape")
    left, right = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (before, after))
    while left:
        first, second = [left.pop(0)], [right.pop(0)]
        while excess := prod(before[dim] for dim in first) - prod(after[dim] for dim in second):
            (second if excess > 0 else first).append((right if excess > 0 else left).pop(0))
        yield first, second


def _count_each(s: AxisSystem, sizes: Sequence[int], axes: Sequence[Axis]) -> None:
    for size, axis in zip(sizes, axes, strict=False):
        if size != -1:
            s.count(size, axis)


def expand(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> Axes:
    if other := given.get("other"):
        return s.broadcast(other.axes, input.axes)
    padded = (ONE,) * (len(out[0]) - input.ndim) + input.axes
    axes = tuple(axis or s.new(size) for axis, size in zip(padded, out[0], strict=True))
    _count_each(s, given["size"], axes)
    return axes


def repeat(s: AxisSystem, out: Shapes, /, input: Dims, repeats: Sequence[int]) -> Axes:
    padded = (ONE,) * (len(out[0]) - input.ndim) + input.axes
    times = [s.new(int(count)) for count in repeats]
    _count_each(s, repeats, times)
    parts = zip(out[0], times, padded, strict=True)
    return tuple(s.product(s.new(size), [outer, axis]) for size, outer, axis in parts)


def interleave(
    s: AxisSystem, out: Shapes, /, input: Dims, repeats: int, dim: int, **given: Any
) -> Axes:
    s.count(repeats, times := s.new(int(repeats)))
    whole = s.product(s.new(out[0][dim]), [input.axes[dim], times])
    if given.get("output_size") is not None:
        s.count(given["output_size"], whole)
    return with_axis(input.axes, dim, whole)


def filled(s: AxisSystem, out: Shapes, /, size: Sequence[int], **_: Any) -> Axes:
    axes = tuple(map(s.new, out[0]))
    _count_each(s, size, axes)
    return axes


def cat(s: AxisSystem, out: Shapes, /, tensors: Sequence[Dims], dim: int = 0, **given: Any) -> Axes:
    dim = given.get("axis", dim)
    parts = [tensor.axes for tensor in tensors if tensor.shape != (0,)]
    others = s.broadcast(*(with_axis(axes, dim, ONE) for axes in parts))
    return with_axis(others, dim, s.join(s.new(out[0][dim]), [axes[dim] for axes in parts]))


def stack(
    s: AxisSystem, out: Shapes, /, tensors: Sequence[Dims], dim: int = 0, **given: Any
) -> Axes:
    axes, at = (
        s.broadcast(*(tensor.axes for tensor in tensors)),
        given.get("axis", dim) % len(out[0]),
    )
    return (*axes[:at], *s.fixed([len(tensors)]), *axes[at:])


def chunk(s: AxisSystem, out: Shapes, /, input: Dims, chunks: int, dim: int = 0) -> list[Axes]:
    """The parts must stay equal in size, so they share their axis."""
    part = s.new(out[0][dim])
    s.join(input.axes[dim], [part] * chunks)
    return [with_axis(input.axes, dim, part)] * len(out)


def split(s: AxisSystem, out: Shapes, /, dim: int = 0, **given: Any) -> list[Axes]:
    input, sizes = given.values()
    if isinstance(sizes, int):
        results = chunk(s, out, input, len(out), dim)
        s.count(sizes, results[0][dim])
        return results
    parts = [s.new(shape[dim]) for shape in out]
    s.join(input.axes[dim], parts)
    _count_each(s, sizes, parts)
    return [with_axis(input.axes, dim, part) for part in parts]


def split_at(s: AxisSystem, out: Shapes, /, input: Dims, dim: int = 0, **given: Any) -> list[Axes]:
    (indices,) = given.values()
    if isinstance(indices, int):
        return chunk(s, out, input, indices, dim)
    parts = [s.new(shape[dim]) for shape in out]
    s.join(input.axes[dim], parts)
    for at, index in enumerate(indices, 1):
        _count_bound(s, index, parts[:at], parts[at:])
    return [with_axis(input.axes, dim, part) for part in parts]


def unbind(s: AxisSystem, out: Shapes, /, input: Dims, dim: int = 0, **_: Any) -> list[Axes]:
    axes = list(input.axes)
    s.pin(axes.pop(dim))
    return [tuple(axes)] * len(out)


def narrow(s: AxisSystem, out: Shapes, /, input: Dims, dim: int, start: int, length: int) -> Axes:
    begin, size = start % input.shape[dim], input.shape[dim]
    parts = [s.new(count) for count in (begin, int(length), size - begin - length)]
    s.join(input.axes[dim], parts)
    _count_bound(s, start, parts[:1], parts[1:])
    s.count(length, parts[1])
    return with_axis(input.axes, dim, parts[1])


def getitem(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    input, index, *_ = given.values()
    axes = _subscript(s, input, index)
    pairs = zip(axes, out[0], strict=True)
    return tuple(s.fixed([size])[0] if axis is None else axis for axis, size in pairs)


def setitem(s: AxisSystem, out: Shapes, /, **given: Any) -> Axes:
    input, index, value = given.values()
    axes = _subscript(s, input, index)
    if isinstance(value, Dims):
        for target, axis in zip(axes[::-1], value.axes[::-1], strict=False):
            s.pin(axis) if target is None else s.same(target, axis)
    return input.axes  # type: ignore[no-any-return]


def _subscript(s: AxisSystem, input: Dims, index: Any) -> list[Axis | None]:
    """The axes of `input[index]`, with None for those that index tensors give."""
    parts = list(index) if type(index) is tuple else [index]
    if any(isinstance(part, bool) for part in parts):
        raise ValueError("a flag adds a dimension")
    left = list(input.axes)
    spare = len(left) - sum(map(_taken, parts))
    axes: list[Axis | None] = []
    places, added = [], 0
    for part in parts:
        if part is None:
            axes.append(ONE)
        elif part is ...:
            axes, left = axes + left[:spare], left[spare:]
        elif type(part) is slice:
            axes.append(_slice(s, left.pop(0), part))
        else:
            s.pin(*left[: _taken(part)], *getattr(part, "axes", ()))
            left = left[_taken(part) :]
            if rank := _rank(part):
                places.append(len(axes))
                added = max(added, rank)
    at = places[0] if len(set(places)) == 1 else 0
    return [*axes[:at], *[None] * added, *axes[at:], *left]


def _taken(part: Any) -> int:
    is_mask = isinstance(part, Dims) and part.dtype is torch.bool
    return part.ndim if is_mask else 0 if part is None or part is ... else 1


def _rank(part: Any) -> int:
    if isinstance(part, Dims):
        return 1 if part.dtype is torch.bool else part.ndim
    return 0 if isinstance(part, int) else torch.tensor(part).ndim


def _slice(s: AxisSystem, axis: Axis, part: slice) -> Axis:
    size = s.sizes[axis]
    start, stop, step = part.indices(size)
    if step > 1:
        kept = s.new(len(range(start, stop, step)))
        if start < step and part.stop is None and not size % step:
            s.product(axis, [kept, *s.fixed([step])])
        else:
            s.pin(axis, kept)
        return kept
    if start == 0 and part.stop is None and not part.start:
        return axis
    stop = max(start, stop)
    parts = [s.new(count) for count in (start, stop - start, size - stop)]
    s.join(axis, parts)
    _count_bound(s, part.start, parts[:1], parts[1:])
    if part.stop is not None and part.stop <= size:
        _count_bound(s, part.stop, parts[:2], parts[2:])
    return parts[1]


def _count_bound(s: AxisSystem, bound: Any, before: Sequence[Axis], after: Sequence[Axis]) -> None:
    if bound is not None:
        s.count(bound, *before) if bound >= 0 else s.count(bound, *after, sign=-1)


def along(*defaults: int) -> Callable[..., list[Axes]]:
    """For an op that looks at the order along some dimensions, and leaves the others alone."""

    def rule(s: AxisSystem, out: Shapes, /, input: Dims, **given: Any) -> list[Axes]:
        dims = given.get("dim", given.get("dims", defaults))
        if dims is None or dims == [] or dims == ():
            raise ValueError("it flattens")
        axes = list(input.axes)
        others = [each for each in given.values() if isinstance(each, Dims)]
        for dim in [dims] if isinstance(dims, int) else dims:
            s.pin(axes[dim], *(other.axes[dim] for other in others if other.ndim == input.ndim))
            (axes[dim],) = s.fixed([out[0][dim]])
        for other in others:
            if other.ndim != input.ndim:
                s.pin(*other.axes)
                continue
            for at, (axis, own) in enumerate(zip(other.axes, input.axes, strict=True)):
                if own == axes[at]:
                    s.same(axis, own) if s.sizes[axis] == s.sizes[own] else s.pin(axis, own)
        return [tuple(axes)] * len(out)

    return rule


def with_axis(axes: Sequence[Axis], dim: int, axis: Axis) -> Axes:
    changed = list(axes)
    changed[dim] = axis
    return tuple(changed)
