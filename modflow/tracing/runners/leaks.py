"""Tensors without true values that outlive a shape-only run, in a cache or a hook's list.

The model would go wrong when it next used one. The graph tells how each was made, so its values are
computed afterwards and put in its place.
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
    """Give true values to what has outlived the run. Returns whether that worked for all of it."""
    if not _leaked(dataflow):
        return True
    for error in errors:
        _clear_frames(error)
    gc.collect(0)  # the collector is paused, so all of the run's garbage is young
    if _leaked(dataflow):
        with suppress(Exception):  # what cannot be computed stays, and is reported
            undoing(partial(_fill, dataflow, nodes, real_inputs))
    return not _leaked(dataflow)


def _leaked(dataflow: Dataflow) -> dict[Memory, Any]:
    return {
        memory: storage
        for memory, storage in dataflow.live_memories()
        if (memory.is_stale and not memory.is_older)
        or (memory.creator is not None and storage.device.type == "meta")
    }


def _fill(
    dataflow: Dataflow,
    nodes: Sequence[fx.Node],
    real_inputs: Callable[[], dict[str, Any]],
    log: UndoLog,
) -> None:
    torch_compat.keep_thread_state(log)
    torch.set_grad_enabled(False)
    leaked = _leaked(dataflow)
    wanted = [node for memory in leaked for node in (memory.creator, *memory.writes) if node]
    values = interpreter.compute(nodes, wanted, real_inputs().values(), Snapshot(log))
    true = {memory: values[memory.creator].untyped_storage() for memory in leaked if memory.creator}
    if any(s.device.type == "meta" or s.nbytes() != leaked[m].nbytes() for m, s in true.items()):
        return
    for memory, storage in leaked.items():
        if memory.is_stale:
            storage.copy_(true[memory])
            memory.is_stale = False
    for tensor, value in dataflow.live_values():
        if value.memory in leaked and tensor.is_meta:
            storage = true[value.memory]
            filled = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            filled.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            torch_compat.swap_contents(tensor, filled.requires_grad_(tensor.requires_grad))


def _clear_frames(error: BaseException | None) -> None:
    """A traceback keeps the activations of its frames alive, and those of their callers."""
    for frame, _ in traceback.walk_tb(error.__traceback__) if error else ():
        caller: FrameType | None = frame
        with suppress(RuntimeError):  # from here on they are still running
            while caller is not None:
                finished, caller = caller, caller.f_back
                finished.clear()
