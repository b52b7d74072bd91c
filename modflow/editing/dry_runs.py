"""Run a model, and undo the run's effects on its weights, buffers, attributes and random state."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.parts.absent import Absent
from modflow.editing.parts.indices import IndexGuard
from modflow.tracing import torch_compat
from modflow.tracing.modules import intercept, random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.modules.writes import WriteGuard
from modflow.undo import UndoLog, undoing

T = TypeVar("T")


def dry_run(
    model: nn.Module,
    work: Callable[[UndoLog], T],
    stores: Sequence[Any] = (),
    more_weights: Sequence[Tensor] = (),
) -> T:
    """Call `work(log)`, undo its effects on `model`, and return its result.

    Warnings and logging are silenced, nothing is compiled, and gradients are off unless `work`
    turns them on. An index that is out of range raises before its op runs.

    Args:
        work: Runs the model. It may add undo steps of its own to `log`.
        stores: Objects outside the model that are to be put back too.
        more_weights: Further weights to protect, which a default part may fetch during the run.
    """

    def attempt(log: UndoLog) -> T:
        torch_compat.keep_thread_state(log)
        torch.set_grad_enabled(False)
        random_state.shared_random_state.hold(log)
        intercept.run_uncompiled(log)
        log.add(partial(logging.disable, logging.root.manager.disable))
        logging.disable(logging.WARNING)
        held = (*(each for _, _, each in models.slots(model)), *more_weights)
        weights = [each for each in held if type(each) is not Absent]
        with IndexGuard(), WriteGuard(keep_state(model, stores, log), weights):
            # Leaving inference mode resets torch's dispatch state to what it was on entering. So
            # `work` gets a log of its own, which runs while the guards are still in force.
            return undoing(work)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return undoing(attempt)


def keep_state(model: nn.Module, stores: Sequence[Any], log: UndoLog) -> Snapshot:
    """Have `log` restore a model's attributes and buffers, and some objects outside it."""
    modules, snapshot = list(walk(model)), Snapshot(log)
    snapshot.keep_modules(modules)
    snapshot.keep((*stores, *random_state.generators_in_reach(modules)))
    for _, _, tensor in models.slots(model):
        # A buffer, such as running statistics. One that `vmap` or `grad` has wrapped is left alone.
        if type(tensor) is Tensor and not torch_compat.is_transformed(tensor):
            snapshot.keep_tensor(tensor)
    return snapshot
