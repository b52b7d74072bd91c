"""Copies of a whole model that run as it does, on its weights, without touching it."""

from __future__ import annotations

import copy
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from modflow.errors import ModflowError
from modflow.saved import Fields, Saved
from modflow.tracing import torch_compat
from modflow.tracing.inputs.target import Holder
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.offload import is_offloaded
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.modules.states import ModuleState
from modflow.tracing.nested import LITERALS
from modflow.undo import UndoLog, undoing

_CONTAINERS = (dict, OrderedDict, list, set, tuple)


class ModelCopier:
    """Copies modules and whatever refers to them. `deepcopy` would leave closures on the original.

    Tensors and all other objects are shared. Given `tensors` to put in the places of the model's,
    by their ids, it shares nothing that can be copied.
    """

    def __init__(
        self,
        tensors: Mapping[int, Tensor] | None = None,
        states: Mapping[int, ModuleState] | None = None,
    ) -> None:
        self._states = states or {}  # by id, for the modules to copy as they once were
        self._is_deep = tensors is not None
        self._copies: dict[int, Any] = dict(tensors or {})
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs
        self._unfilled: list[tuple[nn.Module, nn.Module]] = []

    def copy(self, module: nn.Module) -> nn.Module:
        """The same module gives the same copy."""
        for each in walk(module) if self._is_deep else ():
            self._value(each)  # so that `deepcopy` finds it
        copied: nn.Module = self._value(module)
        while self._unfilled:  # no recursion, as models nest deeply
            original, blank = self._unfilled.pop()
            earlier = self._states.get(id(original))
            attributes = earlier.attributes if earlier else vars(original)
            state = {name: self._value(item) for name, item in attributes.items()}
            state.pop(torch_compat.COMPILED_CALL, None)
            vars(blank).update(state)
        return copied

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind in LITERALS:
            return value
        if kind in _CONTAINERS and not value:
            return kind()
        if id(value) not in self._copies:
            self._originals.append(value)
            if kind in _CONTAINERS or kind in (partial, types.FunctionType):
                self._copies[id(value)] = value  # for what refers to itself
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value) if self._is_deep else _copy_scripted(value)
        if isinstance(value, nn.Module):
            earlier = self._states.get(id(value))
            self._unfilled.append(
                (value, blank := object.__new__(earlier.cls if earlier else kind))
            )
            return blank
        if kind is dict or kind is OrderedDict:
            return kind((key, self._value(item)) for key, item in value.items())
        if kind in _CONTAINERS:
            return kind(map(self._value, value))
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return kind(value.__func__, self._value(value.__self__))
        if kind is partial:
            func, *args = map(self._value, (value.func, *value.args))
            copied = partial(func, *args, **self._value(value.keywords))
            vars(copied).update(self._value(vars(value)))
            return copied
        if kind is types.FunctionType:
            return self._function(value)
        with suppress(Exception):  # a lock, a file, or a tensor with a history
            return copy.deepcopy(value, self._copies) if self._is_deep else value
        return value

    def _function(self, function: Any) -> Any:
        cells = tuple(map(self._cell, function.__closure__ or ()))
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        copied = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        copied.__kwdefaults__ = function.__kwdefaults__
        vars(copied).update(vars(function))
        return copied

    def _cell(self, cell: Any) -> Any:
        with suppress(ValueError):  # it is empty
            held = cell.cell_contents
            is_code = isinstance(held, nn.Module | types.MethodType | types.FunctionType)
            if is_code and (copied := self._value(held)) is not held:
                return types.CellType(copied)
        return cell


def _copy_scripted(module: nn.Module) -> nn.Module:
    copied = copy.deepcopy(module)
    for (_, _, held), (table, name, _) in zip(slots(module), list(slots(copied)), strict=True):
        table[name] = held
    return copied


class SavedModule(Saved, nn.Module):
    """The base of modflow's own modules, which `torch.save` stores through `saved.py`."""

    def _saved_fields(self) -> Fields:
        return nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def _restore_fields(self, fields: Fields) -> None:
        nn.Module.__setstate__(self, fields)


class MethodCall(SavedModule):
    """Calls a method of a model, which it does not list."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.bound = partial(method, model)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.bound(*args, **kwargs)


class RunsAnother(SavedModule):
    """A module that runs another which it does not list, so that a copy would not stand alone."""


def uses_originals(root: nn.Module) -> bool:
    """Whether a copy's code would still reach the original modules."""
    return any(isinstance(module, Holder | RunsAnother) for module in walk(root))


def check_can_be_copied(root: nn.Module, purpose: str) -> None:
    if uses_originals(root):
        raise ModflowError(
            f"{purpose} needs a module or its method, and not a function, a pipeline or an "
            "extracted part. Trace the model that lies behind it, or put the code in a module."
        )
    if any(is_lazy(held) for _, _, held in slots(root)):
        raise ModflowError(
            f"{purpose} needs the weights of lazy modules. Call the model once first."
        )
    check_is_loaded(root, purpose)


def check_is_loaded(root: nn.Module, purpose: str) -> None:
    if is_offloaded(list(walk(root))):
        raise ModflowError(
            f"{purpose} needs the weights in the model, and these are offloaded. "
            "Load the model without offloading."
        )


def slots(root: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    """Each place that holds a parameter or a buffer: the table, the name and the tensor."""
    for module in walk(root):
        yield from torch_compat.own_slots(module)


def tensor_paths(model: nn.Module) -> dict[int, str]:
    """Return the path of each parameter and buffer by its id, as `named_parameters` gives it."""
    named = (*nn.Module.named_buffers(model), *nn.Module.named_parameters(model))
    return {id(tensor): path for path, tensor in named}


def swap_tensors(root: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Replace parameters and buffers. Those that were one tensor still are."""
    changed: dict[int, Tensor] = {}
    for table, name, held in list(slots(root)):
        if id(held) not in changed:
            changed[id(held)] = change(held)
        table[name] = changed[id(held)]
    for module in walk(root):
        for held in vars(module).values():
            if type(held) is list and held and id(held[0]) in changed:  # as in an LSTM
                held[:] = [changed.get(id(item), item) for item in held]


def set_training(root: nn.Module, training: bool) -> None:
    """Like `train`. One that would write to weights, as to merge them, only sets the flags."""
    modules = list(walk(root))

    def attempt(log: UndoLog) -> list[bool]:
        (snapshot := Snapshot(log)).keep_modules(modules)
        if not prepare.set_mode(modules, "train" if training else "eval", snapshot):
            log.forget()
        return [module.training for module in modules]

    for module, flag in zip(modules, undoing(attempt), strict=True):
        if module.training != flag:
            module.training = flag
