"""Connections drawn in lanes, as `git log --graph` draws commits.

Values flow downwards. In a row of corners, all that is joined flows into the node right below it
or, where there is none, into the one lane that goes on. `─│─` is a crossing. Nodes that feed the
same nodes share a lane, so a fan of 64 experts or a residual stream stays narrow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

NODE = "●"
MOST_LANES = 12

# By (up, down, left, right).
_JOINTS = {
    (True, True, False, True): "├",
    (True, True, True, False): "┤",
    (True, True, True, True): "┼",
    (True, False, False, True): "╰",
    (True, False, True, False): "╯",
    (True, False, True, True): "┴",
    (False, True, False, True): "╭",
    (False, True, True, False): "╮",
    (False, True, True, True): "┬",
}
ASCII = str.maketrans("●│─├┤┼╰╯┴╭╮┬", "*|-+++'''...")


@dataclass(slots=True)
class Rows:
    """The drawing around one node. `above` and `below` suit lines of text in between."""

    above: str
    gather: str | None
    node: str
    merge: str | None
    below: str
    undrawn: list[int]  # sources without a lane: later nodes, or one too many


def draw(targets: Sequence[Iterable[int]]) -> Iterator[Rows]:
    """Draw nodes 0, 1, ... given what each feeds."""
    undrawn: dict[int, list[int]] = {}
    for source, fed in enumerate(targets):
        for target in fed:
            if target <= source:
                undrawn.setdefault(target, []).append(source)

    lanes: list[set[int]] = []  # the nodes that each lane has yet to feed; empty when it is free
    under_a_sink = None
    above = ""
    for node, fed in enumerate(targets):
        was_open = [bool(lane) for lane in lanes]
        feeding = [at for at, lane in enumerate(lanes) if node in lane]
        for at in feeding:
            lanes[at].remove(node)
        column = next((at for at in feeding if not lanes[at]), None)
        if column is None:
            # Right under a node that feeds nothing, one that nothing feeds would look connected.
            avoid = None if feeding else under_a_sink
            column = next(
                at
                for at in range(len(lanes) + 2)
                if at != avoid and (at >= len(lanes) or not lanes[at])
            )
        lanes += [set() for _ in range(column + 1 - len(lanes))]
        is_open = [bool(lane) or at == column for at, lane in enumerate(lanes)]
        gather = None
        if feeding and feeding != [column]:
            gather = _junction({*feeding, column}, was_open, is_open)
        row = " ".join(
            NODE if at == column else "│" if on else " " for at, on in enumerate(is_open)
        )

        onward = {target for target in fed if target > node}
        twin = lanes.index(onward) if onward and onward in lanes else None
        merge = None
        if twin is not None:
            lanes[min(twin, column)], lanes[max(twin, column)] = onward, set()
            merge = _junction({twin, column}, is_open, [bool(lane) for lane in lanes])
        elif sum(is_open) <= MOST_LANES:
            lanes[column] = onward
        else:
            for target in onward:
                undrawn.setdefault(target, []).append(node)
        under_a_sink = column if merge is None and not lanes[column] else None
        while lanes and not lanes[-1]:
            lanes.pop()
        below = " ".join("│" if lane else " " for lane in lanes)
        yield Rows(above, gather, row.rstrip(), merge, below, sorted(undrawn.pop(node, ())))
        above = below


def _junction(joined: set[int], before: list[bool], after: list[bool]) -> str:
    left, right = min(joined), max(joined)
    row = ""
    for at, down in enumerate(after):
        up = at < len(before) and before[at]
        if at in joined:
            row += _JOINTS[up, down, at > left, at < right]
        else:
            row += "│" if up else "─" if left < at < right else " "
        row += "─" if left <= at < right else " "
    return row.rstrip()
