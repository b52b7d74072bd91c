"""Word the lines that printing a `Match` shows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ubelt import group_items

from modflow.wording import plural

Names = tuple[list[str], list[str]]
_WIDEST_COLUMN = 48


def lines(
    models: tuple[str, str], pairs: list[Names], choices: list[Names], only: Names
) -> Iterator[str]:
    """Yield a line of totals, and then the pairs, the choices and what has no partner."""
    counts = [plural(len(pairs), "pair")] + [plural(len(choices), "choice")] * bool(choices)
    counts += [
        f"{len(x)} only in the {y}" for x, y in zip(only, ("first", "second"), strict=True) if x
    ]
    yield f"{models[0]} → {models[1]}: {', '.join(counts)}"
    rows = list(_folded(pairs))
    width = min(max((len(left) for left, _, _ in rows), default=0), _WIDEST_COLUMN)
    for left, right, times in rows:
        yield f"  {left:{width}} → {right}{times}"
    for left, right, times in _folded(choices):
        yield f"? {left} → {right}{times}"
    for left, _, times in _folded([([name], [name]) for name in only[0]]):
        yield f"- {left}{times}"
    for left, _, times in _folded([([name], [name]) for name in only[1]]):
        yield f"+ {left}{times}"
    if choices:
        example = {choices[0][0][0]: choices[0][1][0]}
        yield f"The wiring leaves a choice at each ?. Decide it with given=, as in {example}."


def _folded(pairs: Sequence[Names]) -> Iterator[tuple[str, str, str]]:
    """Yield both sides and a count for the pairs that differ only in their blocks' numbers."""

    def pattern(pair: Names) -> tuple[tuple[str, ...], ...]:
        # A last number tells the layers of a `Sequential` apart, unless both sides have the same.
        is_same = len({name.rpartition(".")[2] for side in pair for name in side}) == 1
        number = r"(?<![^.:])\d+(?![^.:])" if is_same else r"(?<![^.])\d+(?=\.)"
        return tuple(tuple(re.sub(number, "0", name) for name in side) for side in pair)

    for group in group_items(pairs, pattern).values():
        left, right = (
            _listed([_starred(names) for names in zip(*sides, strict=True)])
            for sides in zip(*group, strict=True)
        )
        yield left, right, f"  ×{len(group)}" * (len(group) > 1)


def _starred(names: Sequence[str]) -> str:
    """Return the name that several share, with `*` for each number that differs."""
    columns = zip(*(re.split(r"([.:])", name) for name in names), strict=True)
    return "".join(column[0] if len({*column}) == 1 else "*" for column in columns)


def _listed(names: list[str]) -> str:
    """Return names with their common module written once, as in `attn.{q, k, v}`."""
    parent = names[0].rpartition(".")[0]
    while parent and not all(name.startswith(f"{parent}.") for name in names):
        parent = parent.rpartition(".")[0]
    if len(names) == 1 or not parent:
        return ", ".join(names)
    return f"{parent}.{{{', '.join(name[len(parent) + 1 :] for name in names)}}}"
