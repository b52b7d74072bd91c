"""Undo the effects of modflow's own runs on the objects outside a model, and so *spare* them.

    trainer = Trainer(teacher=resnet18(), meters={"loss": Meter()})

    def forward(self, x):
        trainer.meters["loss"].update(trainer.teacher(x))

`stores.py` finds `trainer`, because the code names it. This file goes on through items and
attributes to the meter and the teacher, and to what their code names in turn. A dry run restores
only the model that it runs, which is often a copy of the user's.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import Dataset

from modflow.editing import stores
from modflow.editing.reach import Reach, names_used
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import MAX_DEPTH, Snapshot, is_plain_data
from modflow.tracing.modules.writes import WriteGuard
from modflow.tracing.nested import attributes
from modflow.tracing.recording.call_site import warn
from modflow.undo import UndoLog, undoing

T = TypeVar("T")

_MAX_ITEMS = 10_000  # A longer container is restored, but its items are taken for data.


def sparing_stores(model: nn.Module, work: Callable[[], T]) -> T:
    """Return `work()`, and undo its effects outside the model: the user asked for no such runs."""
    return OutsideState(model).restoring(work)


class OutsideState:
    """What a model's code can change outside it. Finding that takes longer than restoring it."""

    def __init__(self, model: nn.Module) -> None:
        self._found = _state_outside(model)
        roots = (each for each in self._found if isinstance(each, nn.Module))
        self._modules = list({id(each): each for root in roots for each in walk(root)}.values())

    def restoring(self, work: Callable[[], T]) -> T:
        """Return `work()`, and put all of it back as it was before."""
        return undoing(partial(self._run, work))

    def _run(self, work: Callable[[], T], log: UndoLog) -> T:
        snapshot, tensors = Snapshot(log), list[Tensor]()
        snapshot.keep_modules(self._modules)
        for module in self._modules:
            tensors += (each for _, each in torch_compat.parameters(module))
            for _, buffer in torch_compat.buffers(module):
                snapshot.keep_tensor(buffer)
        for each in self._found:
            if isinstance(each, Tensor):
                tensors.append(each)
            elif isinstance(each, type):
                log.add(partial(stores.reset_class, each, dict(vars(each))))
            else:
                snapshot.keep(vars(each) if isinstance(each, threading.local) else each, depth=1)
        with WriteGuard(snapshot, tensors) if tensors else nullcontext():
            result = work()
        if threading.active_count() > 1 and snapshot.has_changed():
            self._warn_of_other_threads()
        return result

    def _warn_of_other_threads(self) -> None:
        """Warn if another thread uses the state, since its writes look like the model's."""
        shared = {id(each): each for each in self._found if _can_be_restored(each)}
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and thread.ident in frames:
                for value in _values_in_use(frames[thread.ident]):
                    if id(value) in shared:
                        warn(
                            f"The thread {thread.name!r} uses a {type(value).__name__} that the "
                            "model's code can change too. modflow has restored that object after "
                            "running the model, so anything that the thread wrote to it meanwhile "
                            "is lost. Pause the thread during this call."
                        )
                        return


def _can_be_restored(value: Any) -> bool:
    return isinstance(value, dict | list | set | deque) or is_plain_data(value)


def _values_in_use(innermost: FrameType) -> Iterator[Any]:
    """Yield the variables that the user's functions on a stack use, and their attributes."""
    for frame, _ in traceback.walk_stack(innermost):
        if stores.package_of(frame.f_globals.get("__name__")) not in sys.stdlib_module_names:
            named = map(frame.f_globals.get, names_used(frame.f_code, "LOAD_GLOBAL"))
            for value in (*frame.f_locals.values(), *named):
                yield value
                yield from list(attributes(value).values()) if is_plain_data(value) else ()


def _state_outside(model: nn.Module) -> list[Any]:
    """Return the objects that the model's code and hooks name, and what those hold, by levels."""
    reach, inside = Reach(model), set(map(id, walk(model)))
    found: list[Any] = []
    seen: dict[int, Any] = {}
    level: Iterable[Any] = chain(
        stores.starting_points(reach),
        torch_compat.global_forward_hooks(),
        (x for key, x in reach.found.items() if key not in reach.to_copy and type(x) is Tensor),
        (each for each in reach.modules if id(each) not in inside),
    )
    for _ in range(MAX_DEPTH):
        met = list(stores.objects_behind(level, seen))
        found += met
        level = (x for each in met for x in _held_by(each) if not stores.is_installed_function(x))
    return found


def _held_by(value: Any) -> list[Any]:
    """Return the items and attributes of an object, and for a module its classes' code too."""
    if isinstance(value, nn.Module):
        modules = list(walk(value))
        return [*stores.code_of(modules), *(x for each in modules for x in vars(each).values())]
    if isinstance(value, type):  # `objects_behind` has followed its methods and its other data.
        return [x for x in (*value.__bases__, *vars(value).values()) if isinstance(x, type)]
    held: list[Any] = [type(value)]  # `self.items` may be an attribute of the class.
    if isinstance(value, threading.local) or (
        is_plain_data(value) and not isinstance(value, Dataset)
    ):
        held += attributes(value).values()
    for base in (dict, list, tuple, set, frozenset, deque):  # A subclass may load items lazily.
        if issubclass(type(value), base) and base.__len__(value) <= _MAX_ITEMS:
            if base is not dict:
                held += base.__iter__(value)
            elif not dict.__contains__(value, "__builtins__"):  # Of globals, only named ones count.
                held += dict.values(value)
    return held
