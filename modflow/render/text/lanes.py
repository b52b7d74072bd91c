"""Drawing edges as vertical lanes beside a list of nodes, as `git log --graph` does.

Values flow downwards. A lane carries a node's result, and ends when it has reached every node that
reads the result. With the edges a → b, b → c and a → c:

    ●    a
    ├─╮
    │ ●  b
    ├─╯
    ●    c

In a row of corners, all joined lanes flow into the node right below or, where there is none, into
the one lane that continues. `─│─` is a crossing. Nodes that feed the same nodes share a lane, so 64
parallel experts or a residual stream stay narrow.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

NODE = "●"
MOST_LANES = 12

# The character that connects in the directions (up, down, left, right).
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
    """The pieces of the drawing for one node, from top to bottom.

    Attributes:
        above, below: Plain lanes, for any lines of text that are put before or after the node.
        gather: The corners that lead lanes into the node, if any are needed.
        node: The row with the node's dot.
        merge: The corners that join the node's lane with another that feeds the same nodes.
        undrawn: The node's sources that have no lane, and must be named in words. They do not come
            before the node, or there were too many lanes.
    """

    above: str
    gather: str | None
    node: str
    merge: str | None
    below: str
    undrawn: list[int]


def draw(targets: Sequence[Iterable[int]]) -> Iterator[Rows]:
    """Yield the drawing for nodes 0, 1, ..., where `targets[n]` has the nodes that n feeds."""
    undrawn: dict[int, list[int]] = {}
    for source, fed in enumerate(targets):
        for target in fed:
            if target <= source:
                undrawn.setdefault(target, []).append(source)

    lanes: list[set[int]] = []  # The nodes that each lane has yet to feed. A free lane is empty.
    sink_column = None  # The previous node's column, if no lane continues below that node.
    above = ""
    for node, fed in enumerate(targets):
        was_open = [bool(lane) for lane in lanes]
        feeding = [at for at, lane in enumerate(lanes) if node in lane]
        for at in feeding:
            lanes[at].remove(node)
        column = next((at for at in feeding if not lanes[at]), None)
        if column is None:
            # Right under a node that feeds nothing, one that nothing feeds would look connected.
            avoid = None if feeding else sink_column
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
        same_lane = lanes.index(onward) if onward and onward in lanes else None
        merge = None
        if same_lane is not None:
            lanes[min(same_lane, column)], lanes[max(same_lane, column)] = onward, set()
            merge = _junction({same_lane, column}, is_open, [bool(lane) for lane in lanes])
        elif sum(is_open) <= MOST_LANES:
            lanes[column] = onward
        else:
            for target in onward:
                undrawn.setdefault(target, []).append(node)
        sink_column = column if merge is None and not lanes[column] else None
        while lanes and not lanes[-1]:
            lanes.pop()
        below = " ".join("│" if lane else " " for lane in lanes)
        yield Rows(above, gather, row.rstrip(), merge, below, sorted(undrawn.pop(node, ())))
        above = below


def _junction(joined: set[int], before: list[bool], after: list[bool]) -> str:
    """Return a row of corners that connects the lanes in `joined`.

    `before` and `after` say for each lane whether it is drawn above and below this row.
    """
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
