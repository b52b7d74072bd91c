"""The replay: an `fx.GraphModule` that checks each call before it runs its graph.

The package's docstring lists the steps of a call. This file also saves and copies a replay, since
fx's own way of doing so would lose the guard and the fallback. The field names of `Basis` and the
arguments of `load` are in users' saved files; see `modflow/saved.py`.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.editing import models, sharing
from modflow.editing.replays import fallback, program
from modflow.editing.replays.exporting import ExportWatch
from modflow.editing.replays.fallback import Fallback
from modflow.editing.replays.guard import OTHER_VALUE, Guard, layouts_of
from modflow.errors import ModflowError
from modflow.options import Limits
from modflow.saved import Reference, Saved
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.start import trace_model


@dataclass(eq=False)
class Basis(Saved):
    """What a replay knows about its trace, and how the replay has been changed since."""

    guard: Guard
    names: list[str]  # of the traced arguments, in order
    positional: int  # how many of those were passed by position
    layers: frozenset[str]  # the paths of the modules that were layers, for tracing again
    limits: dict[str, int]  # the trace's `limits=`, for tracing again
    digest: str  # the hash of the graph as it was traced
    code: str | None  # the replay's source code when unedited; None if it was edited from the start
    weights: tuple[Any, ...]  # the result of `weight_dtype_and_device` when the replay was made
    mode: bool | None  # the traced `training` flag; None if the modules' flags were mixed
    modes: list[tuple[str, nn.Module, bool]]  # `modes_of` it, after its last `train` or `eval`
    weight_layouts: list[Any] | None  # `layouts_of` its weights, if the model asked for any layout
    is_in_mode: bool = True  # `train` and `eval` have left the replay in the traced mode.
    is_converted: bool = False  # `to` or the like has changed the weights' dtype or device.


class Replay(fx.GraphModule):
    """Runs its graph if that is sure to give the model's result, and else a copy of the model.

    The class's `forward` is the bare graph, which fx generates and fx's tools see. The instance has
    a `forward` of its own, which asks the guard first.
    """

    _basis: Basis
    _fallback: Fallback | None  # None if the model could not be copied, saved or loaded
    _buffer_links: sharing.BufferLinks

    def _attach(self, basis: Basis, copied: Fallback | None) -> None:
        """Give the replay its basis, its fallback and its guarded `forward`."""

        def forward(replay: Replay, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and not kwargs and replay._holds_when_compiling(args):
                return type(replay).forward(replay, *args)
            with replay._buffer_links.following():
                return replay._guarded_forward(*args, **kwargs)

        forward.__wrapped__ = type(self).forward  # type: ignore[attr-defined]  # for its signature
        vars(self).update(_basis=basis, _fallback=copied, forward=types.MethodType(forward, self))
        self._buffer_links = sharing.BufferLinks()
        self.graph.set_codegen(ExportWatch(self._objection_to_export))

    def train(self, mode: bool = True) -> Replay:
        self.training = mode
        for child in self.children():  # A layer's own `train` might write to the shared weights.
            models.set_training(child, mode)
        self._basis.is_in_mode = mode == self._basis.mode
        if self._fallback:
            models.set_training(self._fallback.model, mode)
        self._basis.modes = modes_of(self)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Convert the fallback too, and not the model. torch calls this for `to` and the like."""
        trees = [self, self._fallback.model] if self._fallback else [self]
        sharing.unshare(trees, fn, recurse=recurse)
        for tree in trees:
            nn.Module._apply(tree, fn, recurse)
        self._basis.is_converted = weight_dtype_and_device(self) != self._basis.weights
        return self

    def _holds_when_compiling(self, args: tuple[Any, ...]) -> bool:
        """Tell whether the graph holds, by a test that `torch.compile` can follow."""
        basis = self._basis
        return (
            basis.is_in_mode
            and not basis.is_converted
            and basis.guard.allows_when_compiling(args)
            and not self._in_another_mode()
        )

    def _is_edited(self) -> bool:
        return self.code != self._basis.code

    def _guarded_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of the graph or of the fallback, whichever is right for this call."""
        if (source := vars(self).pop("_replica_of", None)) is not None and self._fallback:
            self._fallback = self._fallback.on_device_of(models.replica_tensors(source, self))
        basis, run_graph = self._basis, partial(type(self).forward, self, *args, **kwargs)
        arguments = dict(zip(basis.names, args, strict=False)) | kwargs
        names = set(basis.names)
        late_checks = None
        if len(args) + len(kwargs) == len(names) and arguments.keys() == names:
            arguments = {name: arguments[name] for name in basis.names}
            late_checks = None if self._fallback or self._is_edited() else basis.guard.late_checks
            objection = self._objection(arguments, checks_late=late_checks is not None)
        elif self._is_edited():
            return run_graph()  # The edit may have added or removed inputs.
        else:
            objection = "the call has other arguments than the traced one"
        has_wrong_gradients = basis.guard.controls_gradients and torch.is_grad_enabled()
        if not (objection or has_wrong_gradients or late_checks):
            return run_graph()

        if len(args) <= len(basis.names):
            args, kwargs = self._passed_as_traced(arguments)
        if self._fallback and not self._is_edited():
            return self._with_fallback(lambda model: model(*args, **kwargs))
        if objection and not self._traces_the_same(args, kwargs):
            raise ModflowError(self._explain_refusal(objection))
        if late_checks:
            inputs = dict(zip(basis.guard.placeholders, arguments.values(), strict=True))
            has_held, result = late_checks.run(self, inputs)
            if not has_held:
                raise ModflowError(self._explain_refusal(OTHER_VALUE))
        else:
            result = run_graph()
        if has_wrong_gradients:
            _forbid_backward(result)
        return result

    def _objection(self, arguments: dict[str, Any], *, checks_late: bool) -> str | None:
        """Return why the graph may not hold for this call, or None if it does hold."""
        if not self._basis.is_in_mode:
            return "its mode (train or eval) differs from the traced one"
        # A layer follows its own flag, so without a model to ask, only fx's containers count.
        for path, module in self._in_another_mode():
            if self._fallback or type(module) is nn.Module:
                return f"the mode (train or eval) of {path!r} differs from the traced one"
        if weight_dtype_and_device(self) != self._basis.weights:
            return "its weights were moved or cast since the trace"
        layouts = self._basis.weight_layouts
        if layouts is not None and layouts_of(list(self.parameters())) != layouts:
            return "the model asks for strides or requires_grad, and a weight's have changed"
        return self._basis.guard.objection(arguments, checks_late=checks_late)

    def _objection_to_export(self, args: tuple[Any, ...]) -> str | None:
        """Like `_objection`, for tensors that have no values and may have symbolic sizes."""
        basis, tensors = self._basis, nested.tensors_in(args)
        if len(args) != len(basis.names):
            return None
        # Comparing a symbolic size would make it a constant.
        if basis.guard.reads_sizes and any(type(n) is not int for x in tensors for n in x.shape):
            return "the model reads sizes, which are constants in the graph"
        return self._objection(dict(zip(basis.names, args, strict=True)), checks_late=True)

    def _passed_as_traced(
        self, arguments: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split named arguments into the `args` and `kwargs` in which the traced model got them."""
        kwargs, positional = dict(arguments), self._basis.names[: self._basis.positional]
        return tuple(map(kwargs.pop, takewhile(arguments.__contains__, positional))), kwargs

    def _explain_refusal(self, objection: str) -> str:
        """Return the error message for a call that neither the graph nor the fallback can take."""
        why = "the graph was edited"
        if not self._fallback:
            why = "the model could not be saved, loaded or copied"
        return (
            f"This graph module may not give the model's result: {objection}. It cannot run the "
            f"model instead, because {why}. Trace the model with this input and in this mode."
        )

    def _traces_the_same(self, args: Any, kwargs: Any) -> bool:
        """Trace the fallback on these arguments, and tell whether that gives the first graph."""
        basis = self._basis

        def trace(model: Callable[..., Any]) -> bool:
            outcome = trace_model(
                model,
                input_size=None,
                input_data=args,
                input_kwargs=kwargs,
                dtypes=None,
                mode=None,
                run="auto",
                layers=partial(_is_among, basis.layers),
                limits=Limits.parse(basis.limits),
                for_editing=True,
                gradients=torch.is_grad_enabled(),
            )
            return (
                not outcome.error
                and program.digest(program.flatten(outcome.graph.nodes)) == basis.digest
            )

        # A graph does not show a switch of autocast, so equal graphs would prove nothing then.
        return bool(
            self._fallback and not basis.guard.switches_autocast and self._with_fallback(trace)
        )

    def _with_fallback(self, work: Callable[[Callable[..., Any]], Any]) -> Any:
        """Return `work(model)` for the fallback's model."""
        assert self._fallback is not None
        modes, inside = {}, tuple(f"{path}." for path, _ in self._in_another_mode())
        for path, module, _ in self._basis.modes if inside else ():
            if f"{path}.".startswith(inside):
                modes[path] = module.training
        return self._fallback.run(self, modes, work)

    def _in_another_mode(self) -> list[tuple[str, nn.Module]]:
        """Return the submodules whose mode the user has set apart from that of the replay."""
        return [(path, each) for path, each, flag in self._basis.modes if each.training != flag]

    def _replicate_for_data_parallel(self) -> Replay:
        """Return a replica for torch to fill. It gets a fallback of its own when it is called."""
        replica = copy.copy(self)
        vars(replica).update({torch_compat.PARAMETERS: {}}, _is_replica=True, _replica_of=self)
        return replica

    def _plain_state(self) -> dict[str, Any]:
        """Return the attributes to save or copy as they are. `_assemble` adds the rest."""
        left_out = ("forward", "_fallback", "_buffer_links", torch_compat.GRAPH)
        return {name: item for name, item in vars(self).items() if name not in left_out}

    def __reduce__(self) -> Any:
        shared: list[Any] = []
        pickled = fallback.dump(self._fallback, {id(module) for module in walk(self)}, shared)
        instructions, state = program.flatten(self.graph.nodes), self._plain_state()
        return Reference(load), (instructions, state, self._is_edited(), pickled, shared)

    def __deepcopy__(self, memo: dict[int, Any]) -> Replay:
        state, copied = copy.deepcopy(self._plain_state(), memo), None
        with suppress(Exception):  # The model may hold something that cannot be copied.
            copied = copy.deepcopy(self._fallback, memo)
        return _assemble(copy.deepcopy(self.graph, memo), state, copied)

    def __copy__(self) -> Replay:
        state = {name: copy.copy(item) for name, item in self._plain_state().items()}
        # A graph asks one replay's guard during an export, so it cannot be shared.
        replay = _assemble(copy.deepcopy(self.graph), state, self._fallback)
        replay._buffer_links = self._buffer_links
        return replay

    def __prepare_scriptable__(self) -> fx.GraphModule:
        """Return a plain graph module for `torch.jit.script`, which cannot compile the guard."""
        return fx.GraphModule(self, copy.deepcopy(self.graph))


def modes_of(replay: nn.Module) -> list[tuple[str, nn.Module, bool]]:
    """Return each submodule with its path and its `training` flag, from the outside in."""
    return [(path, each, each.training) for path, each in nn.Module.named_modules(replay) if path]


def weight_dtype_and_device(module: nn.Module) -> tuple[Any, ...]:
    """Return the dtype and the device of a module's first parameter, or () if it has none."""
    weight = next(module.parameters(), None)
    return () if weight is None else (weight.dtype, weight.device)


def load(
    instructions: list[program.Instruction],
    state: dict[str, Any],
    is_edited: bool,
    pickled: bytes | None,
    shared: list[Any],
) -> Replay:
    """Return the replay that `Replay.__reduce__` saved. Saved files call this function.

    `pickled` and `shared` hold the fallback; see `fallback.dump`.
    """
    replay = _assemble(program.to_graph(instructions), state, fallback.load(pickled, shared))
    # Another version of torch may generate other code, which must not count as an edit.
    state["_basis"].code = None if is_edited else replay.code
    return replay


def _assemble(graph: fx.Graph, state: dict[str, Any], copied: Fallback | None) -> Replay:
    """Return a replay made of a graph, the result of `_plain_state` and a fallback."""
    replay = Replay.__new__(Replay)
    type(replay).__name__ = "GraphModule"  # fx makes a class for each instance.
    vars(replay).update(state)
    replay.graph = graph
    replay._attach(state["_basis"], copied)
    return replay


def _is_among(paths: frozenset[str], path: str, module: nn.Module) -> bool:
    return path in paths


def _forbid_backward(result: Any) -> None:
    """Make a backward pass through this result raise, instead of giving wrong gradients."""
    for tensor in nested.tensors_in(result):
        if tensor.grad_fn:
            tensor.register_hook(_refuse_gradient)


def _refuse_gradient(gradient: Tensor) -> None:
    raise ModflowError(
        "This graph module cannot give the model's gradients: the model uses no_grad, a gradient "
        "hook or a custom backward, which the graph does not record. Train the model itself, a "
        "module from extract, or an unedited graph module."
    )
