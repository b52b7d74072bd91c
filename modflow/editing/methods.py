"""Finds what the methods of a user's module may assign or read, from the names in their code."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from modflow.editing.reach import names_used
from modflow.editing.stores import is_installed_function, is_library
from modflow.tracing.modules.snapshot import is_plain_data
from modflow.tracing.nested import is_dead_proxy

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
    has_a_branch = any(map(_is_an_if, rest))
    reads = _accesses(_with_callees(frame, everything if has_a_branch else rest)).read
    _, updated, assigned = _accesses(_with_callees(frame, everything))
    return reads - (assigned - updated)  # `self.width = x.size(1)` keeps nothing of the old value.


def assigned_in_rest(frame: FrameType) -> set[str]:
    """Return the attributes of modules that the rest of a running function may assign.

    That leaves out the `b` of `a.b = c` if `a` is a config or the like, or the result of a call.
    """
    known = {**getattr(self_of(frame), "__dict__", {}), **frame.f_locals}
    objects = {name: x for name, x in known.items() if not is_dead_proxy(x) and is_plain_data(x)}
    others = {name for name, each in objects.items() if not isinstance(each, nn.Module)}
    found = set[str]()
    for before, step in pairwise(_with_callees(frame, rest_of(frame))):
        if step.opname.startswith("STORE_FAST") and "CALL" in before.opname:
            others.add(_names_of(step)[0])
        elif step.opname == "STORE_ATTR" and _names_of(before)[-1] not in others:
            found.add(step.argval)
    return found


def _names_of(step: dis.Instruction) -> tuple[Any, ...]:
    """Return what an instruction names. Python 3.13 can store or load two variables in one."""
    return step.argval if step.opname.count("_FAST") == 2 else (step.argval,)


def read_before_assigned(frame: FrameType) -> set[str]:
    """Return the attributes that a running function has so far read, and not first assigned."""
    earlier = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    first_use = dict[str, str]()
    for step in _with_callees(frame, earlier):
        if step.opname in (*_READS, "STORE_ATTR"):
            first_use.setdefault(step.argval, step.opname)
    return {name for name, opname in first_use.items() if opname in _READS}


def self_of(frame: FrameType) -> Any:
    """Return a running function's first argument, or None."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def has_own_eval(cls: type) -> bool:
    """Tell whether a class overrides `eval()` with a method that does more than `train(False)`."""
    method = getattr(cls, "eval", None)
    if type(method) is not FunctionType or method.__code__.co_argcount > 1:
        return False
    delegating = {"super", "train", "eval", "torch", "nn", *(each.__name__ for each in cls.__mro__)}
    return not delegating.issuperset(method.__code__.co_names)


def _with_callees(frame: FrameType, steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return some of a frame's instructions, and those of the methods and functions they name."""
    code, variables = frame.f_code, {**frame.f_globals, **frame.f_locals}
    names = {step.argval for step in steps if type(step.argval) is str}
    functions = (x for name in names if type(x := variables.get(name)) is FunctionType)
    codes = {each.__code__ for each in functions if not is_installed_function(each)}
    codes |= code_behind(type(self_of(frame)), names)
    return [*steps, *(step for each in codes - {code} for step in dis.get_instructions(each))]


class _Accesses(NamedTuple):
    """The names of the attributes that some code uses."""

    read: set[str]  # other than to update them
    updated: set[str]  # as in `a.b += 1` and `a.b = a.b + 1`
    assigned: set[str]  # whether updated or not


def _accesses(steps: Iterable[dis.Instruction]) -> _Accesses:
    found, loaded = _Accesses(set(), set(), set()), list[str]()  # since the last branch
    strings = set[str]()  # Each may be a name for `getattr`.
    for step in steps:
        if step.opname == "LOAD_CONST" and type(step.argval) is str:
            strings.add(step.argval)
        elif step.opname in _READS:
            loaded.append(step.argval)
        elif step.opname == "STORE_ATTR":
            found.assigned.add(step.argval)
            if step.argval in loaded or step.argval in strings:
                found.updated.add(step.argval)
            if step.argval in loaded:
                loaded.remove(step.argval)
        elif _is_an_if(step) or step.opname.startswith(("FOR_ITER", "RETURN")):
            found.read.update(loaded)
            loaded.clear()
    found.read.update(loaded)
    return found


def _is_an_if(step: dis.Instruction) -> bool:
    return "JUMP" in step.opname and "_IF_" in step.opname
