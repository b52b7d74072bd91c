"""Keeps absent tensors from getting out of a part, other than through its outputs.

The model's code may store a tensor anywhere, and a skipped call stores absent ones. Objects of the
part's own copy of the model may hold them. There are two kinds of object that must not:

- An argument of the caller's, such as a key-value cache. The caller relies on its contents, so the
  call is undone and refused.
- Something outside the model, such as the list that a hook fills, or a global cache. The absent
  entries are taken out again, as if the skipped calls had not happened.
"""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from modflow.editing.parts.absent import Absent
from modflow.editing.reach import Reach, names_used
from modflow.errors import ModflowError
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.snapshot import Snapshot
from modflow.undo import UndoLog

_LARGEST_SAVED = 1024  # A tensor in an argument with up to this many elements may be a counter.
_STORES = (dict, OrderedDict, defaultdict, list, deque, types.SimpleNamespace)


class CallersArguments:
    """The mutable objects among the arguments of one run, and their state before it.

    Args:
        arguments: What the caller passed, by name.
        heads: The arguments that the head was given, if this run is a tail's.
    """

    def __init__(self, arguments: Mapping[str, Any], heads: Iterable[Any] = ()) -> None:
        self._mutable = {name: each for name, each in arguments.items() if is_mutable(each)}
        self._heads = list(heads)
        self._log = UndoLog()
        self._snapshot = Snapshot(self._log)
        self._snapshot.keep(tuple(self._mutable.values()))
        with torch_compat.no_function_modes():
            for tensor in nested.tensors_in(self._mutable):
                is_integer = type(tensor) is Tensor and not tensor.is_floating_point()
                if is_integer and tensor.numel() <= _LARGEST_SAVED:
                    self._snapshot.keep_tensor(tensor)

    def restore(self) -> None:
        """Undo the run's changes to the objects, and to the counters in them."""
        with torch_compat.no_function_modes():
            self._log.run()

    def check(self, lacks_values: Callable[[Tensor], object]) -> None:
        """Raise if an object now holds a tensor that is absent, or whose update was skipped."""
        for name, each in self._mutable.items():
            if any(type(x) is Absent or lacks_values(x) for x in nested.tensors_in(each)):
                raise ModflowError(
                    f"The model stores results in its argument {name!r} from code that this part "
                    f"skips, so the part cannot keep that {type(each).__name__} up to date. Call "
                    "the part without it, or call the model itself."
                )

    def check_at_cut(self, lacks_values: Callable[[Tensor], object]) -> None:
        """Like `check`, and raise if a tail has repeated a change that its head made already."""
        self.check(lacks_values)
        for name, each in self._mutable.items():
            if any(each is other for other in self._heads) and self._snapshot.has_changed():
                raise ModflowError(
                    f"The model changes its argument {name!r} before the cut. The head has done "
                    "that already, and this part would do it again. Pass it a copy of that "
                    f"argument from before the head's call, as {name}=…"
                )


def is_mutable(value: Any) -> bool:
    """Tell whether a run can change an argument in another way than by writing to a tensor."""
    if type(value) is tuple:
        return any(map(is_mutable, value))
    return not (type(value) in nested.LITERALS or isinstance(value, Tensor))


def outside_stores(reach: Reach) -> list[Any]:
    """Return the objects outside a model in which its code or its hooks may store a tensor."""
    found = list(reach.outside)
    functions = list(reach.outside_functions)
    for cls in {cls for module in reach.modules for cls in type(module).__mro__}:
        if "forward" in vars(cls) and not str(cls.__module__).startswith("torch."):
            found += (each for each in vars(cls).values() if type(each) in _STORES)
            functions += (each for each in vars(cls).values() if type(each) is types.FunctionType)
    for function in functions:
        code, space = function.__code__, function.__globals__
        found += (space[name] for name in code.co_names if type(space.get(name)) in _STORES)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                found += [cell.cell_contents] if type(cell.cell_contents) in _STORES else []
        found += [space] if names_used(code, "STORE_GLOBAL") else []
        found += (function.__closure__ or ()) if names_used(code, "STORE_DEREF") else ()
    return list({id(each): each for each in found if not isinstance(each, nn.Module)}.values())


@contextmanager
def removing_absent_tensors(stores: Sequence[Any]) -> Iterator[None]:
    """Take out of these objects whatever the enclosed code adds that holds an absent tensor."""
    # A `defaultdict(list)` may have gained lists since the part was made.
    inner = (each for store in stores if isinstance(store, dict) for each in store.values())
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
    if isinstance(store, types.CellType):
        with suppress(ValueError):  # The cell is empty.
            return partial(_clean_cell, store, store.cell_contents)
    state = store if isinstance(store, dict) else getattr(store, "__dict__", None)
    return partial(_clean_dict, state, dict(state)) if isinstance(state, dict) else None


def _clean_list(store: Any, before: list[Any]) -> None:
    known = set(map(id, before))
    for at, item in reversed(list(enumerate(store))):
        if id(item) not in known and _holds_absent(item):
            if len(store) == len(before):  # It has replaced an item.
                store[at] = before[at]
            else:
                del store[at]


def _clean_dict(store: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key, item in list(store.items()):
        if item is not before.get(key) and _holds_absent(item):
            if key in before:
                store[key] = before[key]
            else:
                del store[key]


def _clean_cell(cell: types.CellType, before: Any) -> None:
    if cell.cell_contents is not before and _holds_absent(cell.cell_contents):
        cell.cell_contents = before


def _holds_absent(value: Any) -> bool:
    return Absent in map(type, nested.tensors_in(value))
