"""Guesses the sizes of a tail's placeholders, which stand for the model inputs it was not given.

Code after the cut may use an input's size, as in `y.view(len(x), -1)`. If no head has left a note
of those sizes (see `heads.py`), the tail guesses them from how its inputs differ from the trace.
Say that a trace on (1, 3, 224, 224) had (1, 256, 14, 14) at the cut, and the tail is given
(5, 256, 14, 14). A 1 has become a 5, so the first guess is (5, 3, 224, 224). `tail.py` tests a
guess by running the model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Any

from modflow.editing import models
from modflow.editing.parts.absent import Absent
from modflow.record import Shape
from modflow.tracing import nested

# Maps a dimension and its traced size to a new size, in all placeholders at once. For example,
# `{(0, 1): 5}` turns each first dimension of size 1 into one of size 5.
Resize = dict[tuple[int, int], int]

_MAX_GUESSES = 24
_LIST_DIM = -1  # in a `Resize`, the length of a list of samples


def guesses(
    placeholders: Mapping[str, Any], traced: Sequence[Shape], given: Sequence[Shape]
) -> Iterator[Resize]:
    """Yield resizes of the placeholders that may turn the `traced` shapes into the `given` ones.

    Those that change the fewest dimensions come first, and the one that changes nothing last.

    The batch size is scaled in proportion, because the model may have folded it into another
    dimension. Any other size is changed only if it appears as it is among the traced shapes, as a
    sequence length does. An image's height does not: a strided layer maps several heights to one.
    """
    changed = {
        (old, new)
        for traced_shape, given_shape in zip(traced, given, strict=False)
        for old, new in zip(traced_shape, given_shape, strict=False)
        if old != new and old
    }
    dims = set(_dims_of(placeholders))
    dims |= {(_LIST_DIM, len(each)) for each in placeholders.values() if _is_sample_list(each)}
    options = {}
    for dim, size in sorted(dims):
        is_batch = dim in (0, _LIST_DIM)
        scaled = (size * Fraction(new, old) for old, new in changed if is_batch or old == size)
        if new_sizes := sorted({int(each) for each in scaled if each.denominator == 1}):
            options[dim, size] = [None, *new_sizes]  # None leaves the dimension as it was traced.
    choices = islice(product(*options.values()), _MAX_GUESSES**2)
    resizes = [{key: n for key, n in zip(options, each, strict=True) if n} for each in choices]
    resizes.sort(key=lambda resize: (not resize, len(resize)))
    yield from resizes[:_MAX_GUESSES]
    if len(resizes) > _MAX_GUESSES:
        yield {}


def resized(placeholders: Mapping[str, Any], resize: Resize) -> dict[str, Any]:
    """Return new placeholders with these changes of size."""
    return {name: _resize_one(placeholder, resize) for name, placeholder in placeholders.items()}


def far_from(placeholders: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the placeholders with one size doubled or halved, and with their last two doubled."""
    for dim, size in _dims_of(placeholders):
        yield from (resized(placeholders, {(dim, size): n}) for n in (2 * size, size // 2) if n)
    shapes = [tensor.spec[0] for tensor in nested.tensors_in(placeholders)]
    last = [pair for shape in shapes if len(shape) > 2 for pair in list(enumerate(shape))[-2:]]
    if last:
        yield resized(placeholders, {(dim, size): 2 * size for dim, size in last})


def next_to(placeholders: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the placeholders with one size changed by 1."""
    for dim, size in _dims_of(placeholders):
        yield from (resized(placeholders, {(dim, size): n}) for n in (size - 1, size + 1) if n > 0)


def _dims_of(placeholders: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Return the distinct pairs of a dimension and its size in the placeholders' tensors."""
    return sorted({pair for x in nested.tensors_in(placeholders) for pair in enumerate(x.spec[0])})


def _resize_one(placeholder: Any, resize: Resize) -> Any:
    def resize_tensor(tensor: Absent) -> Absent:
        shape, dtype, device = tensor.spec
        shape = tuple(resize.get((dim, size), size) for dim, size in enumerate(shape))
        return Absent((shape, dtype, device), tensor.sources)

    if _is_sample_list(placeholder) and (count := resize.get((_LIST_DIM, len(placeholder)))):
        return [resize_tensor(placeholder[0]) for _ in range(count)]
    return models.map_tensors(placeholder, resize_tensor)


def _is_sample_list(value: Any) -> bool:
    """Tell whether a placeholder is a list of tensors of one shape, as a detector's images are."""
    is_list = type(value) in (list, tuple) and all(type(item) is Absent for item in value)
    return is_list and len({item.spec for item in value}) == 1
