"""Find runs of consecutive blocks that have the same layers, configuration and wiring.

A block is one or more sibling boxes. The search numbers the boxes so that equal subtrees get equal
numbers, and looks for a pattern of numbers that follows itself. It then extends the run one block
at a time, for as long as the next block is wired like the earlier ones and computes the same.

For `embed, attn0, mlp0, attn1, mlp1, attn2, mlp2, head`, the numbers are 0, 1, 2, 1, 2, 1, 2, 3.
The result is one `Repeat` of three blocks of two boxes, with the edge `mlp0 → attn0` in `to_next`.
`render/layout.py` draws the first block and describes the other edges in words.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.equivalence import BlockComparer
from modflow.analysis.repeats.subtrees import SubtreeNumbering, repetitions
from modflow.views.view import View

Edges = set[tuple[int, int]]

_LONGEST_PATTERN = 64  # The most sibling boxes in one block.
_PATTERNS_TRIED = 12  # The most block lengths that are tried at one position.
# The node attributes that must be equal in two blocks.
_COMPARED = ("kind", "type", "config", "params", "trainable", "functional", "calls")


@dataclass(slots=True, eq=False)
class Repeat(Box):
    """A run of equal blocks. `items` holds the first block, with its own repeats folded.

    An edge is a pair of node positions, in which an end inside the run is moved to the matching
    node of the first block. An edge between the run and the rest of the graph that is not listed
    here enters the first block or leaves the last.
    """

    blocks: list[list[Box]] = field(default_factory=list)  # Every block, not folded.
    others: list[list[Box]] = field(default_factory=list)  # Later blocks, with `every_block`.
    to_next: Edges = field(default_factory=set)  # From each block to the next.
    to_all_later: Edges = field(default_factory=set)  # From each block to every later block.
    into_each: Edges = field(default_factory=set)  # From outside the run into every block.
    out_of_each: Edges = field(default_factory=set)  # From every block to outside the run.
    epilogue: list[int] = field(default_factory=list)  # Steps of ops that follow the last block.

    @property
    def size(self) -> int:
        """Return the number of nodes in one block."""
        return (self.end - self.start) // len(self.blocks)


@dataclass
class _Wiring:
    """The edges into the nodes of one block, grouped by where they come from."""

    inside: Edges = field(default_factory=set)  # From the same block.
    outside: Edges = field(default_factory=set)  # From outside the run.
    earlier: dict[int, Edges] = field(default_factory=dict)  # From the block `key` places back.


class RepeatFinder:
    """Finds the repeats among the boxes of one graph. It changes neither the graph nor the boxes.

    `kinds` maps the path of each container to its type and configuration.
    """

    def __init__(
        self, graph: nx.DiGraph[str], view: View | None, kinds: Mapping[str, tuple[str, str]]
    ) -> None:
        position = {node: at for at, node in enumerate(graph)}
        self._attributes: list[dict[str, Any]] = [facts for _, facts in graph.nodes(data=True)]
        self._sources = [[position[other] for other in graph.pred[node]] for node in graph]
        self._targets = [[position[other] for other in graph.succ[node]] for node in graph]
        self._comparer = BlockComparer(graph, view)
        self._kinds = kinds
        self._numbering = SubtreeNumbering(self._facts, _named_items)

    def fold(self, items: list[Box], *, every_block: bool) -> list[Box]:
        """Return `items` with each run of equal blocks replaced by a `Repeat`, at every depth.

        Inside a repeat, only the first block is searched for further repeats, unless `every_block`
        is set.
        """
        numbers = [self._numbering.number_of(item) for item in items]
        folded: list[Box] = []
        at = 0
        while at < len(items):
            repeat = self._longest_repeat(items, numbers, at)
            if repeat is None:
                item = items[at]
                inner = self.fold(item.items, every_block=every_block)
                folded.append(Box(item.path, item.start, item.end, inner) if inner else item)
                at += 1
                continue
            at += len(repeat.blocks) * len(repeat.blocks[0])
            # The first block is drawn in place of all, so it takes on the last block's exits.
            for offset in range(repeat.size):
                last = self._targets[repeat.end - repeat.size + offset]
                self._targets[repeat.start + offset] += [t for t in last if t >= repeat.end]
            repeat.items = self.fold(repeat.blocks[0], every_block=every_block)
            if every_block:
                rest = [self.fold(block, every_block=True) for block in repeat.blocks[1:]]
                repeat.others = rest
            folded.append(repeat)
        return folded

    def _facts(self, box: Box) -> Hashable:
        """Return the properties that must be equal in two boxes, apart from children and wiring."""
        if box.items:
            return self._kinds.get(box.path)
        # Names must be equal but for their digits. `q_proj` and `k_proj` are equal layers too, but
        # their names tell the reader more than "2 ×" would.
        facts = self._attributes[box.start]
        return re.sub(r"\d+", "#", box.path), *(str(facts.get(name)) for name in _COMPARED)

    def _longest_repeat(self, items: list[Box], numbers: list[int], at: int) -> Repeat | None:
        """Return the repeat that begins at `items[at]` and covers the most nodes, or None."""
        left = len(items) - at
        periods = range(1, min(_LONGEST_PATTERN, left // 2) + 1)
        candidates = [period for period in periods if numbers[at + period] == numbers[at]]
        best = None
        for period in candidates[:_PATTERNS_TRIED]:
            if best and best.end == items[-1].end:
                break
            if best and period % len(best.blocks[0]) == 0 and items[at + period].end < best.end:
                continue  # A multiple of the best period cannot give a longer run.
            if _begins_mid_round(items, at, period):
                continue
            repeat = self._repeat_with_period(items, numbers, at, period)
            if repeat and (best is None or repeat.end > best.end):
                best = repeat
        return best

    def _repeat_with_period(
        self, items: list[Box], numbers: list[int], at: int, period: int
    ) -> Repeat | None:
        """Return the repeat whose first block is the `period` items from `items[at]` on.

        Return None if there is no second block, or if folding would hide just one bare layer.
        """
        first = items[at : at + period]
        start, size = first[0].start, first[-1].end - first[0].start
        repeat = Repeat("", start, start, blocks=[first])
        wiring = None
        for begin in repetitions(numbers, at, period):
            wiring = wiring or self._wiring(start, size, 0)
            if not self._next_block_fits(repeat, wiring, size):
                break
            block = items[begin : begin + period]
            epilogue = self._comparer.epilogue(first, block, chained=bool(repeat.to_next))
            if epilogue is None:
                break
            repeat.blocks.append(block)
            if epilogue:
                repeat.epilogue = epilogue
                break
        self._trim_to_common_exits(repeat, size)
        saved = (len(repeat.blocks) - 1) * size
        return repeat if saved > 1 or (saved and first[0].items) else None

    def _wiring(self, start: int, size: int, index: int) -> _Wiring:
        """Return the edges into block number `index` of a run, moved to the run's first block.

        The run begins at the node position `start`, and each of its blocks has `size` nodes.
        """
        wiring, shift = _Wiring(), index * size
        for target in range(start, start + size):
            for source in self._sources[target + shift]:
                block, offset = divmod(source - start, size)
                if block == index:
                    wiring.inside.add((start + offset, target))
                elif 0 <= block < index:
                    wiring.earlier.setdefault(index - block, set()).add((start + offset, target))
                else:
                    wiring.outside.add((source, target))
        return wiring

    def _next_block_fits(self, repeat: Repeat, first: _Wiring, size: int) -> bool:
        """Return whether the block after `repeat` is wired like the blocks in it.

        The second block sets the repeat's `to_next` and `into_each`, and the third its
        `to_all_later`. Every later block must agree with these. `first` is the wiring of the first
        block.
        """
        index = len(repeat.blocks)
        wiring = self._wiring(repeat.start, size, index)
        if wiring.inside != first.inside or not wiring.outside <= first.outside:
            return False
        to_next = wiring.earlier.pop(1, set())
        if index == 1:
            repeat.to_next, repeat.into_each = to_next, wiring.outside
            return True
        if (to_next, wiring.outside) != (repeat.to_next, repeat.into_each):
            return False
        if index == 2:
            further = wiring.earlier.get(2, set())
            repeat.to_all_later = further if further <= to_next else set()
            return further <= to_next
        expected = dict.fromkeys(
            range(2, index + 1) if repeat.to_all_later else (), repeat.to_all_later
        )
        return wiring.earlier == expected

    def _trim_to_common_exits(self, repeat: Repeat, size: int) -> None:
        """Drop blocks from the end of `repeat` until its outgoing edges can be drawn once.

        An edge that leaves the run must come from every block, or from the last block alone. This
        also sets `repeat.end` and `repeat.out_of_each`.
        """
        while True:
            count = len(repeat.blocks)
            repeat.end = repeat.start + count * size
            repeat.out_of_each = self._exits(repeat, size, 0)
            odd = next(
                (n for n in range(1, count) if self._exits(repeat, size, n) != repeat.out_of_each),
                None,
            )
            if odd is None or (
                odd == count - 1 and repeat.out_of_each <= self._exits(repeat, size, odd)
            ):
                return
            del repeat.blocks[min(odd + 1, count - 1) :]
            repeat.epilogue = []

    def _exits(self, repeat: Repeat, size: int, index: int) -> Edges:
        """Return the edges that leave the run from block number `index`, moved to the first."""
        return {
            (source, target)
            for source in range(repeat.start, repeat.start + size)
            for target in self._targets[source + index * size]
            if not repeat.start <= target < repeat.end
        }


def _begins_mid_round(items: list[Box], at: int, period: int) -> bool:
    """Return whether a block at `items[at]` would begin in the middle of a loop's round.

    Where the same layers run again and again, as in `a b a b a b`, the block is `a b`, never `b a`.
    """
    start = at
    while start and items[start - 1].path == items[start - 1 + period].path:
        start -= 1
    return bool((at - start) % period)


def _named_items(box: Box) -> list[tuple[str, Box]]:
    """Return a box's items, each with its path relative to the box."""
    return [(item.path.removeprefix(box.path), item) for item in box.items]
