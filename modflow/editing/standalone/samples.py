"""Make inputs of other sizes from the traced one, on which a standalone part is tested.

Nothing says which dimensions a model lets vary, so several changes are proposed for each, and the
model decides. The values are the traced ones, repeated or cut off, so ids and masks stay valid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modflow.tracing import nested

Arguments = dict[str, Any]
Resize = dict[tuple[int, int], int]  # from a dimension and its traced size to a new size


def other_sizes(arguments: Mapping[str, Any]) -> Iterator[list[Arguments]]:
    """Yield, for the batch and then for each other way to resize the input, the inputs to try."""
    tensors = [x for x in nested.tensors_in(arguments, objects=False) if _can_be_resized(x)]
    ways: list[list[Resize]] = []
    if tensors:
        batch = len(tensors[0])
        ways.append([{(0, batch): batch + more} for more in (1, 2)])
    for dim, height, width in {(x.dim() - 2, *x.shape[-2:]): None for x in tensors if x.dim() > 3}:
        sides = [(_other(height), _other(width, 2)), (_other(height), _other(width))]
        sides.append((2 * height, 2 * width))
        ways.append([{(dim, height): h, (dim + 1, width): w} for h, w in sides])
    lengths = {(dim, n): None for x in tensors for dim, n in enumerate(x.shape) if dim}
    for dim, n in lengths:
        if not any((dim, n) in resize for way in ways for resize in way):
            ways.append([{(dim, n): new} for new in dict.fromkeys((_other(n), 2 * n))])
    for way in ways:
        yield [nested.replace(dict(arguments), partial(_resized, resize)) for resize in way]


def with_longer_lists(arguments: Mapping[str, Any]) -> Arguments | None:
    """Return the arguments with one more item in each list of tensors, or None if there is none."""
    longer = {
        name: type(value)([*value, value[-1]])
        for name, value in arguments.items()
        if type(value) in (list, tuple) and nested.tensors_in(value)
    }
    return {**arguments, **longer} if longer else None


def other_dtypes(arguments: Arguments) -> Iterator[Arguments]:
    """Yield the arguments with their float tensors in each of the other usual dtypes."""
    traced = {x.dtype for x in nested.tensors_in(arguments, objects=False) if x.is_floating_point()}
    for dtype in (torch.double, torch.float, torch.half, torch.bfloat16):
        if traced - {dtype}:
            yield nested.replace(arguments, partial(_converted, dtype))


def _converted(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class Dimension(NamedTuple):
    """Dimensions of the input tensors that change their sizes together.

    Attributes:
        sizes: The traced size of each, by the tensor's number and the dimension.
        keeps_differences: Whether all grow by the same amount, and not by the same factor.
    """

    sizes: dict[tuple[int, int], int]
    keeps_differences: bool = False

    @property
    def size(self) -> int:
        """The largest of the traced sizes, which stands for all."""
        return max(self.sizes.values())

    def resized(self, arguments: Arguments, size: int, device: str | None) -> Arguments:
        """Return the arguments with this size, on a device or where they are."""
        numbers, resizes = count(), defaultdict[int, Resize](dict)
        for (number, dim), n in self.sizes.items():
            new = n + size - self.size if self.keeps_differences else n * size // self.size
            resizes[number][dim, n] = max(1, new)
        return dict(
            nested.replace(arguments, lambda x: _resized(resizes[next(numbers)], x.to(device)))
        )


def equal_dimensions(arguments: Arguments) -> list[Dimension]:
    """Return the input's dimensions. Those with the same position and size go together."""
    groups: dict[tuple[int, int], dict[tuple[int, int], int]] = defaultdict(dict)
    for number, tensor in enumerate(_replaceable(arguments)):
        for dim, size in enumerate(tensor.shape) if _can_be_resized(tensor) else ():
            groups[dim, size][number, dim] = size
    return list(map(Dimension, groups.values()))


def can_all_be_resized(arguments: Arguments) -> bool:
    """Tell whether no tensor lies inside an object, or is sparse, nested or empty."""
    plain = {id(each) for each in _replaceable(arguments) if _can_be_resized(each)}
    return all(id(each) in plain or not each.dim() for each in nested.tensors_in(arguments))


def _replaceable(arguments: Arguments) -> list[Tensor]:
    """Return the tensors that `nested.replace` gets to, in its order."""
    tensors: list[Tensor] = []
    nested.replace(arguments, tensors.append)
    return tensors


def with_other_values(arguments: Arguments) -> Arguments:
    """Return the arguments with the values of their larger float tensors in another order."""

    def changed(x: Tensor) -> Tensor:
        return x.flip(-1) if _can_be_resized(x) and x.is_floating_point() and x.dim() > 1 else x

    return nested.replace(arguments, changed)  # type: ignore[no-any-return]


def _other(size: int, steps: int = 1) -> int:
    """Return a nearby size. A large one changes by a multiple of the usual strides."""
    return size - 32 * steps if size > 64 * steps else size + 3 * steps


def _can_be_resized(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dim() > 0 and tensor.numel() > 0


def _resized(resize: Resize, tensor: Tensor) -> Tensor:
    for dim, size in enumerate(tensor.shape) if _can_be_resized(tensor) else ():
        if new := resize.get((dim, size)):
            positions = torch.arange(new, device=tensor.device)
            tensor = tensor.index_select(dim, positions % size)
            if dim == 0 and tensor.is_floating_point() and tensor.dim() > 2:
                tensor[size:] = tensor[size:].flip(-1)  # Equal samples would hide their mixing.
    return tensor
