"""Carries out each op so that the tensors from before the run can be restored.

The executor stands between the recorder and the runner. It saves the weights, buffers and inputs
that an op may write to, checks indices before a kernel sees them, and notes where a run failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modflow.tracing import torch_compat
from modflow.tracing.facts import Failure
from modflow.tracing.modules import writes
from modflow.tracing.modules.calls import CallStack
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.ops.index_checks import BadIndex
from modflow.tracing.recording.limits import Stop
from modflow.tracing.runners.real import OpCall, Runner, has_values


class Executor:
    """Has the runner carry out ops, and first saves whatever older tensors they may change.

    It owns `failure`: the latest exception from an op or a module, whether or not it was caught.
    """

    def __init__(
        self, runner: Runner, snapshot: Snapshot, calls: CallStack, weights: Sequence[Tensor]
    ) -> None:
        self.runner = runner
        self.failure: Failure | None = None
        self.errors: list[BaseException] = []  # Every exception so far, not only the latest.
        self._snapshot, self._calls, self._weights = snapshot, calls, weights

    def simulate(self, call: OpCall) -> Any:
        """Return the runner's substitute for the result of an op that it skips."""
        try:
            if call.op.values.check_indices:
                self._check_indices(call)
            for at in call.signature.written:
                if call.values[at].memory.is_older and isinstance(call.tensors[at], Tensor):
                    self._snapshot.keep_version(call.tensors[at])
            return self.runner.simulate(call)
        except BaseException as error:
            self._fail_in(call, error)
            raise

    def compute(self, call: OpCall) -> tuple[Any, Sequence[int]]:
        """Run an op, and return its result and the positions of the operands that it wrote to."""
        try:
            if call.op.is_value_read:
                for tensor in _older_operands(call, (0,)):
                    writes.save_before_read(call.op, tensor, self._snapshot)
                return self.runner.read_values(call), ()
            if call.op.values.check_indices:
                self._check_indices(call)
            return self._compute(call)
        except BaseException as error:
            self._fail_in(call, error)
            raise

    def fail(
        self,
        error: BaseException,
        suspects: Sequence[Any],
        index_bound: int | None = None,
    ) -> None:
        """Record an exception as `failure`, in the module call that is running.

        Only the first report of an exception counts, so `failure` names the innermost call and not
        the callers that it passes through. A `Stop` is never replaced by a later exception.

        Args:
            suspects: The `Value` of each tensor that may be to blame, or None for an unknown one.
            index_bound: If the suspect is an index that is out of range, the size that it exceeded.
        """
        earlier = self.failure and self.failure.error
        if earlier is not error:
            self.errors.append(error)
        if earlier is not error and not isinstance(earlier, Stop):
            nodes = [value.node for value in suspects if value and value.node]
            self.failure = Failure(error, self._calls.current, nodes, index_bound)

    def _fail_in(self, call: OpCall, error: BaseException) -> None:
        """Record an op's exception. The suspects are the bad index, or else all operands."""
        if isinstance(error, BadIndex):
            pairs = zip(call.tensors, call.values, strict=True)
            suspects = [value for tensor, value in pairs if tensor is error.index]
            self.fail(error, suspects, error.size)
        else:
            self.fail(error, call.values)

    def _compute(self, call: OpCall) -> tuple[Any, Sequence[int]]:
        """Save all that an op is known to change, and then run it."""
        op, signature = call.op, call.signature
        self._keep_operands(call, (*signature.written, *signature.updated))
        if op.autograd.sets_gradients:
            for tensor in (*self._weights, *call.tensors):
                self._snapshot.keep_gradient(tensor)
        if op.autograd.adds_hook:
            self._snapshot.keep_hooks(call.tensors[0])
        if writes.declares_its_writes(op):
            return self.runner.compute(call), signature.written
        return self._compute_unvetted(call)

    def _compute_unvetted(self, call: OpCall) -> tuple[Any, Sequence[int]]:
        """Run an op that may write without declaring it, and find such writes by comparison."""
        at_risk = {
            at: tensor
            for at, (tensor, value) in enumerate(zip(call.tensors, call.values, strict=True))
            if value.memory.is_older or not call.op.is_builtin
            if at not in call.signature.written and has_values(tensor, value)
        }
        operands, changed = writes.Operands(call.op, at_risk), []
        try:
            result = self.runner.compute(call)
        finally:
            for at, values, version in operands.changed():
                changed.append(at)
                if call.values[at].memory.is_older:
                    self._snapshot.keep_earlier_values(call.tensors[at], values, version)
        return result, (*call.signature.written, *changed)

    def _keep_operands(self, call: OpCall, positions: Sequence[int]) -> None:
        """Save the operands at these positions, if they existed before the run."""
        for tensor in _older_operands(call, positions):
            self._snapshot.keep_tensor(tensor)

    def _check_indices(self, call: OpCall) -> None:
        """Raise `BadIndex` if an integer operand with known values is out of range."""
        if call.op.memory.is_view and len(call.tensors) == 1:
            return  # This is plain slicing, which every kernel checks itself.
        known = {
            id(tensor): tensor
            for tensor, value in zip(call.tensors, call.values, strict=True)
            if not value.spec.is_floating
            and has_values(tensor, value)
            and not torch_compat.is_transformed(tensor)
        }
        if call.op.values.check_indices and call.signature.is_bound:
            call.op.values.check_indices(
                lambda item: known.get(id(item)), **call.signature.named(call.tensors)
            )


def _older_operands(call: OpCall, positions: Sequence[int]) -> list[Tensor]:
    """Return those of the operands at these positions that existed before the run."""
    older = (call.tensors[at] for at in positions if call.values[at].memory.is_older)
    return [each for each in older if isinstance(each, Tensor)]
