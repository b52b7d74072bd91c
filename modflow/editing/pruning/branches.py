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
    unused: Collection[int], reads: list[fx.Node], run: RunFacts, example: Example, limits: Limits
) -> bool:
    """Tell whether other answers to some value reads could make the model use an unused tensor.

    Each read is negated alone. Those that the model survives are then negated together, for code
    such as `if p and q:`.

    Args:
        unused: The ids of the parameters and buffers that `run` did not use.
        reads: The nodes of the value reads in `run`.
    """
    if any(type(cast(ValueReadFacts, facts_of(read)).answer) is not bool for read in reads):
        return True
    all_reads, survived = value_reads(run), set()

    def leads_there(positions: set[int]) -> bool:
        observer = _OppositeAnswers(positions)
        other = run_facts(trace_again(run.model, example, run, limits, observer).graph)
        used = (each for each in map(facts_of, other.nodes) if isinstance(each, AttributeFacts))
        if any(id(each.value) in unused for each in used):
            return True
        if other.failure:
            # A `raise` or an `assert` ends the branch. Any other error may come from the forced
            # answer alone, so the branch must be taken for real.
            return not comes_from_a_raise(other.failure.error)
        survived.update(positions)
        # A further read, or one on another line, may lead elsewhere in turn.
        return bool(Counter(map(_line_of, value_reads(other))) - Counter(map(_line_of, all_reads)))

    if any(leads_there({all_reads.index(read)}) for read in reads):
        return True
    return len(survived) > 1 and leads_there(set(survived))


def _line_of(read: fx.Node) -> str:
    return cast(ValueReadFacts, facts_of(read)).line


class _OppositeAnswers(Observer):
    """Negates the answers at some positions among a run's value reads."""

    def __init__(self, positions: set[int]) -> None:
        self._positions, self._seen = positions, 0

    def start(self, run: LiveRun) -> None:
        self._seen = 0

    def after_op(self, event: OpEvent) -> Any:
        if any(isinstance(facts_of(node), ValueReadFacts) for node in event.nodes):
            self._seen += 1
            if self._seen - 1 in self._positions and type(event.result) is bool:
                return not event.result
        return event.result
