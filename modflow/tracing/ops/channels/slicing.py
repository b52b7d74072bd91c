"""Channel rules for the ops that split, slice or index a tensor.

A slice cuts an axis into consecutive parts. `x[:, 16:48]` on 64 channels makes parts of 16, 32 and
16, and the result has the middle one. The bounds are counts: 16 is the size of the first part, and
48 that of the first two. An integer or a tensor of indices names positions that would move if any
were removed, so it fixes the axis. The package's docstring explains how a rule is called.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from modflow.tracing.ops.calling import require
from modflow.tracing.ops.channels.arguments import (
    as_dim,
    as_dims,
    as_int,
    as_sequence,
    knows,
)
from modflow.tracing.ops.channels.moving import Axes, Shapes, count_each, with_axis
from modflow.tracing.ops.channels.system import ONE, Axis, AxisSystem, Dims


def chunk(system: AxisSystem, out: Shapes, /, input: Dims, chunks: int, dim: int = 0) -> list[Axes]:
    """Cut an axis into equal parts, which share one axis so that they stay equal.

    Chunks of unequal sizes are not covered.
    """
    dim = as_dim(dim, input.ndim)
    part = system.new(out[0][dim])
    system.join(input.axes[dim], [part] * as_int(chunks))
    return [with_axis(input.axes, dim, part)] * len(out)


def glu(system: AxisSystem, out: Shapes, /, input: Dims, dim: int = -1) -> Axes:
    """Tie the two halves that a gated linear unit multiplies to the result's axis."""
    return chunk(system, out, input, 2, dim)[0]


@knows(operands="input tensor")
def split(
    system: AxisSystem,
    out: Shapes,
    /,
    operands: Sequence[Dims],
    dim: int = 0,
    split_size: Any = None,
    split_sizes: Any = None,
    split_size_or_sections: Any = None,
) -> list[Axes]:
    """Cut an axis into parts of one given size, or of a list of sizes.

    The function, the method and `split_with_sizes` have different names for the same arguments.
    """
    require(len(operands) == 1, "a tensor to split")
    input, sizes = operands[0], split_size or split_sizes or split_size_or_sections
    dim = as_dim(dim, input.ndim)
    if isinstance(sizes, int):
        results = chunk(system, out, input, len(out), dim)
        system.count(sizes, results[0][dim])
        return results
    parts = [system.new(shape[dim]) for shape in out]
    system.join(input.axes[dim], parts)
    count_each(system, sizes, parts)
    return [with_axis(input.axes, dim, part) for part in parts]


def tensor_split(
    system: AxisSystem,
    out: Shapes,
    /,
    input: Dims,
    dim: int = 0,
    sections: int | None = None,
    indices: Any = None,
) -> list[Axes]:
    """Cut an axis into a number of equal parts, or at a list of positions."""
    if sections is not None:
        return chunk(system, out, input, sections, dim)
    dim = as_dim(dim, input.ndim)
    parts = [system.new(shape[dim]) for shape in out]
    system.join(input.axes[dim], parts)
    for at, index in enumerate(as_sequence(indices), 1):
        _count_bound(system, index, parts[:at], parts[at:])
    return [with_axis(input.axes, dim, part) for part in parts]


@knows(ignored="index")
def unbind(system: AxisSystem, out: Shapes, /, input: Dims, dim: int = 0) -> list[Axes]:
    """Fix the axis that `unbind` or `select` takes away, and keep the others."""
    axes = list(input.axes)
    system.fix(axes.pop(as_dim(dim, input.ndim)))
    return [tuple(axes)] * len(out)


def narrow(
    system: AxisSystem, out: Shapes, /, input: Dims, dim: int, start: int, length: int
) -> Axes:
    """Cut an axis into the parts before, in and after the range, and keep the middle one."""
    dim = as_dim(dim, input.ndim)
    size = input.shape[dim]
    require(size, "a dimension that is not empty")
    begin, kept = as_int(start) % size, as_int(length)
    parts = [system.new(count) for count in (begin, kept, size - begin - kept)]
    system.join(input.axes[dim], parts)
    _count_bound(system, start, parts[:1], parts[1:])
    system.count(length, parts[1])
    return with_axis(input.axes, dim, parts[1])


def getitem(system: AxisSystem, out: Shapes, /, input: Dims, key: Any) -> Axes:
    """Follow `input[key]`. The dimensions that index tensors produce get fixed axes."""
    axes = _subscript(system, input, key)
    require(len(axes) == len(out[0]), "an index whose effect on the dimensions is known")
    pairs = zip(axes, out[0], strict=True)
    return tuple(system.new_fixed([size])[0] if axis is None else axis for axis, size in pairs)


def setitem(system: AxisSystem, out: Shapes, /, input: Dims, key: Any, value: Any) -> Axes:
    """Follow `input[key] = value`, by merging the value's axes with those of `input[key]`."""
    require(isinstance(value, Dims | Number), "a tensor or a number as the value")
    axes = _subscript(system, input, key)
    if isinstance(value, Dims):
        for target, axis in zip(axes[::-1], value.axes[::-1], strict=False):
            if target is None:
                system.fix(axis)
            else:
                system.same(target, axis)
    return input.axes


def _subscript(system: AxisSystem, input: Dims, index: Any) -> list[Axis | None]:
    """Return the axes of `input[index]`, with None for each that index tensors or lists produce."""
    parts = [_as_part(part) for part in (index if _has_parts(index) else [index])]
    remaining = list(input.axes)
    under_ellipsis = len(remaining) - sum(map(_dims_consumed, parts))
    axes: list[Axis | None] = []
    places, produced = [], 0
    for part in parts:
        if part is None:
            axes.append(ONE)
        elif part is ...:
            axes, remaining = axes + remaining[:under_ellipsis], remaining[under_ellipsis:]
        elif type(part) is slice:
            require(remaining, "a dimension for each slice")
            axes.append(_slice(system, remaining.pop(0), part))
        else:
            system.fix(*remaining[: _dims_consumed(part)], *part.axes)
            remaining = remaining[_dims_consumed(part) :]
            if count := 1 if _is_mask(part) else part.ndim:
                places.append(len(axes))
                produced = max(produced, count)
    # Adjacent index tensors put their dimensions where they stand, and separated ones first.
    at = places[0] if len(set(places)) == 1 else 0
    return [*axes[:at], *[None] * produced, *axes[at:], *remaining]


def _has_parts(index: Any) -> bool:
    """Return whether torch reads a subscript as one index for each dimension.

    That holds for a tuple, and for any other short sequence that has more than numbers in it:
    `x[[rows, columns]]` is `x[rows, columns]`, while `x[[0, 1]]` picks two rows.
    """
    if type(index) is tuple:
        return True
    is_short = isinstance(index, Sequence) and len(index) < 32
    return is_short and not all(isinstance(item, Number | np.generic) for item in index)


def _as_part(part: Any) -> Any:
    """Return one part of a subscript as None, `...`, a slice, or the `Dims` of an index tensor.

    Torch makes a tensor of a sequence or an array, and an integer acts as a 0-d tensor does. No
    axes are made for these, since their values are constants.
    """
    require(not isinstance(part, bool | np.bool_), "an index without True or False")
    if part is None or part is ... or isinstance(part, slice | Dims):
        return part
    array = np.asarray(_with_numbers(part))
    require(array.dtype.kind in "biuf", "an index that is made of numbers")
    # Torch takes uint8 for a mask, as it does bool.
    dtype = torch.bool if array.dtype in (np.bool_, np.uint8) else torch.int64
    return Dims((ONE,) * array.ndim, array.shape, dtype)


def _with_numbers(indices: Any) -> Any:
    """Return nested sequences as lists, with a number in place of each one-element tensor."""
    if isinstance(indices, Dims):
        require(set(indices.axes) <= {ONE}, "only tensors of one element in a list of indices")
        return False if _is_mask(indices) else 0
    if isinstance(indices, Sequence) and not isinstance(indices, str):
        return [_with_numbers(item) for item in indices]
    return indices


def _is_mask(index: Dims) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _dims_consumed(part: Any) -> int:
    """Return how many of the input's dimensions one part of a subscript applies to."""
    if isinstance(part, Dims) and _is_mask(part):
        return part.ndim
    return 0 if part is None or part is ... else 1


def _slice(system: AxisSystem, axis: Axis, part: slice) -> Axis:
    """Return the axis of the indices that a slice keeps."""
    size = system.sizes[axis]
    start, stop, step = part.indices(size)
    if step > 1:
        kept = system.new(len(range(start, stop, step)))
        if start < step and part.stop is None and not size % step:
            # `x[1::2]` takes one index of each pair, so whole pairs can be removed.
            system.product(axis, [kept, *system.new_fixed([step])])
        else:
            system.fix(axis, kept)
        return kept
    if start == 0 and part.stop is None and not part.start:
        return axis
    stop = max(start, stop)
    parts = [system.new(count) for count in (start, stop - start, size - stop)]
    system.join(axis, parts)
    _count_bound(system, part.start, parts[:1], parts[1:])
    if part.stop is not None and part.stop <= size:
        _count_bound(system, part.stop, parts[:2], parts[2:])
    return parts[1]


def _count_bound(
    system: AxisSystem, bound: Any, before: Sequence[Axis], after: Sequence[Axis]
) -> None:
    """State that a position counts the parts before it, or those after it if it is negative."""
    if bound is None:
        return
    if bound >= 0:
        system.count(bound, *before)
    else:
        system.count(bound, *after, sign=-1)


def along(*default_dims: int) -> Callable[..., list[Axes]]:
    """Return a rule for an op that depends on positions along some dimensions, as `sort` does.

    The rule fixes the axes of those dimensions, and passes the others through. An index or source
    tensor shares these other axes where its sizes equal the input's.

    Args:
        default_dims: The dimensions of an op that has no `dim` argument, such as `tril`.
    """

    @knows(
        operands="index source src value",
        ignored="""alpha sparse_grad reduce include_self shifts dtype descending stable diagonal k
        largest sorted""",
    )
    def rule(
        system: AxisSystem,
        out: Shapes,
        /,
        input: Dims,
        operands: Sequence[Dims],
        dim: Any = None,
        dims: Any = default_dims,
    ) -> list[Axes]:
        dims = as_dims(dims if dim is None else dim, input.ndim)
        require(dims and len(out[0]) == input.ndim, "a call that does not flatten its input")
        axes = list(input.axes)
        for at in dims:
            system.fix(axes[at], *(each.axes[at] for each in operands if each.ndim == input.ndim))
            (axes[at],) = system.new_fixed([out[0][at]])
        for other in operands:
            if other.ndim != input.ndim:
                system.fix(*other.axes)
                continue
            for axis, own, result in zip(other.axes, input.axes, axes, strict=True):
                if own != result:
                    continue
                if system.sizes[axis] == system.sizes[own]:
                    system.same(axis, own)
                else:
                    system.fix(axis, own)
        return [tuple(axes)] * len(out)

    return rule
