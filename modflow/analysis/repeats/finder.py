"""Finding consecutive blocks with the same types, configuration and wiring."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from modflow.analysis.repeats.boxes import Box
from modflow.analysis.repeats.equivalence import BlockComparer
from modflow.analysis.repeats.signatures import Signatures, repetitions
from modflow.views.view import View

Edges = set[tuple[int, int]]

_LONGEST_PATTERN = 64  # items
_PATTERNS_TRIED = 12
_COMPARED = ("kind", "type", "config", "params", "trainable", "functional", "calls")


@dataclass(slots=True, eq=False)
class Repeat(Box):
    """Blocks that are alike. `items` is the first of them, and all edges are in its positions.

    Any edge from outside that is not listed here enters the first block or leaves the last.
    """

    blocks: list[list[Box]] = field(default_factory=list)
    others: list[list[Box]] = field(default_factory=list)  # the later blocks, searched in turn
    to_next: Edges = field(default_factory=set)
    to_all_later: Edges = field(default_factory=set)
    into_each: Edges = field(default_factory=set)
    out_of_each: Edges = field(default_factory=set)
    epilogue: list[int] = field(default_factory=list)  # steps that only the last block hosts

    @property
    def size(self) -> int:
        return (self.end - self.start) // len(self.blocks)


@dataclass
class _Wiring:
    inside: Edges = field(default_factory=set)
    outside: Edges = field(default_factory=set)
    earlier: dict[int, Edges] = field(default_factory=dict)  # by how many blocks earlier


class RepeatFinder:
    """Finds the repeats among the boxes of one graph. It changes neither the graph nor the boxes.

    `kinds` has the type and configuration of each container, by path.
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
        self._signatures = Signatures(self._facts, _named_items)

    def fold(self, items: list[Box], *, every_block: bool) -> list[Box]:
        """Replace runs of items by repeats, from the outside in.

        Only the first block of a repeat is searched in turn, unless `every_block` is set.
        """
        signatures = [self._signatures.of(item) for item in items]
        folded: list[Box] = []
        at = 0
        while at < len(items):
            repeat = self._longest(items, signatures, at)
            if repeat is None:
                item = items[at]
                inner = self.fold(item.items, every_block=every_block)
                folded.append(Box(item.path, item.start, item.end, inner) if inner else item)
                at += 1
                continue
            at += len(repeat.blocks) * len(repeat.blocks[0])
            for offset in range(repeat.size):  # the first block now stands for the last as well
                last = self._targets[repeat.end - repeat.size + offset]
                self._targets[repeat.start + offset] += [t for t in last if t >= repeat.end]
            repeat.items = self.fold(repeat.blocks[0], every_block=every_block)
            if every_block:
                rest = [self.fold(block, every_block=True) for block in repeat.blocks[1:]]
                repeat.others = rest
            folded.append(repeat)
        return folded

    def _facts(self, box: Box) -> Hashable:
        """What must be equal in boxes that look alike, wiring aside."""
        if box.items:
            return self._kinds.get(box.path)
        # q_proj and k_proj are alike too, but their names say more than a count would.
        facts = self._attributes[box.start]
        return re.sub(r"\d+", "#", box.path), *(str(facts.get(name)) for name in _COMPARED)

    def _longest(self, items: list[Box], signatures: list[int], at: int) -> Repeat | None:
        left = len(items) - at
        periods = range(1, min(_LONGEST_PATTERN, left // 2) + 1)
        candidates = [period for period in periods if signatures[at + period] == signatures[at]]
        best = None
        for period in candidates[:_PATTERNS_TRIED]:
            if best and best.end == items[-1].end:
                break
            if best and period % len(best.blocks[0]) == 0 and items[at + period].end < best.end:
                continue  # a multiple that lies within the run can find no more
            if _begins_mid_call(items, at, period):
                continue
            repeat = self._run(items, signatures, at, period)
            if repeat and (best is None or repeat.end > best.end):
                best = repeat
        return best

    def _run(self, items: list[Box], signatures: list[int], at: int, period: int) -> Repeat | None:
        first = items[at : at + period]
        start, size = first[0].start, first[-1].end - first[0].start
        repeat = Repeat("", start, start, blocks=[first])
        wiring = None
        for begin in repetitions(signatures, at, period):
            wiring = wiring or self._wiring(start, size, 0)
            if not self._continues(repeat, wiring, size):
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
        """The edges into one block, with the ends inside the run moved to its first block."""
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

    def _continues(self, repeat: Repeat, first: _Wiring, size: int) -> bool:
        """Whether the next block is wired as those before it. The second and third set the rule."""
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
        """An edge that leaves the run must come from the last block alone, or from every block."""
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
        return {
            (source, target)
            for source in range(repeat.start, repeat.start + size)
            for target in self._targets[source + index * size]
            if not repeat.start <= target < repeat.end
        }


def _begins_mid_call(items: list[Box], at: int, period: int) -> bool:
    """Where the same layers run again and again, a block must begin where a round of them does."""
    start = at
    while start and items[start - 1].path == items[start - 1 + period].path:
        start -= 1
    return bool((at - start) % period)


def _named_items(box: Box) -> list[tuple[str, Box]]:
    return [(item.path.removeprefix(box.path), item) for item in box.items]
