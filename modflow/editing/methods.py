"""Finds what the methods of a user's module may assign, from the names in their code."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType

from modflow.editing.reach import names_used
from modflow.editing.stores import is_library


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
