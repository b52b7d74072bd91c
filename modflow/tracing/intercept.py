"""Routing a model's module calls to the tracer, in one thread or several."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from modflow.errors import ModflowError
from modflow.process import Shared
from modflow.tracing import notes, private
from modflow.tracing.layers import walk
from modflow.tracing.sites import Site
from modflow.tracing.state import global_random_state
from modflow.tracing.tracer import Tracer


class _ThreadState(threading.local):
    tracer: Tracer | None = None
    claimed = False


_thread = _ThreadState()


@contextmanager
def _watch_module_calls() -> Iterator[None]:
    """Only this sees which stand-in is called, and the modules that the model does not list."""
    original = getattr(nn.Module, private.CALL)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tracer = _thread.tracer
        if tracer is None:
            return original(module, *args, **kwargs)
        site = tracer.sites.of_handle.get(id(module)) or _add_unregistered(tracer, module)
        if site.path is None:
            return tracer.on_call(site, partial(original, module), args, kwargs)
        tracer.sites.name(site)
        return original(site.module, *args, **kwargs)

    setattr(nn.Module, private.CALL, call)
    try:
        yield
    finally:
        setattr(nn.Module, private.CALL, original)


_module_calls = Shared(_watch_module_calls)
_random_state = Shared(global_random_state)
_eager = Shared(lambda: torch.compiler.set_stance("force_eager"))
_claims: set[int] = set()
_claims_changed = threading.Condition()


@contextmanager
def claimed(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Wait until no other thread is tracing any of the model's modules, and yield them."""
    if _thread.claimed:
        raise ModflowError("modflow cannot be called from the forward that it is tracing.")
    with _claims_changed:
        while True:
            modules = list(walk(model))
            wanted = {id(vars(module)) for module in modules}  # the same for a stand-in
            if wanted.isdisjoint(_claims):
                break
            _claims_changed.wait()
        _claims.update(wanted)
    try:
        _thread.claimed = True
        with _random_state.held():
            yield modules
    finally:
        _thread.claimed = False
        with _claims_changed:
            _claims.difference_update(wanted)
            _claims_changed.notify_all()


@contextmanager
def intercepted(tracer: Tracer) -> Iterator[None]:
    """Send this thread's module calls to the tracer. The tracer's snapshot undoes the rest."""
    tracer.sites.separate_names()
    for sites in tracer.sites.of_module.values():
        state = vars(sites[0].module)
        state.pop(private.COMPILED_CALL, None)
        if any(site.role != "part" for site in sites):
            forward = getattr(sites[0].module, "forward", None)
            state["forward"] = _Forward(tracer, sites[0], forward)
            for site in sites if len(sites) > 1 else ():
                site.forward = _Forward(tracer, site, forward)
    for sites in tracer.sites.of_module.values():
        _reroute_bound_forwards(vars(sites[0].module))
    with ExitStack() as stack:
        stack.enter_context(_module_calls.held())
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled yet
            stack.enter_context(_eager.held())
        stack.callback(setattr, _thread, "tracer", None)
        _thread.tracer = tracer
        yield


def _reroute_bound_forwards(state: dict[str, Any]) -> None:
    """`self.step = self.child.forward` was bound before the trace, and would bypass it."""
    if types.MethodType in map(type, state.values()):
        for name, value in state.items():
            if type(value) is types.MethodType and isinstance(value.__self__, nn.Module):
                watched = vars(value.__self__).get("forward")
                if isinstance(watched, _Forward) and watched.__wrapped__ == value:
                    state[name] = watched


def _add_unregistered(tracer: Tracer, module: nn.Module) -> Site:
    with private.unwatched():
        tracer.snapshot.keep(module)
        return tracer.sites.add(module, None)


class _Forward:
    """Stands in for one module's `forward`, so that `child.forward(x)` is a call too."""

    __slots__ = ("__wrapped__", "_site", "_tracer")

    def __init__(self, tracer: Tracer, site: Site, forward: Any) -> None:
        self._tracer, self._site, self.__wrapped__ = tracer, site, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracer, site, forward = self._tracer, self._site, self.__wrapped__
        if _thread.tracer is not tracer:
            tracer.notes.add(site.path or tracer.frames[0].scope, notes.OTHER_THREAD)
            return forward(*args, **kwargs)
        is_own_method = (
            site.handle is not None and getattr(forward, "__self__", None) is site.module
        )
        if is_own_method and site.children:
            forward = types.MethodType(forward.__func__, site.handle)
        return tracer.on_call(site, forward, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # not set yet, as in a copy under way
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A module that is copied during the run gets a `forward` of its own."""
        forward, copy = self.__wrapped__, memo.get(id(self._site.module))
        is_bound = isinstance(forward, types.MethodType) and copy is not None
        return types.MethodType(forward.__func__, copy) if is_bound else forward
