"""Checks of indices, made before the op runs.

A meta kernel accepts any index, and on a GPU a bad one ends the process. Each check takes the
call's arguments as keywords, and `values`, which gives an operand if its values are known.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Values = Callable[[Any], Tensor | None]


class BadIndex(IndexError):
    """`index` holds a value that does not lie below `size`."""

    def __init__(self, message: str, index: Tensor, size: int) -> None:
        super().__init__(message)
        self.index, self.size = index, size


def rows(values: Values, weight: Any, input: Any = None, indices: Any = None, **_: Any) -> None:
    ids = input if indices is None else indices
    if isinstance(ids, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2:
        if ids.is_floating_point() or not ids.dtype.is_signed:
            raise TypeError(f"an embedding takes ids of dtype int64 or int32, not {ids.dtype}")
        _check(values(ids), len(weight), "rows")


def classes(values: Values, input: Any, num_classes: Any = -1, **_: Any) -> None:
    if isinstance(num_classes, int) and num_classes > 0:
        _check(values(input), num_classes, "classes")


def labels(values: Values, input: Any, target: Any, ignore_index: int = -100, **_: Any) -> None:
    if isinstance(input, Tensor) and input.dim() and input.shape != getattr(target, "shape", None):
        count = input.shape[min(1, input.dim() - 1)]
        _check(values(target), count, "classes", ignored=ignore_index)


def along_dim(values: Values, input: Any, dim: Any, index: Any, **_: Any) -> None:
    if isinstance(input, Tensor) and type(dim) is int and -input.dim() <= dim < input.dim():
        _check(values(index), input.shape[dim], "entries")


def subscript(values: Values, /, **arguments: Any) -> None:
    tensor, index, *_ = arguments.values()
    parts = list(index) if isinstance(index, tuple | list) else [index]
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        return
    if "indices" in arguments:  # the dispatcher writes None for a whole dimension
        parts = [slice(None) if part is None else part for part in parts]
    spans = list(map(_dimensions_taken, parts))
    axis = 0
    for part, span in zip(parts, spans, strict=True):
        if axis < tensor.dim() and not _is_mask(part):
            _check(values(part), tensor.shape[axis], "entries", from_the_end=True)
        axis += max(0, tensor.dim() - sum(spans)) if part is ... else span


def _dimensions_taken(part: Any) -> int:
    if part is None or part is ... or type(part) is bool:
        return 0
    return int(part.dim()) if _is_mask(part) else 1


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)


def _check(
    index: Tensor | None,
    size: int,
    unit: str,
    *,
    from_the_end: bool = False,
    ignored: int | None = None,
) -> None:
    if index is None or index.dtype not in (torch.int32, torch.int64):
        return
    used = index if ignored is None else index[index != ignored]
    if used.numel():
        lowest, highest = (int(end) for end in used.aminmax())
        if lowest < -size * from_the_end or highest >= size:
            message = f"indices {lowest} to {highest} are out of range for {size} {unit}"
            raise BadIndex(message, index, size)
