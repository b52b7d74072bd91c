"""The most even way to part a row of pieces into stages."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence

Piece = Mapping[Hashable, int]  # sizes by key; a stage pays once for a key, as for a tied weight


def balance(pieces: Sequence[Piece], n: int) -> list[int]:
    """The first piece of each of `n` stages.

    The largest stage is as small as it can be. Among such splits, the sum of squares is least.
    """
    import numpy as np  # here, so that `import modflow` stays quick

    total = sum({key: size for piece in pieces for key, size in piece.items()}.values())
    most = bisect_left(range(total + 1), True, key=lambda most: _count(pieces, most) <= n)

    # `least[k, end]` is for the pieces before `end` in `k` stages, of which the last begins at
    # `start[k, end]`. `sizes[i]` is that of a stage from piece `i` up to the current one.
    least = np.full((n + 1, len(pieces) + 1), np.inf)
    least[0, 0] = 0
    start = np.zeros(least.shape, dtype=np.int64)
    sizes = np.zeros(len(pieces), dtype=np.int64)
    last_seen: dict[Hashable, int] = {}
    first = 0
    for end, piece in enumerate(pieces, 1):
        for key, size in piece.items():
            sizes[max(first, last_seen.get(key, 0)) : end] += size
            last_seen[key] = end
        while sizes[first] > most:
            first += 1
        totals = least[:-1, first:end] + (sizes[first:end] / max(most, 1)) ** 2
        least[1:, end], start[1:, end] = totals.min(1), first + totals.argmin(1)
    starts = [len(pieces)]
    for count in range(n, 0, -1):
        starts.append(int(start[count, starts[-1]]))
    return starts[:0:-1]


def _count(pieces: Sequence[Piece], most: int) -> float:
    """How few stages of at most this size will do."""
    held: set[Hashable] = set()
    stages, size = 1, 0
    for piece in pieces:
        size += sum(added for key, added in piece.items() if key not in held)
        if size > most:
            stages, held, size = stages + 1, set(), sum(piece.values())
            if size > most:
                return float("inf")
        held.update(piece)
    return stages
