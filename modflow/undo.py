"""Undo temporary changes to the model and the process whatever happens, even on Ctrl-C.

An interrupt can arrive between any two bytecodes, so a `with` block may be entered and never left.
Here each undo is logged before its change is made:

    log.add(gc.enable)
    gc.disable()

An interrupt between these two lines runs the undo although nothing has changed, and an interrupt
during an undo runs it again. So every undo must be harmless if it runs too early or twice.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")
Undo = Callable[[], object]


class UndoLog:
    """Collects the functions that undo one piece of work. `undoing` creates a log and runs it.

    Call `add(undo)` before making the change that `undo` reverts.
    """

    def __init__(self) -> None:
        self._pending: list[Undo] = []
        self.add: Callable[[Undo], None] = self._pending.append

    def forget(self) -> None:
        """Drop the undos that were logged so far, which makes their changes permanent."""
        self._pending.clear()

    def run(self) -> None:
        """Run all undos, the last first.

        An undo that is interrupted runs again, and one that fails is skipped. The interrupt, or
        else the first error, is raised once the log is empty.
        """
        postponed: BaseException | None = None
        while self._pending:
            try:
                while self._pending:
                    self._pending[-1]()
                    self._pending.pop()
            except KeyboardInterrupt as interrupt:
                postponed = interrupt
            except Exception as error:
                postponed = postponed or error
                self._pending.pop()
        if postponed is not None:
            raise postponed


def undoing(work: Callable[[UndoLog], T]) -> T:
    """Call `work` with a new log and return its result. The log runs however `work` ends."""
    log = UndoLog()
    try:
        try:
            return work(log)
        finally:
            log.run()
    finally:
        log.run()  # An interrupt may have arrived just as the first `run` was starting.


class SharedChange:
    """A process-wide change that the first holder makes and the last holder undoes.

    Traces may be nested or run in several threads, and none may undo a change that another still
    needs. `change` makes the change, and adds its undos to the log that it is passed.
    """

    def __init__(self, change: Callable[[UndoLog], object]) -> None:
        self._change = change
        self._lock = threading.RLock()
        self._holders: set[UndoLog] = set()
        self._log = UndoLog()

    def hold(self, log: UndoLog) -> None:
        """Make the change unless it is in force already, and keep it at least until `log` runs."""
        log.add(partial(self._release, log))
        with self._lock:
            is_first = not self._holders
            self._holders.add(log)
            if is_first:
                self._change(self._log)

    def _release(self, log: UndoLog) -> None:
        with self._lock:
            self._holders.discard(log)
            if not self._holders:
                self._log.run()


def _pause_collector(log: UndoLog) -> None:
    if gc.isenabled():
        log.add(gc.enable)
        gc.disable()


_paused_collector = SharedChange(_pause_collector)


def without_collections(work: Callable[[], T]) -> T:
    """Call `work` with the cyclic garbage collector paused, and return its result.

    Building a graph creates many objects and little garbage, so collections would only cost time.
    """

    def paused(log: UndoLog) -> T:
        _paused_collector.hold(log)
        return work()

    return undoing(paused)
