"""Channel rules for the ops that make tensors, or rearrange and join them without computing.

The package's docstring explains axes, and how a rule is called.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.arguments import (
    as_dim,
    as_dims,
    as_int,
    as_sequence,
    as_tensors,
    knows,
)
from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem, Dims

Shapes = Sequence[tuple[int, ...]]  # The shape of each result of an op.
Axes = tuple[Axis, ...]  # The axis of each dimension of a tensor.

_TENSOR_OPTIONS = "dtype layout device pin_memory memory_format requires_grad fill_value generator"


@knows(
    ignored=f"""{_TENSOR_OPTIONS} non_blocking copy dim _stacklevel p eps train training inplace
    lower upper mean std from to"""
)
def unchanged(system: AxisSystem, out: Shapes, /, input: Dims, other: Dims | None = None) -> Axes:
    """Give the result the input's axes, as for a copy, a cast, dropout or softmax.

    `other` is the tensor whose dtype `type_as` takes, which ties no axes.
    """
    return input.axes


@knows(ignored=_TENSOR_OPTIONS)
def factory(
    system: AxisSystem, out: Shapes, /, size: Sequence[int], input: Dims | None = None
) -> Axes:
    """Give a tensor such as `zeros(size)` new axes, which may shrink if `size` follows them.

    `input` is the tensor whose dtype `new_zeros` takes, which ties no axes. A size that is a
    tensor, as the batch size of a packed sequence is, fixes its own axis and no other.
    """
    axes = tuple(map(system.new, out[0]))
    for number, axis in zip(as_sequence(size), axes, strict=False):
        if isinstance(number, Dims):
            system.fix(axis)
        else:
            system.count(number, axis)
    return axes


def permute(system: AxisSystem, out: Shapes, /, input: Dims, dims: Sequence[int]) -> Axes:
    """Reorder the input's axes as `dims` says."""
    return tuple(input.axes[as_dim(dim, input.ndim)] for dim in as_sequence(dims))


def transpose(
    system: AxisSystem, out: Shapes, /, input: Dims, dim0: int = -2, dim1: int = -1
) -> Axes:
    """Swap two axes: those that the arguments name, or the last two for `mT`."""
    first, second = as_dim(dim0, input.ndim), as_dim(dim1, input.ndim)
    axes = list(input.axes)
    axes[first], axes[second] = axes[second], axes[first]
    return tuple(axes)


def swapaxes(system: AxisSystem, out: Shapes, /, input: Dims, axis0: int, axis1: int) -> Axes:
    """Follow `transpose` under NumPy's names."""
    return transpose(system, out, input, axis0, axis1)


def reverse_dims(system: AxisSystem, out: Shapes, /, input: Dims) -> Axes:
    """Reverse the order of the axes, as `t()` and `T` do."""
    return input.axes[::-1]


def movedim(system: AxisSystem, out: Shapes, /, input: Dims, source: Any, destination: Any) -> Axes:
    """Reorder the input's axes as `movedim` reorders its dimensions."""
    moved = dict(zip(as_dims(destination, input.ndim), as_dims(source, input.ndim), strict=True))
    others = (dim for dim in range(input.ndim) if dim not in moved.values())
    return tuple(input.axes[moved[at] if at in moved else next(others)] for at in range(input.ndim))


@knows(ignored="dim")
def squeeze(system: AxisSystem, out: Shapes, /, input: Dims) -> Axes:
    """Keep the input's axes in order, while dimensions of size 1 are added or dropped."""
    others = [axis for axis in input.axes if axis != ONE]
    require(len(others) == sum(size != 1 for size in out[0]), "only sizes of 1 to come or go")
    return tuple(ONE if size == 1 else others.pop(0) for size in out[0])


@knows(ignored="start_dim end_dim dtype")
def reshape(
    system: AxisSystem,
    out: Shapes,
    /,
    input: Dims,
    other: Dims | None = None,
    size: Sequence[int] = (),
    shape: Sequence[int] = (),
    sizes: Sequence[int] = (),
    dim: int | None = None,
) -> Axes:
    """Tie the dimensions that a reshape merges or splits, as factors of one axis.

    From (8, 197, 768) to (8, 197, 12, 64), the first two axes pass through, and the third is the
    product of two new ones. `other` is the tensor whose shape `view_as` takes. `view` calls the new
    sizes `size`, and `reshape` calls them `shape`. The `sizes` of `unflatten` describe only the
    dimensions from `dim` on.
    """
    start = 0 if dim is None else as_dim(dim, input.ndim)
    axes = [ONE] * len(out[0])
    for before, after in _matching_runs(input.shape, out[0]):
        factors = [input.axes[dim] for dim in before]
        whole = factors[0]
        if len(factors) > 1:
            whole = system.product(system.new(prod(input.shape[dim] for dim in before)), factors)
        for at in after:
            axes[at] = whole if len(after) == 1 else system.new(out[0][at])
        if len(after) > 1:
            system.product(whole, [axes[dim] for dim in after])
    if other:
        system.broadcast(axes, other.axes)
    count_each(system, size or shape or sizes, axes[start:])
    return tuple(axes)


def _matching_runs(
    before: Sequence[int], after: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of dimensions, one from each shape, that hold the same elements.

    For (2, 3, 4) and (6, 2, 2) these are ([0, 1], [0]) and ([2], [1, 2]). Sizes of 1 are skipped.
    """
    # `view(dtype)` may change the number of elements.
    require(prod(before) == prod(after) > 0, "the same elements before and after, and at least one")
    left, right = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (before, after))
    while left:
        first, second = [left.pop(0)], [right.pop(0)]
        while excess := prod(before[dim] for dim in first) - prod(after[dim] for dim in second):
            (second if excess > 0 else first).append((right if excess > 0 else left).pop(0))
        yield first, second


@knows(ignored="implicit")
def expand(
    system: AxisSystem, out: Shapes, /, input: Dims, other: Dims | None = None, size: Any = None
) -> Axes:
    """Keep the input's axes. An expanded dimension gets a new axis, or that of `other`."""
    if other:
        return system.broadcast(other.axes, input.axes)
    padded = (ONE,) * (len(out[0]) - input.ndim) + input.axes
    axes = tuple(axis or system.new(count) for axis, count in zip(padded, out[0], strict=True))
    count_each(system, size, axes)
    return axes


def repeat(system: AxisSystem, out: Shapes, /, input: Dims, repeats: Sequence[int]) -> Axes:
    """Make each axis of the result the product of the copies, outermost, and the input's axis."""
    padded = (ONE,) * (len(out[0]) - input.ndim) + input.axes
    copies = [system.new(as_int(count)) for count in as_sequence(repeats)]
    count_each(system, repeats, copies)
    parts = zip(out[0], copies, padded, strict=True)
    return tuple(system.product(system.new(size), [outer, axis]) for size, outer, axis in parts)


def repeat_interleave(
    system: AxisSystem,
    out: Shapes,
    /,
    input: Dims,
    repeats: int,
    dim: int,
    output_size: int | None = None,
) -> Axes:
    """Make the result's axis at `dim` the product of the input's axis and, innermost, the copies.

    A tensor of repeats is not covered, and neither is `dim=None`, which flattens the input.
    """
    copies, dim = system.new(as_int(repeats)), as_dim(dim, input.ndim)
    system.count(repeats, copies)
    whole = system.product(system.new(out[0][dim]), [input.axes[dim], copies])
    if output_size is not None:
        system.count(output_size, whole)
    return with_axis(input.axes, dim, whole)


def cat(system: AxisSystem, out: Shapes, /, tensors: Sequence[Dims], dim: int = 0) -> Axes:
    """Lay the tensors' axes at `dim` end to end, and merge their other axes."""
    dim = as_dim(dim, len(out[0]))
    # Torch skips tensors of shape (0,), whatever the shape of the others.
    parts = [tensor.axes for tensor in as_tensors(tensors) if tensor.shape != (0,)]
    require(parts, "a tensor that is not skipped")
    others = system.broadcast(*(with_axis(axes, dim, ONE) for axes in parts))
    whole = system.join(system.new(out[0][dim]), [axes[dim] for axes in parts])
    return with_axis(others, dim, whole)


def stack(system: AxisSystem, out: Shapes, /, tensors: Sequence[Dims], dim: int = 0) -> Axes:
    """Merge the tensors' axes, and insert a fixed axis with one index for each tensor."""
    axes = system.broadcast(*(tensor.axes for tensor in as_tensors(tensors)))
    dim = as_dim(dim, len(out[0]))
    return (*axes[:dim], *system.new_fixed([len(tensors)]), *axes[dim:])


def count_each(system: AxisSystem, sizes: Any, axes: Sequence[Axis]) -> None:
    """State that each number in the argument `sizes` is its axis's size. A -1 adapts by itself."""
    for size, axis in zip(as_sequence(sizes), axes, strict=False):
        if size != -1:
            system.count(size, axis)


def with_axis(axes: Sequence[Axis], dim: int, axis: Axis) -> Axes:
    """Return a copy of `axes` with `axis` at position `dim`."""
    changed = list(axes)
    changed[dim] = axis
    return tuple(changed)
