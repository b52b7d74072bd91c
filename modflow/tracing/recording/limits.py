"""Ends a run early: when it needs values that were skipped, or when it seems endless.

A generation loop may never stop on an example input. `Budget` ends it by counting ops, and by
watching for a tensor that grows on every pass, as a key-value cache does.
"""

from __future__ import annotations

from collections.abc import Hashable

from modflow.options import Limits

_READS_PER_OP = 10  # Reading a shape is about this many times quicker than an op.
# A result that grows this often in a row is in a loop. No image pyramid has so many levels.
_GROWTHS_IN_A_ROW = 10
_GROWN_OP_COST = 4  # Such an op counts extra, as its new shape misses every cache.
_COPIES = 64  # All growing results together may take this many times `growth_bytes`.


class Stop(BaseException):
    """Ends a run early. It is not an `Exception`, so the model's `except Exception` misses it."""


class EarlyExit(BaseException):
    """Leaves `forward` on purpose, as a part does after its last output. It is no failure.

    Its argument is that output, which counts as the result of each call that it cuts short.
    """


class NeedsValues(Stop):
    """A shape-only run cannot go on. The message says why, and completes a sentence."""


class OverLimit(Stop):
    """The run exceeded a limit. `limit` names the field of `Limits`, and `value` is its size."""

    def __init__(self, limit: str, value: int) -> None:
        self.limit, self.value = limit, value


class Budget:
    """Counts the work of one run, and raises `OverLimit` when there is too much."""

    def __init__(self, limits: Limits) -> None:
        self.ops = 0.0
        self._limits, self._most_ops = limits, limits.ops_for(0)
        self._most_bytes = limits.growth_bytes
        # For each place: the size of its last result, and how many times in a row that has grown.
        self._latest: dict[Hashable, tuple[int, int]] = {}
        self._grown_bytes = 0

    def allow_for(self, modules: int) -> None:
        """Set the limit on ops to the one for a model with this many modules."""
        self._most_ops = self._limits.ops_for(modules)

    def count(self, ops: float = 1) -> None:
        self.ops += ops
        if self.ops > self._most_ops:
            raise OverLimit("ops", self._most_ops)

    def count_read(self) -> None:
        """Count a read of a tensor's shape, dtype or device, as a fraction of an op."""
        self.count(1 / _READS_PER_OP)

    def count_result(self, place: Hashable, nbytes: int, is_computed: bool) -> None:
        """Track the size of an op's result, and raise `OverLimit` if it keeps growing too far.

        Args:
            place: Identifies the op and its module, and is equal on each pass through a loop.
            is_computed: Whether the result has values. A meta tensor takes no memory.
        """
        before, times = self._latest.get(place, (0, -1))
        if nbytes == before:
            return
        times = times + 1 if nbytes > before else 0
        self._latest[place] = nbytes, times
        if times >= _GROWTHS_IN_A_ROW:
            self.count(_GROWN_OP_COST)
            if is_computed:
                self._grown_bytes += nbytes
                if max(nbytes, self._grown_bytes // _COPIES) > self._most_bytes:
                    raise OverLimit("growth_bytes", self._most_bytes)
