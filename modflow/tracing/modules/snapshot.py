"""Restores whatever a run changes: attributes, containers, tensors and random generators.

The model itself runs, not a copy, so that closures, hooks and bound methods all see one model. A
deep copy of its state would double its memory. So objects and containers are copied shallowly
before the run, and a tensor's values are copied only just before an op writes to them. Take this
`forward`:

    self.steps += 1
    self.history.append(x)
    self.total.add_(x.sum())

The copy of the module's `__dict__` undoes the first line, and the copy of the list undoes the
second. For the third, the executor calls `keep_tensor` before `add_` runs. The weights, which
nothing writes to, are never copied.

Everything is restored in place, so other references to the list or the tensor see the old contents
too.
"""

from __future__ import annotations

import operator
import sys
import types
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, compress, filterfalse, repeat, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from modflow.saved import Saved
from modflow.tracing import torch_compat
from modflow.tracing.modules.random_state import rewinder
from modflow.tracing.nested import LITERALS, attributes, is_dead_proxy
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog

MAX_DEPTH = 6  # Containers and objects that are nested more deeply are not saved.
_LARGEST_ARRAY = 2**24  # In bytes. Larger NumPy arrays are not saved.
# `keep_for_a_while` holds the latest copies up to this many bytes, but at least this many of them.
_RECENT_BYTES, _RECENT_COUNT = 2**28, 8
_MUTABLE = frozenset({dict, OrderedDict, list, set})
_IGNORED = LITERALS | {Tensor, nn.Parameter, types.FunctionType, types.MethodType, bytes}


class Snapshot:
    """Saves the objects and tensors that it is given. Undoing `log` restores them.

    Attributes:
        on_restore: Adds a function to call when the log is undone.
        generators: The random generators that were found among the saved objects.
        attribute_types: The types of the saved modules' attributes.
    """

    def __init__(self, log: UndoLog) -> None:
        self.on_restore = log.add
        self.generators: list[Any] = []
        self.attribute_types: set[type] = set()
        self._were_empty: list[Any] = []
        # Each object or container, with its saved contents.
        self._contents: list[tuple[Any, Any]] = []
        self._kept: dict[int, Any] = {}
        # By id and oldest first, each tensor of `keep_for_a_while` in a list with its copy.
        self._recent: dict[int, list[Tensor]] = {}
        self.on_restore(self._recent.clear)
        self.on_restore(self._kept.clear)
        self.on_restore(self._contents.clear)
        self.on_restore(self._clear_those_that_were_empty)

    def keep_modules(self, modules: Iterable[nn.Module]) -> None:
        """Save these modules' attributes, and the containers and objects among them."""
        fresh = {id(module): module for module in modules if id(module) not in self._kept}
        self._kept.update(fresh)
        self._keep_modules(list(fresh.values()), MAX_DEPTH)

    def keep(self, value: Any, depth: int = MAX_DEPTH) -> None:
        """Save a module, container, array, generator or object, and its contents to `depth`."""
        if type(value) in _IGNORED or not depth or not self._is_first_visit(value):
            return
        if is_dead_proxy(value):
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
        elif isinstance(value, types.CellType):
            with suppress(ValueError):  # The cell is empty.
                self.on_restore(partial(setattr, value, "cell_contents", value.cell_contents))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self.on_restore(partial(np.copyto, value, value.copy()))
        elif undo := rewinder(value):
            self.on_restore(undo)
            self.generators.append(value)
        elif is_plain_data(value):
            saved = attributes(value)
            held = saved.values()
            self.on_restore(partial(reset_attributes, value, saved))
            self._contents.append((value, saved))
        is_a_subclass = type(value) not in _MUTABLE and isinstance(value, dict | list | set | deque)
        if is_a_subclass and is_plain_data(value):
            self.keep(getattr(value, "__dict__", None), depth)
        for item in held:
            if type(item) not in _IGNORED:
                self.keep(item, depth - 1)

    def has_changed(self) -> bool:
        """Tell whether any saved object or container now has other contents.

        The attributes that the tracer itself sets do not count, and nor do the values of tensors.
        """
        return any(self._were_empty) or any(starmap(_contents_differ, self._contents))

    def keep_tensor(self, tensor: Tensor) -> None:
        """Save a tensor's values and metadata. Call this before an op writes to the tensor."""
        if self._is_first_visit(tensor := torch_compat.unwrapped(tensor)):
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
        if storage is None or has_own_dispatch(tensor):
            self.on_restore(partial(_reset_values, tensor, tensor.detach().clone()))
        elif not tensor.is_meta and self._is_first_visit(storage):
            self.on_restore(partial(_reset_storage, storage, storage.clone()))

    def keep_for_a_while(self, tensor: Tensor) -> None:
        """Save a tensor's values until newer ones push them out, unless they have changed by then.

        That finds a write which follows soon, without holding a copy of every tensor to the end.
        """
        if tensor.is_meta or id(tensor) in self._recent or id(tensor) in self._kept:
            return
        with torch_compat.no_transforms():
            self._keep_for_a_while(tensor)

    def _keep_for_a_while(self, tensor: Tensor) -> None:
        recent, pair = self._recent, [tensor, tensor.detach().clone()]
        self.on_restore(partial(_reset_if_changed, pair))
        recent[id(tensor)] = pair
        held = sum(copy.nbytes for _, copy in recent.values())
        while held > _RECENT_BYTES and len(recent) > _RECENT_COUNT:
            oldest = recent.pop(next(iter(recent)))
            held -= oldest[1].nbytes
            if same_bytes(*oldest):
                oldest.clear()  # This frees the copy, and cancels its undo.

    def keep_requires_grad(self, tensor: Tensor) -> None:
        self.on_restore(partial(_reset_requires_grad, tensor, tensor.requires_grad))

    def keep_version(self, tensor: Tensor) -> None:
        """Save a tensor's version counter, which TorchScript raises even for a skipped write."""
        if (version := torch_compat.version(tensor)) is not None:
            self.on_restore(partial(torch_compat.set_version, tensor, version))

    def keep_earlier_values(self, tensor: Tensor, values: Tensor, version: int | None) -> None:
        """Save a tensor after a write that its op did not declare.

        `values` and `version` are a copy of the tensor and its version counter from before the
        write.
        """
        self.on_restore(partial(_reset_tensor, tensor, tensor.data, tensor.requires_grad, version))
        self.on_restore(partial(_reset_values, tensor.data, values))

    def keep_hooks(self, tensor: Tensor) -> None:
        """Save a tensor's gradient hooks, so that those added by the run are removed."""
        for name, hooks in torch_compat.gradient_hooks(tensor).items():
            if hooks is not None:
                self._keep_dict(hooks)
            elif tensor.is_leaf:
                self.on_restore(partial(_remove_hooks, tensor, name))

    def keep_gradient(self, tensor: Tensor) -> None:
        """Save a leaf tensor's `.grad`, before a backward pass sets it or adds to it."""
        if tensor.is_leaf:
            self.on_restore(partial(setattr, tensor, "grad", tensor.grad))
            if tensor.grad is not None:
                self.keep_tensor(tensor.grad)

    def _clear_those_that_were_empty(self) -> None:
        for container in filter(None, self._were_empty):
            container.clear()

    def _is_first_visit(self, value: Any) -> bool:
        """Mark a value as saved, and return whether it was not marked before."""
        if id(value) in self._kept:
            return False
        self._kept[id(value)] = value
        return True

    def _keep_dict(self, value: dict[Any, Any]) -> Iterable[Any]:
        """Save a dict shallowly, and return its values."""
        saved = stored_items(value)
        self.on_restore(partial(_reset_dict, value, saved))
        self._contents.append((value, saved))
        return saved.values()

    def _keep_dicts(self, dicts: list[dict[Any, Any]]) -> None:
        """Save many dicts shallowly, with one entry in the log for all of them."""
        saved = list(map(dict, dicts))
        self.on_restore(partial(_reset_dicts, dicts, saved))
        self._contents += zip(dicts, saved, strict=True)

    def _keep_modules(self, modules: list[nn.Module], depth: int) -> None:
        """Save the attributes of many modules in bulk.

        A module has some 25 attributes, of which most are numbers or empty tables of hooks. Sorting
        those out with `map` and `filter` is several times quicker than a loop in Python.
        """
        states = list(map(vars, modules))
        saved = list(map(dict.copy, states))
        classes = list(map(type, modules))
        self.on_restore(partial(_reset_modules, modules, classes, saved))
        if any(issubclass(cls, torch.jit.ScriptModule) for cls in set(classes)):
            for each in (x for x in modules if isinstance(x, torch.jit.ScriptModule)):
                self.on_restore(
                    partial(_reset_scripted, each, torch_compat.scripted_attributes(each))
                )
        self._contents += zip(states, saved, strict=True)
        values = list(chain.from_iterable(map(dict.values, saved)))
        kinds = list(map(type, values))
        self.attribute_types |= (distinct := set(kinds))

        def of_types(wanted: Container[type]) -> list[Any]:
            return list(compress(values, map(wanted.__contains__, kinds)))

        containers = of_types(_MUTABLE)
        self._were_empty += filterfalse(None, containers)
        others = [*filter(None, containers), *of_types(distinct - _MUTABLE - _IGNORED)]

        # torch's own tables are saved but not searched, so the user's hooks keep what they collect.
        tables = {
            name: list(filter(None, map(dict.get, saved, repeat(name)))) for name in _OWN_TABLES
        }
        own = {id(table): table for table in chain.from_iterable(tables.values())}
        self._keep_dicts([table for table in own.values() if isinstance(table, dict)])
        for value in others:
            is_literal = type(value) is tuple and LITERALS.issuperset(map(type, value))
            if not is_literal and id(value) not in own:
                self.keep(value, depth)

        tensors = of_types({Tensor}) if Tensor in distinct else []
        tensors += [each for name in _TENSOR_TABLES for t in tables[name] for each in t.values()]
        attributes = [tensor.__dict__ for tensor in tensors if tensor is not None]
        self._were_empty += filterfalse(None, attributes)
        self._keep_dicts(list(filter(self._is_first_visit, filter(None, attributes))))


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


def stored_items(container: dict[Any, Any]) -> dict[Any, Any]:
    """Return a shallow copy of a dict, whatever a subclass makes of an item when it is read."""
    if type(container) is dict:
        return container.copy()
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return {key: dict.__getitem__(container, key) for key in base.__iter__(container)}


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors are equal bit for bit, so that NaN equals NaN."""
    if first.shape != second.shape or first.is_quantized:
        return first.shape == second.shape and torch.equal(first, second)
    flat = (
        each.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        for each in (first, second)
    )
    return torch.equal(*(each.view(torch.uint8) for each in flat))


def is_close(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors are equal but for rounding."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (first.is_floating_point() and first.numel()):
        return first.equal(second)
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    scale = float(second.detach().nan_to_num(0, 0, 0).abs().mean())
    return first.allclose(second, tolerance, tolerance * scale, equal_nan=True)


def is_plain_data(value: Any) -> bool:
    """Tell whether it is safe to restore an object's attributes.

    Most objects of torch, modflow and the standard library are left alone, because resetting a
    logger, a lock, a queue or a process group would break it.
    """
    if isinstance(value, types.SimpleNamespace | Namespace | Optimizer | LRScheduler | Saved):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_live = package in ("torch", "modflow") or package in sys.stdlib_module_names
    return not is_live and not isinstance(value, type | Tensor)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _same_items(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _contents_differ(holder: Any, saved: Any) -> bool:
    """Tell whether a container's items or an object's attributes differ from the saved ones."""
    if not isinstance(saved, dict):
        return not _same_items(holder, saved)
    now = holder if isinstance(holder, dict) else attributes(holder)
    moved = compress(saved, map(operator.is_not, dict.values(now), saved.values()))
    names = {*moved, *(dict.keys(now) ^ saved.keys())} - _SET_BY_TRACER
    return not all(_same_value(dict.get(now, name), saved.get(name)) for name in names)


def _same_value(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in LITERALS and first == second)


def _refill(container: Any, saved: list[Any]) -> None:
    """Restore the items of a list, set or deque in place."""
    if not _same_items(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _reset_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Restore a dict's items and their order in place."""
    now = stored_items(container)
    if not (_same_items(now.values(), saved.values()) and _same_items(now, saved)):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)  # A subclass may forbid or redefine these methods.
        for key, value in saved.items():
            base.__setitem__(container, key, value)


def _reset_dicts(dicts: list[dict[Any, Any]], saved: list[dict[Any, Any]]) -> None:
    """Restore many dicts, after one quick check for the usual case that none has changed."""

    def flat(each: list[dict[Any, Any]]) -> Iterator[Any]:
        return chain(*each, *map(dict.values, each))

    has_same_sizes = list(map(len, dicts)) == list(map(len, saved))
    if not (has_same_sizes and all(map(operator.is_, flat(dicts), flat(saved)))):
        for container, before in zip(dicts, saved, strict=True):
            _reset_dict(container, before)


def _reset_modules(
    modules: list[nn.Module], classes: list[type], saved: list[dict[str, Any]]
) -> None:
    """Restore the attributes and the class of each module."""
    for module, cls, before in zip(modules, classes, saved, strict=True):
        state = module.__dict__
        state.update(before)
        while len(state) > len(before):  # Added names are near the end.
            del state[next(filterfalse(before.__contains__, reversed(state)))]
        if type(module) is not cls:  # A lazy module changes its class.
            module.__class__ = cls


def _reset_scripted(module: nn.Module, saved: dict[str, Any]) -> None:
    """Restore the attributes of a scripted module, which are not in its `__dict__`."""
    now = torch_compat.scripted_attributes(module)
    for name, value in saved.items():
        if not _same_contents(now.get(name), value):
            torch_compat.set_scripted_attribute(module, name, value)


def _same_contents(first: Any, second: Any) -> bool:
    """Compare the tensors and literals in two values. TorchScript makes all else anew."""
    if isinstance(first, dict) and isinstance(second, dict):
        return _same_contents(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same_contents, first, second))
    is_comparable = isinstance(second, Tensor) or type(second) in LITERALS
    return not is_comparable or _same_value(first, second)


def reset_attributes(value: Any, saved: dict[str, Any]) -> None:
    """Restore an object's attributes, bypassing any `__setattr__` of its class."""
    state = getattr(value, "__dict__", {})
    for name in attributes(value).keys() - saved.keys():
        state.pop(name) if name in state else object.__delattr__(value, name)
    for name, item in saved.items():
        if name in state:
            state[name] = item
        else:
            object.__setattr__(value, name, item)


def _reset_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, version: int | None) -> None:
    """Restore a tensor's shape, storage, `requires_grad` and version, but not its values."""
    if not has_own_dispatch(tensor) and tensor.layout is torch.strided:
        tensor.data = data
    _reset_requires_grad(tensor, requires_grad)
    if version is not None:  # Otherwise a pending backward pass would refuse to run.
        torch_compat.set_version(tensor, version)


def _reset_requires_grad(tensor: Tensor, requires_grad: bool) -> None:
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def _reset_values(tensor: Tensor, saved: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(saved)


def _reset_if_changed(pair: list[Tensor]) -> None:
    """Give the first of two tensors the values of the second. The list may have been emptied."""
    if pair and not same_bytes(*pair):
        _reset_values(pair[0].data, pair[1])


def _remove_hooks(tensor: Tensor, table: str) -> None:
    (getattr(tensor, table) or {}).clear()


def _reset_storage(storage: Any, saved: Any) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
