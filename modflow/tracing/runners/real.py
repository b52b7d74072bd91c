"""Defines `Runner`, which computes every op for real and is the base class of the other runners.

Its methods are the contract between the recorder and a runner, and an `OpCall` is what they pass.
"""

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
    """One call of an op that is about to be carried out.

    `tensors` are the op's operands in order. `values` and `specs` have one entry for each of them.
    """

    op: Op
    signature: Signature
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]
    values: list[Value]
    specs: tuple[TensorSpec, ...]
    gives_size: bool = False  # Set by a runner whose result stands for a number, not a tensor.

    def is_sized_by_values(self) -> bool:
        """Tell whether the result's shape may depend on the operands' values, as in `x[mask]`."""
        test, sizes = self.op.values.decide_shape, self.signature.sizes
        if sizes and any(self.values[at].depends for at in sizes):
            return True
        return test is not None and test(self.signature.named(self.tensors))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Runner:
    """Decides how the ops of one run are carried out. This base class computes them all.

    A runner adds no nodes and saves no tensors. The recorder and the executor do that, in the same
    way for every runner.
    """

    name = "real"
    skips_layers = False  # Whether `result_without_running` can ever return a result.

    def start(self, notes: Notes) -> None:
        """Prepare for the run. Any assumption that the runner makes is added to `notes`."""

    def compute(self, call: OpCall) -> Any:
        """Return the result of a call that is not skipped."""
        return call.run()

    def skips(self, call: OpCall) -> bool:
        """Tell whether a call goes to `simulate` instead of `compute`."""
        return False

    def simulate(self, call: OpCall) -> Any:
        """Return a substitute for the result of a skipped call, such as a meta tensor."""
        raise NotImplementedError

    def result_without_running(
        self, signature: Signature, tensors: list[Tensor], specs: tuple[TensorSpec, ...]
    ) -> Tensor | None:
        """Return the result of a stock layer's one op, or None if the layer has to run.

        See `recording/shortcut.py`.
        """
        return None

    def read_metadata(
        self, op: Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer a question about a tensor's shape, dtype or device."""
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        """Return the result of a value read, such as `item()` or `tolist()`."""
        return call.run()

    def alias(self, tensor: Any) -> Any:
        """Return a second tensor object on the same memory, which can have a node of its own."""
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
    """Tell whether a tensor is plain and dense, and holds the values that a real run gives it."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and value.spec.stride is not None
    return is_plain and not tensor.is_meta and not value.memory.is_stale
