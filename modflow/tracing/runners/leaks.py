"""Repairs the tensors without true values that outlive a shape-only run.

The snapshot restores the model, but not a global cache or a list that a user's hook fills:

    if "table" not in CACHE:
        CACHE["table"] = self.embed(positions)      # a meta tensor in a shape-only run

The model's next real call would fail on that tensor. `Dataflow` holds weak references, so any meta
storage from the run that is still alive afterwards has leaked. The graph tells how it was made:
here, `interpreter.py` runs only the embedding for real. The values are then swapped into the same
tensor object, so there is no need to find who holds it.

A real tensor that the run made leaks in the same way if a write to it was skipped.
"""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx

from modflow.tracing import torch_compat
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.recording.dataflow import Dataflow, Memory
from modflow.tracing.runners import interpreter
from modflow.undo import UndoLog, undoing


def repair(
    dataflow: Dataflow,
    nodes: Sequence[fx.Node],
    real_inputs: Callable[[], dict[str, Any]],
    errors: Iterable[BaseException | None],
) -> bool:
    """Give true values to the tensors that outlived the run, and return whether all got them.

    Args:
        nodes: All nodes of the run, in execution order.
        real_inputs: Makes the model's arguments with real values. It is called only for a leak.
        errors: The run's exceptions, whose tracebacks keep tensors alive that have not leaked.
    """
    if not _find_leaks(dataflow):
        return True
    for error in errors:
        _clear_frames(error)
    # The collector is paused, so all the run's garbage is in the youngest generation.
    gc.collect(0)
    if _find_leaks(dataflow):
        with suppress(Exception):  # A tensor that cannot be computed stays, and gets a note.
            undoing(partial(_fill_with_true_values, dataflow, nodes, real_inputs))
    return not _find_leaks(dataflow)


def _find_leaks(dataflow: Dataflow) -> dict[Memory, Any]:
    """Return the live storages from this run that lack true values, by their `Memory`."""
    return {
        memory: storage
        for memory, storage in dataflow.live_memories()
        if (memory.is_stale and not memory.is_older)
        or (memory.creator is not None and storage.device.type == "meta")
    }


def _fill_with_true_values(
    dataflow: Dataflow,
    nodes: Sequence[fx.Node],
    real_inputs: Callable[[], dict[str, Any]],
    log: UndoLog,
) -> None:
    """Compute the leaked storages for real, and put the values into the leaked tensors.

    Nothing is changed if any result is still on `meta` or has an unexpected size.
    """
    torch_compat.keep_thread_state(log)
    torch.set_grad_enabled(False)
    leaked = _find_leaks(dataflow)
    wanted = [node for memory in leaked for node in (memory.creator, *memory.writes) if node]
    values = interpreter.compute(nodes, wanted, real_inputs().values(), Snapshot(log))
    real = {memory: values[memory.creator].untyped_storage() for memory in leaked if memory.creator}
    if any(s.device.type == "meta" or s.nbytes() != leaked[m].nbytes() for m, s in real.items()):
        return
    for memory, storage in leaked.items():
        if memory.is_stale:
            storage.copy_(real[memory])
            memory.is_stale = False
    for tensor, value in dataflow.live_values():
        if value.memory in leaked and tensor.is_meta:
            storage = real[value.memory]
            filled = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            filled.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            torch_compat.swap_contents(tensor, filled.requires_grad_(tensor.requires_grad))


def _clear_frames(error: BaseException | None) -> None:
    """Drop the local variables of a traceback's frames and their callers, to free activations."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if error else ():
        caller: FrameType | None = frame
        with suppress(RuntimeError):  # `clear` raises at the first frame that is still running.
            while caller is not None:
                finished, caller = caller, caller.f_back
                finished.clear()
