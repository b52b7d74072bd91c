"""Look inside the objects in which code can leave a value for other code.

A *holder* is a list, a dict, or any other object that can change and is neither a module nor a
tensor, such as a config. An *owner* is a holder or a module.
"""

from __future__ import annotations

import enum
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing.stores import is_library
from modflow.tracing import nested, torch_compat

CONTAINERS = (dict, list, set, deque)  # with their subclasses
DICTS = (dict, OrderedDict, defaultdict)  # These and the next can be made anew with other items.
SEQUENCES = (tuple, list, torch.Size)
# What every module has. A module's mode counts as one of its own attributes.
PLUMBING = frozenset({*dir(nn.Module())}) - {"training"}
MISSING = object()

_NO_HOLDERS = (nn.Module, Tensor, ModuleType, type, enum.Enum, tuple)
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`


def is_a_holder(value: Any) -> bool:
    kind = type(value)
    if kind in nested.LITERALS or issubclass(kind, _NO_HOLDERS):
        return False
    return issubclass(kind, (*CONTAINERS, SimpleNamespace, Namespace)) or not is_library(value)


def can_be_watched(value: Any) -> bool:
    """Tell whether a value is a holder whose class lets the reads of attributes be intercepted."""
    return not type(value).__flags__ & _IMMUTABLE_TYPE and is_a_holder(value)


def are_all_reads_seen(value: Any) -> bool:
    """Tell whether intercepting attributes sees all reads of a value. It misses `table[key]`."""
    return can_be_watched(value) and not isinstance(value, CONTAINERS)


def contents(value: Any) -> dict[Any, Any]:
    """Return the items or attributes of an owner or a tuple, by their keys, positions or names."""
    if isinstance(value, nn.Module):
        state = {name: each for name, each in vars(value).items() if name not in PLUMBING}
        return state | dict(torch_compat.buffers(value))
    if isinstance(value, dict):
        return dict((OrderedDict if isinstance(value, OrderedDict) else dict).items(value))
    if isinstance(value, set):
        return {each: each for each in value}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return nested.attributes(value)


def changed_keys(value: Any, before: dict[Any, Any]) -> set[Any]:
    """Return the keys under which an owner holds something else than in these `contents`."""
    now = contents(value)
    return {key for key in now | before if now.get(key, MISSING) is not before.get(key, MISSING)}


def holders_in(value: Any) -> Iterator[Any]:
    """Yield the holders that code with this value can get at without an interceptable read."""
    pending, met = [value], set()
    while pending:
        if id(value := pending.pop()) not in met:
            met.add(id(value))
            if is_a_holder(value):
                yield value
            if isinstance(value, (*CONTAINERS, tuple, SimpleNamespace)):
                pending += contents(value).values()
