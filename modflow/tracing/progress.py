"""Shows a status line on the terminal while a slow trace runs."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from modflow.undo import UndoLog

QUIET_SECONDS = 2.0


def show(status: Callable[[], str], log: UndoLog) -> None:
    """Print `status()` to stderr from a background thread, and erase it when `log` is undone.

    Nothing is printed during the first `QUIET_SECONDS`, or if stderr is not a terminal.
    """
    stream = sys.stderr
    if stream is None or not stream.isatty():
        return
    done, start = threading.Event(), time.monotonic()

    def report() -> None:
        width = 0
        while not done.wait(0.2 if width else QUIET_SECONDS):
            line = f"modflow: {status()}, {time.monotonic() - start:.0f} s"
            width = max(width, len(line))
            print("\r" + line.ljust(width), end="", file=stream, flush=True)
        if width:
            print("\r" + " " * width, end="\r", file=stream, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    log.add(lambda: thread.join() if thread.is_alive() else None)
    log.add(done.set)
    thread.start()
