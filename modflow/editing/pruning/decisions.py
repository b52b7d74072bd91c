"""Make a pruned model take the original's decisions, so that their runs can be compared in step.

Pruning changes activations, so the router of a mixture of experts may send a token to another
expert. The two runs then have different ops, and `comparison.py` could not see a scale such as
`1.0 / n` inside the experts. So the original's *decisions* are recorded: the integer and boolean
tensors that it computes, such as the indices of `topk`, and the answers of its value reads. The
pruned model is then given those in place of its own. Its result means nothing, but its Python code
sees what the original's saw, apart from the sizes.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from modflow.tracing import nested, torch_compat
from modflow.tracing.facts import ValueReadFacts, facts_of
from modflow.tracing.observer import LiveRun, Observer, OpEvent
from modflow.tracing.ops import Kind


class RecordDecisions(Observer):
    """Records the name and the decision of each op in a run, in execution order."""

    def start(self, run: LiveRun) -> None:
        self.decisions: list[tuple[str, Any]] = []

    def after_op(self, event: OpEvent) -> Any:
        if _is_value_read(event):
            self.decisions.append((event.op.name, copy.deepcopy(event.result)))
        elif event.nodes:
            self.decisions.append((event.op.name, [x.clone() for x in _discrete_results(event)]))
        return event.result


class RepeatDecisions(Observer):
    """Replaces a run's decisions with recorded ones, as long as it runs the same ops."""

    def __init__(self, recorded: RecordDecisions) -> None:
        self._recorded = recorded

    def start(self, run: LiveRun) -> None:
        self._pending = iter(self._recorded.decisions)

    def after_op(self, event: OpEvent) -> Any:
        if not event.nodes:
            return event.result
        name, decision = next(self._pending, ("", ()))
        if name != event.op.name:
            self._pending = iter(())
        elif _is_value_read(event):
            # A kernel would write to the original's address, where there may be no tensor any more.
            return event.result if event.op.kind is Kind.POINTER else copy.deepcopy(decision)
        elif not event.op.memory.is_view:  # A view shows a tensor that was replaced already.
            for own, recorded in zip(_discrete_results(event), decision, strict=False):
                if own.shape == recorded.shape and not _is_an_operand(own, event):
                    own.copy_(recorded)
        return event.result


def _is_value_read(event: OpEvent) -> bool:
    return any(isinstance(facts_of(node), ValueReadFacts) for node in event.nodes)


def _discrete_results(event: OpEvent) -> list[Tensor]:
    """Return the ordinary integer and boolean tensors among an op's results that have values."""
    return [
        x
        for x in nested.tensors_in(event.result, objects=False)
        if type(x) is Tensor
        and x.layout is torch.strided
        and not (x.is_floating_point() or x.is_complex() or x.is_quantized or x.is_meta)
    ]


def _is_an_operand(result: Tensor, event: OpEvent) -> bool:
    """Tell whether a result lies in an operand's memory, which may be a buffer of the model."""
    operands = nested.tensors_in((event.args, event.kwargs), objects=False)
    return any(torch_compat.storage_of(result) is torch_compat.storage_of(x) for x in operands)
