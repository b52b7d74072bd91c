"""Saves and restores random generators: torch's on each device in use, NumPy's and Python's.

A trace must not change the random numbers that the user's program draws next. Comparing the states
before and after a run also reveals randomness outside torch, which no op shows.
"""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Callable, Iterable, Sequence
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
    """Return a function that restores a generator's current state, or None for any other value."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def generators_in_reach(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the NumPy and Python generators that a `forward` uses as globals or closes over."""
    found = []
    for cls in dict.fromkeys(map(type, modules)):
        forward = (
            None if cls.__module__.startswith("torch.") else inspect.getattr_static(cls, "forward")
        )
        if inspect.isfunction(forward) and inspect.isfunction(forward := inspect.unwrap(forward)):
            names = (forward.__globals__.get(name) for name in forward.__code__.co_names)
            with suppress(ValueError):  # A closure cell may still be empty.
                closure = [cell.cell_contents for cell in forward.__closure__ or ()]
                found += [each for each in (*names, *closure) if type(each) in _OUTSIDE_TORCH]
    return found


def positions(generators: Iterable[Any]) -> list[Any]:
    """Return the states of the global and the given NumPy and Python generators, to compare.

    torch's generators are left out, because the tracer sees their draws as ops.
    """
    numpy = np.random.get_state(legacy=False)
    # Comparing the bytes is quicker than pickling the arrays.
    fields = [np.asarray(each).tobytes() for each in numpy["state"].values()]
    states = [random.getstate(), numpy | {"state": fields}]
    return states + [pickle.dumps(each) for each in generators if type(each) in _OUTSIDE_TORCH]


def all_states(generators: Sequence[Any]) -> list[Any]:
    """Return `positions`, and the states of torch's generators too."""
    return [*positions(generators), *torch_states(generators)]


def torch_states(generators: Iterable[Any] = ()) -> list[bytes]:
    """Return the states of torch's generators on the devices in use, and of the given ones."""
    states = [torch.get_rng_state()]
    states += (each.get_state() for each in generators if isinstance(each, torch.Generator))
    for backend in torch_compat.accelerators_in_use():
        states += map(backend.get_rng_state, range(backend.device_count()))
    return [each.numpy().tobytes() for each in states]


def seed_torch(number: int) -> None:
    """Seed torch on the devices in use. On any other device a seed could not be undone."""
    torch.default_generator.manual_seed(number)
    for backend in torch_compat.accelerators_in_use():
        getattr(backend, "manual_seed_all", backend.manual_seed)(number)


def seed_all(number: int, generators: Iterable[Any] = ()) -> None:
    """Seed the global generators of torch, NumPy and Python, and the given ones."""
    seed_torch(number)
    for each in (random, np.random, *generators):
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(number).state
        else:
            (each.manual_seed if isinstance(each, torch.Generator) else each.seed)(number)
