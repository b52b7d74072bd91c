"""Compare the edges of two traces, skip connections included, without building either edge set.

In a residual stream every block feeds all later blocks, so the number of edges is quadratic.
Instead, the nodes that both models have are numbered, and the nodes that feed each one are held as
the bits of an integer. A first pass keeps only a hash of each bitset, and a second pass lists the
edges of the nodes whose hashes differ.

With `a`, `b`, `c` numbered 0, 1, 2, the sources of `c` are `0b11` in `c(a + b)` and `0b10` in
`c(b)`. The bit that was lost is the removed edge `a → c`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from modflow.options import over_limit
from modflow.record import Record


@dataclass
class Rewiring:
    """The edges that only one of two models has, between nodes that both have."""

    added: list[tuple[str, str]]
    removed: list[tuple[str, str]]
    with_other_targets: set[str]  # Nodes with a rewired edge, or that feed an unpaired node.


def rewiring(a: Record, b: Record, common: Mapping[str, str], limit: int) -> Rewiring:
    """Return the edges that were added and removed from `a` to `b`, under their names in `b`.

    Args:
        common: Maps the name in `a` of each node that both models have to its name in `b`.
        limit: The most edges that may differ before a `LimitError` is raised.
    """
    names = list(common.values())
    numbers = (
        {old: at for at, old in enumerate(common)},
        {new: at for at, new in enumerate(names)},
    )
    sides = list(zip((a, b), numbers, strict=True))
    digests: list[dict[int, int]] = [{}, {}]
    feeding_unpaired = 0
    for digest, side in zip(digests, sides, strict=True):
        for node, sources in _source_bitsets(*side):
            if node is None:
                feeding_unpaired |= sources
            else:
                digest[node] = hash(sources.to_bytes((sources.bit_length() + 7) // 8, "little"))
    differing = {node for node in digests[0] if digests[0][node] != digests[1][node]}
    before = {node: bits for node, bits in _source_bitsets(*sides[0]) if node in differing}
    added: list[tuple[int, int]] = []
    removed: list[tuple[int, int]] = []
    for node, sources in _source_bitsets(*sides[1]) if differing else ():
        if node is not None and node in differing:
            added += ((source, node) for source in _set_bits(sources & ~before[node]))
            removed += ((source, node) for source in _set_bits(before.pop(node) & ~sources))
            if len(added) + len(removed) > limit:
                raise over_limit("edges", f"More than {limit:,} edges differ.", 10 * limit)
    moved = {*_set_bits(feeding_unpaired), *(source for source, _ in added + removed)}
    named = ([(names[u], names[v]) for u, v in sorted(edges)] for edges in (added, removed))
    return Rewiring(next(named), next(named), {names[node] for node in moved})


def _source_bitsets(record: Record, numbers: Mapping[str, int]) -> Iterator[tuple[int | None, int]]:
    """Yield each node's number, and the bitset of the numbered nodes that feed it directly.

    Directly means through ops alone. The number is None for a node that is not in `numbers`. A
    step's bitset is dropped after its last reader, which keeps the memory small.
    """
    readers_left = Counter(source for step in record.steps for source, _ in step.inputs)
    offered: dict[int, int] = {}
    for index, step in enumerate(record.steps):
        bits = 0
        for source, _ in step.inputs:
            bits |= offered[source]
            readers_left[source] -= 1
            if not readers_left[source]:
                del offered[source]
        if step.kind != "op":
            number = numbers.get(step.name)
            yield number, bits
            bits = 0 if number is None else 1 << number
        if readers_left[index]:
            offered[index] = bits


def _set_bits(bits: int) -> Iterator[int]:
    """Yield the positions of the bits that are set, lowest first."""
    digits = f"{bits:b}"[::-1]
    at = digits.find("1")
    while at >= 0:
        yield at
        at = digits.find("1", at + 1)
