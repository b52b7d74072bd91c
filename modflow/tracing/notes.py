"""What the tracer could not see, and where in the user's code that was."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODFLOW = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_MODFLOW, _TORCH + "overrides.py", _TORCH + "_tensor.py")
# These read values to check arguments and pick kernels, which moves no edge.
_TORCH_CHECKS = tuple(_TORCH + name for name in ("nn" + os.sep, "distributions", "ao", "__init__"))

BRANCH = "a branch was chosen by a tensor's values; another input may differ"
LEFT_TORCH = "values left torch ({}); edges may be missing, and another input may differ"
SIZED = "a size that depends on values was read; another input may differ"
SCRIPTED = "the calls inside a scripted module cannot be seen"
INSIDE_OP = "the functions passed to {} cannot be seen; edges may be missing"
OTHER_THREAD = "it ran in another thread, which cannot be seen; edges may be missing"
ASSUMED = "there are no weights to route by, so {} was assumed to choose each option in turn"
UNFOLLOWED = "it cannot take symbolic values, so it is assumed to read all its arguments"
NOT_A_TENSOR = "a symbolic value was tested for its type; a real run may differ"


class Notes:
    def __init__(self) -> None:
        self._scopes: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, scope: str, text: str, place: str = "") -> None:
        """The same remark about the same line is one note, however many modules run it."""
        self._scopes.setdefault((text, place), {})[scope] = None

    def add_here(self, scope: str, text: str) -> None:
        frames = _stack()
        frame = next((frame for frame in frames if is_users(frame.f_code.co_filename)), frames[0])
        self.add(scope, text, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")

    def lines(self) -> list[str]:
        lines = []
        for (text, place), scopes in self._scopes.items():
            others = f" and {len(scopes) - 1} more" if len(scopes) > 1 else ""
            lines.append(f"{next(iter(scopes))}{others}{f' at {place}' if place else ''}: {text}")
        return lines


def is_users(filename: str) -> bool:
    return not filename.startswith((_TORCH, _MODFLOW))


def is_only_a_check() -> bool:
    """Whether the value being read can only make the run fail, and not take another way."""
    frame = _reader()
    if frame.f_code.co_filename.startswith(_TORCH_CHECKS):
        return True
    line, following = source_line(frame), source_line(frame, 1)
    is_guard = line.startswith("if ") and line.endswith(":") and following.startswith("raise ")
    return is_guard or line.startswith(("assert ", "assert("))


def is_in_a_module() -> bool:
    """Whether the code that is reading a value has a module at hand, and so could choose layers."""
    return any(isinstance(value, torch.nn.Module) for value in _reader().f_locals.values())


def source_line(frame: FrameType, offset: int = 0) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno + offset).strip()


def innermost(places: Iterable[tuple[FrameType, int]]) -> str:
    """The deepest line of the user's own code in a traceback, or else of torch's."""
    outside = [place for place in places if not place[0].f_code.co_filename.startswith(_PLUMBING)]
    users = [place for place in outside if is_users(place[0].f_code.co_filename)]
    if not outside:
        return ""
    frame, line = (users or outside)[-1]
    return f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"


def _reader() -> FrameType:
    return next(frame for frame in _stack() if not frame.f_code.co_filename.startswith(_PLUMBING))


def _stack() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
