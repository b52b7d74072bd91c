"""Watch the ops of one probe, which is a run of a tail's graph; see `probes.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modflow.editing.standalone.tables import Tables
from modflow.tracing import nested, ops
from modflow.tracing.ops.layouts import META
from modflow.tracing.recording import call_site
from modflow.tracing.runners import meta_kernels

_MAX_REAL_ELEMENTS = 2**20  # of one tensor in a run on `meta`

# The places at which `if tensor:` gets True. Each test that runs is a place, numbered in order.
# A check such as an `assert` is one place however often it runs, and is known by its call stack.
Path = frozenset[Any]


class Stopped(BaseException):
    """A run on `meta` cannot tell what the model does. The model must not be able to catch it."""


class RealRun(TorchFunctionMode):
    """Calls a function, and watches its ops.

    Attributes:
        work: How many tensors the ops have taken and made, as a measure of their time on `meta`.
        read: The numbers of the watched tensors whose values an op has read or written.
    """

    def __init__(self) -> None:
        super().__init__()
        self.work, self.read = 0, set[int]()
        self._watched: dict[int, tuple[Tensor, int]] = {}  # by id

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            with self:
                return call_site.call_model(function, args, {})
        finally:
            self._watched.clear()

    def pass_the_cut(self) -> None:
        """The graph calls this after the last node that comes from before the cut."""

    def watch(self, value: Any, number: int) -> Any:
        """Return an alias of a tensor, to be watched under a number."""
        if isinstance(value, Tensor):
            value = value.detach()
            self._watched[id(value)] = value, number
        return value

    def without_values(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the shape, dtype and device that the run has seen, and no memory."""
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, tensors = ops.lookup(func), nested.tensors_in((args, kwargs), objects=False)
        if not op.is_metadata and any(id(each) in self._watched for each in tensors):
            signature, operands = ops.signature_of(op, args, kwargs or {})
            read = (id(operands[at]) for at in (*signature.read, *signature.written))
            self.read.update(self._watched[key][1] for key in read if key in self._watched)
        result = self._carry_out(op, partial(func, *args, **kwargs or {}), tensors)
        self.work += len(tensors) + len(nested.tensors_in(result, objects=False))
        return result

    def _carry_out(self, op: ops.Op, call: partial[Any], tensors: list[Tensor]) -> Any:
        return call()


class MetaRun(RealRun):
    """Does the same on `meta`, and raises `Stopped` where that cannot stand for a real run.

    That is so if an op needs values, has no `meta` kernel, or mixes real tensors with others. It
    also stops before a real tensor fills the memory, or a loop over a long input takes minutes.

    Args:
        path: Decides each `if tensor:`, as in code that asks whether a mask pads anything.
        device: What `tensor.device` gives, since `torch.autocast` and others refuse `meta`.

    Attributes:
        tables: The tensors that the run has made from constants, which a cache might keep.
    """

    def __init__(self, path: Path, device: torch.device, max_work: int) -> None:
        super().__init__()
        self.path, self._max_work = path, max_work
        self._places: dict[Any, None] = {}  # of each `if tensor:` so far, in order
        self._device, self.tables = device, Tables(self.without_values)

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        with META:
            return super().__call__(function, *args)

    def further_paths(self) -> list[Path]:
        """Return the paths that part from this run's at an `if tensor:` after its last True."""
        later = takewhile(lambda place: place not in self.path, reversed(self._places))
        return [self.path | {place} for place in later]

    def _carry_out(self, op: ops.Op, call: partial[Any], tensors: list[Tensor]) -> Any:
        if self.work > self._max_work:
            raise Stopped
        # torch lets a real scalar mix with tensors on any device.
        on_meta = [each.is_meta for each in tensors if each.dim() or op.is_value_read]
        if op.kind is ops.Kind.TRUTH and any(on_meta):
            stack = call_site.users_stack()[:-1]  # The graph's frame would tell blocks apart.
            place = stack if call_site.is_only_a_check() else len(self._places)
            self._places[place] = None
            return place in self.path
        if op.shapes.has_gates:  # An RNN's own `meta` kernel takes a step at a time.
            result = meta_kernels.from_rule(*ops.signature_of(op, call.args, call.keywords))
            if result is None:
                raise Stopped
            return result
        try:
            args = map(_on_meta, call.args)
            result = call.func(*args, **{name: _on_meta(x) for name, x in call.keywords.items()})
        except Exception as error:
            has_no_kernel = isinstance(error, NotImplementedError)
            if any(on_meta) and (op.is_value_read or has_no_kernel or not all(on_meta)):
                raise Stopped from None
            raise
        self.tables.note(op, call, result)
        tensors = [*tensors, *nested.tensors_in(result, objects=False)]
        if any(each.numel() > _MAX_REAL_ELEMENTS and not each.is_meta for each in tensors):
            raise Stopped
        return self._device if isinstance(result, torch.device) else result

    def without_values(self, tensor: Tensor) -> Tensor:
        return torch.zeros((), dtype=tensor.dtype, device=self._device).expand(tensor.shape)


def _on_meta(argument: Any) -> Any:
    return META if isinstance(argument, torch.device) else argument
