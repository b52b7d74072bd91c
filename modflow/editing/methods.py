"""Finds what the methods of a user's module may assign or read, from the names in their code."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from modflow.editing.reach import names_used
from modflow.editing.stores import is_installed_function, is_library

_READS = ("LOAD_ATTR", "LOAD_METHOD")


def code_behind(cls: type, methods: Iterable[str]) -> set[CodeType]:
    """Return the code of these methods, and of the others that they may call, but `__init__`."""
    classes = [vars(each) for each in cls.__mro__ if not is_library(each)]
    met, found = {*methods, "__init__"}, set[CodeType]()
    pending = list(met - {"__init__"})
    while pending:
        name = pending.pop()
        for member in (each[name] for each in classes if type(each.get(name)) is FunctionType):
            if code := getattr(inspect.unwrap(member), "__code__", None):
                found.add(code)
                pending += set(code.co_names) - met
                met.update(code.co_names)
    return found


def assigned_in(codes: Iterable[CodeType]) -> set[str]:
    return set[str]().union(*(names_used(code, "STORE_ATTR") for code in codes)) - {"training"}


def rest_of(frame: FrameType) -> list[dis.Instruction]:
    """Return the instructions of a running function that come after the present one."""
    return [step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti]


def decisive_reads(frame: FrameType) -> set[str]:
    """Return the attributes whose values from an earlier call may steer the rest of a function.

    Those are the ones that the rest reads, itself or through the methods and functions that it
    names. If it has a branch, earlier reads count too, as in `is_due = self.steps % 10 == 0`.
    """
    rest, everything = rest_of(frame), list(dis.get_instructions(frame.f_code))
    has_a_branch = any(map(_is_a_branch, rest))
    reads = _accesses(_with_callees(frame, everything if has_a_branch else rest)).read
    _, updated, assigned = _accesses(_with_callees(frame, everything))
    return reads - (assigned - updated)  # `self.width = x.size(1)` keeps nothing of the old value.


def _with_callees(frame: FrameType, steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return some of a frame's instructions, and those of the methods and functions they name."""
    code, variables = frame.f_code, {**frame.f_globals, **frame.f_locals}
    names = {step.argval for step in steps if type(step.argval) is str}
    owner = variables.get(code.co_varnames[0]) if code.co_argcount else None
    functions = (x for name in names if type(x := variables.get(name)) is FunctionType)
    codes = {each.__code__ for each in functions if not is_installed_function(each)}
    codes |= code_behind(type(owner), names)
    return [*steps, *(step for each in codes - {code} for step in dis.get_instructions(each))]


class _Accesses(NamedTuple):
    """The names of the attributes that some code uses."""

    read: set[str]  # other than to update them
    updated: set[str]  # as in `a.b += 1` and `a.b = a.b + 1`
    assigned: set[str]  # those included


def _accesses(steps: Iterable[dis.Instruction]) -> _Accesses:
    found, loaded = _Accesses(set(), set(), set()), list[str]()  # since the last branch
    for step in steps:
        if step.opname in _READS:
            loaded.append(step.argval)
        elif step.opname == "STORE_ATTR":
            found.assigned.add(step.argval)
            if step.argval in loaded:
                found.updated.add(step.argval)
                loaded.remove(step.argval)
        elif _is_a_branch(step) or step.opname.startswith("RETURN"):
            found.read.update(loaded)
            loaded.clear()
    found.read.update(loaded)
    return found


def _is_a_branch(step: dis.Instruction) -> bool:
    return step.opname == "FOR_ITER" or ("JUMP" in step.opname and "_IF_" in step.opname)
