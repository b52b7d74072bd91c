"""Makes meta tensors with a given memory layout, and tiny real tensors laid out like large ones.

A shape-only run must get strides right, because they decide whether `reshape` copies, and so which
tensors a later in-place write reaches. Meta kernels ignore channels-last. So the run can call the
real kernel on a `miniature` of each operand, and give the `enlarged` result the layout that this
produced.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

META = torch.device("meta")


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return a contiguous meta tensor of this shape, with the dtype of `like`."""
    return torch.empty(shape, dtype=like.dtype, device=META)


def meta_twin(tensor: Tensor) -> Tensor:
    """Return a meta tensor with the same shape, strides and dtype as this one."""
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def is_row_major(tensor: Tensor) -> bool:
    """Return whether the tensor has exactly the strides of a new contiguous tensor.

    This is stricter than `is_contiguous`, because kernels also look at the strides of dimensions of
    size 1.
    """
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != step:
            return False
        step *= size or 1
    return True


def miniature(tensor: Tensor, shape: Sequence[int], device: torch.device, value: int) -> Tensor:
    """Return a smaller real tensor full of `value`, with the same order of dimensions in memory."""
    if is_row_major(tensor):
        return torch.full(shape, value, dtype=tensor.dtype, device=device)
    strides, length = _strides_like(tensor, shape)
    memory = torch.full((length,), value, dtype=tensor.dtype, device=device)
    return memory.as_strided(shape, strides)


def enlarged(small: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a meta tensor of this shape, with the dtype and the memory order of `small`."""
    strides, _ = _strides_like(small, shape)
    return torch.empty_strided(shape, strides, dtype=small.dtype, device=META)


def broadcast(shapes: Sequence[Sequence[int]]) -> list[int] | None:
    """Return the shape that these broadcast to, or None if they do not broadcast."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                return None
    return result


def _strides_like(pattern: Tensor, shape: Sequence[int]) -> tuple[list[int], int]:
    """Return strides for `shape` in the pattern's memory order, and the elements that they span."""
    known, sizes = pattern.stride(), pattern.shape
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda at: (known[at], sizes[at] > 1, -at)):
        if known[axis]:
            strides[axis], step = step, step * max(shape[axis], 1)
    return strides, step
