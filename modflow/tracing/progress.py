"""A line on the terminal while a trace takes long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0


@contextmanager
def progress(status: Callable[[], str]) -> Iterator[None]:
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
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
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
