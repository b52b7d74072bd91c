"""Telling which subtrees are alike, and how often a pattern of them repeats."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Signatures(Generic[T]):
    """Gives each item of a tree a number, which is equal for items that are alike all the way down.

    `facts` says what matters of an item itself, and `children` gives its children by name.
    """

    def __init__(
        self, facts: Callable[[T], Hashable], children: Callable[[T], Iterable[tuple[str, T]]]
    ) -> None:
        self._facts, self._children = facts, children
        self._of_item: dict[T, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, item: T) -> int:
        if item not in self._of_item:
            below = [(name, self.of(child)) for name, child in self._children(item)]
            key = self._facts(item), *below
            self._of_item[item] = self._numbers.setdefault(key, len(self._numbers))
        return self._of_item[item]


def repetitions(signatures: Sequence[Hashable], at: int, period: int) -> Iterable[int]:
    """Where the pattern at `at` begins again, for as long as it follows itself without a gap."""
    pattern, begin = signatures[at : at + period], at + period
    while signatures[begin : begin + period] == pattern:
        yield begin
        begin += period
