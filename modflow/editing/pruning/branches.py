"""Tell whether a value read can make a model run layers that the trace did not see.

    assert y.isfinite().all()                   # cannot
    y = self.b(y) if y.sum() > 0 else self.c(y)  # can

Both lines hand Python a truth value. To tell them apart, the model is traced again and is given the
opposite answer: the first line then raises, and the second runs `c`. A read of numbers has too many
other answers to try, so it always counts as a branch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any, cast

from torch import fx

from modflow.options import Limits
from modflow.tracing.facts import AttributeFacts, RunFacts, ValueReadFacts, facts_of, run_facts
from modflow.tracing.inputs.example import Example
from modflow.tracing.observer import LiveRun, Observer, OpEvent
from modflow.tracing.recording.call_site import comes_from_a_raise
from modflow.tracing.start import trace_again


def value_reads(run: RunFacts) -> list[fx.Node]:
    """Return the nodes of a run that hand a tensor's values to Python, in execution order."""
    return [node for node in run.nodes if isinstance(facts_of(node), ValueReadFacts)]


def may_lead_to(
    unused: Collection[int], read: fx.Node, run: RunFacts, example: Example, limits: Limits
) -> bool:
    """Tell whether another answer to a value read may make the model use one of some tensors.

    Args:
        unused: The ids of the parameters and buffers that `run` did not use.
        read: The node of the value read in `run`.
    """
    facts, reads = facts_of(read), value_reads(run)
    if not isinstance(facts, ValueReadFacts) or type(facts.answer) is not bool:
        return True
    observer = _OppositeAnswer(reads.index(read))
    other = run_facts(trace_again(run.model, example, run, limits, observer).graph)
    if any(
        isinstance(each, AttributeFacts) and id(each.value) in unused
        for each in map(facts_of, other.nodes)
    ):
        return True
    if other.failure:  # Any other failure may only come from an answer that the values contradict.
        return not comes_from_a_raise(other.failure.error)
    # A further read, or one on another line, may lead elsewhere in turn.
    return bool(Counter(map(_line_of, value_reads(other))) - Counter(map(_line_of, reads)))


def _line_of(read: fx.Node) -> str:
    return cast(ValueReadFacts, facts_of(read)).line


class _OppositeAnswer(Observer):
    """Negates the answer of the value read at one position among a run's value reads."""

    def __init__(self, position: int) -> None:
        self._position, self._seen = position, 0

    def start(self, run: LiveRun) -> None:
        self._seen = 0

    def after_op(self, event: OpEvent) -> Any:
        if any(isinstance(facts_of(node), ValueReadFacts) for node in event.nodes):
            self._seen += 1
            if self._seen == self._position + 1 and type(event.result) is bool:
                return not event.result
        return event.result
