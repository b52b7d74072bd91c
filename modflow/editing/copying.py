"""Copies a model, so that the copy can be changed and run while the model stays as it is.

`copy.deepcopy` does not do for this. It duplicates the weights, it fails on a lock, and it shares
functions, so that `self.step = lambda x: self.fc(x)` would still call the original's `fc` from the
copy. `reach.py` decides what must be copied. `ModelCopier` first makes an empty object for each of
those, and fills it afterwards. That handles cycles, and models too deep for recursion.
"""

from __future__ import annotations

import copy
import struct
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from modflow.editing.reach import CACHED_FUNCTION, Reach, globals_of, target_of
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.states import ModuleState
from modflow.tracing.nested import attributes
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog, undoing

# The built-in classes whose instances `refill` can fill, each before its own bases.
_BASES = (OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, object)
# It marks the globals of a copied function. Any others are the user's, and must not be written to.
_OWN_GLOBALS = "__modflow_copy__"


class UncopyableError(ModflowError):
    """The model holds an object that refers back to it, and that cannot be copied."""


class ModelCopier:
    """Makes one copy of a model.

    Args:
        tensors: Replacements for the model's tensors, by the ids of those.
        share_weights: Whether the copy shares the other parameters and buffers, and views of them.
        states: Recorded states of modules, by the modules' ids. Those modules are copied as they
            were then, and not as they are now.

    Attributes:
        weight_holders: The objects in the copy that hold a weight, such as a closure or a list.
    """

    def __init__(
        self,
        tensors: Mapping[int, Tensor] | None = None,
        *,
        share_weights: bool = False,
        states: Mapping[int, ModuleState] | None = None,
    ) -> None:
        self.weight_holders: list[Any] = []
        self._states, self._shares_weights = states or {}, share_weights
        self._copies: dict[int, Any] = dict(tensors or {})  # by id; also the memo for `deepcopy`
        self._weights: dict[int, Tensor] = {}  # the model's parameters and buffers, by id
        self._weights_by_storage: dict[Any, Tensor] = {}
        self._unfilled: list[tuple[Any, Any]] = []  # originals and their empty copies
        self._met_a_weight = False

    def copy(self, model: nn.Module) -> nn.Module:
        """Return the copy of the model. Raises `UncopyableError` if it would reach the original."""
        self.reach = Reach(model, self._state_of)
        for module in self.reach.modules:
            self._weights |= {id(each): each for _, _, each in torch_compat.own_slots(module)}
        if self._shares_weights:
            self._copies = self._weights | self._copies

        def copy_all(log: UndoLog) -> list[nn.Module]:
            torch_compat.set_inference_mode(
                False, log
            )  # A tensor made in it is unfit for training.
            modules = list(map(self.copy_of, self.reach.modules))
            for each in self.reach.to_copy.values():
                if type(each) is types.FunctionType:  # `deepcopy` must find these in its memo too.
                    self.copy_of(each)
            while self._unfilled:
                self._fill(*self._unfilled.pop())
            return modules

        modules = undoing(copy_all)
        for module in modules:
            if isinstance(module, fx.GraphModule):
                module.graph = module.graph  # This gives its new class a `forward`.
        return modules[0]

    def copy_of(self, value: Any) -> Any:
        """Return what the copy has in the place of one of the model's objects."""
        key = id(value)
        self._met_a_weight |= key in self._weights
        if key not in self._copies:
            if key not in self.reach.to_copy:
                return value
            self._copies[key] = self._make(value)
        return self._copies[key]

    def _state_of(self, module: nn.Module) -> dict[str, Any]:
        recorded = self._states.get(id(module))
        return recorded.attributes if recorded else vars(module)

    def _make(self, value: Any) -> Any:
        """Return a new object for a value. If it can change, it stays empty until `_fill`."""
        kind, of = type(value), self.copy_of
        if kind in (OrderedDict, dict, set) and not value:  # Each module has a dozen of these.
            return kind()
        if issubclass(kind, Tensor):
            return self._copy_tensor(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return self._copy_scripted(value)
        if issubclass(kind, weakref.ref):
            return kind(of(target_of(value)))
        if kind in weakref.ProxyTypes:
            return weakref.proxy(of(target_of(value)))
        if kind is frozenset:
            return _changed_key(value, of)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return getattr(kind, "_make", kind)(map(of, value))
        if kind is types.MethodType:
            return kind(of(value.__func__), of(value.__self__))
        if kind is types.BuiltinMethodType:  # such as `self.remember = self.history.append`
            owner = of(value.__self__)  # For a function from C++ it is a capsule, and is shared.
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is property:
            return property(of(value.fget), of(value.fset), of(value.fdel))
        if kind is CACHED_FUNCTION:
            return lru_cache(**value.cache_parameters())(of(value.__wrapped__))
        empty = self._empty_like(value)
        if empty is None:
            return self._deep_copy(value)
        self._unfilled.append((value, empty))
        return empty

    def _empty_like(self, value: Any) -> Any:
        """Return an object of a value's class for `refill`, or None if the class must copy it."""
        kind, of = type(value), self.copy_of
        if issubclass(kind, nn.Module):
            return self._empty_module(value)
        if kind is types.CellType:
            return types.CellType()
        if kind is types.FunctionType:
            space = value.__globals__
            named = map(id, globals_of(value).values())
            if _OWN_GLOBALS in space or any(key in self.reach.to_copy for key in named):
                space = space | {_OWN_GLOBALS: True}
            cells = tuple(map(of, value.__closure__ or ()))
            function = types.FunctionType(value.__code__, space, value.__name__, None, cells)
            function.__qualname__, function.__module__ = value.__qualname__, value.__module__
            return function
        if issubclass(kind, partial):
            return partial.__new__(kind, of(value.func))
        base: Any = next(each for each in _BASES if issubclass(kind, each))
        if hasattr(kind, "__deepcopy__") or _has_state_in_c(kind, base):
            return None
        try:
            empty = base.__new__(kind)
        except TypeError:  # Only a constructor in C can make an instance.
            return None
        if base is deque:
            deque.__init__(empty, (), value.maxlen)
        return empty

    def _empty_module(self, module: nn.Module) -> nn.Module:
        """Return a module without attributes. It gets a new class if the original has its own.

        torch changes such a class when it removes a parametrization or recompiles a graph.
        """
        recorded = self._states.get(id(module))
        cls: Any = recorded.cls if recorded else type(module)
        if isinstance(module, fx.GraphModule):
            empty: nn.Module = cls.__new__(cls)
            type(empty).__name__ = cls.__name__
            return empty
        if parametrize.is_parametrized(module):
            members = {name: self.copy_of(member) for name, member in vars(cls).items()}
            cls = type(cls)(cls.__name__, cls.__bases__, members)
        return object.__new__(cls)  # type: ignore[no-any-return]

    def _fill(self, value: Any, empty: Any) -> None:
        self._met_a_weight = False
        if isinstance(empty, nn.Module):
            state = {name: self.copy_of(item) for name, item in self._state_of(value).items()}
            state.pop(torch_compat.COMPILED_CALL, None)  # It would call the original.
            vars(empty).update(state)
        else:
            refill(empty, value, self.copy_of)
        if self._met_a_weight:
            self.weight_holders.append(empty)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        """Return the copy's version of a tensor for which no replacement was given."""
        if not self._weights_by_storage:
            self._weights_by_storage = {storage_of(each): each for each in self._weights.values()}
        storage = None if id(tensor) in self._weights else storage_of(tensor)
        base = None if storage is None else self._weights_by_storage.get(storage)
        if self._shares_weights and (base is not None or tensor.requires_grad):
            return tensor
        new: Tensor = self.copy_of(base)
        if base is not None and _is_laid_out_alike(new, base):
            # It is a stored view of a weight, such as `self.transposed = self.weight.T`.
            offset = tensor.storage_offset() - base.storage_offset() + new.storage_offset()
            source = new if tensor.requires_grad else new.detach()
            if tensor.dtype == new.dtype and offset >= 0 and not isinstance(tensor, nn.Parameter):
                return source.as_strided(tensor.shape, tensor.stride(), int(offset))
        # `deepcopy` refuses a tensor that has an autograd history.
        return self._deep_copy(tensor) if tensor.is_leaf else tensor.detach().clone()

    def _copy_scripted(self, module: nn.Module) -> nn.Module:
        """Return a copy of a scripted module, whose submodules and weights live in C++."""
        with torch.no_grad():  # Otherwise gradients would flow from its tensors to the original's.
            copied = copy.deepcopy(module)
        for old, new in zip(walk(module), walk(copied), strict=True):
            self._copies[id(old)] = new
            pairs = zip(torch_compat.own_slots(old), torch_compat.own_slots(new), strict=True)
            for (_, _, held), (table, name, clone) in pairs:
                if id(held) not in self._copies:
                    clone = clone.requires_grad_(held.requires_grad)
                    is_a_parameter = isinstance(held, nn.Parameter)
                    self._copies[id(held)] = (
                        nn.Parameter(clone, held.requires_grad) if is_a_parameter else clone
                    )
                table[name] = self._copies[id(held)]
        return copied

    def _deep_copy(self, value: Any) -> Any:
        """Let a value's class copy it. If it cannot, share the value unless that is harmful."""
        try:
            return copy.deepcopy(value, self._copies)
        except Exception as error:
            if isinstance(value, Tensor):  # `deepcopy` refuses many subclasses.
                clone = value.detach().clone()
                clone = clone if type(clone) is type(value) else clone.as_subclass(type(value))
                vars(clone).update(vars(value))
                return clone.requires_grad_(value.requires_grad)
            if not self.reach.leads_to_model(value):
                return value
            raise UncopyableError(
                f"The model cannot be copied: it holds a {type(value).__name__} that refers back "
                f"to it, and copying that fails ({error}). A copy would change the original "
                "through it. Remove it from the model for this call."
            ) from error


def refill(target: Any, source: Any, change: Callable[[Any], Any]) -> None:
    """Give `target` the contents of `source`, with `change` applied to each. They may be one."""
    if isinstance(target, types.CellType):
        with suppress(ValueError):  # The cell is empty.
            target.cell_contents = change(source.cell_contents)
        return
    if isinstance(target, types.FunctionType):
        target.__defaults__ = source.__defaults__ and tuple(map(change, source.__defaults__))
        target.__kwdefaults__ = _changed_values(source.__kwdefaults__ or {}, change) or None
        if _OWN_GLOBALS in target.__globals__:
            target.__globals__.update(_changed_values(globals_of(source), change))
        vars(target).update(_changed_values(vars(source), change))
        return
    if isinstance(target, partial):
        keywords, state = (_changed_values(d, change) for d in (source.keywords, vars(source)))
        args = tuple(map(change, source.args))
        target.__setstate__((change(source.func), args, keywords, state))  # type: ignore[attr-defined]
        return
    _refill_items(target, source, change)
    if type(target) not in (dict, list, set, deque):
        for name, item in _changed_values(attributes(source), change).items():
            if name in getattr(source, "__dict__", ()):
                vars(target)[name] = item
            else:
                with suppress(AttributeError):  # It is a read-only field of a built-in class.
                    object.__setattr__(target, name, item)
    if isinstance(target, defaultdict):
        target.default_factory = change(source.default_factory)


def _refill_items(target: Any, source: Any, change: Callable[[Any], Any]) -> None:
    """Refill a container through its built-in base class, since a subclass may forbid changes."""
    changed_key = partial(_changed_key, change=change)
    if isinstance(target, dict):
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        items = [(changed_key(key), change(item)) for key, item in base.items(source)]
        base.clear(target)
        for key, item in items:
            base.__setitem__(target, key, item)
        if getattr(source, "__dict__", None) is source:  # as in an attribute dict
            object.__setattr__(target, "__dict__", target)
    elif isinstance(target, set):
        keys = list(map(changed_key, set.__iter__(source)))
        set.clear(target)
        set.update(target, keys)
    elif isinstance(target, list | deque):
        base = list if isinstance(target, list) else deque
        items = list(map(change, base.__iter__(source)))
        base.clear(target)
        base.extend(target, items)


def _has_state_in_c(kind: type, base: type) -> bool:
    """Tell whether an instance has more memory than its built-in base and its attributes need."""
    slots = sum(
        isinstance(member, types.MemberDescriptorType)
        for cls in kind.__mro__
        if "__slots__" in vars(cls)
        for member in vars(cls).values()
    )
    offsets = ("__dictoffset__", "__weakrefoffset__")
    slots += sum(getattr(kind, name) > 0 >= getattr(base, name) for name in offsets)
    return kind.__basicsize__ > base.__basicsize__ + slots * struct.calcsize("P")


def _changed_key(key: Any, change: Callable[[Any], Any]) -> Any:
    """Return `change(key)`, unless the key hashes by its contents: its copy may still be empty."""
    if type(key) in (tuple, frozenset):
        return type(key)(_changed_key(item, change) for item in key)
    is_by_value = isinstance(type(key).__hash__, types.FunctionType) or isinstance(key, tuple)
    return key if is_by_value and not isinstance(key, Tensor) else change(key)


def _changed_values(items: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: change(item) for name, item in items.items()}


def _is_laid_out_alike(first: Tensor, second: Tensor) -> bool:
    is_plain = type(first) in (Tensor, nn.Parameter)
    return is_plain and (first.shape, first.stride()) == (second.shape, second.stride())
