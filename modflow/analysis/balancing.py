"""Split a sequence of pieces into consecutive stages whose sizes are as even as possible.

`splitting.py` calls this with the parts of a model that lie between its cuts. A binary search first
finds the smallest limit on a stage's size for which `n` stages suffice. Dynamic programming then
picks, among the splits within that limit, the one with the least sum of squared sizes.

For pieces of sizes 6, 1, 1, 1, 1 and three stages, the limit is 6. Both `6 | 1 | 1 1 1` and `6 | 1
1 | 1 1` keep to it. The second wins, because 36 + 4 + 4 is less than 36 + 1 + 9.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence

# The sizes of a piece's contents, by key. A key that occurs in several pieces of one stage, such as
# a tied weight, counts once in that stage.
Piece = Mapping[Hashable, int]


def balance(pieces: Sequence[Piece], n: int) -> list[int]:
    """Return the index of the first piece of each of `n` stages.

    The largest stage is as small as possible. Among such splits, the sum of the squared sizes is
    least. There must be at least `n` pieces.
    """
    import numpy as np  # Imported here so that `import modflow` stays quick.

    total = sum({key: size for piece in pieces for key, size in piece.items()}.values())
    limit = bisect_left(
        range(total + 1), True, key=lambda limit: _fewest_stages(pieces, limit) <= n
    )

    # `least[k, end]` is the least sum of squares for splitting `pieces[:end]` into `k` stages, and
    # `start[k, end]` is where the last of those stages begins. `sizes[i]` is the size of a stage
    # from piece `i` to the current piece, and `first` is the smallest `i` within the limit.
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
        while sizes[first] > limit:
            first += 1
        totals = least[:-1, first:end] + (sizes[first:end] / max(limit, 1)) ** 2
        least[1:, end], start[1:, end] = totals.min(1), first + totals.argmin(1)
    starts = [len(pieces)]
    for count in range(n, 0, -1):
        starts.append(int(start[count, starts[-1]]))
    return starts[:0:-1]


def _fewest_stages(pieces: Sequence[Piece], limit: int) -> float:
    """Return how many stages of size at most `limit` are needed; infinity if a piece exceeds it."""
    held: set[Hashable] = set()
    stages, size = 1, 0
    for piece in pieces:
        size += sum(added for key, added in piece.items() if key not in held)
        if size > limit:
            stages, held, size = stages + 1, set(), sum(piece.values())
            if size > limit:
                return float("inf")
        held.update(piece)
    return stages
