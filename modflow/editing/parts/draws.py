"""Finds out whether a tail's result depends on random numbers from before its cut.

    x = self.dropout(x)
    return self.b(self.a(x)) + x

A tail from `a` computes the skip connection itself, and so draws another mask than its head did.
`cuts.py` refuses that if the trace shows it. But a trace in eval mode draws no mask, and no trace
follows a number such as `np.random.beta(1, 1)`. So a tail that draws anything before its cut is run
again, with other seeds up to the cut and the same seed from there on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.parts import trials
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Call, Run
from modflow.editing.reach import Reach
from modflow.tracing import torch_compat
from modflow.tracing.modules import random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.recording.call_site import warn

_SEEDS = range(1, 17)  # Noise may be applied only in some calls.
_OTHER_THREADS = (
    " If another thread drew numbers during the tail's first call in this mode, as under "
    "DataParallel, this may be a false alarm. To find out, make that call in one thread alone."
)


def varies_with_seed(run: Callable[[int], trials.Outcome]) -> bool:
    """Tell whether any two seeds give different outputs. Runs that fail do not count."""
    baselines = (trials.Baseline(partial(run, seed)) for seed in _SEEDS)
    finished = (each for each in baselines if not isinstance(each.outcome, BaseException))
    first = next(finished, None)
    return first is not None and not all(first.matches(each.outcome) for each in finished)


def not_zero(tensor: Tensor) -> Tensor:
    """Return a ramp for a float tensor of zeros, and any other tensor as it is.

    Zeros hide a draw for the time being, as in a warm-up call or a classifier that is not trained.
    """
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    has_values = is_plain and not (tensor.is_meta or tensor.is_nested)
    if not has_values or not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.any():
        return tensor
    ramp = torch.linspace(0.01, 0.1, tensor.numel()).to(tensor).view(tensor.shape)
    return nn.Parameter(ramp) if type(tensor) is nn.Parameter else ramp


def replace_zero_parameters(model: nn.Module) -> None:
    """Apply `not_zero` to a model's parameters. Call this in a dry run, which puts them back."""
    for table, name, each in list(models.slots(model)):
        if type(each) is nn.Parameter:
            table[name] = not_zero(each)


def generators_of(model: nn.Module, objects: Iterable[Any] | None = None) -> list[Any]:
    """Return the random generators that a model holds or names, apart from the global ones.

    Args:
        objects: The objects that are reachable from the model, if they were collected already.
    """
    objects = Reach(model).found.values() if objects is None else objects
    held = filter(random_state.rewinder, objects)
    return [*held, *random_state.generators_in_reach(walk(model))]


class DrawWatch:
    """Watches one run of a default tail, if it is the first with these `training` flags."""

    def __init__(self, extraction: Extraction, run: Run) -> None:
        self._extraction, self._has_drawn = extraction, False
        self._key = tuple(each.training for each in walk(extraction.model))
        can_search = trials.are_possible() and not torch_compat.is_any_transform_active()
        self._is_first = self._key not in extraction.redraws and can_search
        if self._is_first:
            self._generators = generators_of(extraction.model)
            run.at_cut = partial(self._compare_with, random_state.all_states(self._generators))

    def warn_if_repeated(self, call: Call) -> None:
        """After the run, repeat it with other seeds if it has drawn before the cut."""
        verdicts = self._extraction.redraws
        if self._is_first:
            verdicts[self._key] = self._has_drawn and varies_with_seed(partial(self._trial, call))
        if verdicts.get(self._key):
            doubt = _OTHER_THREADS if threading.active_count() > 1 else ""
            warn(
                "This tail's result depends on random numbers that the model draws before the cut "
                f"at {', '.join(call.given)}. If the head uses them too, the two halves draw "
                "different ones, and their result is not the model's. Cut before the draw or after "
                f"its last use, or run the tail in a mode in which nothing is drawn.{doubt}"
            )

    def _compare_with(self, at_start: list[Any]) -> None:
        self._has_drawn = random_state.all_states(self._generators) != at_start

    def _trial(self, call: Call, seed: int) -> trials.Outcome:
        def prepare(run: Run) -> None:
            replace_zero_parameters(self._extraction.model)
            random_state.seed_all(seed, self._generators)
            run.at_cut = partial(random_state.seed_all, 0, self._generators)

        call = Call(*models.map_tensors(tuple(call), not_zero))
        return trials.trial(self._extraction, call, prepare=prepare, stores=self._generators)
