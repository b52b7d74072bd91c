"""Putting back whatever a run changes: attributes, containers, tensors and random state.

The model itself runs, not a copy, so that closures, hooks and bound methods see one model.
"""

from __future__ import annotations

import operator
import sys
import types
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import chain, compress, filterfalse, repeat, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from modflow.tracing import torch_compat
from modflow.tracing.modules.random_state import rewinder
from modflow.tracing.nested import LITERALS, attributes
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog

_DEPTH = 6
_LARGEST_ARRAY = 2**24  # bytes
_MUTABLE = frozenset({dict, OrderedDict, list, set})
_IGNORED = LITERALS | {Tensor, nn.Parameter, types.FunctionType, types.MethodType, bytes}


class Snapshot:
    """Logs how to put back each object and tensor that it is shown. Running the log restores them.

    Objects are copied shallowly, and a tensor's values only just before they are written to.
    """

    def __init__(self, log: UndoLog) -> None:
        self.on_restore = log.add
        self.generators: list[Any] = []  # of random numbers
        self._were_empty: list[Any] = []
        self._contents: list[tuple[Any, Any]] = []  # each object or container, and what it held
        self._kept: dict[int, Any] = {}
        self.on_restore(self._kept.clear)
        self.on_restore(self._contents.clear)
        self.on_restore(self._empty_again)

    def keep_modules(self, modules: Iterable[nn.Module]) -> None:
        """Remember these modules' attributes and tables, and the objects in them."""
        fresh = {id(module): module for module in modules if id(module) not in self._kept}
        self._kept.update(fresh)
        self._keep_modules(list(fresh.values()), _DEPTH)

    def keep(self, value: Any, depth: int = _DEPTH) -> None:
        """Remember a container or an object, and what it holds."""
        if type(value) in _IGNORED or not depth or not self._first_time(value):
            return
        held: Iterable[Any] = ()
        if isinstance(value, nn.Module):
            self._keep_modules([value], depth - 1)
            for _, child in torch_compat.children(value):
                self.keep(child, depth)
        elif isinstance(value, dict):
            held = self._keep_dict(value)
        elif isinstance(value, list | set | deque):
            held = list(value)
            self.on_restore(partial(_refill, value, held))
            self._contents.append((value, held))
        elif isinstance(value, tuple):
            held = value
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self.on_restore(partial(np.copyto, value, value.copy()))
        elif undo := rewinder(value):
            self.on_restore(undo)
            self.generators.append(value)
        elif _is_plain_data(value):
            saved = attributes(value)
            held = saved.values()
            self.on_restore(partial(_reset_attributes, value, saved))
            self._contents.append((value, saved))
        for item in held:
            if type(item) not in _IGNORED:
                self.keep(item, depth - 1)

    def has_changed(self) -> bool:
        """Whether any object or container now holds other things, the tracer's own aside."""
        return any(self._were_empty) or any(starmap(_holds_other_things, self._contents))

    def keep_tensor(self, tensor: Tensor) -> None:
        """Call before a write to a tensor that was there before the trace."""
        if self._first_time(tensor := torch_compat.unwrapped(tensor)):
            with torch_compat.no_transforms():
                self._keep_tensor(tensor)

    def _keep_tensor(self, tensor: Tensor) -> None:
        self.on_restore(
            partial(
                _reset_tensor,
                tensor,
                tensor.data,
                tensor.requires_grad,
                torch_compat.version(tensor),
            )
        )
        storage = storage_of(tensor)
        if storage is None or _has_own_dispatch(tensor):
            self.on_restore(partial(_reset_values, tensor, tensor.detach().clone()))
        elif not tensor.is_meta and self._first_time(storage):
            self.on_restore(partial(_reset_storage, storage, storage.clone()))

    def keep_earlier_values(self, tensor: Tensor, values: Tensor, version: int | None) -> None:
        """Call after a write that nothing announced, with a copy from before it."""
        self.on_restore(partial(_reset_tensor, tensor, tensor.data, tensor.requires_grad, version))
        self.on_restore(partial(_reset_values, tensor.data, values))

    def keep_hooks(self, tensor: Tensor) -> None:
        for name, hooks in torch_compat.gradient_hooks(tensor).items():
            if hooks is not None:
                self._keep_dict(hooks)
            elif tensor.is_leaf:
                self.on_restore(partial(_remove_hooks, tensor, name))

    def keep_gradient(self, tensor: Tensor) -> None:
        if tensor.is_leaf:
            self.on_restore(partial(setattr, tensor, "grad", tensor.grad))
            if tensor.grad is not None:
                self.keep_tensor(tensor.grad)

    def _empty_again(self) -> None:
        for container in filter(None, self._were_empty):
            container.clear()

    def _first_time(self, value: Any) -> bool:
        if id(value) in self._kept:
            return False
        self._kept[id(value)] = value
        return True

    def _keep_dict(self, value: dict[Any, Any]) -> Iterable[Any]:
        saved = dict(value)
        self.on_restore(partial(_reset_dict, value, saved))
        self._contents.append((value, saved))
        return saved.values()

    def _keep_dicts(self, dicts: list[dict[Any, Any]]) -> None:
        """Remember which items these dicts have, but nothing of what is inside the items."""
        saved = list(map(dict, dicts))
        self.on_restore(partial(_reset_dicts, dicts, saved))
        self._contents += zip(dicts, saved, strict=True)

    def _keep_modules(self, modules: list[nn.Module], depth: int) -> None:
        """Remember the modules all at once.

        A module has some 25 attributes, of which most are numbers or empty tables of hooks. Sorting
        those out with `map` and `filter` is several times quicker than a loop in Python.
        """
        states = list(map(vars, modules))
        saved = list(map(dict.copy, states))
        self.on_restore(partial(_reset_modules, modules, list(map(type, modules)), saved))
        self._contents += zip(states, saved, strict=True)
        values = list(chain.from_iterable(map(dict.values, saved)))
        kinds = list(map(type, values))

        def of_kinds(wanted: Container[type]) -> list[Any]:
            return list(compress(values, map(wanted.__contains__, kinds)))

        containers = of_kinds(_MUTABLE)
        self._were_empty += filterfalse(None, containers)
        others = [*filter(None, containers), *of_kinds(set(kinds) - _MUTABLE - _IGNORED)]

        # torch's own tables are not searched: what a hook collects is the hook's own business.
        tables = {
            name: list(filter(None, map(dict.get, saved, repeat(name)))) for name in _OWN_TABLES
        }
        own = {id(table): table for table in chain.from_iterable(tables.values())}
        self._keep_dicts([table for table in own.values() if isinstance(table, dict)])
        for value in others:
            is_literal = type(value) is tuple and LITERALS.issuperset(map(type, value))
            if not is_literal and id(value) not in own:
                self.keep(value, depth)

        tensors = of_kinds({Tensor}) if Tensor in kinds else []
        tensors += [each for name in _TENSOR_TABLES for t in tables[name] for each in t.values()]
        attributes = [tensor.__dict__ for tensor in tensors if tensor is not None]
        self._were_empty += filterfalse(None, attributes)
        self._keep_dicts(list(filter(self._first_time, filter(None, attributes))))


_TENSOR_TABLES = (torch_compat.PARAMETERS, torch_compat.BUFFERS)
_SET_BY_TRACER = {
    "forward",
    "training",
    torch_compat.CHILDREN,
    torch_compat.PARAMETERS,
    torch_compat.COMPILED_CALL,
}
_OWN_TABLES = torch_compat.HOOK_TABLES | {
    torch_compat.CHILDREN,
    torch_compat.PARAMETERS,
    torch_compat.BUFFERS,
}


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Equality for which NaN equals NaN."""
    if first.shape != second.shape or first.is_quantized:
        return first.shape == second.shape and torch.equal(first, second)
    flat = (
        each.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        for each in (first, second)
    )
    return torch.equal(*(each.view(torch.uint8) for each in flat))


def _is_plain_data(value: Any) -> bool:
    """Loggers, locks, queues and process groups are alive: rewinding them would do harm."""
    if isinstance(value, types.SimpleNamespace | Namespace | Optimizer | LRScheduler):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_live = package in ("torch", "modflow") or package in sys.stdlib_module_names
    return not is_live and not isinstance(value, type | Tensor)


def _has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _holds_other_things(holder: Any, saved: Any) -> bool:
    if not isinstance(saved, dict):
        return not _same(holder, saved)
    now = holder if isinstance(holder, dict) else attributes(holder)
    moved = compress(saved, map(operator.is_not, dict.values(now), saved.values()))
    names = {*moved, *(dict.keys(now) ^ saved.keys())} - _SET_BY_TRACER
    return not all(_is_same(dict.get(now, name), saved.get(name)) for name in names)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in LITERALS and first == second)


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


def _reset_dicts(dicts: list[dict[Any, Any]], saved: list[dict[Any, Any]]) -> None:
    def flat(each: list[dict[Any, Any]]) -> Iterator[Any]:
        return chain(*each, *map(dict.values, each))

    has_same_sizes = list(map(len, dicts)) == list(map(len, saved))
    if not (has_same_sizes and all(map(operator.is_, flat(dicts), flat(saved)))):
        for container, before in zip(dicts, saved, strict=True):
            _reset_dict(container, before)


def _reset_modules(
    modules: list[nn.Module], classes: list[type], saved: list[dict[str, Any]]
) -> None:
    for module, cls, before in zip(modules, classes, saved, strict=True):
        state = module.__dict__
        state.update(before)
        while len(state) > len(before):  # Added names are near the end.
            del state[next(filterfalse(before.__contains__, reversed(state)))]
        if type(module) is not cls:  # A lazy module changes its class.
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
        torch_compat.set_version(tensor, version)


def _reset_values(tensor: Tensor, saved: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(saved)


def _remove_hooks(tensor: Tensor, table: str) -> None:
    (getattr(tensor, table) or {}).clear()


def _reset_storage(storage: Any, saved: Any) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
