"""Running on shapes alone: what depends on weights lives on `meta`, and the rest stays real.

Ids, masks and positions are cheap and are often inspected, so they keep their values. The model
is not told: a meta tensor reports the device on which it would have been.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.facts import TensorSpec
from modflow.tracing.ops.layouts import META
from modflow.tracing.recording import notes
from modflow.tracing.recording.limits import NeedsValues
from modflow.tracing.recording.notes import Notes
from modflow.tracing.runners import inference, meta_kernels
from modflow.tracing.runners.inference import Recipe
from modflow.tracing.runners.real import OpCall, Runner
from modflow.tracing.torch_compat import storage_of

_LARGEST_REAL = 2**20  # elements of a constant that is patterned on a meta tensor
_PLAIN = (Tensor, nn.Parameter)


class MetaRunner(Runner):
    """Skips every op that a weight or a meta tensor reaches, and gives meta tensors as results.

    Where it may not act as a real run would, and one is possible, it raises `NeedsValues`.
    """

    name = "shapes"
    skips_layers = True

    def __init__(self, home: torch.device, *, could_be_real: bool, assume_routing: bool) -> None:
        self.saw_routing = False
        self._home, self._device_type = home, home.type
        self._could_be_real, self._assume_routing = could_be_real, assume_routing
        self._inference = inference.ResultInference(home, could_be_real=could_be_real)
        self._recipes: dict[Hashable, Recipe] = {}
        self._layer_results: dict[Hashable, inference.Layout] = {}
        # By storage, for the meta tensors that would be on another device than `home`.
        self._devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()
        self._any_elsewhere = False
        self._scratch: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def start(self, notes: Notes) -> None:
        self._notes = notes

    def skips(self, call: OpCall) -> bool:
        if call.op.memory.keeps_values and len(call.tensors) == 1:
            return bool(call.tensors[0].is_meta)
        for tensor in call.tensors:
            if tensor.is_meta:
                return True
        return any(value.memory.is_skipped for value in call.values)

    def read_metadata(
        self, op: ops.Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op.kind is _DEVICE and args and getattr(args[0], "is_meta", False):
            return op.shapes.device_rule(self._device_of(args[0]))  # type: ignore[misc]
        if op.kind is _TEXT and args[0].is_meta:
            if self._could_be_real:
                raise NeedsValues("it prints a tensor")
            return repr(args[0])
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        if call.op.kind is ops.Kind.POINTER and call.tensors[0].is_meta and not self._could_be_real:
            return call.func(self._with_scratch_memory(call.tensors[0]))
        if any(tensor.is_meta for tensor in call.tensors) or any(
            value.memory.is_stale for value in call.values
        ):
            raise NeedsValues(f"it reads a tensor's values ({call.op.name})")
        return call.run()

    def simulate(self, call: OpCall) -> Any:
        op = call.op
        autocast = torch.is_autocast_enabled(self._device_type)
        is_transformed = torch_compat.is_any_transform_active()
        if (autocast or is_transformed or op.autograd.is_needed) and self._could_be_real:
            raise NeedsValues("autocast and autograd do not apply to shape-only tensors")
        for at, tensor in enumerate(call.tensors):
            if type(tensor) not in _PLAIN or call.specs[at].stride is None:
                raise NeedsValues(f"a {type(tensor).__name__} of its kind has no shape-only form")
        if autocast:
            self._notes.add_for_model(notes.AUTOCAST)
        if op.values.asserts:
            return None
        if op.memory.keeps_values and not call.tensors[0].is_meta:
            raise NeedsValues(f"it gives a real tensor new contents ({op.name})")

        if op.shapes.changes_device:
            result, device = meta_kernels.moved(
                op, call.func, call.args, call.kwargs, self._device_of
            )
            self._place(result, device)
        elif autocast or is_transformed or (op.memory.is_view and len(call.tensors) == 1):
            result = self._inference.from_meta_kernel(call)
        else:
            result = self._remembered(call)
        if self._any_elsewhere and not op.shapes.changes_device:
            devices = list(map(self._device_of, call.tensors))
            self._place(result, meta_kernels.result_device(call.kwargs, devices))

        signature = call.signature
        for at in signature.written:
            if not call.tensors[at].is_meta:
                memory = call.values[at].memory
                memory.is_skipped = memory.is_stale = True
        if not signature.reads_all and not signature.written:
            return self._real_if_possible(call, result)
        if op.values.routes:
            self.saw_routing = True
            if self._assume_routing:
                return self._route_in_turn(call, result)
        return result

    def result_without_running(
        self, signature: ops.Signature, tensors: list[Tensor], specs: tuple[TensorSpec, ...]
    ) -> Tensor | None:
        is_usual = not (self._any_elsewhere or torch_compat.is_any_transform_active())
        if not (is_usual and tensors[0].is_meta) or torch.is_autocast_enabled(self._device_type):
            return None
        if layout := self._layer_results.get((signature, specs)):
            return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=META)
        result: Tensor | None = meta_kernels.from_rule(signature, tensors)
        if result is not None:
            self._layer_results[signature, specs] = result.shape, result.stride(), result.dtype
        return result

    def _remembered(self, call: OpCall) -> Any:
        """The same op on the same layouts gives the same layout, so each is worked out once."""
        key = call.signature, call.specs, torch.get_default_dtype()
        if recipe := self._recipes.get(key):
            return recipe.follow(call.tensors)
        result, is_repeatable = self._inference.infer(call)
        if is_repeatable and (recipe := Recipe.of(result, call.tensors)):
            self._recipes[key] = recipe
        return result

    def _device_of(self, tensor: Tensor) -> torch.device:
        if not tensor.is_meta:
            return tensor.device
        return (
            self._devices.get(storage_of(tensor), self._home) if self._any_elsewhere else self._home
        )

    def _place(self, result: Any, device: torch.device) -> None:
        if device != self._home:
            for tensor in nested.tensors_in(result, objects=False):
                if tensor.is_meta:
                    self._devices[storage_of(tensor)] = device
                    self._any_elsewhere = True

    def _with_scratch_memory(self, tensor: Tensor) -> Tensor:
        """A meta tensor's address is 0, on which a kernel would end the process."""
        storage = storage_of(tensor)
        if storage not in self._scratch:
            size = storage.nbytes() // tensor.element_size()
            self._scratch[storage] = torch.zeros(size, dtype=tensor.dtype, device=self._home)
        memory = self._scratch[storage].view(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _real_if_possible(self, call: OpCall, result: Any) -> Any:
        """`zeros_like(x)` and `mask.type_as(x)` need nothing of `x` that a meta tensor lacks."""
        read = call.signature.read
        if any(call.tensors[at].is_meta or call.values[at].memory.is_skipped for at in read):
            return result
        if not isinstance(result, Tensor) or result.numel() > _LARGEST_REAL:
            return result

        def with_any_values(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            options: dict[str, Any] = {"dtype": tensor.dtype, "device": self._device_of(tensor)}
            if tensor.numel() > _LARGEST_REAL:
                return torch.empty((), **options).expand(tensor.shape)
            return torch.empty_strided(tensor.shape, tensor.stride(), **options)

        args, kwargs = nested.map_operands((call.args, call.kwargs), with_any_values)
        return call.func(*args, **kwargs)

    def _route_in_turn(self, call: OpCall, result: Any) -> Any:
        axis = call.signature.arguments.get("dim")
        if axis is None:
            return result
        self._notes.add_here(notes.ASSUMED.format(call.op.name))
        is_pair = isinstance(result, tuple)
        shape = (result[1] if is_pair else result).shape
        turns = torch.arange(math.prod(shape), device=self._home) % call.tensors[0].shape[axis]
        if not is_pair:
            return turns.view(shape)
        chosen = turns.view(result[1].movedim(axis, -1).shape).movedim(-1, axis).contiguous()
        return type(result)((result[0], chosen))


_DEVICE, _TEXT = ops.Kind.DEVICE, ops.Kind.TEXT  # looking up a member is slow, and this path is hot
