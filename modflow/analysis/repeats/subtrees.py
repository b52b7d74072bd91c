"""Number the subtrees of a tree so that equal subtrees get equal numbers, and find repetitions.

An item's number is looked up from its own facts and the names and numbers of its children. Each
item is numbered once, and comparing two subtrees of any size is then a comparison of two integers.
If the children of a module get the numbers 0, 1, 2, 1, 2, 1, 2, 3, the pattern `1, 2` at index 1
repeats at the indices 3 and 5.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class SubtreeNumbering(Generic[T]):
    """Gives each item of a tree a number that is equal for items with equal subtrees.

    Args:
        facts: Returns the properties of an item itself that must be equal.
        children: Returns an item's children in order, each with its name.
    """

    def __init__(
        self, facts: Callable[[T], Hashable], children: Callable[[T], Iterable[tuple[str, T]]]
    ) -> None:
        self._facts, self._children = facts, children
        self._of_item: dict[T, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def number_of(self, item: T) -> int:
        """Return the number of the subtree whose root is `item`."""
        if item not in self._of_item:
            below = [(name, self.number_of(child)) for name, child in self._children(item)]
            key = self._facts(item), *below
            self._of_item[item] = self._numbers.setdefault(key, len(self._numbers))
        return self._of_item[item]


def repetitions(numbers: Sequence[Hashable], at: int, period: int) -> Iterable[int]:
    """Yield the start of each copy of `numbers[at : at + period]` that follows it without a gap."""
    pattern, begin = numbers[at : at + period], at + period
    while numbers[begin : begin + period] == pattern:
        yield begin
        begin += period
