"""Makes unique node ids, and works with class names, dotted paths and dtype names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from itertools import takewhile


def class_name(qualified: str) -> str:
    return qualified.rpartition(".")[2]


def common_parts(*paths: str) -> list[str]:
    """Return the leading parts that dotted paths share: `["a"]` for "a.b.c" and "a.d"."""
    columns = zip(*(path.split(".") for path in paths), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def call_name(path: str | None, class_: str) -> str:
    """Return the id of a module's first call. An unregistered module has no path."""
    return path or ("<model>" if path == "" else f"<module:{class_}>")


class Ids:
    """Hands out node ids that stay unique whatever the modules are called.

    The calls of `fc` get "fc", "fc:2", "fc:3" and so on. If a module really is named "fc:2", it
    keeps that id, and the second call of `fc` becomes "fc:2'".

    Args:
        reserved: The paths of all modules, which no generated id may take.
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved = set(reserved)
        self._taken: set[str] = set()
        self._counts: dict[tuple[str, bool], int] = {}

    def next(self, name: str, *, is_path: bool = False) -> tuple[str, int]:
        """Return the id for the next occurrence of a name, and its number, counted from 1.

        Args:
            is_path: Whether the name is a real path, whose first occurrence is never renamed.
        """
        number = self._counts[name, is_path] = self._counts.get((name, is_path), 0) + 1
        node = name if number == 1 else f"{name}:{number}"
        if number > 1 or not is_path:
            while node in self._reserved or node in self._taken:
                node += "'"
            self._taken.add(node)
        return node, number


@cache
def item_size(dtype: str) -> int:
    """Return the bytes per element of a dtype, from the number of bits in its name.

    A dtype of fewer than 8 bits, or with no number in its name like "bool", takes one byte.
    """
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
