"""Finds the objects outside a part in which its code may store a tensor, and cleans them up.

    features = []
    model.layer1.register_forward_hook(lambda module, args, y: features.append(y))

A part that skips `layer1` still runs this hook, on an absent tensor. So `features` is a *store*:
its contents are noted before each call of the part, and the absent entries are taken out again
afterwards, as if the skipped calls had not happened.
"""

from __future__ import annotations

import queue
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from modflow.editing.parts.absent import Absent
from modflow.editing.reach import Reach, names_used
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.snapshot import stored_items

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, types.SimpleNamespace)
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")


def outside_stores(reach: Reach) -> list[Any]:
    """Return the objects outside a model in which its code or its hooks may store a tensor."""
    starts = [*reach.outside_functions, *reach.outside, *reach.uncopied]
    for cls in {cls for module in reach.modules for cls in type(module).__mro__}:
        if "forward" in vars(cls) and not _is_library(cls):
            members = (each for name, each in vars(cls).items() if name != "__init__")
            starts += (each for each in members if _is_container(each) or _is_function(each))
    found = {id(each): each for each in (*reach.outside, *_stores_behind(starts))}
    return [each for each in found.values() if not isinstance(each, nn.Module)]


def _stores_behind(starts: Iterable[Any]) -> Iterator[Any]:
    """Yield the stores among some objects, among their attributes, and among what their code names.

    For a function with `Log.items.append(y)`, these are the class `Log` and its list `items`.
    """
    for start in starts:
        if isinstance(start, types.MethodType):
            yield from _stores_behind((start.__self__, start.__func__))
        elif isinstance(start, partial):
            yield from _stores_behind((start.func, *start.args, *start.keywords.values()))
        elif _is_function(start):
            yield from _stores_named_by(start)
        else:
            yield from _stores_in(start)


def _stores_named_by(function: types.FunctionType) -> Iterator[Any]:
    """Yield the stores that a function reaches through its globals, its closure or its defaults."""
    code, space, cells = function.__code__, function.__globals__, function.__closure__ or ()
    loaded = frozenset().union(*(names_used(code, instruction) for instruction in _LOADS))
    named = [space[name] for name in loaded & space.keys()] + [*(function.__defaults__ or ())]
    for cell in cells:
        with suppress(ValueError):  # The cell is empty.
            named.append(cell.cell_contents)
    yield from [space] if names_used(code, "STORE_GLOBAL") else ()
    yield from cells if names_used(code, "STORE_DEREF") else ()
    for value in named:
        if type(value) is not types.ModuleType:
            yield from _stores_in(value)
        elif not _is_library(value):
            yield from [vars(value)] if names_used(code, "STORE_ATTR") & vars(value).keys() else ()
            for name in loaded & vars(value).keys():
                yield from _stores_in(vars(value)[name])


def _stores_in(value: Any) -> Iterator[Any]:
    """Yield a container, or an object or a class and the containers among its attributes."""
    if _is_container(value):
        yield value
    elif not (isinstance(value, nn.Module | Tensor | types.ModuleType) or _is_library(value)):
        state = getattr(value, "__dict__", None)
        if isinstance(state, Mapping) and not _is_function(value):
            yield value
            yield from (item for name, item in state.items() if _is_container(item, name))


def _is_container(value: Any, name: str = "") -> bool:
    is_container = type(value) in _CONTAINERS or isinstance(value, queue.Queue)
    return is_container and not name.startswith("__")


def _is_function(value: Any) -> bool:
    return type(value) is types.FunctionType


def _is_library(value: Any) -> bool:
    """Tell whether a class, a Python module or an object is torch's or the standard library's."""
    if isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = str((value if isinstance(value, type) else type(value)).__module__)
    package = name.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


@contextmanager
def removing_absent_tensors(stores: Sequence[Any]) -> Iterator[None]:
    """Take out of these objects whatever the enclosed code adds that holds an absent tensor.

    The stores of the hooks on all modules are cleaned up too. Those may come and go at any time.
    """
    stores = [*stores, *_stores_behind(torch_compat.global_forward_hooks())]
    # A `defaultdict(list)` may have gained lists since the part was made.
    inner = (each for store in stores if isinstance(store, dict) for each in dict.values(store))
    lists = [each for each in inner if type(each) in (list, dict)]
    cleanups = list(filter(None, map(_cleanup_for, {id(x): x for x in (*lists, *stores)}.values())))
    try:
        yield
    finally:
        for cleanup in cleanups:
            cleanup()


def _cleanup_for(store: Any) -> Callable[[], None] | None:
    """Note a store's contents, and return the function that cleans it up after a run."""
    if isinstance(store, list | deque):
        return partial(_clean_list, store, list(store))
    if isinstance(store, queue.Queue):
        return partial(_clean_queue, store)
    if isinstance(store, types.CellType):
        with suppress(ValueError):  # The cell is empty.
            return partial(_clean_cell, store, store.cell_contents)
    if isinstance(store, type):
        return partial(_clean_class, store, dict(vars(store)))
    state = store if isinstance(store, dict) else getattr(store, "__dict__", None)
    return partial(_clean_dict, state, stored_items(state)) if isinstance(state, dict) else None


def _clean_list(store: Any, before: list[Any]) -> None:
    known = set(map(id, before))
    for at, item in reversed(list(enumerate(store))):
        if id(item) not in known and _holds_absent(item):
            if len(store) == len(before):  # It has replaced an item.
                store[at] = before[at]
            else:
                del store[at]


def _clean_queue(store: queue.Queue[Any]) -> None:
    with store.mutex:
        absent = [at for at, item in enumerate(store.queue) if _holds_absent(item)]
        for at in reversed(absent):
            del store.queue[at]
        store.not_full.notify(len(absent))
    for _ in absent:
        store.task_done()


def _clean_dict(store: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in _absent_entries(stored_items(store), before):
        if key in before:
            store[key] = before[key]
        else:
            del store[key]


def _clean_class(cls: type, before: dict[str, Any]) -> None:
    for name in _absent_entries(vars(cls), before):
        if name in before:
            setattr(cls, name, before[name])
        else:
            delattr(cls, name)


def _absent_entries(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    """Return the keys whose values are new and hold an absent tensor."""
    return [key for key, x in list(now.items()) if x is not before.get(key) and _holds_absent(x)]


def _clean_cell(cell: types.CellType, before: Any) -> None:
    if cell.cell_contents is not before and _holds_absent(cell.cell_contents):
        cell.cell_contents = before


def _holds_absent(value: Any) -> bool:
    return Absent in map(type, nested.tensors_in(value))
