"""Ending a run from inside: when it needs values, or does not end by itself."""

from __future__ import annotations

from collections.abc import Hashable

from modflow.options import Limits

_READS_PER_OP = 10  # asking for a shape is about this much quicker than an op
_STEADY_GROWTH = 10  # times in a row; more than the levels of any image pyramid
_GROWN_OP_COST = 4  # no earlier result of such an op can be used again
_COPIES = 64  # of the largest growing tensor, that may be made in all


class Stop(BaseException):
    """Ends a run from inside. It is no Exception, so that `forward` cannot swallow it."""


class NeedsValues(Stop):
    """The run cannot go on without values that were never computed."""


class OverLimit(Stop):
    def __init__(self, limit: str, value: int) -> None:
        self.limit, self.value = limit, value


class Budget:
    """Counts the work of one run, and raises `OverLimit` when there is too much."""

    def __init__(self, limits: Limits) -> None:
        self.ops = 0.0
        self._limits, self._most_ops = limits, limits.ops_for(0)
        self._most_bytes = limits.growth_bytes
        self._latest: dict[Hashable, tuple[int, int]] = {}  # size, and how often it has grown
        self._grown_bytes = 0

    def allow_for(self, modules: int) -> None:
        """Set the limit on ops to the one for a model with this many modules."""
        self._most_ops = self._limits.ops_for(modules)

    def count(self, ops: float = 1) -> None:
        self.ops += ops
        if self.ops > self._most_ops:
            raise OverLimit("ops", self._most_ops)

    def count_read(self) -> None:
        self.count(1 / _READS_PER_OP)

    def count_result(self, place: Hashable, nbytes: int, is_computed: bool) -> None:
        """Watch for a result that is larger each time that the same place makes it."""
        before, times = self._latest.get(place, (0, -1))
        if nbytes == before:
            return
        times = times + 1 if nbytes > before else 0
        self._latest[place] = nbytes, times
        if times >= _STEADY_GROWTH:
            self.count(_GROWN_OP_COST)
            if is_computed:
                self._grown_bytes += nbytes
                if max(nbytes, self._grown_bytes // _COPIES) > self._most_bytes:
                    raise OverLimit("growth_bytes", self._most_bytes)
