"""The absent tensor, which has a shape, a dtype and a device, but no values.

An absent tensor stands for a weight that a part left out, for a model input that a tail was not
given, or for a result computed from one of those. Unlike a meta tensor it reports the real device,
and remembers its *sources*: the weights and inputs that would be needed to compute its values.

Sources are a bit mask, with one bit for each weight and input. If `a.weight` has the bit 0b010 and
the input `x` has 0b100, then `x @ a.weight.T` has the sources 0b110. `Extraction.names` turns the
bits back into names for error messages.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from modflow.saved import Reference
from modflow.tracing import nested, torch_compat

Spec = tuple[tuple[int, ...], torch.dtype, torch.device]  # a shape, a dtype and a device
# The lowest bit of the sources. It is set if the shape too depends on absent values, as that of
# `x[mask]` does, and so cannot be trusted.
UNKNOWN_SHAPE = 1
QUANTIZED = frozenset({torch.quint8, torch.qint8, torch.qint32})


class HandlesAbsentOps(Protocol):
    """Carries out ops that have an absent operand. `absent_ops.py` implements this."""

    def apply(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...


class _Active(threading.local):
    executor: HandlesAbsentOps | None = None  # that of the part which this thread is running


active = _Active()


class Absent(Tensor):
    """A tensor without values. Every op on it goes to an `HandlesAbsentOps`."""

    spec: Spec
    sources: int
    # If this is the result of a skipped call that a tail takes as input: the tensor that the user
    # passed in its place. Code that still holds the absent tensor then computes with this one.
    value: Tensor | None = None
    # Makes an executor for an op outside any call of a part. `absent_ops.py` sets it.
    outside_a_run: ClassVar[Callable[[], HandlesAbsentOps]]

    def __new__(cls, spec: Spec, sources: int) -> Absent:
        shape, dtype, device = spec
        if dtype in QUANTIZED:
            dtype = torch.uint8  # A quantized tensor needs storage. `spec` keeps the true dtype.
        self: Absent = torch_compat.tensor_without_storage(cls, shape, dtype, device)
        self.spec, self.sources = spec, sources
        return self

    def __init__(self, spec: Spec, sources: int) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (active.executor or cls.outside_a_run()).apply(func, args, kwargs or {})

    # TorchScript and C++ extensions call the dispatcher directly, past `__torch_function__`.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Reference(Absent), (self.spec, self.sources)

    def __deepcopy__(self, memo: Any) -> Absent:
        return Absent(self.spec, self.sources)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<absent tensor of shape {self.spec[0]}>"


# These two are no `Exception`s, so that an `except Exception` in the model cannot swallow them.


class ValuesNeeded(BaseException):
    """The run needs the values of an absent tensor with these `sources`.

    `line` is the line of the model's code that needs them, or empty if no line is to blame.
    """

    def __init__(self, sources: int, line: str = "") -> None:
        self.sources, self.line = sources, line


class WrongPlaceholderSize(BaseException):
    """A tail's placeholders have the wrong sizes, and the result may depend on those sizes."""


def spec_of(tensor: Tensor) -> Spec:
    """Return a tensor's shape, dtype and device. For an absent one, no size read is noted."""
    if type(tensor) is Absent:
        return tensor.spec
    return tuple(tensor.shape), tensor.dtype, tensor.device


def resolve(tensor: Tensor) -> Tensor:
    """Return the real tensor that was supplied for an absent one, or else the tensor itself."""
    return tensor.value if type(tensor) is Absent and tensor.value is not None else tensor


def with_sources(result: Any, sources: int) -> Any:
    """Return a copy of a nested result of absent tensors, in which each has these sources."""
    return nested.replace(result, lambda tensor: Absent(tensor.spec, sources))
