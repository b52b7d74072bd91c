"""The module that `graph_module` returns."""

from __future__ import annotations

import copy
import io
import pickle
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.editing import copying
from modflow.editing.replays import program
from modflow.editing.replays.guard import Guard
from modflow.errors import ModflowError
from modflow.options import Limits
from modflow.saved import Reference, Saved
from modflow.tracing import nested, torch_compat
from modflow.tracing.inputs.example import entry
from modflow.tracing.modules.layers import walk
from modflow.tracing.start import trace_model


@dataclass(eq=False)
class Fallback(Saved):
    """A copy of the model, for the calls that the graph does not cover."""

    model: nn.Module
    method: Callable[..., Any] | None
    links: list[tuple[str, dict[str, Any], str]]  # a path in the replay; its table and name here


@dataclass(eq=False)
class Basis(Saved):
    """What a replay knows of its trace."""

    guard: Guard
    names: list[str]  # of the arguments
    positional: int
    layers: frozenset[str]
    limits: dict[str, int]  # as `limits=` takes them
    digest: str  # of the graph as traced
    code: str | None  # of the module, unless the graph was edited before it was made
    weights: tuple[Any, ...]  # a dtype and a device
    mode: bool | None  # None if the modules were not all in one
    is_in_mode: bool = True
    is_converted: bool = False


class Replay(fx.GraphModule):
    """Runs its graph where that is sure to give the model's result, and else a copy of the model.

    The class's `forward` is the bare graph, which fx's tools see. The instance's is guarded.
    """

    _basis: Basis
    _fallback: Fallback | None

    def _attach(self, basis: Basis, fallback: Fallback | None) -> None:
        def forward(replay: Replay, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and not kwargs and replay._is_plainly_right(args):
                return type(replay).forward(replay, *args)
            return replay._guarded(*args, **kwargs)

        forward.__wrapped__ = type(self).forward  # type: ignore[attr-defined]  # for its signature
        vars(self).update(_basis=basis, _fallback=fallback, forward=types.MethodType(forward, self))

    def train(self, mode: bool = True) -> Replay:
        super().train(mode)
        self._basis.is_in_mode = mode == self._basis.mode
        if self._fallback:
            copying.set_training(self._fallback.model, mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._fallback:
            nn.Module._apply(self._fallback.model, fn)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._basis.is_converted = first_weight(self) != self._basis.weights
        return self

    def _is_plainly_right(self, args: tuple[Any, ...]) -> bool:
        basis = self._basis
        return basis.is_in_mode and not basis.is_converted and basis.guard.plainly_allows(args)

    def _guarded(self, /, *args: Any, **kwargs: Any) -> Any:
        basis, bare = self._basis, partial(type(self).forward, self, *args, **kwargs)
        is_edited = self.code != basis.code
        arguments = dict(zip(basis.names, args, strict=False)) | kwargs
        names = set(basis.names)
        is_complete = len(args) + len(kwargs) == len(names) and arguments.keys() == names
        if not is_complete and is_edited:
            return bare()  # the edit may have changed what it takes
        objection: str | None = "it is not given the arguments of the trace"
        if is_complete:
            arguments = {name: arguments[name] for name in basis.names}
            objection = self._objection(arguments)
        needs_gradients = basis.guard.controls_gradients and torch.is_grad_enabled()
        if not objection and not needs_gradients:
            return bare()
        if len(args) <= len(basis.names):
            first = basis.names[: basis.positional]
            args = tuple(arguments.pop(name) for name in first if name in arguments)
            kwargs = arguments
        if self._fallback and not is_edited:
            return self._with_fallback(lambda model: model(*args, **kwargs))
        if objection and not self._traces_the_same(args, kwargs):
            why = "it was edited" if self._fallback else "that could not be saved, loaded or copied"
            raise ModflowError(
                f"This graph module may not give the model's result: {objection}. It cannot turn "
                f"to the model, since {why}. Trace the model with this input and in this mode."
            )
        result = bare()
        for tensor in nested.tensors_in(result) if needs_gradients else ():
            if tensor.grad_fn:
                tensor.register_hook(_refuse_gradient)
        return result

    def _objection(self, arguments: dict[str, Any]) -> str | None:
        if not self._basis.is_in_mode:
            return "it is not in the mode of the trace"
        if first_weight(self) != self._basis.weights:
            return "its weights were moved or cast since the trace"
        return self._basis.guard.objection(arguments)

    def _traces_the_same(self, args: Any, kwargs: Any) -> bool:
        basis = self._basis

        def trace(model: Callable[..., Any]) -> bool:
            is_layer = partial(_is_among, basis.layers)
            settings = None, None, "auto", is_layer, Limits.parse(basis.limits)
            outcome = trace_model(model, None, args, kwargs, *settings, for_editing=True)
            return (
                not outcome.error
                and program.digest(program.flatten(outcome.graph.nodes)) == basis.digest
            )

        return bool(
            self._fallback and not basis.guard.switches_autocast and self._with_fallback(trace)
        )

    def _with_fallback(self, work: Callable[[Callable[..., Any]], Any]) -> Any:
        """The copy gets the replay's layers and tensors first, and hands back what it sets."""
        assert self._fallback is not None
        places = []
        for path, table, name in self._fallback.links:
            with suppress(AttributeError):  # an edit removed it
                *outer, last = path.split(".")
                holder = reduce(getattr, outer, self)
                table[name] = held = getattr(holder, last)
                places.append((holder, last, held, table, name))
        try:
            return work(entry(self._fallback.model, self._fallback.method))
        finally:
            for holder, last, held, table, name in places:
                if table.get(name, held) is not held:
                    setattr(holder, last, table[name])

    def _state(self) -> dict[str, Any]:
        left_out = ("forward", "_fallback", torch_compat.GRAPH)
        return {name: item for name, item in vars(self).items() if name not in left_out}

    def __reduce__(self) -> Any:
        shared: list[Any] = []
        fallback = _pickled(self._fallback, {id(module) for module in walk(self)}, shared)
        is_edited = self.code != self._basis.code
        return Reference(load), (
            program.flatten(self.graph.nodes),
            self._state(),
            is_edited,
            fallback,
            shared,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Replay:
        state, fallback = copy.deepcopy(self._state(), memo), None
        with suppress(Exception):  # the model holds something that cannot be copied
            fallback = copy.deepcopy(self._fallback, memo)
        return _assembled(copy.deepcopy(self.graph, memo), state, fallback)

    def __copy__(self) -> Replay:
        state = {name: copy.copy(item) for name, item in self._state().items()}
        return _assembled(self.graph, state, self._fallback)

    def __prepare_scriptable__(self) -> fx.GraphModule:
        return fx.GraphModule(self, copy.deepcopy(self.graph))


def first_weight(module: nn.Module) -> tuple[Any, ...]:
    weight = next(module.parameters(), None)
    return () if weight is None else (weight.dtype, weight.device)


def load(
    instructions: list[program.Instruction],
    state: dict[str, Any],
    is_edited: bool,
    pickled: bytes | None,
    shared: list[Any],
) -> Replay:
    fallback = None
    with suppress(Exception):  # the graph works without the model's classes
        fallback = _Unpickler(pickled or b"", shared).load()
    replay = _assembled(program.to_graph(instructions), state, fallback)
    state["_basis"].code = None if is_edited else replay.code  # another torch writes other code
    return replay


def _assembled(graph: fx.Graph, state: dict[str, Any], fallback: Fallback | None) -> Replay:
    replay = Replay.__new__(Replay)
    type(replay).__name__ = "GraphModule"
    vars(replay).update(state)
    replay.graph = graph
    replay._attach(state["_basis"], fallback)
    return replay


def _pickled(fallback: Fallback | None, layers: set[int], shared: list[Any]) -> bytes | None:
    """A pickle of its own, so that it may fail. Tensors and layers go into `shared` instead."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor) and id(value) not in layers:
                return None
            shared.append(value)
            return len(shared) - 1

    try:
        Pickler(file := io.BytesIO()).dump(fallback)
    except Exception:
        shared.clear()
        return None
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, position: int) -> Any:
        return self._shared[position]


def _is_among(paths: frozenset[str], path: str, module: nn.Module) -> bool:
    return path in paths


def _refuse_gradient(gradient: Tensor) -> None:
    raise ModflowError(
        "This graph module cannot give the model's gradients, which no_grad, a hook or a custom "
        "backward changes. Train the model, a module from extract, or an unedited graph module."
    )
