"""Finds the sizes for a tail's placeholders, which stand for the model inputs it was not given.

Code after the cut may use an input's size, as in `y.view(len(x), -1)`. The sizes come from one of
two places:

- A head records the input sizes behind each tensor that it returns. A tail that is given that very
  tensor looks them up.
- Otherwise the tail guesses, from how its inputs differ from the trace. Say that a trace on
  (1, 3, 224, 224) had (1, 256, 14, 14) at the cut, and the tail is given (5, 256, 14, 14). A 1 has
  become a 5, so the first guess is (5, 3, 224, 224). `tail.py` tests a guess by running the model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from modflow.editing import copying
from modflow.editing.parts.absent import Absent, spec_of, with_sources
from modflow.record import Shape
from modflow.tracing import nested

# Maps a dimension and its traced size to a new size, in all placeholders at once. For example,
# `{(0, 1): 5}` turns each first dimension of size 1 into one of size 5.
Resize = dict[tuple[int, int], int]

_MAX_GUESSES = 24
_LIST_DIM = -1  # in a `Resize`, the length of a list of samples
# For each living tensor that a part has returned: the model's arguments, as absent tensors.
_input_sizes: Any = WeakIdKeyDictionary()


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
    dims = {pair for each in nested.tensors_in(placeholders) for pair in enumerate(each.spec[0])}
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


def enlarged(placeholders: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the placeholders with their last dimension doubled, and then with their last two.

    That is twice the length of a sequence, and twice the height and width of an image. The batch
    size stays.
    """
    shapes = [tensor.spec[0] for tensor in nested.tensors_in(placeholders)]
    for count in (1, 2):
        last = [pair for shape in shapes for pair in list(enumerate(shape))[1:][-count:]]
        if last:
            yield resized(placeholders, {(dim, size): 2 * size for dim, size in last})


def remember_input_sizes(results: Any, arguments: Mapping[str, Any]) -> None:
    """Record the sizes of the arguments behind a part's results, for a tail that is given them."""
    absent = nested.replace(dict(arguments), lambda tensor: Absent(spec_of(tensor), 0))
    known = {
        name: item for name, item in absent.items() if type(item) is Absent or _is_tensor_list(item)
    }
    for tensor in nested.tensors_in(results, objects=False):
        _input_sizes[tensor] = known


def recall_input_sizes(
    given: Any, placeholders: Mapping[str, Any], bits: Mapping[str, int]
) -> dict[str, Any] | None:
    """Return the placeholders at the sizes recorded for the tensors in `given`.

    Returns None if the record lacks one of them. `bits` has the sources for each placeholder.
    """
    records = map(_input_sizes.get, nested.tensors_in(given, objects=False))
    record: Any = next(filter(None, records), {})
    if any(name not in record and nested.tensors_in(each) for name, each in placeholders.items()):
        return None
    known = {
        name: with_sources(record[name], bits[name]) for name in placeholders.keys() & record.keys()
    }
    return {**resized(placeholders, {}), **known}


def _resize_one(placeholder: Any, resize: Resize) -> Any:
    def resize_tensor(tensor: Absent) -> Absent:
        shape, dtype, device = tensor.spec
        shape = tuple(resize.get((dim, size), size) for dim, size in enumerate(shape))
        return Absent((shape, dtype, device), tensor.sources)

    if _is_sample_list(placeholder) and (count := resize.get((_LIST_DIM, len(placeholder)))):
        return [resize_tensor(placeholder[0]) for _ in range(count)]
    return copying.map_tensors(placeholder, resize_tensor)


def _is_sample_list(value: Any) -> bool:
    """Tell whether a placeholder is a list of tensors of one shape, as a detector's images are."""
    return _is_tensor_list(value) and len({item.spec for item in value}) == 1


def _is_tensor_list(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(item) is Absent for item in value)
