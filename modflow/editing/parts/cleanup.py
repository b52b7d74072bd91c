"""Take absent tensors out of the objects outside a part, as if the skipped calls had not happened.

A part that skips a layer still runs the layer's hooks, on an absent tensor, and a hook may append
that tensor to a list of the user's. So the contents of each such *store* (see `editing/stores.py`)
are noted before a call of the part, and put right afterwards.
"""

from __future__ import annotations

import queue
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from modflow.editing.parts.absent import Absent
from modflow.editing.stores import reset_class, stores_behind, with_entries
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.snapshot import reset_attributes, stored_items


@contextmanager
def removing_absent_tensors(stores: Sequence[Any]) -> Iterator[None]:
    """Take out of these objects whatever the enclosed code adds that holds an absent tensor.

    The stores of the hooks on all modules are cleaned up too. Those may come and go at any time.
    """
    stores = [*stores, *stores_behind(torch_compat.global_forward_hooks())]
    cleanups = list(filter(None, map(_cleanup_for, with_entries(stores))))
    try:
        yield
    finally:
        for cleanup in cleanups:
            cleanup()


def _cleanup_for(store: Any) -> Callable[[], None] | None:
    """Note a store's contents, and return the function that cleans it up after a run."""
    if isinstance(store, list | deque):
        return partial(_clean_list, store, list(store))
    if isinstance(store, dict):
        return partial(_clean_dict, store, stored_items(store))
    if isinstance(store, queue.Queue):
        return partial(_clean_queue, store)
    if isinstance(store, types.CellType):
        with suppress(ValueError):  # The cell is empty.
            return partial(_clean_cell, store, store.cell_contents)
        return None
    return partial(_clean_object, store, _attributes(store))


def _clean_list(store: Any, before: list[Any]) -> None:
    known = set(map(id, before))
    added = [item for item in store if id(item) not in known]
    real = [item for item in added if not _holds_absent(item)]
    if len(real) == len(added):
        return
    if isinstance(store, deque) or not real:  # A full deque has dropped its oldest items.
        items = before + real
    elif len(store) == len(before):  # The run has replaced items.
        items = [old if _holds_absent(new) else new for old, new in zip(before, store, strict=True)]
    else:
        items = [item for item in store if not _holds_absent(item)]
    store.clear()
    store.extend(items)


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


def _clean_object(store: Any, before: dict[str, Any]) -> None:
    """Restore all attributes if one is absent, since a meter's count must go back with its sum."""
    if _absent_entries(_attributes(store), before):
        (reset_class if isinstance(store, type) else reset_attributes)(store, before)


def _clean_cell(cell: types.CellType, before: Any) -> None:
    if cell.cell_contents is not before and _holds_absent(cell.cell_contents):
        cell.cell_contents = before


def _attributes(store: Any) -> dict[str, Any]:
    return dict(vars(store)) if isinstance(store, type) else nested.attributes(store)


def _absent_entries(now: Mapping[Any, Any], before: Mapping[Any, Any]) -> list[Any]:
    """Return the keys whose values are new and hold an absent tensor."""
    return [key for key, x in now.items() if x is not before.get(key) and _holds_absent(x)]


def _holds_absent(value: Any) -> bool:
    return Absent in map(type, nested.tensors_in(value))
