"""The line of the model's code that is calling a module or running an op.

The line is found by walking up the Python stack, past the frames of torch and of modflow. In

    out = self.conv2(out)     # torchvision/models/resnet.py:96

both the call of `conv2` and the `conv2d` op inside it get line 96, since `Conv2d.forward` is
torch's own code. For the same reason a layer in a `Sequential` gets the line that called the
`Sequential`. If only torch's code leads from the traced model to a call, that call has no line.
"""

from __future__ import annotations

import linecache
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType

from torch import nn

from modflow.tracing.recording import call_site

_GENERATED = "<eval_with_key>"  # the start of the filename of code that torch.fx writes


@dataclass(eq=False)
class SourceLine:
    """One line of the model's code."""

    path: str  # relative to its import root, with forward slashes
    number: int
    function: str
    filename: str  # as Python knows the file, for reading the line
    text: str  # as a graph shows it: "torchvision/models/resnet.py:96"

    @cached_property
    def stack_trace(self) -> str:
        """The line as one frame of a traceback, which is the form that fx's tools parse."""
        code = linecache.getline(self.filename, self.number).strip()
        return f'File "{self.path}", line {self.number}, in {self.function}\n    {code}\n'


class SourceLines:
    """Finds the source lines of one run.

    Args:
        module_boundary: The code of the function through which the tracer runs each module's
            `forward`. The search stops there, since the line of that call is known already.
    """

    def __init__(self, module_boundary: CodeType) -> None:
        self._module_boundary = module_boundary
        self._paths: dict[str, str] = {}  # by filename; empty for the files that are skipped
        # By code object and instruction, since finding an instruction's line is slow.
        self._lines: dict[tuple[int, int], SourceLine] = {}
        self._codes: list[CodeType] = []  # These are kept alive, so that their ids stay theirs.

    def find(
        self, enclosing: SourceLine | None, called: nn.Module | None = None
    ) -> SourceLine | None:
        """Return the innermost line of the model's own code that is running.

        Args:
            enclosing: The line of the module call that is running, which is the answer if that
                module's code is all torch's.
            called: The module that is being called, if the line of a call is wanted. A `__call__`
                that its class defines is then skipped, as it is not the caller.
        """
        paths, boundary = self._paths, self._module_boundary
        frame: FrameType | None = sys._getframe(3)  # The nearest three are always modflow's.
        while frame is not None:
            code = frame.f_code
            path = paths.get(code.co_filename)
            if path is None:
                path = paths[code.co_filename] = _relative_path(frame)
            if path:
                if code.co_name != "__call__" or not _is_method_of(frame, called):
                    line = self._lines.get((id(code), frame.f_lasti))
                    return line or self._add(frame, path)
            elif code is boundary or code is call_site.MODEL_BOUNDARY:
                break
            frame = frame.f_back
        return enclosing

    def _add(self, frame: FrameType, path: str) -> SourceLine:
        code, number = frame.f_code, frame.f_lineno or 0
        line = SourceLine(path, number, code.co_name, code.co_filename, f"{path}:{number}")
        self._lines[id(code), frame.f_lasti] = line
        self._codes.append(code)
        return line


def _relative_path(frame: FrameType) -> str:
    """Return the path of a frame's file below its import root, or "" if the frame is skipped.

    The folders come from the name of the file's package, so the result does not depend on where
    that is installed. A script or a notebook cell has no package, and goes by its file's name.
    """
    filename = frame.f_code.co_filename
    if not call_site.is_users_file(filename) or filename.startswith(_GENERATED):
        return ""
    *folders, name = filename.replace(os.sep, "/").split("/")
    package = str(frame.f_globals.get("__package__") or "").split(".")
    while package and package != folders[-len(package) :]:  # as for a package loaded under an alias
        del package[0]
    if package and Path(filename).parents[len(package) - 1] == Path(os.path.expanduser("~")):
        del package[0]  # A stray `__init__.py` makes a package of the home folder.
    return "/".join((*package, name)) or "<unknown>"


def _is_method_of(frame: FrameType, module: nn.Module | None) -> bool:
    """Tell whether a frame's first argument is this module, under any of its names."""
    if module is None or not frame.f_code.co_argcount:
        return False
    first = frame.f_locals.get(frame.f_code.co_varnames[0])
    return isinstance(first, nn.Module) and vars(first) is vars(module)
