"""Finds random numbers that bypass a cut in a mode other than the traced one.

    x = self.dropout(x)
    return self.b(self.a(x)) + x

A tail from `a` computes the skip connection itself, and so draws another mask than its head did.
`cuts.py` refuses that if the trace has drawn the mask. A trace in eval mode has not, and may not
even have run the code that does. So the model is traced again in train mode.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from modflow.editing.parts.needs import Needs
from modflow.editing.parts.places import Place, Places
from modflow.editing.samples import with_larger_batch
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError
from modflow.tracing.attempts import Outcome
from modflow.tracing.dependencies import enclosing, upstream
from modflow.tracing.facts import OpFacts, facts_of, run_facts
from modflow.tracing.lowering import lower
from modflow.tracing.start import repeat


class Redraw(NamedTuple):
    """Why a tail may repeat its head's random draws in some mode."""

    reason: str  # a clause for a message
    paths: set[str]  # of the modules that are running during those draws


def redraws_by_mode(
    traced: Outcome, outputs: Sequence[Place], inputs: Sequence[Place]
) -> dict[str, str]:
    """Return the reason for each mode, other than the traced one, in which a tail may redraw."""
    run = run_facts(traced.graph)

    def search() -> dict[str, str]:
        modes = (mode for mode in ("train", "eval") if mode != run.mode)
        return {mode: x.reason for mode in modes if (x := redraw_in(mode, traced, outputs, inputs))}

    return sparing_stores(run.model, search)


def redraw_in(
    mode: str, traced: Outcome, outputs: Sequence[Place], inputs: Sequence[Place]
) -> Redraw | None:
    """Trace in a mode, and return None if no random numbers are used on both sides of the cut."""
    for outcome in _traces_in(mode, traced):
        run = run_facts(outcome.graph)
        try:  # The run may fail after the last output, as when it needs targets for a loss.
            places = Places(run, lower(outcome.graph))
            starts = [places.find(place.name) for place in inputs]
            draws = set(filter(_draws, upstream(x for place in starts for x in place.nodes)))
            if draws:
                draws &= Needs(run, [places.find(place.name) for place in outputs], starts).nodes
        except ModflowError:
            continue
        if not (calls := [facts_of(node).call for node in draws]):
            return None
        return Redraw(
            f"random numbers from {min(call.scope for call in calls)!r} bypass the cut",
            {each.site.path for call in calls for each in enclosing(call) if each.site.path},
        )
    return Redraw("the traced input does not get through to the cut and the outputs", set())


def _traces_in(mode: str, traced: Outcome) -> Iterator[Outcome]:
    """Yield a trace in a mode, and if that fails one on a larger batch, as a batch norm needs."""
    traced = replace(traced, options=replace(traced.options, mode=mode))
    yield (first := repeat(traced))
    if first.error and (example := with_larger_batch(traced.example)):
        yield repeat(replace(traced, example=example))


def _draws(node: fx.Node) -> bool:
    facts = facts_of(node)
    return isinstance(facts, OpFacts) and facts.signature.draws
