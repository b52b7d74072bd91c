"""The sizes of the model's inputs that a tail was not given, from those of what it was given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from modflow.editing.parts.absent import Absent, renewed, spec_of
from modflow.editing.parts.run import copied
from modflow.record import Shape
from modflow.tracing import nested

_MOST_GUESSES = 24
Change = dict[tuple[int, int], int]  # from a dimension and its traced size to its new size
_LIST = -1  # the dimension that a list of samples is
_origins: Any = WeakIdKeyDictionary()


def guesses(blanks: Any, before: Sequence[Shape], after: Sequence[Shape]) -> Iterator[Change]:
    """Ways to resize `blanks` when shapes went from `before` to `after`, the smallest first.

    The batch may be folded into another dimension, so it changes in proportion. Any other size
    changes only where it shows unchanged, as a length does: a strided one could have been several.
    """
    moved = {
        (old, new)
        for first, second in zip(before, after, strict=False)
        for old, new in zip(first, second, strict=False)
        if old != new and old
    }
    sizes = {pair for blank in nested.tensors_in(blanks) for pair in enumerate(blank.spec[0])}
    sizes |= {(_LIST, len(blank)) for blank in blanks.values() if _is_samples(blank)}
    options = {}
    for dim, size in sorted(sizes):
        scaled = (size * Fraction(new, old) for old, new in moved if dim <= 0 or old == size)
        if found := sorted({int(each) for each in scaled if each.denominator == 1}):
            options[dim, size] = [None, *found]
    choices = islice(product(*options.values()), _MOST_GUESSES**2)
    changes = [{key: n for key, n in zip(options, each, strict=True) if n} for each in choices]
    changes.sort(key=lambda change: (not change, len(change)))
    yield from changes[:_MOST_GUESSES]
    if len(changes) > _MOST_GUESSES:
        yield {}


def resized(blanks: Mapping[str, Any], change: Change) -> dict[str, Any]:
    return {name: _resized(blank, change) for name, blank in blanks.items()}


def enlarged(blanks: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The same inputs at twice the length, and at twice the height and width."""
    shapes = [blank.spec[0] for blank in nested.tensors_in(blanks)]
    for count in (1, 2):
        last = [pair for shape in shapes for pair in list(enumerate(shape))[1:][-count:]]
        if last:
            yield resized(blanks, {pair: 2 * pair[1] for pair in last})


def remember(results: Any, arguments: Mapping[str, Any]) -> None:
    """Note from inputs of which sizes these results came, in case that a tail is given them."""
    specs = nested.replace(dict(arguments), lambda tensor: Absent(spec_of(tensor), 0))
    plain = {name: item for name, item in specs.items() if type(item) is Absent or _is_list(item)}
    for tensor in nested.tensors_in(results, objects=False):
        _origins[tensor] = plain


def recall(given: Any, blanks: Mapping[str, Any], bits: Mapping[str, int]) -> dict[str, Any] | None:
    """The blanks in their true sizes, if these results came straight from an extracted module."""
    origin: Any = next(filter(None, map(_origins.get, nested.tensors_in(given, objects=False))), {})
    if any(name not in origin and nested.tensors_in(blank) for name, blank in blanks.items()):
        return None
    known = {name: renewed(origin[name], bits[name]) for name in blanks.keys() & origin.keys()}
    return {**resized(blanks, {}), **known}


def _resized(blank: Any, change: Change) -> Any:
    def resize(tensor: Absent) -> Absent:
        shape = tuple(change.get(pair, pair[1]) for pair in enumerate(tensor.spec[0]))
        return Absent((shape, *tensor.spec[1:]), tensor.sources)

    if _is_samples(blank) and (count := change.get((_LIST, len(blank)))):
        return [resize(blank[0]) for _ in range(count)]
    return copied(blank, resize)


def _is_samples(value: Any) -> bool:
    """A list of tensors of one shape, as detectors take their images."""
    return _is_list(value) and len({item.spec for item in value}) == 1


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(item) is Absent for item in value)
