"""Finds out whether a tail's result depends on random numbers from before its cut.

    x = self.dropout(x)
    return self.b(self.a(x)) + x

A tail from `a` computes the skip connection itself, and so draws another mask than its head did.
`cuts.py` refuses that if the trace shows it. But a trace in eval mode draws no mask, and no trace
follows a number such as `np.random.beta(1, 1)`. So a tail that draws anything before its cut is run
again, with other seeds up to the cut and the same seed from there on.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from modflow.editing.parts import trials
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Call, Run
from modflow.editing.reach import Reach
from modflow.tracing.modules import random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording.call_site import warn

_SEEDS = range(1, 17)  # Noise may be applied only in some calls.


def varies_with_seed(run: Callable[[int], trials.Outcome]) -> bool:
    """Tell whether any two seeds give different outputs. Runs that fail do not count."""
    finished = (each for each in map(run, _SEEDS) if not isinstance(each, BaseException))
    first = next(finished, [])
    return not all(trials.are_same(first, each) for each in finished)


def generators_of(model: nn.Module) -> list[Any]:
    """Return the random generators that a model holds or names, apart from the global ones."""
    held = filter(random_state.rewinder, Reach(model).found.values())
    return [*held, *random_state.generators_in_reach(walk(model))]


class DrawWatch:
    """Watches one run of a default tail, if it is the first with these `training` flags."""

    def __init__(self, extraction: Extraction, run: Run) -> None:
        self._extraction, self._has_drawn = extraction, False
        self._key = "draws again", tuple(each.training for each in walk(extraction.model))
        self._is_first = self._key not in extraction.verdicts and trials.are_possible()
        if self._is_first:
            self._generators = generators_of(extraction.model)
            run.at_cut = partial(self._compare_with, random_state.all_positions(self._generators))

    def warn_if_repeated(self, call: Call) -> None:
        """Call this when the run has finished."""
        verdicts = self._extraction.verdicts
        if self._is_first:
            verdicts[self._key] = self._has_drawn and varies_with_seed(partial(self._trial, call))
        if verdicts.get(self._key):
            warn(
                "This tail's result depends on random numbers that the model draws before the cut "
                f"at {', '.join(call.given)}. If the head uses them too, the two halves draw "
                "different ones, and do not add up to the model. Cut before the draw or after its "
                "last use, or run the tail in a mode in which nothing is drawn."
            )

    def _compare_with(self, at_start: list[Any]) -> None:
        self._has_drawn = random_state.all_positions(self._generators) != at_start

    def _trial(self, call: Call, seed: int) -> trials.Outcome:
        def prepare(run: Run) -> None:
            random_state.seed_all(seed, self._generators)
            run.at_cut = partial(random_state.seed_all, 0, self._generators)

        return trials.trial(self._extraction, call, prepare=prepare, stores=self._generators)
