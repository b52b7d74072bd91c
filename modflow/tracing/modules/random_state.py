"""The state of random generators: torch's on every device in use, NumPy's and Python's."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from modflow.tracing import torch_compat
from modflow.undo import SharedChange, UndoLog


def _keep_global_state(log: UndoLog) -> None:
    log.add(partial(random.setstate, random.getstate()))
    log.add(partial(np.random.set_state, np.random.get_state()))
    log.add(partial(torch.set_rng_state, torch.get_rng_state()))
    for backend in torch_compat.accelerators_in_use():
        for index in range(backend.device_count()):
            log.add(partial(backend.set_rng_state, backend.get_rng_state(index), index))


shared_random_state = SharedChange(_keep_global_state)


def rewinder(value: Any) -> Callable[[], object] | None:
    """A function that puts a generator back to where it is now, or None for anything else."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None
