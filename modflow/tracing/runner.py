"""How ops are carried out while the tracer follows them. This runner computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from modflow.tracing.flow import Flow, Value
from modflow.tracing.ops import Op


class Stop(BaseException):
    """Ends a run from inside. It is no Exception, so that `forward` cannot swallow it."""


class NeedsValues(Stop):
    """The run cannot go on without values that were never computed."""


class TooManyOps(Stop):
    pass


@dataclass(slots=True)
class OpCall:
    op: Op
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]
    values: list[Value]  # one for each of `tensors`
    read: list[Any]
    written: list[Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Runner:
    name = "real"

    def skips(self, call: OpCall) -> bool:
        """Whether this call is left uncomputed, so that `pretend` gives its result."""
        return False

    def pretend(self, call: OpCall) -> Any:
        raise NotImplementedError

    def shortcut(self, module: nn.Module, forward: Any, x: Tensor, flow: Flow) -> Tensor | None:
        """A layer's result for one tensor, where that is known without running the layer."""
        return None

    def describe(
        self, op: Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer a question about a tensor's shape, dtype or device."""
        return func(*args, **kwargs)

    def reveal(self, call: OpCall) -> Any:
        """Hand a tensor's values to Python."""
        return call.run()


def check_ids(ids: Any, table: Any) -> None:
    """Shape-only kernels accept any ids, and on a GPU a bad one ends the process."""
    if not isinstance(ids, Tensor) or not isinstance(table, Tensor):
        return
    if ids.is_floating_point() or not ids.dtype.is_signed:
        raise TypeError(f"an embedding takes ids of dtype int64 or int32, not {ids.dtype}")
    if type(ids) is Tensor and not ids.is_meta and not ids.is_nested and ids.numel():
        lowest, highest = (int(end) for end in ids.aminmax())
        if lowest < 0 or highest >= len(table):
            raise IndexError(f"ids {lowest} to {highest} are out of range for {len(table)} rows")
