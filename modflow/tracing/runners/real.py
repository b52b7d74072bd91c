"""Running for real, and what every runner does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing.facts import TensorSpec
from modflow.tracing.ops import Op, Signature
from modflow.tracing.recording.dataflow import Value
from modflow.tracing.recording.notes import Notes


@dataclass(slots=True)
class OpCall:
    """One call of an op, about to be carried out. `tensors`, `values` and `specs` run parallel."""

    op: Op
    signature: Signature
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]
    values: list[Value]
    specs: tuple[TensorSpec, ...]
    gives_size: bool = False  # set by a runner whose result stands for a number, not a tensor

    def is_sized_by_values(self) -> bool:
        """Whether the shape of the result may depend on the values of the operands."""
        test, sizes = self.op.values.decide_shape, self.signature.sizes
        if sizes and any(self.values[at].depends for at in sizes):
            return True
        return test is not None and test(self.signature.named(self.tensors))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Runner:
    """Decides how the ops of one run are carried out. This one computes them all.

    A runner adds no node and protects nothing: the tracer records the same facts with each.
    """

    name = "real"
    skips_layers = False  # whether `result_without_running` is worth asking

    def start(self, notes: Notes) -> None:
        """Prepare for the run. `notes` takes what the user should know about its results."""

    def compute(self, call: OpCall) -> Any:
        """The result of a call that is not skipped."""
        return call.run()

    def skips(self, call: OpCall) -> bool:
        """Whether this call is left uncomputed, so that `simulate` gives its result."""
        return False

    def simulate(self, call: OpCall) -> Any:
        """What stands for the result of a call that is skipped."""
        raise NotImplementedError

    def result_without_running(
        self, signature: Signature, tensors: list[Tensor], specs: tuple[TensorSpec, ...]
    ) -> Tensor | None:
        """The result of a stock layer's op, if the layer need not run for it."""
        return None

    def read_metadata(
        self, op: Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer a question about a tensor's shape, dtype or device."""
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        """Hand a tensor's values to Python."""
        return call.run()

    def alias(self, tensor: Any) -> Any:
        """Another object for the same values and the same memory."""
        if tensor.requires_grad and torch.is_grad_enabled():
            alias = tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()
        else:
            alias = tensor.detach()
        if type(tensor) is not nn.Parameter:
            if type(alias) is not type(tensor):
                alias = alias.as_subclass(type(tensor))
            if tensor.__dict__:
                vars(alias).update(vars(tensor))
        return alias


def has_values(tensor: Any, value: Value) -> bool:
    """Whether this is an ordinary tensor that holds what a real run would have put there."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and value.spec.stride is not None
    return is_plain and not tensor.is_meta and not value.memory.is_stale
