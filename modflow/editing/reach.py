"""Finds every object that a model can reach, and decides which of them a copy needs of its own.

An object is *owned* if the modules' attributes lead to it. A copy needs its own version of every
owned object that can change, and of everything that refers to one of those or to a weight:

    self.cache = {}                                     # owned and mutable: copied
    self.act = F.gelu                                   # refers to nothing that is copied: shared
    self.step = lambda x: self.fc(x)                    # refers to a module: copied
    self.fc.register_forward_hook(lambda m, x, y: seen.append(y))       # `seen` is shared

Hooks and the globals that a function names lead *outside* the model, to objects such as `seen`.
Those are the user's, who expects a hook to go on filling them. So they are copied only if they lead
back into the model. Classes, Python modules and live resources such as locks are never searched.
"""

from __future__ import annotations

import dis
import enum
import gc
import random
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from modflow.tracing import torch_compat
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.nested import LITERALS, attributes, is_dead_proxy

CACHED_FUNCTION = type(cache(len))  # what `functools.lru_cache` returns
WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
# These cannot change, so they need a copy only if something that they refer to does.
_IMMUTABLE: tuple[type, ...] = (
    *(tuple, frozenset, slice, partial, property, *WEAK),
    *(types.FunctionType, types.MethodType, types.BuiltinMethodType, types.CellType),
)
_CONSTANT = (
    *(str, bytes, int, float, np.generic, enum.Enum),
    *(type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType),
)
# `self.draw = np.random.rand` is a method of such a generator, and must go on following its seed.
_GLOBAL_GENERATORS = frozenset(
    map(id, (random.random.__self__, np.random.rand.__self__, torch.default_generator))  # type: ignore[attr-defined]
)
# The objects of these packages stand for something outside Python, or for the whole process.
_LIVE_PACKAGES = (
    *("logging.", "threading.", "_thread.", "queue.", "io.", "_io.", "socket.", "tempfile."),
    *("multiprocessing.", "concurrent.", "asyncio.", "torch.distributed.", "torch._dynamo."),
)


class Reach:
    """The objects that one model, or any other value, reaches.

    Args:
        state_of: Returns a module's attributes.

    Attributes:
        modules: All modules that were found, registered or not.
        to_copy: By id, the weights and the objects that a copy must not share.
        found: Every object that was met, by id.
        outside: The mutable objects that a copy does share, such as the list that a hook fills.
        outside_functions: The functions that a copy shares, such as that hook.
        uncopied: The objects that are shared without being searched, such as a lock or a queue.
    """

    def __init__(
        self, root: Any, state_of: Callable[[nn.Module], Mapping[str, Any]] = vars
    ) -> None:
        self.modules: list[nn.Module] = []
        self.uncopied: list[Any] = []
        self._state_of = state_of
        self.found: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)  # of each object, by ids
        self._is_owned: set[int] = set()
        self._changing: list[int] = []  # the weights, and the owned objects that can change
        self._search(root)
        leading_in = self.with_holders(self._changing)
        self.to_copy = {key: self.found[key] for key in leading_in}
        shared = [value for key, value in self.found.items() if key not in leading_in]
        self.outside = [
            each for each in shared if not issubclass(type(each), (*_IMMUTABLE, Tensor))
        ]
        self.outside_functions = [each for each in shared if type(each) is types.FunctionType]

    def keep(self, snapshot: Snapshot, *, owned: bool) -> None:
        """Add the owned objects to `snapshot` if `owned`, and otherwise the rest.

        A snapshot would not find those that lie behind a function by itself.
        """
        for key, value in self.found.items():
            if (key in self._is_owned) == owned and not issubclass(type(value), nn.Module):
                snapshot.keep(value, depth=1)

    def leads_to_model(self, value: Any) -> bool:
        """Tell whether an object refers to a module or a weight, directly or not."""
        weights = (key for key, each in self.found.items() if _is_trainable(each))
        return id(value) in self.with_holders([*map(id, self.modules), *weights])

    def with_holders(self, keys: Iterable[int]) -> set[int]:
        """Return these ids, and those of all objects that lead to one of them."""
        found = set(pending := list(keys))
        while pending:
            holders = [key for key in self._holders.get(pending.pop(), ()) if key not in found]
            found.update(holders)
            pending += holders
        return found

    def _search(self, root: Any) -> None:
        pending: list[tuple[Any, bool]] = [(root, True)]
        while pending:
            value, is_owned = pending.pop()
            key, kind = id(value), type(value)
            is_module = issubclass(kind, nn.Module)
            is_owned = is_module or (is_owned and not _is_importable(value))
            # An object that was first met outside is searched again once it turns out to be owned.
            if key in self._is_owned or (key in self.found and not is_owned):
                continue
            self.found[key] = value
            if is_owned:
                self._is_owned.add(key)
            if is_module:
                self.modules.append(value)
            if _is_trainable(value) or (is_owned and not issubclass(kind, _IMMUTABLE)):
                self._changing.append(key)
            if is_owned and kind is types.FunctionType and _assigns_to_closure(value):
                self._changing += map(id, value.__closure__)
            if issubclass(kind, WEAK):  # It follows its target, but does not keep one alive.
                self._holders[id(target_of(value))].append(key)
            for held, stays_owned in self._held_by(value):
                if type(held) in LITERALS or is_dead_proxy(held):
                    continue
                if not _is_never_copied(held):
                    self._holders[id(held)].append(key)
                    pending.append((held, is_owned and stays_owned))
                elif not isinstance(held, _CONSTANT):
                    self.uncopied.append(held)

    def _held_by(self, value: Any) -> Iterator[tuple[Any, bool]]:
        """Yield each object that a value refers to, and whether it is owned if the value is."""
        kind = type(value)
        if issubclass(kind, (Tensor, fx.Graph, torch.jit.ScriptModule, *WEAK)):
            return
        if issubclass(kind, nn.Module):
            for name, held in self._state_of(value).items():
                if type(held) in LITERALS or name == torch_compat.COMPILED_CALL:
                    continue
                is_hooks = name in torch_compat.HOOK_TABLES and isinstance(held, dict)
                if is_hooks:  # The table is the module's own, but its hooks lead outside.
                    self._changing.append(id(held))
                    self.found[id(held)] = held
                    yield from ((hook, False) for hook in held.values())
                else:
                    yield held, True
            if parametrize.is_parametrized(value):  # Such a module has a class to itself.
                yield from ((member, True) for member in vars(kind).values())
        elif kind is types.FunctionType:
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            for held in (*(value.__closure__ or ()), *defaults, *vars(value).values()):
                yield held, True
            yield from ((held, False) for held in globals_of(value).values())
        elif kind is types.GeneratorType:
            variables = value.gi_frame.f_locals if value.gi_frame else {}
            yield from ((held, False) for held in variables.values())
        elif kind is CACHED_FUNCTION:
            yield value.__wrapped__, True
        else:
            yield from ((held, True) for held in gc.get_referents(value))


def target_of(reference: Any) -> Any:
    """Return what a weak reference or proxy refers to, or None if that is gone."""
    if issubclass(type(reference), weakref.ref):
        return reference()
    try:
        return reference.__reduce_ex__.__self__  # A proxy hands out its target's bound methods.
    except ReferenceError:
        return None


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function's code names, apart from functions of other files."""
    space = function.__globals__
    return {
        name: space[name]
        for name in names_used(function.__code__, "LOAD_GLOBAL")
        if name in space
        and (type(space[name]) is not types.FunctionType or space[name].__globals__ is space)
    }


@lru_cache(maxsize=2**12)
def names_used(code: types.CodeType, instruction: str) -> frozenset[str]:
    """Return the names on which some code, or code nested in it, runs a bytecode instruction."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname == instruction)
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(own).union(*(names_used(each, instruction) for each in nested))


def _assigns_to_closure(function: types.FunctionType) -> bool:
    """Tell whether a function keeps state in a `nonlocal` variable."""
    code = function.__code__
    return not names_used(code, "STORE_DEREF").isdisjoint(code.co_freevars)


def _is_trainable(value: Any) -> bool:
    return issubclass(type(value), Tensor) and bool(value.requires_grad and value.is_leaf)


def _is_importable(value: Any) -> bool:
    """Tell whether a value is a function that its module or class holds under its own name."""
    if type(value) not in (types.FunctionType, CACHED_FUNCTION):
        return False
    module = sys.modules.get(getattr(value, "__module__", ""))
    path = getattr(value, "__qualname__", "").split(".")
    return reduce(lambda holder, name: getattr(holder, name, None), path, module) is value


def _is_never_copied(value: Any) -> bool:
    """Tell whether a value is a constant, a live resource, or a marker that code tests by `is`."""
    kind: Any = type(value)
    if _is_shared_kind(kind) or id(value) in _GLOBAL_GENERATORS:
        return True
    if kind.__new__ is not object.__new__ or attributes(value):
        return False
    in_its_file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
    return kind is object or any(value is each for each in in_its_file)


@lru_cache(maxsize=2**10)
def _is_shared_kind(kind: type) -> bool:
    if issubclass(kind, (nn.Module, Tensor)):
        return False
    is_live = any(f"{base.__module__}.".startswith(_LIVE_PACKAGES) for base in kind.__mro__)
    # A copy of an object with a finalizer would release the original's resource.
    has_finalizer = isinstance(getattr(kind, "__del__", None), types.FunctionType)
    return is_live or has_finalizer or issubclass(kind, (*_CONSTANT, np.memmap))
