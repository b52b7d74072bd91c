"""The state of random generators: torch's on every device in use, NumPy's and Python's."""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from modflow.tracing import torch_compat
from modflow.undo import SharedChange, UndoLog

_OUTSIDE_TORCH = (random.Random, np.random.RandomState, np.random.Generator)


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


def generators_in_reach(modules: Iterable[nn.Module]) -> list[Any]:
    """Generators that a `forward` can name as a global or through its closure."""
    found = []
    for cls in dict.fromkeys(map(type, modules)):
        forward = (
            None if cls.__module__.startswith("torch.") else inspect.getattr_static(cls, "forward")
        )
        if inspect.isfunction(forward) and inspect.isfunction(forward := inspect.unwrap(forward)):
            names = (forward.__globals__.get(name) for name in forward.__code__.co_names)
            with suppress(ValueError):  # a cell that is still empty
                closure = [cell.cell_contents for cell in forward.__closure__ or ()]
                found += [each for each in (*names, *closure) if type(each) in _OUTSIDE_TORCH]
    return found


def positions(generators: Iterable[Any]) -> list[Any]:
    """A value that changes when one of these or a global generator draws. Torch's draws are ops."""
    states = [random.getstate(), pickle.dumps(np.random.get_state())]
    return states + [pickle.dumps(each) for each in generators if type(each) in _OUTSIDE_TORCH]
