"""Changes that are undone whatever happens, even on Ctrl-C.

An interrupt can arrive between any two bytecodes, so a `with` block may be entered and never left.
Here each undo is logged before its change is made, and is harmless if it runs twice or too early.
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
    """The undos of one piece of work. `undoing` makes one and runs it."""

    def __init__(self) -> None:
        self._pending: list[Undo] = []
        self.add: Callable[[Undo], None] = self._pending.append

    def forget(self) -> None:
        """Let the changes so far stand."""
        self._pending.clear()

    def run(self) -> None:
        """Undo everything, last first. An interrupt or an error waits until that is done."""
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
    """Call `work` with a new log, and run that log afterwards."""
    log = UndoLog()
    try:
        try:
            return work(log)
        finally:
            log.run()
    finally:
        log.run()  # an interrupt may have come just as the first run was starting


class SharedChange:
    """A change to the whole process, made by the first thread to need it and undone by the last."""

    def __init__(self, change: Callable[[UndoLog], object]) -> None:
        self._change = change
        self._lock = threading.RLock()
        self._holders: set[UndoLog] = set()
        self._log = UndoLog()

    def hold(self, log: UndoLog) -> None:
        """Keep the change in force until `log` runs."""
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
    """Building a graph makes many objects and no garbage, so collecting would only cost time."""

    def paused(log: UndoLog) -> T:
        _paused_collector.hold(log)
        return work()

    return undoing(paused)
