"""The hooks through which a part takes control of the module calls in its copy of the model.

A forward hook cannot skip a call, and does not see `child.forward(x)`. So each module that a part
cares about gets its `forward` replaced, on the copy. While a part is being called, the replacement
hands the call to the `Run` of that thread. At any other time it only calls the module's own code.

The field names of the classes here are in users' saved files; see `modflow/saved.py`.
"""

from __future__ import annotations

import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from modflow.editing.parts.absent import Absent
from modflow.editing.parts.checkpoints import refuse_backward
from modflow.saved import Saved
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.intercept import Gate


@dataclass(frozen=True)
class Point(Saved):
    """Where one input or output of a part lies within a module's calls.

    It is a `Place` without any reference to the trace, so that it can be saved.
    """

    name: str  # as the user gave it to `extract`
    is_input: bool  # An input's result is replaced, and an output's is collected.
    number: int  # which call of the module, counted from 1
    op: tuple[str, int] | None  # for an op directly in that call; ("cat", 2) is its second `cat`
    label: str | None  # for one of the model's several results: its key


@dataclass(eq=False)
class CallHook(Saved):
    """What a part does at the calls of one module."""

    points: list[Point] = field(default_factory=list)
    is_skipped: bool = False  # No call of the module was needed in the trace.
    # The module has forward hooks of the user's, which may change its result. The points are then
    # handled after those hooks.
    has_hooks: bool = False

    def install(self, module: nn.Module) -> None:
        """Replace a module's `forward` with one that hands its calls to the active run."""
        module.forward  # noqa: B018  This read puts a scripted module's into its `__dict__`.
        vars(module)["forward"] = HookedForward(self, module, vars(module).get("forward"))
        self.has_hooks = bool(self.points and vars(module).get(torch_compat.FORWARD_HOOKS[1]))
        if self.has_hooks:
            module.register_forward_hook(AfterUserHooks(self))


class Handler(Protocol):
    """The methods of `Run` that the hooks call. `run.py` imports this file, and not the reverse."""

    hooks: set[CallHook]

    def call(
        self, hook: CallHook, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any: ...

    def after_user_hooks(self, hook: CallHook, result: Any) -> Any: ...


class _Active(threading.local):
    run: Handler | None = None  # that of the part which this thread is running


active = _Active()


@dataclass(eq=False, repr=False)
class HookedForward(Saved, Gate):
    """Takes the place of a module's `forward`."""

    hook: CallHook
    module: nn.Module
    own: Callable[..., Any] | None  # a `forward` that was set on the instance, if there was one

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or types.MethodType(type(self.module).forward, self.module)

    def around(self, forward: Callable[..., Any]) -> HookedForward:
        return HookedForward(self.hook, self.module, forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = active.run
        if run is not None and self.hook in run.hooks:
            return run.call(self.hook, self.module, self.__wrapped__, args, kwargs)
        result = self.__wrapped__(*args, **kwargs)
        for point in self.hook.points if torch_compat.is_in_backward() else ():
            # A checkpoint is recomputing a tail's input, which only the caller had.
            if point.is_input and Absent in map(type, nested.tensors_in(result)):
                refuse_backward(point.name)
        return result


@dataclass(eq=False)
class AfterUserHooks(Saved):
    """A forward hook that runs after the user's own, and so sees the module's final result."""

    hook: CallHook

    def __call__(self, module: nn.Module, args: Any, result: Any) -> Any:
        return active.run.after_user_hooks(self.hook, result) if active.run else None
