"""Put plain numbers wherever the model's code has kept a symbolic one.

    def forward(self, x):
        installed_package.remember(x.shape)

`sparing.py` does not find that package's list, so it cannot restore it. The symbolic sizes in the
list would outlive their run, and torch and `json` would refuse them in the user's next call. So
the garbage collector is asked which objects still hold such a number, and those are changed.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from modflow.editing.standalone.numbers import NEW_NUMBERS, Symbolic, is_symbolic
from modflow.tracing import nested


@contextmanager
def plain_afterwards() -> Iterator[list[weakref.ref[Symbolic]]]:
    """On exit, replace each symbolic number that the enclosed code has kept with its value.

    Yields a list, which afterwards refers to the numbers that could not be replaced, such as those
    in a `partial` or a generator. An enclosing use of this function gets them too.
    """
    numbers: list[weakref.ref[Symbolic]] = []
    token = NEW_NUMBERS.set(numbers)
    try:
        yield numbers
    finally:
        NEW_NUMBERS.reset(token)
        if _alive(numbers):
            gc.collect()
        if _alive(numbers):
            _replace(_alive(numbers))
        numbers[:] = [each for each in numbers if each() is not None]
        NEW_NUMBERS.get([]).extend(numbers)


def _alive(numbers: list[weakref.ref[Symbolic]]) -> list[Any]:
    return [number for each in numbers if (number := each()) is not None]


def _replace(level: list[Any]) -> None:
    """Replace some numbers. A tuple that holds one cannot change, so it is replaced in turn."""
    stale: dict[int, Any] = {}  # the numbers and those tuples, by id
    holders: dict[int, Any] = {}
    while level:
        stale.update((id(each), each) for each in level)
        own = id(level), id(stale), id(holders)
        found = [each for each in gc.get_referrers(*level) if id(each) not in own]
        holders.update((id(each), each) for each in found)
        level = [
            each
            for each in found
            if issubclass(type(each), tuple | slice) and id(each) not in stale
        ]
        found.clear()

    def rebuilt(value: Any) -> Any:
        if id(value) not in stale:
            return value
        if type(value) is slice:
            return slice(*map(rebuilt, (value.start, value.stop, value.step)))
        if is_symbolic(value):
            return value.value
        return _tuple_like(value, list(map(rebuilt, tuple.__iter__(value))))

    # Python caches the attributes of a class, so they must be set through it and not in its dict.
    dicts = [each for each in holders.values() if type(each) is dict]
    classes = [each for each in gc.get_referrers(*dicts) if issubclass(type(each), type)]
    for holder in (*classes, *holders.values()):
        for item, put in _places_in(holder):
            if id(item) in stale:
                put(rebuilt(item))
    stale.clear()  # `rebuilt` refers to itself, and so would keep these alive.


def _tuple_like(old: tuple[Any, ...], items: list[Any]) -> Any:
    """Return a tuple with the class and the attributes of another, but with these items."""
    try:
        new = tuple.__new__(type(old), items)
    except TypeError:  # The class is written in C, as `torch.Size` is.
        return type(old)(items)
    getattr(new, "__dict__", {}).update(nested.attributes(old))
    return new


def _places_in(holder: Any) -> list[tuple[Any, Callable[[Any], object]]]:
    """Return each item or attribute of an object, with a function that puts another there."""
    kind: Any = type(holder)
    if issubclass(kind, type):
        return [(x, partial(type.__setattr__, holder, name)) for name, x in vars(holder).items()]
    if kind is types.CellType:
        with suppress(ValueError):  # The cell is empty.
            return [(holder.cell_contents, partial(setattr, holder, "cell_contents"))]
    places: list[tuple[Any, Callable[[Any], object]]] = [
        (item, partial(object.__setattr__, holder, name))
        for name, item in nested.attributes(holder).items()
    ]
    for base in (dict, list, deque):  # A subclass may forbid or redefine assignment.
        if issubclass(kind, base):
            items = dict.items(holder) if base is dict else enumerate(base.__iter__(holder))
            places += ((item, partial(base.__setitem__, holder, key)) for key, item in items)
    return places
