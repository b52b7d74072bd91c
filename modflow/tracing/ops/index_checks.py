"""Checks that an op's indices are in range, before the op runs.

A meta kernel accepts any index, and on a GPU a bad one leaves the device unusable for the rest of
the process. Each check takes `values` and then the call's arguments by name, and raises `BadIndex`.
`values(argument)` returns the argument if it is a tensor whose values are known, and None
otherwise.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Values = Callable[[Any], Tensor | None]


class BadIndex(IndexError):
    """The tensor `index` holds a value that is out of range for a dimension of this `size`."""

    def __init__(self, message: str, index: Tensor, size: int) -> None:
        super().__init__(message)
        self.index, self.size = index, size


def rows(values: Values, weight: Any, input: Any = None, indices: Any = None, **_: Any) -> None:
    """Check an embedding's ids: their dtype, and their range against the rows of its weight."""
    ids = input if indices is None else indices
    if isinstance(ids, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2:
        if ids.is_floating_point() or not ids.dtype.is_signed:
            raise TypeError(f"an embedding takes ids of dtype int64 or int32, not {ids.dtype}")
        _check_range(values(ids), len(weight), "rows")


def classes(values: Values, input: Any, num_classes: Any = -1, **_: Any) -> None:
    """Check the input of `one_hot` against `num_classes`, if that is given."""
    if isinstance(num_classes, int) and num_classes > 0:
        _check_range(values(input), num_classes, "classes")


def labels(values: Values, input: Any, target: Any, ignore_index: int = -100, **_: Any) -> None:
    """Check a loss's targets against the number of classes, unless they are probabilities."""
    if isinstance(input, Tensor) and input.dim() and input.shape != getattr(target, "shape", None):
        count = input.shape[min(1, input.dim() - 1)]
        _check_range(values(target), count, "classes", ignored=ignore_index)


def along_dim(values: Values, input: Any, dim: Any, index: Any, **_: Any) -> None:
    """Check the index of an op such as `gather` against the size of dimension `dim`."""
    if isinstance(input, Tensor) and type(dim) is int and -input.dim() <= dim < input.dim():
        _check_range(values(index), input.shape[dim], "entries")


def flat(values: Values, input: Any, index: Any, **_: Any) -> None:
    """Check the index of `take` or `put` against the number of elements."""
    if isinstance(input, Tensor):
        _check_range(values(index), input.numel(), "entries", from_the_end=True)


def subscript(values: Values, /, **arguments: Any) -> None:
    """Check each index tensor in `x[index]` against the dimension that it applies to."""
    tensor, index, *_ = arguments.values()
    parts = list(index) if isinstance(index, tuple | list) else [index]
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        return
    if "indices" in arguments:  # The dispatcher's ops write None for a whole dimension.
        parts = [slice(None) if part is None else part for part in parts]
    spans = list(map(_dimensions_taken, parts))
    axis = 0
    for part, span in zip(parts, spans, strict=True):
        if axis < tensor.dim() and not _is_mask(part):
            _check_range(values(part), tensor.shape[axis], "entries", from_the_end=True)
        axis += max(0, tensor.dim() - sum(spans)) if part is ... else span


def _dimensions_taken(part: Any) -> int:
    """Return how many dimensions one part of a subscript applies to, counting `...` as none."""
    if part is None or part is ... or type(part) is bool:
        return 0
    return int(part.dim()) if _is_mask(part) else 1


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)


def _check_range(
    index: Tensor | None,
    size: int,
    unit: str,
    *,
    from_the_end: bool = False,
    ignored: int | None = None,
) -> None:
    """Raise `BadIndex` if an integer tensor has a value that is out of range for `size`.

    Args:
        unit: What `size` counts, for the message.
        from_the_end: Whether negative indices are allowed.
        ignored: A value that is allowed anyway, such as a loss's `ignore_index`.
    """
    if index is None or index.dtype not in (torch.int32, torch.int64):
        return
    used = index if ignored is None else index[index != ignored]
    if used.numel():
        lowest, highest = (int(end) for end in used.aminmax())
        if lowest < -size * from_the_end or highest >= size:
            message = f"indices {lowest} to {highest} are out of range for {size} {unit}"
            raise BadIndex(message, index, size)
