"""The one way to watch a run: an observer is told of each module call and op, with its tensors.

Subclass `Observer`, and pass an instance to `start.watch`, which runs the model for real. An
observer that needs no values can go to `start.trace_again` instead, which may run on shapes alone.
This one records the norm of what each module call returns:

    class Norms(Observer):
        def start(self, run):
            self.norms = {}

        def after_module(self, event):
            self.norms[event.call_id] = event.result.norm()   # {"layer1.0.relu:2": tensor(...)}

The ops that an observer runs are not traced. The model may later write to a tensor in place, so an
observer must clone what it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from modflow.tracing.facts import ModuleCall
from modflow.tracing.ops import Op

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class LiveRun:
    """What an observer may ask while the model runs."""

    # The model's modules, each once. Attributes that are set on them are restored after the run.
    modules: Sequence[nn.Module]
    current_call: Callable[[], ModuleCall]
    node_of: Callable[[Any], fx.Node]  # the node that stands for a tensor as it is now


@dataclass(slots=True)
class ModuleEvent:
    """A module's `forward` has returned. Its forward hooks have not run yet."""

    call_id: str  # as the graph names the call, such as "layer4" or "layer1.0.relu:2"
    call: ModuleCall
    node: fx.Node | None  # the `call_module` node, if the module is a layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(slots=True)
class OpEvent:
    """An op has returned. Asking a tensor for its shape or dtype is an op too, with no node."""

    call_id: str  # of the module call that ran it; inside a layer, that is the layer's
    op: Op
    func: Callable[..., Any]
    nodes: Sequence[fx.Node]  # usually one; several if the op is traced as simpler ones
    args: tuple[Any, ...]  # as the model passed them, before `before_op` changed any
    kwargs: dict[str, Any]
    result: Any


class Observer:
    """The base class of observers. Its methods do nothing."""

    def start(self, run: LiveRun) -> None:
        """Prepare for a run, and forget any earlier one: a trace may take several attempts."""

    def before_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments with which the op is to be run and recorded."""
        return args, kwargs

    def after_op(self, event: OpEvent) -> Any:
        """Return the result that the model is to get. A tensor must be returned as it is."""
        return event.result

    def after_module(self, event: ModuleEvent) -> None:
        """Look at a finished module call."""

    def stop(self) -> None:
        """Note that the model has returned or raised."""
