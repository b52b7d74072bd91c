"""Copies a model, so that the copy can be changed and run while the model stays as it is.

`copy.deepcopy` does not do for this. It duplicates the weights, and it shares functions, so that
`self.step = lambda x: self.fc(x)` would still call the original's `fc` from the copy.
`ModelCopier` shares the weights, and points closures at the copied modules.

The file also has the checks for models that cannot be copied, and helpers for changing a copy.
"""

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
from modflow.tracing.nested import LITERALS, tensors_in
from modflow.tracing.replay import Template, rebuild
from modflow.undo import UndoLog, undoing

_CONTAINERS = (dict, OrderedDict, list, set, tuple)


class ModelCopier:
    """Copies modules, and the containers, methods, partials and closures that refer to them.

    By default a copy shares its tensors and all other objects with the original.

    Args:
        tensors: Replacements for the model's tensors, by the ids of those. If this is given, the
            copy is deep: it shares nothing that can be copied.
        states: Recorded states of modules, by the modules' ids. Those modules are copied as they
            were then, and not as they are now.
    """

    def __init__(
        self,
        tensors: Mapping[int, Tensor] | None = None,
        states: Mapping[int, ModuleState] | None = None,
    ) -> None:
        self._states = states or {}
        self._is_deep = tensors is not None
        self._copies: dict[int, Any] = dict(tensors or {})  # by id; also the memo for `deepcopy`
        self._originals: list[Any] = []  # kept alive, so that no other object gets their ids
        self._unfilled: list[tuple[nn.Module, nn.Module]] = []  # originals and their empty copies

    def copy(self, module: nn.Module) -> nn.Module:
        """Return the copy of a module. For a module that was copied before, it is the same copy.

        So after copying a model, this also finds the copy of each of its submodules.
        """
        for each in walk(module) if self._is_deep else ():
            self._copy_once(each)  # `deepcopy` must find each module in its memo.
        copied: nn.Module = self._copy_once(module)
        while self._unfilled:  # A deeply nested model would exceed the recursion limit.
            original, empty = self._unfilled.pop()
            recorded = self._states.get(id(original))
            attributes = recorded.attributes if recorded else vars(original)
            state = {name: self._copy_once(item) for name, item in attributes.items()}
            state.pop(torch_compat.COMPILED_CALL, None)  # It would call the original.
            vars(empty).update(state)
        return copied

    def _copy_once(self, value: Any) -> Any:
        """Return the copy of any value, and make it if there is none yet."""
        kind = type(value)
        if kind in LITERALS:
            return value
        if kind in _CONTAINERS and not value:
            return kind()
        if id(value) not in self._copies:
            self._originals.append(value)
            if kind in _CONTAINERS or kind in (partial, types.FunctionType):
                self._copies[id(value)] = value  # This ends the recursion if it refers to itself.
            self._copies[id(value)] = self._make_copy(value)
        return self._copies[id(value)]

    def _make_copy(self, value: Any) -> Any:
        """Return a new copy, or the value itself if it is shared. `copy` fills a module later."""
        kind = type(value)
        if isinstance(value, torch.jit.ScriptModule):
            return copy.deepcopy(value) if self._is_deep else _copy_scripted(value)
        if isinstance(value, nn.Module):
            recorded = self._states.get(id(value))
            empty = object.__new__(recorded.cls if recorded else kind)
            self._unfilled.append((value, empty))
            return empty
        if kind is dict or kind is OrderedDict:
            return kind((key, self._copy_once(item)) for key, item in value.items())
        if kind in _CONTAINERS:
            return kind(map(self._copy_once, value))
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return kind(value.__func__, self._copy_once(value.__self__))
        if kind is partial:
            func, *args = map(self._copy_once, (value.func, *value.args))
            copied = partial(func, *args, **self._copy_once(value.keywords))
            vars(copied).update(self._copy_once(vars(value)))
            return copied
        if kind is types.FunctionType:
            return self._copy_function(value)
        with suppress(Exception):  # A lock, a file or a non-leaf tensor cannot be copied.
            return copy.deepcopy(value, self._copies) if self._is_deep else value
        return value

    def _copy_function(self, function: Any) -> Any:
        """Return a function whose closure refers to the copies; the same one if it needs none."""
        cells = tuple(map(self._copy_cell, function.__closure__ or ()))
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        copied = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        copied.__kwdefaults__ = function.__kwdefaults__
        vars(copied).update(vars(function))
        return copied

    def _copy_cell(self, cell: Any) -> Any:
        """Return a new closure cell if this one leads to a module, and else the cell itself."""
        with suppress(ValueError):  # The cell is empty.
            held = cell.cell_contents
            is_code = isinstance(held, nn.Module | types.MethodType | types.FunctionType)
            if is_code and (copied := self._copy_once(held)) is not held:
                return types.CellType(copied)
        return cell


def _copy_scripted(module: nn.Module) -> nn.Module:
    """Return a copy of a scripted module that shares its parameters and buffers."""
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
    """Calls a method of a model, such as `encode`. The model is not registered as a submodule."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.bound = partial(method, model)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.bound(*args, **kwargs)


class RunsAnother(SavedModule):
    """The base of modules that run a model which is not among their submodules, as a part does.

    `ModelCopier` would not reach that model, so such a module cannot be copied with it.
    """


def uses_originals(root: nn.Module) -> bool:
    """Tell whether a copy of this model would still run the original's modules."""
    return any(isinstance(module, Holder | RunsAnother) for module in walk(root))


def check_can_be_copied(root: nn.Module, purpose: str) -> None:
    """Raise if `ModelCopier` cannot make a working copy. The message starts with `purpose`."""
    if uses_originals(root):
        raise ModflowError(
            f"{purpose} needs a module or its method, but a function, a pipeline or an "
            "extracted part was traced. Trace the underlying model, or wrap the code in a module."
        )
    if any(is_lazy(held) for _, _, held in slots(root)):
        raise ModflowError(
            f"{purpose} needs the model's weights, but its lazy modules have not made theirs yet. "
            "Call the model once first."
        )
    check_is_loaded(root, purpose)


def check_is_loaded(root: nn.Module, purpose: str) -> None:
    """Raise if the model's weights are offloaded. The message starts with `purpose`."""
    if is_offloaded(list(walk(root))):
        raise ModflowError(
            f"{purpose} needs the model's weights, but they are offloaded. "
            "Load the model without offloading."
        )


def slots(root: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    """Yield each place in a model that holds a parameter or a buffer.

    A place is a table (one module's dict of parameters or of buffers), a name in it and the tensor.
    """
    for module in walk(root):
        yield from torch_compat.own_slots(module)


def tensor_paths(model: nn.Module) -> dict[int, str]:
    """Return the path of each parameter and buffer by its id, as `named_parameters` gives it."""
    named = (*nn.Module.named_buffers(model), *nn.Module.named_parameters(model))
    return {id(tensor): path for path, tensor in named}


def swap_tensors(root: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer with `change(tensor)`. Tied tensors stay tied."""
    changed: dict[int, Tensor] = {}
    for table, name, held in list(slots(root)):
        if id(held) not in changed:
            changed[id(held)] = change(held)
        table[name] = changed[id(held)]
    for module in walk(root):  # An LSTM also keeps its weights in a plain list.
        for held in vars(module).values():
            if type(held) is list and held and id(held[0]) in changed:
                held[:] = [changed.get(id(item), item) for item in held]


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a value with `change(tensor)` in the place of each tensor in it.

    The value may be a tensor, a container, or another object that holds tensors, such as a cache.
    """
    if isinstance(value, Tensor):
        return change(value)
    tensors = list({id(tensor): tensor for tensor in tensors_in(value)}.values())
    if not tensors:
        return copy.copy(value) if type(value) in (list, dict, set) else value
    return rebuild(Template(value, tensors), *map(change, tensors))


def set_training(root: nn.Module, training: bool) -> None:
    """Set a copy's mode as `train` does, but never write to the weights that it shares.

    A model's own `train` may write to weights, as when a LoRA layer merges them. In that case all
    its changes are rolled back, and only the `training` flags are set.
    """
    modules = list(walk(root))

    def attempt(log: UndoLog) -> list[bool]:
        (snapshot := Snapshot(log)).keep_modules(modules)
        wrote_to_tensors = prepare.set_mode(modules, "train" if training else "eval", snapshot)
        if not wrote_to_tensors:
            log.forget()  # The changes stay.
        return [module.training for module in modules]

    for module, flag in zip(modules, undoing(attempt), strict=True):
        if module.training != flag:
            module.training = flag
