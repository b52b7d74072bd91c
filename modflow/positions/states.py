"""Define `State`, what is known of one tensor: which input positions each element stands for.

The positions are held in *tags*. A tag has a few numbers for each element, and combining elements
always takes their maximum. So the last position is stored as it is, the first one negated, and
-inf means that the element depends on no position. A tag has size 1 along each dimension along
which it does not vary, which keeps it tiny. For time steps in a (batch, time, channel) tensor it
has the shape (1, time, 1).

Attention scores have two tags, one for the query's position and one for the key's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modflow.record import Shape

ABSENT = -math.inf
MASKED = -1e4  # A score at or below this has no weight after a softmax.


@dataclass(frozen=True, eq=False)
class Tag:
    """The positions along one dimension of the input, for each element of a tensor.

    Attributes:
        values: It broadcasts to the tensor's shape, plus a last dimension for the numbers.
        axis: The dimension of the model's input that the positions lie along.
        history: What the question that is being asked remembers about the tag.
    """

    values: Tensor
    axis: int
    history: Any

    @property
    def dims(self) -> frozenset[int]:
        """The dimensions of the tensor along which the tag varies."""
        return frozenset(dim for dim, size in enumerate(self.values.shape[:-1]) if size != 1)


@dataclass(frozen=True, eq=False)
class State:
    """What is known of one tensor.

    Attributes:
        zeros: Where a mask has made it zero, whatever the weights are. It broadcasts to `shape`.
        floor: Likewise, where a mask has made it so negative that a softmax ignores it.
        constant: Its values, if they depend on no weight, no random number and no followed float.
            So token ids and masks that are inputs count as constants.
        lacks_values: Whether it is such a constant, but on `meta`.
    """

    shape: Shape
    tags: tuple[Tag, ...] = ()
    zeros: Tensor | None = None
    floor: Tensor | None = None
    constant: Tensor | None = field(default=None, repr=False)
    lacks_values: bool = False

    def without_masks(self) -> State:
        """Return the state for an op that treats a zero or a masked score like any value."""
        return State(self.shape, self.tags)

    def varies_along(self, *dims: int) -> bool:
        return any(dim % len(self.shape) in tag.dims for tag in self.tags for dim in dims)

    def zero_mask(self) -> Tensor | None:
        """Return where a mask makes the tensor zero. An all-zero constant is taken for a scale."""
        if self.constant is None:
            return self.zeros
        found = as_mask(without_repeats(self.constant) == 0)
        return None if found is None or found.all() else found

    def floor_mask(self) -> Tensor | None:
        if self.constant is None or self.constant.is_complex() or self.constant.dtype is torch.bool:
            return self.floor
        return as_mask(without_repeats(self.constant).float() <= 0.99 * MASKED)  # bfloat16 rounds


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a tensor with size 1 along each dimension that it was expanded along."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def compressed(tensor: Tensor, ndim: int) -> Tensor:
    """Return a tensor with size 1 wherever it is constant along one of the first `ndim` dims."""
    tensor = without_repeats(tensor) if ndim == tensor.ndim or tensor.stride(-1) else tensor
    for dim in sorted(range(ndim), key=lambda dim: -tensor.shape[dim]):
        if tensor.shape[dim] > 1 and torch.equal(tensor.select(dim, 0), tensor.select(dim, -1)):
            first = tensor.narrow(dim, 0, 1)
            tensor = first if torch.equal(first.expand_as(tensor), tensor) else tensor
    return tensor


def as_mask(mask: Tensor) -> Tensor | None:
    """Return a boolean tensor in its smallest form on the CPU, or None if it is all false."""
    return compressed(mask, mask.ndim).cpu() if mask.any() else None


def either(*masks: Tensor | None) -> Tensor | None:
    """Return where any of the masks is true."""
    found = [mask for mask in masks if mask is not None]
    if len(found) < 2:
        return found[0] if found else None
    return torch.stack(torch.broadcast_tensors(*found)).any(0)


def indices(dim: int, size: int, ndim: int) -> Tensor:
    """Return 0, 1, 2, … along one of `ndim` dimensions."""
    return torch.arange(size).view([size if at == dim else 1 for at in range(ndim)])


@contextmanager
def making_tags() -> Iterator[None]:
    """Make new tensors on the CPU and in float32, whatever defaults the model runs under."""
    dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float32)
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


def with_ndim(tensor: Tensor, ndim: int) -> Tensor:
    """Return a tensor with leading dimensions of size 1, as broadcasting adds them."""
    return tensor[(None,) * (ndim - tensor.ndim)]
