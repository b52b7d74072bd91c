"""Measure the relative error between two tensors that may be laid out in different ways.

Each tensor's channels are moved to the end. The other dimensions are positions, such as samples,
time steps and pixels, and they may come in another order or be merged: (T, B) against (B, T), or
(B, H, W) against (B, H·W). The order that agrees best counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_PERMUTED = 4  # dimensions
_MASKED = -1e4  # Logits that are masked with such a number would outweigh all others.
_CLOSE = 1e-6  # No other order is tried once one agrees this well.


class Value(NamedTuple):
    """A tensor, and its channel dimensions if they are known."""

    tensor: Tensor
    channel_dims: tuple[int, ...] = ()


def relative_error(a: Value, b: Value, *, broadcasts: bool = False) -> float | None:
    """Return `|a - b| / |a|` in the L2 norm, or None if the numbers of elements differ.

    Args:
        broadcasts: Whether one may be the other repeated for each sample, as positions often are.
    """
    x, y = channels_last(a), channels_last(b)
    has_channels = bool(a.channel_dims and b.channel_dims) and x.shape[-1] == y.shape[-1]
    if not has_channels:
        x, y = a.tensor.unsqueeze(-1), b.tensor.unsqueeze(-1)
    y = y.to(x.device)
    if x.numel() != y.numel():
        fewer, more = sorted((x.numel(), y.numel()))
        if not broadcasts or not fewer or more % fewer:
            return None
        return _error(*torch.broadcast_tensors(x.reshape(-1, fewer), y.reshape(-1, fewer)))
    best = math.inf
    for ours, theirs in _arrangements(x, y):
        best = min(best, _error(ours.reshape(-1), theirs.reshape(-1)))
        if best < _CLOSE:
            break
    return best


def channels_last(value: Value) -> Tensor:
    count = len(value.channel_dims)
    if not count or value.tensor.ndim < count:
        return value.tensor
    return value.tensor.movedim(value.channel_dims, tuple(range(-count, 0))).flatten(-count)


def _arrangements(x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the two tensors with their positions in each order that could make them agree."""
    yield x, y
    if x.shape == y.shape:
        # Only samples and time steps can be mistaken for each other. Swapping height and width in
        # a square image is a fault, and no layout.
        if x.ndim in (3, 4) and x.shape[0] == x.shape[1] > 1:
            yield x, y.transpose(0, 1)
        return
    x, y = (each.reshape(*(n for n in each.shape[:-1] if n > 1), -1) for each in (x, y))
    finer = max(y, x, key=Tensor.dim)
    for order in permutations(range(finer.ndim - 1)) if finer.ndim <= _MOST_PERMUTED + 1 else ():
        moved = finer.permute(*order, -1)
        if x.ndim != y.ndim or moved.shape == x.shape:
            yield (x, moved) if finer is y else (moved, y)


def _error(x: Tensor, y: Tensor) -> float:
    """Return the relative error. NaN and infinity agree only with the same at the same place."""
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    x, y = x.to(dtype), y.to(dtype)
    is_finite = x.isfinite() & y.isfinite()
    if not is_finite.all():
        if not torch.allclose(x[~is_finite], y[~is_finite], equal_nan=True):
            return math.inf
        x, y = x[is_finite], y[is_finite]
    if x.is_floating_point() and (is_masked := (x <= _MASKED) & (y <= _MASKED)).any():
        is_masked &= torch.isclose(x, y, rtol=0.01) & (x == x.min())
        x, y = x[~is_masked], y[~is_masked]
    # Dividing first keeps the squares of very large or very small values in range.
    scale = max(float(each.abs().max()) for each in (x, y)) if x.numel() else 0
    if not scale:
        return 0.0
    x, y = x / scale, y / scale
    return float((x - y).norm()) / (float(x.norm()) or float(y.norm()))
