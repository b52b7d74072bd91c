"""Small pieces of text that errors, answers and pictures share."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from ubelt import group_items

N = TypeVar("N", bound=Hashable)


def printable(text: object) -> str:
    """Spell out newlines, terminal escapes and the like, so that they stay text."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def fans(edges: Sequence[tuple[N, N]]) -> Iterator[tuple[list[N], tuple[N, ...]]]:
    """The sources that have the very same targets, with those targets, in the edges' order."""
    targets = group_items([target for _, target in edges], [source for source, _ in edges])
    for common, sources in group_items(targets, lambda source: tuple(targets[source])).items():
        yield sources, common


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shapes_text(shapes: Iterable[Sequence[object]], most: int = 3) -> str:
    texts = ["×".join(map(str, shape)) or "scalar" for shape in shapes]
    return ", ".join(texts if len(texts) <= most else [texts[0], f"+{len(texts) - 1}"])


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1].rstrip(", ") + "…"


def some(names: list[str]) -> str:
    return (
        ", ".join(names) if len(names) <= 3 else f"{', '.join(names[:2])} and {len(names) - 2} more"
    )


def rounded(count: float) -> str:
    """Three digits and a metric prefix, as in `4.09G`."""
    count = float(f"{count:.3g}")
    power = min(len(f"{count:.0f}") - 1, 18) // 3
    return f"{count / 1000**power:g}{' kMGTPE'[power].strip()}"


def macs_text(count: int | None) -> str:
    return f"{rounded(count)} MACs" if count else ""


def bytes_text(count: int) -> str:
    return re.sub(r"[\d.]+", r"\g<0> ", rounded(count)) + "B"
