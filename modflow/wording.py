"""Format counts, shapes and lists of names, so that errors, answers and pictures agree."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from ubelt import group_items

N = TypeVar("N", bound=Hashable)


def printable(text: object) -> str:
    """Return `text` with newlines, terminal escapes and other unprintable characters escaped.

    A name from the user's model then cannot break a line or send commands to the terminal.
    """
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def fans(edges: Sequence[tuple[N, N]]) -> Iterator[tuple[list[N], tuple[N, ...]]]:
    """Group the sources that have exactly the same targets, and yield `(sources, targets)`.

    The edges `a → x, a → y, b → x, b → y` give the single pair `([a, b], (x, y))`. Sources and
    targets keep the order of `edges`.
    """
    targets = group_items([target for _, target in edges], [source for source, _ in edges])
    for common, sources in group_items(targets, lambda source: tuple(targets[source])).items():
        yield sources, common


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 layer` or `1,024 layers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shapes_text(shapes: Iterable[Sequence[object]], most: int = 3) -> str:
    """Return shapes as in `1×3×8, scalar`. More than `most` become the first and a count: `+4`."""
    texts = ["×".join(map(str, shape)) or "scalar" for shape in shapes]
    return ", ".join(texts if len(texts) <= most else [texts[0], f"+{len(texts) - 1}"])


def shorten(text: str, most: int) -> str:
    """Return `text` cut to at most `most` characters, with an ellipsis if it was cut."""
    return text if len(text) <= most else text[: most - 1].rstrip(", ") + "…"


def some(names: list[str]) -> str:
    """Return up to three names joined by commas, and a longer list as in `a, b and 5 more`."""
    return (
        ", ".join(names) if len(names) <= 3 else f"{', '.join(names[:2])} and {len(names) - 2} more"
    )


def rounded(count: float) -> str:
    """Return a number with three significant digits and a metric prefix, as in `4.09G`."""
    count = float(f"{count:.3g}")
    power = min(len(f"{count:.0f}") - 1, 18) // 3
    return f"{count / 1000**power:g}{' kMGTPE'[power].strip()}"


def macs_text(count: int | None) -> str:
    """Return multiply-adds as in `118M MACs`, or an empty string for zero or None."""
    return f"{rounded(count)} MACs" if count else ""


def bytes_text(count: int) -> str:
    """Return a size in decimal units, as in `46.8 MB`."""
    return re.sub(r"[\d.]+", r"\g<0> ", rounded(count)) + "B"
