"""The sizes of the model's inputs that a tail was not given, from those of what it was given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Any

from modflow.editing.extraction.absent import Absent
from modflow.editing.extraction.run import copied
from modflow.record import Shape
from modflow.tracing import nested

_MOST_GUESSES = 24
Change = dict[tuple[int, int], int]  # from a dimension and its traced size to its new size
_LIST = -1  # the dimension that a list of samples is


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


def resized(blank: Any, change: Change) -> Any:
    def resize(tensor: Absent) -> Absent:
        shape = tuple(change.get(pair, pair[1]) for pair in enumerate(tensor.spec[0]))
        return Absent((shape, *tensor.spec[1:]), tensor.sources)

    if _is_samples(blank) and (count := change.get((_LIST, len(blank)))):
        return [resize(blank[0]) for _ in range(count)]
    return copied(blank, resize)


def _is_samples(value: Any) -> bool:
    """A list of tensors of one shape, as detectors take their images."""
    is_tensors = type(value) is list and all(type(item) is Absent for item in value)
    return is_tensors and len({item.spec for item in value}) == 1
