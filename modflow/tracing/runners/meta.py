"""The runner for a shape-only run, which skips every op that depends on a weight.

The result of a skipped op is a meta tensor: it has a shape, strides and a dtype, but no values.
Ids, masks and positions are cheap to compute and models often branch on them, so they stay real:

    mask = ids != 0             # computed, since no weight reaches it
    h = self.embed(ids)         # skipped, since it reads a weight
    if mask.all(): ...          # works, since `mask` has values
    h = h * mask[..., None]     # skipped, since `h` is a meta tensor
    if h.max() > 1: ...         # raises `NeedsValues`, and `run="auto"` starts a real run

The model cannot tell from `h.device`, because a meta tensor reports the device on which it would
have been. `inference.py` works out the layout of each result. The answers are cached here, so the
repeated blocks of a model cost little.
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

# The most elements for which a result such as `zeros_like(meta_tensor)` is made for real.
_LARGEST_REAL = 2**20
_PLAIN = (Tensor, nn.Parameter)


class MetaRunner(Runner):
    """Skips every op that a weight or a meta tensor reaches, and returns meta tensors for it.

    Args:
        home: The device on which the model would run.
        could_be_real: Whether a real run can take over. If so, `NeedsValues` is raised wherever
            this run might behave differently from a real one.
        assume_routing: Whether to make up the choices of routing ops such as `topk`, so that a
            mixture of experts can run without weights.
    """

    name = "shapes"
    skips_layers = True

    def __init__(self, home: torch.device, *, could_be_real: bool, assume_routing: bool) -> None:
        self.saw_routing = False
        self._home = home
        self._could_be_real, self._assume_routing = could_be_real, assume_routing
        self._inference = inference.ResultInference(home, could_be_real=could_be_real)
        self._recipes: dict[Hashable, Recipe] = {}
        self._layer_results: dict[Hashable, inference.Layout] = {}
        # By storage, for the meta tensors that would be on another device than `home`.
        self._devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()
        self._has_other_devices = False
        self._scratch: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def start(self, notes: Notes) -> None:
        self._notes = notes

    def skips(self, call: OpCall) -> bool:
        if call.op.memory.changes_only_metadata and len(call.tensors) == 1:
            return bool(call.tensors[0].is_meta)
        for tensor in call.tensors:
            if tensor.is_meta:
                return True
        return any(value.memory.is_skipped for value in call.values)

    def read_metadata(
        self, op: ops.Op, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer as usual, except that a meta tensor reports the device that it stands for."""
        if op.kind is _DEVICE and args and getattr(args[0], "is_meta", False):
            return op.shapes.device_rule(self._device_of(args[0]))  # type: ignore[misc]
        if op.kind is _TEXT and args[0].is_meta:
            if self._could_be_real:
                raise NeedsValues("it prints a tensor")
            return repr(args[0])
        return func(*args, **kwargs)

    def read_values(self, call: OpCall) -> Any:
        """Hand a tensor's values to Python, or raise `NeedsValues` if they were skipped."""
        if call.op.kind is ops.Kind.POINTER and call.tensors[0].is_meta and not self._could_be_real:
            return call.func(self._with_scratch_memory(call.tensors[0]))
        if any(tensor.is_meta for tensor in call.tensors) or any(
            value.memory.is_stale for value in call.values
        ):
            raise NeedsValues(f"it reads a tensor's values ({call.op.name})")
        return call.run()

    def simulate(self, call: OpCall) -> Any:
        """Return the result of a skipped op, usually as meta tensors.

        A real tensor that the op would have written to is marked as stale.
        """
        op = call.op
        # Every device type counts, since a model on `meta` does not say where it will run.
        autocast = torch_compat.autocast_state()
        is_transformed = torch_compat.is_any_transform_active()
        if (autocast or is_transformed or op.autograd.needs_autograd) and self._could_be_real:
            raise NeedsValues("autocast and autograd do not apply to shape-only tensors")
        for at, tensor in enumerate(call.tensors):
            if type(tensor) not in _PLAIN or call.specs[at].stride is None:
                raise NeedsValues(
                    f"it uses a {type(tensor).__name__} that is not a plain dense one"
                )
        if autocast:
            self._notes.add_for_model(notes.AUTOCAST)
        if op.values.asserts:
            return None
        if op.memory.changes_only_metadata and not call.tensors[0].is_meta:
            raise NeedsValues(f"it replaces the contents of a real tensor ({op.name})")

        if op.shapes.changes_device:
            result, device = meta_kernels.moved(
                op, call.func, call.args, call.kwargs, self._device_of
            )
            self._set_device(result, device)
        elif autocast or is_transformed or (op.memory.is_view and len(call.tensors) == 1):
            result = self._inference.from_meta_kernel(call)
        else:
            result = self._cached_result(call)
        if self._has_other_devices and not op.shapes.changes_device:
            devices = list(map(self._device_of, call.tensors))
            self._set_device(result, meta_kernels.result_device(call.kwargs, devices))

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
        is_usual = not (self._has_other_devices or torch_compat.is_any_transform_active())
        if not (is_usual and tensors[0].is_meta) or torch_compat.autocast_state():
            return None
        if layout := self._layer_results.get((signature, specs)):
            return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=META)
        result: Tensor | None = meta_kernels.from_rule(signature, tensors)
        if result is not None:
            self._layer_results[signature, specs] = result.shape, result.stride(), result.dtype
        return result

    def _cached_result(self, call: OpCall) -> Any:
        """Return an op's result, inferring it only once for each signature and set of layouts."""
        key = call.signature, call.specs, torch.get_default_dtype()
        if recipe := self._recipes.get(key):
            return recipe.follow(call.tensors)
        result, is_repeatable = self._inference.infer(call)
        if is_repeatable and (recipe := Recipe.of(result, call.tensors)):
            self._recipes[key] = recipe
        return result

    def _device_of(self, tensor: Tensor) -> torch.device:
        """Return the device on which a tensor would be in a real run."""
        if not tensor.is_meta:
            return tensor.device
        return (
            self._devices.get(storage_of(tensor), self._home)
            if self._has_other_devices
            else self._home
        )

    def _set_device(self, result: Any, device: torch.device) -> None:
        """Remember that the meta tensors in a result would be on `device`."""
        if device != self._home:
            for tensor in nested.tensors_in(result, objects=False):
                if tensor.is_meta:
                    self._devices[storage_of(tensor)] = device
                    self._has_other_devices = True

    def _with_scratch_memory(self, tensor: Tensor) -> Tensor:
        """Return a real tensor with a meta tensor's layout, on memory that starts as zeros.

        A meta tensor's `data_ptr()` is 0, and a custom kernel that used it would crash the process.
        """
        storage = storage_of(tensor)
        if storage not in self._scratch:
            size = storage.nbytes() // tensor.element_size()
            self._scratch[storage] = torch.zeros(size, dtype=tensor.dtype, device=self._home)
        memory = self._scratch[storage].view(tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _real_if_possible(self, call: OpCall, result: Any) -> Any:
        """Compute an op for real if it takes only a shape or dtype from its meta operands.

        `zeros_like(x)` and `mask.type_as(x)` are examples. Returns the meta `result` unchanged if
        the op needs skipped values, or if the result is large.
        """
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
        """Return a routing op's result with real indices that cycle through all the options.

        For `topk(2)` over four experts, the tokens get (0, 1), (2, 3), (0, 1) and so on. Every
        expert then runs, given enough tokens. A note tells the user of the assumption.
        """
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


# Looking up an enum's member is slow, and this path is hot.
_DEVICE, _TEXT = ops.Kind.DEVICE, ops.Kind.TEXT
