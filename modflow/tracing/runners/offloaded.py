"""Running for real with offloaded weights, each of which is loaded only for the op that uses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from modflow.tracing import nested, ops
from modflow.tracing.modules.offload import Offloaded
from modflow.tracing.runners.real import OpCall, Runner


class OffloadedRunner(Runner):
    def __init__(self, offloaded: Offloaded) -> None:
        self._loaders, self._home = offloaded.loaders, offloaded.devices[0]

    def compute(self, call: OpCall) -> Any:
        tensors = [self._loaded(tensor) for tensor in call.tensors]
        # Under a device map, the hooks took activations to the device of the next weights.
        devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
        if devices and not call.signature.written and not call.op.shapes.changes_device:
            tensors = [tensor.to(devices[-1]) if tensor.ndim else tensor for tensor in tensors]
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
        if op.shapes.device_rule and args and id(args[0]) in self._loaders:
            return op.shapes.device_rule(self._home)
        return func(*args, **kwargs)

    def _loaded(self, tensor: Tensor) -> Tensor:
        """A copy, since what is offloaded to the CPU would be the model's only one."""
        load = self._loaders.get(id(tensor))
        if load is None:
            return tensor
        return load().to(tensor.dtype, copy=True).requires_grad_(tensor.requires_grad)
