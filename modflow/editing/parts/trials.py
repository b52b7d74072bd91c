"""Tests a part's assumptions by running it again under other ones, without side effects.

A part cannot compute `assert x.min() >= 0` for an absent `x`. If the source looks like a mere
check, the run goes on with the traced answer. But the source is only a hint: the value in

    if (longest := int(lengths.max())) > 100:
        raise ValueError("too long")

may be used further down. So before the result is returned, the part is run with other answers. The
assumption stands if each of those runs ends in a `raise` statement or gives the same outputs. If
not, the read counts as a branch from then on, and needs true values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from modflow.editing import models
from modflow.editing.dry_runs import dry_run, keep_state
from modflow.editing.parts.absent import Absent, ValuesNeeded, WrongPlaceholderSize
from modflow.editing.parts.absent_ops import ResultCache, verdict_key
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Call, Run
from modflow.tracing import nested
from modflow.tracing.modules import intercept
from modflow.tracing.modules.snapshot import is_close, same_bytes
from modflow.tracing.recording.call_site import comes_from_a_raise
from modflow.undo import UndoLog

Outcome = list[Tensor] | BaseException  # a run's output tensors, or what ended it
_HAS_RUN = "has run"  # a key among a part's verdicts
_REPEATS, _NOISE_MARGIN = 3, 10
_FAR = 2**20  # a change of a number that is meant to cross any threshold


def are_possible() -> bool:
    """Tell whether a trial may run now. Under a tracer it would become part of the graph."""
    return not (intercept.is_tracing() or torch.compiler.is_compiling())


def verify_checks(extraction: Extraction, call: Call, run: Run) -> None:
    """Raise `ValuesNeeded` if a value that a finished run assumed has an effect on its outputs."""
    baseline, was_compared = Baseline(partial(trial, extraction, call)), False
    for key, needed in run.executor.assumed_checks.items() if are_possible() else ():
        is_harmless = True
        for answer in _other_answers(extraction.answers[key]):
            outcome = trial(extraction, call, extraction.answers | {key: answer})
            if not (isinstance(outcome, Exception) and comes_from_a_raise(outcome)):
                was_compared = True
                if not (is_harmless := baseline.matches(outcome)):
                    break
        if not is_harmless or not was_compared or is_telling(baseline.outcome):
            extraction.verdicts[verdict_key(key)] = is_harmless
        if not is_harmless:
            extraction.cache.clear()  # Some of its results may rest on the assumption.
            raise needed


@contextmanager
def undone_if_repeated(extraction: Extraction) -> Iterator[None]:
    """Undo a run that ends because it needs more weights or other placeholders.

    The next run must find a flag such as `self.initialized` as it was. Saving the state takes time,
    so that is done only for a part's first call in a mode, and for models that keep a state.
    """
    log = UndoLog()
    if are_possible() and (extraction.has_state or _HAS_RUN not in extraction.verdicts):
        keep_state(extraction.model, extraction.outside, log)
    try:
        yield
    except (ValuesNeeded, WrongPlaceholderSize):
        log.run()
        raise
    extraction.verdicts[_HAS_RUN] = True


def trial(
    extraction: Extraction,
    call: Call,
    answers: dict[str, Any] | None = None,
    *,
    prepare: Callable[[Run], None] = lambda run: None,
    stores: Sequence[Any] = (),
) -> Outcome:
    """Run a part on copies of its arguments, and undo all that the run does.

    Args:
        answers: What to answer value reads on absent tensors with, in place of the traced answers.
        prepare: Is called with the run before that starts.
        stores: Further objects to put back afterwards.
    """

    def attempt(log: UndoLog) -> Outcome:
        other = (
            extraction
            if answers is None
            else replace(extraction, answers=answers, cache=ResultCache())
        )
        prepare(run := other.new_run())
        try:
            args, kwargs = models.map_tensors((call.args, call.kwargs), _fresh)
            run.start(Call(call.given, args, kwargs))
        except (Exception, ValuesNeeded, WrongPlaceholderSize) as error:
            return error
        return nested.tensors_in(models.map_tensors(run.results, Tensor.clone))

    return dry_run(extraction.model, attempt, (*extraction.outside, *stores))


class Baseline:
    """The outcome of a run, with which other runs are compared.

    Outputs must be equal bit for bit. But a GPU kernel such as `index_add` sums in another order in
    each run, so there they may differ about as much as repeats of this run do.
    """

    def __init__(self, run: Callable[[], Outcome]) -> None:
        self._run = run

    @cached_property
    def outcome(self) -> Outcome:
        return self._run()

    @cached_property
    def _repeats(self) -> list[Outcome]:
        return [self._run() for _ in range(_REPEATS)]

    def matches(self, other: Outcome) -> bool:
        """Tell whether both runs finished, and with the same outputs."""
        if isinstance(other, BaseException) or isinstance(own := self.outcome, BaseException):
            return False
        return len(own) == len(other) and all(
            same_bytes(x, y) or (_may_vary(x) and self._is_noise(at, x, y))
            for at, (x, y) in enumerate(zip(own, other, strict=True))
        )

    def _is_noise(self, at: int, own: Tensor, other: Tensor) -> bool:
        def distance(tensor: Tensor) -> float:
            return float((tensor - own).detach().nan_to_num(0).abs().max())

        if not is_close(other, own):
            return False
        repeats = (x[at] for x in self._repeats if isinstance(x, list) and len(x) > at)
        noise = max((distance(x) for x in repeats if is_close(x, own)), default=0)
        return distance(other) <= _NOISE_MARGIN * noise


def _may_vary(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_cpu


def is_telling(outcome: Outcome) -> bool:
    """Tell whether two runs with these outputs say anything about later calls by being equal.

    Zeros do not, as from a warm-up, and nor do the empty results of a detector that found nothing.
    """
    if isinstance(outcome, BaseException):
        return False
    return all(x.numel() for x in outcome) and any(x.is_quantized or x.any() for x in outcome)


def _fresh(tensor: Tensor) -> Tensor:
    return Absent(tensor.spec, tensor.sources) if type(tensor) is Absent else tensor.clone()


def _other_answers(answer: Any) -> Iterator[Any]:
    """Yield answers to try. The nearest come first, since a far one might be used as a size."""

    def shifted(value: Any, by: int) -> Any:
        if isinstance(value, list):
            return [shifted(item, by) for item in value]
        return not value if isinstance(value, bool) else value + by

    for by in (1,) if isinstance(answer, bool) else (-1, 1, -_FAR, _FAR):
        yield shifted(answer, by)
