"""Routes a model's module calls to the tracer, while other threads run undisturbed.

Forward hooks are not enough: they miss a direct `child.forward(x)`, and they cannot tell under
which name a shared module was called. So calls are intercepted in two places. The method behind
`module(...)` is patched on `nn.Module` itself, and each module's `forward` is replaced by a
`_Forward`. The call `self.fc(x)` then goes through these steps:

1. The patched method finds the `Site` of `self.fc`, and notes that this name was used.
2. torch runs the module's hooks, if it has any, and calls the `_Forward`.
3. The `_Forward` calls `Tracer.call_module`, which runs and records the original `forward`.

`self.fc.forward(x)` starts at step 3. A module that the model does not register, such as an
`nn.ReLU()` made inside `forward`, has no `_Forward` and goes from step 1 straight to the tracer.

The patch on `nn.Module` is shared by all running traces, but each thread has its own `Router`.
`claim` keeps two threads from tracing the same modules at once.

A part from `extract` can be traced too. It decides by a `Gate` which calls to skip, runs those
`untraced`, and tells `run_as` which of the modules that it lists each running module stands for.
"""

from __future__ import annotations

import sys
import threading
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.sites import Site, Sites
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.recording import notes
from modflow.tracing.recording.notes import Notes
from modflow.undo import SharedChange, UndoLog

# The tracer adds stack frames to every module call, so the recursion limit is multiplied by this.
_RECURSION_FACTOR = 3


@dataclass(frozen=True, slots=True)
class Router:
    """The tracer's callbacks for one trace, and the parts of the tracer that routing needs."""

    sites: Sites
    notes: Notes
    snapshot: Snapshot
    # It takes the module, its `forward`, and the args and kwargs.
    call_module: Callable[[nn.Module, Any, Any, Any], Any]
    # It takes the same, with an `autograd.Function` in place of the module.
    call_custom_function: Callable[[type, Any, Any, Any], Any]
    adopted: set[int] = field(default_factory=set)  # the ids of the modules given to `run_as`


class Gate(ABC):
    """A module's `forward` that may skip the call. The tracer records only what it lets through."""

    @property
    @abstractmethod
    def __wrapped__(self) -> Callable[..., Any]:
        """The `forward` behind the gate. `inspect.signature` looks for it under this name."""

    @abstractmethod
    def around(self, forward: Callable[..., Any]) -> Gate:
        """Return the same gate in front of another `forward`."""


class _ThreadState(threading.local):
    router: Router | None = None
    has_claim = False
    is_paused = False


_thread = _ThreadState()


def _patch_module_calls(log: UndoLog) -> None:
    """Patch the calls of all modules and `autograd.Function`s, and raise the recursion limit.

    Only a patch on the class sees which stand-in is called, and sees unregistered modules at all.
    """
    original = getattr(nn.Module, torch_compat.CALL)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        router = _thread.router
        if router is None:
            return original(module, *args, **kwargs)
        site = router.sites.of_handle.get(id(module))
        if site is None:
            if id(module) in router.adopted:
                return original(module, *args, **kwargs)
            site = _add_unregistered(router, module)
        if site.path is None:
            return router.call_module(module, partial(original, module), args, kwargs)
        router.sites.use(site)
        forward = site.module.__dict__.get("forward")
        if type(forward) is _Forward and not torch_compat.has_hooks(site.module):
            return forward.run(args, kwargs)  # Without hooks, torch would only call `forward`.
        return original(site.module, *args, **kwargs)

    def call_function(function: type, forward: Any, args: Any, kwargs: Any) -> Any:
        router = _thread.router
        if router is None:
            return forward(*args, **kwargs)
        return router.call_custom_function(function, forward, args, kwargs)

    log.add(partial(setattr, nn.Module, torch_compat.CALL, original))
    setattr(nn.Module, torch_compat.CALL, call)
    torch_compat.wrap_custom_functions(call_function, log)
    log.add(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(min(sys.getrecursionlimit() * _RECURSION_FACTOR, 2**31 - 1))


_patched_module_calls = SharedChange(_patch_module_calls)
_eager = SharedChange(torch_compat.force_eager)
_claims: dict[UndoLog, set[int]] = {}
_claims_lock = threading.RLock()
_claims_changed = threading.Condition(_claims_lock)


def claim(model: nn.Module, log: UndoLog) -> list[nn.Module]:
    """Reserve a model's modules for this thread until `log` is undone, and return them.

    This waits while another thread is tracing any of the modules.
    """
    if _thread.has_claim:
        raise ModflowError(
            "modflow cannot be called from the forward that it is tracing. "
            "Move the inner call out of the model."
        )
    log.add(partial(_release, log))
    _thread.has_claim = True
    with _claims_lock:
        while True:
            modules = list(walk(model))
            # A stand-in has the same `__dict__` as its module, so both give one key.
            wanted = {id(vars(module)) for module in modules}
            if all(map(wanted.isdisjoint, _claims.values())):
                _claims[log] = wanted
                return modules
            _claims_changed.wait()


def _release(log: UndoLog) -> None:
    _thread.has_claim = False
    with _claims_lock:
        _claims.pop(log, None)
        _claims_changed.notify_all()


def route_calls(router: Router, log: UndoLog) -> None:
    """Send this thread's module calls to the tracer until `log` is undone.

    The attributes that this sets on modules are restored by the router's snapshot, not by `log`.
    """
    router.sites.separate_names()
    for sites in router.sites.of_module.values():
        first = sites[0]
        state = first.module.__dict__
        state.pop(torch_compat.COMPILED_CALL, None)
        if first.role != "part" or any(site.role != "part" for site in sites):
            forward = getattr(first.module, "forward", None)
            state["forward"] = _traced(router, first, forward)
            for site in sites if len(sites) > 1 else ():
                site.forward = _traced(router, site, forward)
                # Sites outlive the run, and must not keep the tracer alive.
                log.add(partial(setattr, site, "forward", None))
    if types.MethodType in router.snapshot.attribute_types:
        modules = [sites[0].module for sites in router.sites.of_module.values()]
        reroute_bound_forwards(modules, _Forward)
    _patched_module_calls.hold(log)
    run_uncompiled(log)
    log.add(partial(setattr, _thread, "router", None))
    log.add(partial(setattr, _thread, "is_paused", False))
    _thread.router = router


def run_uncompiled(log: UndoLog) -> None:
    """Turn `torch.compile` off until `log` is undone, so that no run uses up its recompilations."""
    if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled yet.
        _eager.hold(log)


def _traced(router: Router, site: Site, forward: Any) -> Any:
    """Return a `forward` that is recorded as a call of `site`."""
    if type(forward) is not types.MethodType and isinstance(forward, Gate):
        return forward.around(_Forward(router, site, forward.__wrapped__))
    return _Forward(router, site, forward)


def is_tracing() -> bool:
    """Tell whether this thread is running a model under a tracer."""
    return _thread.router is not None or _thread.is_paused


@contextmanager
def untraced() -> Iterator[None]:
    """Keep module calls from the tracer for a while. It still sees the ops."""
    before = _thread.router, _thread.is_paused
    try:
        _thread.router, _thread.is_paused = None, is_tracing()
        yield
    finally:
        _thread.router, _thread.is_paused = before


def run_as(modules: Iterable[tuple[nn.Module, nn.Module | None]]) -> None:
    """Record each unregistered module's calls as those of the registered one beside it.

    With None beside it, a module's calls are not recorded, though what it runs is.
    """
    router = _thread.router
    if router is None:
        return
    for module, listed in modules:
        if id(module) not in router.adopted and id(module) not in router.sites.of_handle:
            router.adopted.add(id(module))
            if listed is not None and (site := router.sites.of_handle.get(id(listed))):
                router.snapshot.keep_modules([module])
                vars(module)["forward"] = _traced(router, site, module.forward)


def reroute_bound_forwards(modules: list[nn.Module], wrapper: type[Any]) -> None:
    """Make an attribute such as `self.step = self.child.forward` refer to the wrapped `forward`.

    It was bound before that `forward` was replaced by an instance of `wrapper`.
    """
    for state in map(vars, modules):
        for name, value in state.items():
            if type(value) is types.MethodType and isinstance(value.__self__, nn.Module):
                watched: Any = vars(value.__self__).get("forward")
                if type(watched) is wrapper and watched.__wrapped__ == value:
                    state[name] = watched


def _add_unregistered(router: Router, module: nn.Module) -> Site:
    """Save and add a module that was called but that the model does not list. Return its site."""
    with torch_compat.no_function_modes():
        router.snapshot.keep(module)
        return router.sites.add(module, None)


class _Forward:
    """Replaces one module's `forward`, so that `child.forward(x)` is recorded like `child(x)`."""

    __slots__ = ("__wrapped__", "_router", "_site")

    def __init__(self, router: Router, site: Site, forward: Any) -> None:
        self._router, self._site, self.__wrapped__ = router, site, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the original `forward` through the tracer, and return its result.

        A call from another thread cannot be traced, so it runs directly and leaves a note. For a
        stand-in, `self` is the stand-in, so that its children are found under the same name.
        """
        router, site, forward = self._router, self._site, self.__wrapped__
        if _thread.router is not router:
            if not _thread.is_paused:
                router.notes.add(site.path or router.sites.all[0].cls.__name__, notes.OTHER_THREAD)
            return forward(*args, **kwargs)
        if site.handle is None:
            return router.call_module(site.module, forward, args, kwargs)
        if site.children and getattr(forward, "__self__", None) is site.module:
            forward = types.MethodType(forward.__func__, site.handle)
        return router.call_module(site.handle, forward, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # The slot is not set yet, as during `copy.copy`.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Give a module that is copied during the run its original, untraced `forward`."""
        forward, copy = self.__wrapped__, memo.get(id(self._site.module))
        is_bound = isinstance(forward, types.MethodType) and copy is not None
        return types.MethodType(forward.__func__, copy) if is_bound else forward
