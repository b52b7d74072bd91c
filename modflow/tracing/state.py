"""Putting back whatever a run changes: attributes, containers, tensors and random state.

The model itself runs, not a copy, so that closures, hooks and bound methods see one model.
"""

from __future__ import annotations

import operator
import random
import sys
import types
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modflow.tracing import private
from modflow.tracing.flow import storage_of
from modflow.tracing.nested import LITERALS, attributes

_DEPTH = 6
_LARGEST_ARRAY = 2**24  # bytes
_MUTABLE = frozenset({dict, OrderedDict, list, set})
_IGNORED = LITERALS | {Tensor, nn.Parameter, types.FunctionType, types.MethodType, bytes}


class Snapshot:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._were_empty: list[Any] = []
        self._kept: dict[int, Any] = {}

    def on_restore(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def restore(self) -> None:
        """Undo everything, last first. An interrupt waits until that is done."""
        interrupt = None
        with torch.no_grad():
            while self._undo or self._were_empty:
                try:
                    while self._undo:
                        self._undo[-1]()
                        self._undo.pop()
                    for container in filter(None, self._were_empty):
                        container.clear()
                    self._were_empty.clear()
                except KeyboardInterrupt as error:
                    interrupt = error  # each undo can safely run twice
                except Exception as error:
                    interrupt = interrupt or error  # type: ignore[assignment]
                    self._undo.pop()
        self._kept.clear()
        if interrupt is not None:
            raise interrupt

    def keep_modules(self, modules: Iterable[nn.Module]) -> None:
        fresh = [module for module in modules if self._first_time(module)]
        for module in fresh:
            self._keep_module(module, _DEPTH)

    def keep(self, value: Any, depth: int = _DEPTH) -> None:
        """Remember a container or an object, and what it holds."""
        if type(value) in _IGNORED or not depth or not self._first_time(value):
            return
        held: Iterable[Any] = ()
        if isinstance(value, nn.Module):
            self._keep_module(value, depth - 1)
            for _, child in private.children(value):
                self.keep(child, depth)
        elif isinstance(value, dict):
            held = self._keep_dict(value)
        elif isinstance(value, list | set | deque):
            held = list(value)
            self._undo.append(partial(_refill, value, held))
        elif isinstance(value, tuple):
            held = value
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif undo := _random_state(value):
            self._undo.append(undo)
        elif _is_plain_data(value):
            saved = attributes(value)
            held = saved.values()
            self._undo.append(partial(_reset_attributes, value, saved))
        for item in held:
            if type(item) not in _IGNORED:
                self.keep(item, depth - 1)

    def keep_tensor(self, tensor: Tensor) -> None:
        """Call before a write to a tensor that was there before the trace."""
        if not self._first_time(tensor):
            return
        self._undo.append(
            partial(
                _reset_tensor, tensor, tensor.data, tensor.requires_grad, private.version(tensor)
            )
        )
        storage = storage_of(tensor)
        if storage is None or _has_own_dispatch(tensor):
            self._undo.append(partial(tensor.copy_, tensor.detach().clone()))
        elif not tensor.is_meta and self._first_time(storage):
            self._undo.append(partial(_reset_storage, storage, storage.clone()))

    def keep_gradient(self, tensor: Tensor) -> None:
        if tensor.is_leaf:
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            if tensor.grad is not None:
                self.keep_tensor(tensor.grad)

    def _first_time(self, value: Any) -> bool:
        if id(value) in self._kept:
            return False
        self._kept[id(value)] = value
        return True

    def _keep_dict(self, value: dict[Any, Any]) -> Iterable[Any]:
        saved = dict(value)
        self._undo.append(partial(_reset_dict, value, saved))
        return saved.values()

    def _keep_module(self, module: nn.Module, depth: int) -> None:
        state = vars(module)
        saved = state.copy()
        self._undo.append(partial(_reset_module, module, type(module), saved))
        for name, value in saved.items():
            kind = type(value)
            if kind in _IGNORED:
                continue
            if kind in _MUTABLE and not value:
                self._were_empty.append(value)
            elif name in _OWN_TABLES:
                if isinstance(value, dict):
                    self._keep_dict(value)  # what a hook collects is the hook's own business
            else:
                self.keep(value, depth)


_OWN_TABLES = private.HOOK_TABLES | {private.CHILDREN, private.PARAMETERS, private.BUFFERS}


@contextmanager
def global_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _random_state(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _is_plain_data(value: Any) -> bool:
    """Loggers, locks, queues and process groups are alive: rewinding them would do harm."""
    if isinstance(value, types.SimpleNamespace | Namespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_live = package in ("torch", "modflow") or package in sys.stdlib_module_names
    return not is_live and not isinstance(value, type | Tensor)


def _has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _refill(container: Any, saved: list[Any]) -> None:
    if not _same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _reset_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(container.values(), saved.values()) and _same(container, saved)):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)  # subclasses may forbid or redefine these
        for key, value in saved.items():
            base.__setitem__(container, key, value)


def _reset_module(module: nn.Module, cls: type, saved: dict[str, Any]) -> None:
    state = vars(module)
    state.update(saved)
    if len(state) != len(saved):
        for name in state.keys() - saved.keys():
            del state[name]
    if type(module) is not cls:  # a lazy module changes its class
        module.__class__ = cls


def _reset_attributes(value: Any, saved: dict[str, Any]) -> None:
    state = getattr(value, "__dict__", {})
    for name in attributes(value).keys() - saved.keys():
        object.__delattr__(value, name)
    for name, item in saved.items():
        if name in state:
            state[name] = item
        else:
            object.__setattr__(value, name, item)


def _reset_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, version: int | None) -> None:
    if not _has_own_dispatch(tensor) and tensor.layout is torch.strided:
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if version is not None:  # or a backward pass that is still pending would refuse to run
        private.set_version(tensor, version)


def _reset_storage(storage: Any, saved: Any) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
