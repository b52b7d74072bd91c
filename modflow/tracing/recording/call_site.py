"""Inspects the Python code that is running an op: where it is, and what it does with the result.

The stack gives the file and line for notes and errors. The source at that line tells a mere check,
such as `assert x.min() >= 0`, from a value read that may make the model take another branch. Code
counts as the user's if it lies outside torch, modflow and `contextlib`.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import linecache
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODFLOW = str(Path(__file__).parents[2]) + os.sep
_FORWARDERS = ("overrides.py", "_tensor.py", os.path.join("utils", "_device.py"))
_PLUMBING = (_MODFLOW, *(_TORCH + name for name in _FORWARDERS))
# These parts of torch read values only to check arguments and pick kernels, which changes no edge.
_TORCH_CHECKS = tuple(_TORCH + name for name in ("nn" + os.sep, "distributions", "ao", "__init__"))
_TAKE_A_MESSAGE = (
    print,
    warnings.warn,
    torch._assert,
    logging.debug,
    logging.info,
    logging.warning,
)


def call_model(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a model. Every search of the stack for the model's code ends at this frame."""
    return model(*args, **kwargs)


MODEL_BOUNDARY = call_model.__code__


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def is_users_file(filename: str) -> bool:
    return not filename.startswith((_TORCH, _MODFLOW, contextlib.__file__))


def is_plumbing(frame: FrameType) -> bool:
    """Tell whether a frame is modflow's, or is torch code that only forwards an op to a mode."""
    return frame.f_code.co_filename.startswith(_PLUMBING)


def users_frames() -> list[FrameType]:
    """Return the running frames of the user's code, from the inside out to the model's call.

    Outside that call there are none.
    """
    frames = list(_model_frames())
    return list(filter(is_users, frames)) if frames[-1].f_back else []


def users_line() -> str:
    """Return the innermost running line of the user's code, such as "model.py:88".

    If none of the user's code is running, as in a bare `nn.Sequential`, the line is torch's.
    """
    frame = next(filter(is_users, _model_frames()), None)
    frame = frame or next(filterfalse(is_plumbing, _model_frames()), sys._getframe())
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Issue a warning at the user's line that has called modflow, however deep the call is."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, frame in enumerate(frames, 1) if is_users(frame)), 1)
    warnings.warn(message, stacklevel=level)


def innermost(places: Iterable[tuple[FrameType, int]]) -> str:
    """Describe the deepest line of the user's code in a traceback, or else torch's deepest.

    `places` comes from `traceback.walk_tb`. The result is like "/src/model.py:88, in forward", or
    is empty if all the frames are plumbing.
    """
    outside = [place for place in places if not is_plumbing(place[0])]
    users = [place for place in outside if is_users(place[0])]
    if not outside:
        return ""
    frame, line = (users or outside)[-1]
    return f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"


def is_only_a_check() -> bool:
    """Tell whether the current value read can only make the run raise or warn.

    That is so in torch's own argument checks, in an `assert` or `raise`, and in the test of an `if`
    that ends by raising or only warns. A statement inside a `try` that could catch the exception
    and go on is no check. Without the source, a read in the user's code is never a check.
    """
    frames = [frame for frame in _model_frames() if not is_plumbing(frame)]
    if not frames or frames[0].f_code.co_filename.startswith(_TORCH_CHECKS):
        return True
    statement = next(reversed(_statements_around(frames[0])), None)
    if not _only_raises(statement, frames[0].f_lineno):
        return False
    return not any(_would_catch(frame) for frame in frames if is_users(frame))


def is_only_a_message() -> bool:
    """Tell whether the text that the user's code is formatting can only be shown or raised.

    That is so in an `assert` or `raise`, and in a statement that calls `print`, a logger or the
    like. The function is looked up, not judged by its name. Without the source, the answer is no.
    """
    frame = next(filter(is_users, _model_frames()), None)
    if frame is None or frame.f_globals is vars(logging):
        return True
    statement = next(reversed(_statements_around(frame)), None)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = _look_up(statement.value.func, frame)
        is_a_loggers = isinstance(getattr(called, "__self__", None), logging.Logger)
        return is_a_loggers or any(called is each for each in _TAKE_A_MESSAGE)
    return isinstance(statement, ast.Assert | ast.Raise)


def comes_from_a_raise(error: BaseException) -> bool:
    """Tell whether an exception began at a `raise` or an `assert`, and not in a failing call."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None:
        return False
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def is_in_an_rnn() -> bool:
    """Tell whether the running code is in `torch.nn.modules.rnn`."""
    frame = _running_frame()
    return frame is not None and frame.f_globals is vars(torch.nn.modules.rnn)


def is_in_torch_internals() -> bool:
    """Tell whether the running code is torch's own, which tests sizes only to choose a kernel."""
    frame = _running_frame()
    return frame is not None and frame.f_code.co_filename.startswith(_TORCH_CHECKS)


def is_in_a_module() -> bool:
    """Tell whether the code that reads a value has a module among its local variables.

    Such code could use the value to choose which layers run, while a plain helper could not.
    """
    reader = next(frame for frame in _model_frames() if not is_plumbing(frame))
    return any(isinstance(value, torch.nn.Module) for value in reader.f_locals.values())


def users_stack() -> tuple[tuple[CodeType, int], ...]:
    """Return the running instruction of each frame of the model's code, the innermost first."""
    return tuple((frame.f_code, frame.f_lasti) for frame in filter(is_users, _model_frames()))


def _running_frame() -> FrameType | None:
    return next(filterfalse(is_plumbing, _model_frames()), None)


def _model_frames() -> Iterator[FrameType]:
    """Yield the stack's frames from the innermost out to where modflow called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not MODEL_BOUNDARY:
        yield frame
        frame = frame.f_back


def _look_up(name: ast.expr, frame: FrameType) -> Any:
    """Return what a name such as `self.log.debug` stands for in a frame, or else None."""
    if isinstance(name, ast.Attribute):
        return getattr(_look_up(name.value, frame), name.attr, None)
    names = frame.f_builtins | frame.f_globals | dict(frame.f_locals)
    return names.get(name.id) if isinstance(name, ast.Name) else None


def _only_raises(statement: ast.stmt | None, line: int) -> bool:
    """Tell whether a value that a statement reads at `line` only decides to raise or warn."""
    if isinstance(statement, ast.Assert | ast.Raise):
        return True
    if not isinstance(statement, ast.If) or line > (statement.test.end_lineno or 0):
        return False
    ends = statement.body[-1:] + statement.orelse[-1:]
    return any(isinstance(last, ast.Raise) for last in ends) or _only_warns(statement)


def _only_warns(statement: ast.If) -> bool:
    """Tell whether an `if` statement only builds a message and passes it to a warning."""
    last = statement.body[-1]
    call = last.value if isinstance(last, ast.Expr) else None
    if statement.orelse or not isinstance(call, ast.Call) or "warn" not in ast.unparse(call.func):
        return False
    return all(map(_only_makes_text, statement.body[:-1]))


def _only_makes_text(statement: ast.stmt) -> bool:
    """Tell whether a statement only assigns or appends string literals and f-strings."""
    if isinstance(statement, ast.If):
        return all(map(_only_makes_text, statement.body + statement.orelse))
    value = statement.value if isinstance(statement, ast.Assign | ast.AugAssign) else None
    is_literal = isinstance(value, ast.Constant) and isinstance(value.value, str)
    return is_literal or isinstance(value, ast.JoinedStr)


def _would_catch(frame: FrameType) -> bool:
    """Tell whether a `try` in this frame could catch an exception from its line and go on."""
    return any(
        isinstance(statement, ast.Try)
        and frame.f_lineno <= (statement.body[-1].end_lineno or 0)
        and not all(isinstance(each.body[-1], ast.Raise) for each in statement.handlers)
        for statement in _statements_around(frame)
    )


def _statements_around(frame: FrameType) -> list[ast.stmt]:
    """Return the statements around a frame's line, outermost first, or `[]` without source."""
    linecache.lazycache(frame.f_code.co_filename, frame.f_globals)
    return _statements_at(frame.f_code, frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=2**10)
def _statements_at(code: CodeType, filename: str, line: int) -> list[ast.stmt]:
    """Return the statements that contain a line, within the innermost function.

    `code` is unused but is part of the cache key, because a file may be edited and imported again.
    """
    found: list[ast.stmt] = []
    node = _parsed("".join(linecache.getlines(filename)))
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found.clear()  # A `try` around a definition does not cover calls of the function.
        elif isinstance(node, ast.stmt):
            found.append(node)
        parts = (each for each in ast.iter_child_nodes(node) if _holds_line(each, line))
        node = next(parts, None)
    return found


def _holds_line(node: ast.AST, line: int) -> bool:
    is_block = isinstance(node, ast.stmt | ast.excepthandler)
    return is_block and node.lineno <= line <= node.end_lineno  # type: ignore[attr-defined]


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None
