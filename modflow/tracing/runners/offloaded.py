"""The runner for a real run of a model with offloaded weights.

`modules/offload.py` has removed accelerate's hooks, so the weights stay on `meta`. Each is loaded
only for the op that uses it, and the whole model never has to fit in memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modflow.tracing import nested, ops
from modflow.tracing.modules.offload import Offloaded
from modflow.tracing.runners.real import OpCall, Runner


class OffloadedRunner(Runner):
    """Computes every op, with loaded copies in place of the offloaded weights."""

    def __init__(self, offloaded: Offloaded) -> None:
        self._loaders, self._home = offloaded.loaders, offloaded.devices[0]

    def compute(self, call: OpCall) -> Any:
        tensors = [self._loaded(tensor) for tensor in call.tensors]
        if not call.op.shapes.changes_device:
            tensors = _on_one_device(tensors, (*call.signature.written, *call.signature.updated))
        if all(new is old for new, old in zip(tensors, call.tensors, strict=True)):
            return call.run()
        replacements = iter(tensors)
        args, kwargs = nested.map_operands((call.args, call.kwargs), lambda _: next(replacements))
        return call.func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        return self.compute(call)

    def read_metadata(
        self, op: ops.Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer as usual, except that an offloaded weight reports the execution device."""
        if op.shapes.device_rule and args and id(args[0]) in self._loaders:
            return op.shapes.device_rule(self._home)
        return func(*args, **kwargs)

    def _loaded(self, tensor: Tensor) -> Tensor:
        """Return a copy of an offloaded weight's values, or any other tensor as it is.

        Without the copy, an in-place op could change the only values that the model has.
        """
        load = self._loaders.get(id(tensor))
        if load is None:
            return tensor
        return load().to(tensor.dtype, copy=True).requires_grad_(tensor.requires_grad)


def _on_one_device(tensors: list[Tensor], written: tuple[int, ...]) -> list[Tensor]:
    """Return an op's operands on one device, where accelerate's removed hooks would have put them.

    That is the last accelerator among them, since weights follow activations in an op's arguments.
    But the operands at the positions `written` must stay, as the write would be lost on a copy. In
    `x += block(x)` the block's result therefore moves to `x`.
    """
    devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
    if not devices:
        return tensors
    device = tensors[written[0]].device if written else devices[-1]
    return [
        # Every kernel takes a scalar from the CPU.
        tensor if at in written or (tensor.is_cpu and not tensor.ndim) else tensor.to(device)
        for at, tensor in enumerate(tensors)
    ]
