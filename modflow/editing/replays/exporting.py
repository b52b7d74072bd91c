"""Warns when `torch.export` takes a replay's bare graph for a call that the graph may not fit.

`torch.export` does not call a graph module. It runs the graph in an `fx.Interpreter`, past the
guard. But an interpreter first hands its inputs to the graph's code generator, which can ask it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import fx

from modflow.tracing import torch_compat
from modflow.tracing.recording.call_site import warn


class ExportWatch(fx.graph.CodeGen):
    """Generates a graph's code as fx does, and asks a replay's guard during an export.

    Args:
        objection: A method of the replay, which returns why its graph may not hold for some inputs.
    """

    def __init__(self, objection: Callable[[tuple[Any, ...]], str | None]) -> None:
        super().__init__()
        self._objection = weakref.WeakMethod(objection)

    def process_inputs(self, *args: Any) -> Any:
        ask = self._objection() if torch_compat.is_exporting() else None
        if ask and (objection := ask(args)):
            warn(
                "torch.export takes this graph module's graph as it was traced, which may not give "
                f"the model's result: {objection}. Trace the model with this input and in this "
                "mode, or export the model itself."
            )
        return args

    def __reduce__(self) -> Any:
        """A copy of the graph belongs to no replay, and gets fx's own generator."""
        return fx.graph.CodeGen, ()
