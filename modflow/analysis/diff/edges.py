"""Comparing the unreduced edges of two traces, without building them.

On a residual stream they are quadratic in number, so each node's sources are a bitset instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from modflow.options import over_limit
from modflow.record import Record


@dataclass
class Rewiring:
    added: list[tuple[str, str]]
    removed: list[tuple[str, str]]
    with_other_targets: set[str]  # nodes that feed other nodes than before


def rewiring(a: Record, b: Record, common: Mapping[str, str], limit: int) -> Rewiring:
    """`common` maps the names in `a` to those in `b`, which the answer uses."""
    names = list(common.values())
    numbers = (
        {old: at for at, old in enumerate(common)},
        {new: at for at, new in enumerate(names)},
    )
    sides = list(zip((a, b), numbers, strict=True))
    digests: list[dict[int, int]] = [{}, {}]
    feeding_others = 0
    for digest, side in zip(digests, sides, strict=True):
        for node, sources in _sources(*side):
            if node is None:
                feeding_others |= sources
            else:
                digest[node] = hash(sources.to_bytes((sources.bit_length() + 7) // 8, "little"))
    differing = {node for node in digests[0] if digests[0][node] != digests[1][node]}
    before = {node: bits for node, bits in _sources(*sides[0]) if node in differing}
    added: list[tuple[int, int]] = []
    removed: list[tuple[int, int]] = []
    for node, sources in _sources(*sides[1]) if differing else ():
        if node is not None and node in differing:
            added += ((source, node) for source in _members(sources & ~before[node]))
            removed += ((source, node) for source in _members(before.pop(node) & ~sources))
            if len(added) + len(removed) > limit:
                raise over_limit("edges", f"More than {limit:,} edges differ.", 10 * limit)
    moved = {*_members(feeding_others), *(source for source, _ in added + removed)}
    named = ([(names[u], names[v]) for u, v in sorted(edges)] for edges in (added, removed))
    return Rewiring(next(named), next(named), {names[node] for node in moved})


def _sources(record: Record, numbers: Mapping[str, int]) -> Iterator[tuple[int | None, int]]:
    """Each node's number, or None if it has none, and the numbered nodes that feed it."""
    waiting = Counter(source for step in record.steps for source, _ in step.inputs)
    offered: dict[int, int] = {}
    for index, step in enumerate(record.steps):
        bits = 0
        for source, _ in step.inputs:
            bits |= offered[source]
            waiting[source] -= 1
            if not waiting[source]:
                del offered[source]
        if step.kind != "op":
            number = numbers.get(step.name)
            yield number, bits
            bits = 0 if number is None else 1 << number
        if waiting[index]:
            offered[index] = bits


def _members(bits: int) -> Iterator[int]:
    digits = f"{bits:b}"[::-1]
    at = digits.find("1")
    while at >= 0:
        yield at
        at = digits.find("1", at + 1)
