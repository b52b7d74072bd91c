"""Tracks which node produced each live tensor, and which nodes later wrote to its memory.

A tensor's producer is not enough to find edges, because a write through one view changes every
other view of the same storage. So each tensor object has a `Value`, and all tensors on one storage
share a `Memory`, which lists the writes:

    y = self.a(x)           # a new Value and a new Memory, both made by `a`
    v = y[:, :2]            # a second Value, on the same Memory
    v.add_(self.b(x))       # `add_` joins the Memory's writes
    return self.c(y)

When `c` reads `y`, the Value of `y` has seen none of the Memory's one write. The builder therefore
makes `c` read both `a` and `add_`, which gives the edge from `b` to `c`.

Each Value and Memory also has `depends`, a set of bits that says whether inputs, weights or
randomness reach it. Those bits decide, for example, whether a value read deserves a note.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.record import TensorType
from modflow.tracing.facts import TensorSpec
from modflow.tracing.torch_compat import storage_of

# The bits of `depends`. A value with none of them is the same in every run.
DATA, MASK, WEIGHT, RANDOM = 1, 2, 4, 8
INPUT = DATA | MASK
SIZED_BY_VALUES = 16  # Even the tensor's shape depends on values, as after `x[mask]`.

_PLAIN = (nn.Parameter, Tensor)
UNKNOWN = TensorSpec(TensorType(None, None))
spec_of_value = operator.attrgetter("spec")


class Memory:
    """The history of one storage, which all views of that storage share.

    Attributes:
        creator: The node that made the storage, or the input that brought it. None for any other
            storage from before the run, such as a weight's.
        writes: The nodes that wrote to the storage, in order.
        depends: The bits of everything that has reached the storage.
    """

    __slots__ = (
        "creator",
        "depends",
        "is_older",
        "is_skipped",
        "is_stale",
        "replaced_at",
        "storage",
        "was_changed",
        "writes",
    )

    def __init__(self, storage: Any, creator: fx.Node | None) -> None:
        self.storage = None if storage is None else weakref.ref(storage)
        self.creator = creator
        self.is_older = creator is None  # It existed before the run, so writes must be undone.
        self.was_changed = False  # An op wrote to it, even if that write makes no edge.
        self.writes: list[fx.Node] = []
        self.replaced_at = -1  # The index of the last write that replaced all older values.
        self.depends = 0
        self.is_skipped = False  # A shape-only run skips the ops that read it, as for a weight.
        self.is_stale = False  # A shape-only run skipped a write, so its values are wrong.


class Value:
    """What is known of one tensor object: its producer, its layout and its memory."""

    __slots__ = ("depends", "memory", "node", "seen", "spec", "tensor")

    def __init__(
        self, tensor: Any, spec: TensorSpec, node: fx.Node | None, memory: Memory, depends: int
    ) -> None:
        self.tensor = weakref.ref(tensor)
        self.spec = spec
        self.node = node  # None if no op made the tensor and it has no node yet.
        self.memory = memory
        self.depends = depends
        self.seen = len(memory.writes)  # How many of the writes `node` already accounts for.

    def rebind(self, node: fx.Node, depends: int) -> None:
        """Let `node` stand for the tensor from now on, with all writes so far accounted for."""
        self.node, self.depends, self.seen = node, depends, len(self.memory.writes)

    def all_depends(self) -> int:
        """Return `depends`, including the bits from any writes that came after `node`."""
        return self.depends | (self.memory.depends if self.seen < len(self.memory.writes) else 0)


class Dataflow:
    """Owns a `Value` for each tensor of one run, and a `Memory` for each storage.

    Tensors are held weakly, so a real run frees its activations as it would without the tracer.
    Python may reuse the id of a freed object, so each lookup by id also checks the weak reference.

    Args:
        find_weight: Returns the parameter that a tensor is or shares memory with, or else None.
    """

    def __init__(self, find_weight: Callable[[Any], Any]) -> None:
        self._find_weight = find_weight
        self._values: dict[int, Value] = {}
        self._memories: dict[int, Memory] = {}
        self._specs: dict[Hashable, TensorSpec] = {}

    def known(self, tensor: Any) -> Value | None:
        """Return a tensor's `Value`, or None if the run has not seen the tensor."""
        value = self._values.get(id(tensor))
        return value if value is not None and value.tensor() is tensor else None

    def are_untouched(self, tensors: Iterable[Any]) -> bool:
        """Tell whether these are ordinary tensors whose memory this run neither made nor wrote."""
        for tensor in tensors:
            if type(tensor) not in _PLAIN:
                return False
            memory = self._memories.get(id(storage := storage_of(tensor)))
            is_known = memory is not None and memory.storage and memory.storage() is storage
            if is_known and (memory.creator or memory.writes):  # type: ignore[union-attr]
                return False
        return True

    def value(self, tensor: Any) -> Value:
        """Return a tensor's `Value`, and create one without a node if the tensor is new.

        A new tensor here is a weight, a constant, or a view that was made without a recorded op.
        """
        value = self._values.get(id(tensor))
        if value is None or value.tensor() is not tensor:
            memory = self._memory(tensor, None)
            if type(tensor) is nn.Parameter or (
                memory.creator is None and self._find_weight(tensor) is not None
            ):
                memory.depends |= WEIGHT
                memory.is_skipped = True
            spec = self.spec(tensor)
            value = self._values[id(tensor)] = Value(tensor, spec, None, memory, memory.depends)
            value.seen = 0
        return value

    def bind(
        self, tensor: Any, spec: TensorSpec, node: fx.Node, depends: int, base: Value | None = None
    ) -> Value:
        """Make `node` the producer of a new tensor, and return the tensor's `Value`.

        If the tensor has no storage, as a proxy has none, it shares the memory of `base`.
        """
        memory = self._memory(tensor, node, base)
        if memory.creator is node:
            memory.depends |= depends
        value = self._values[id(tensor)] = Value(tensor, spec, node, memory, depends)
        return value

    def bind_input(self, tensor: Any, node: fx.Node, depends: int) -> None:
        """Make `node` the producer of an input. Its memory counts as older than the run."""
        value = Value(tensor, self.spec(tensor), node, self._memory(tensor, None), depends)
        self._values[id(tensor)] = value
        value.memory.creator = value.memory.creator or node
        value.memory.depends |= depends

    def refresh_memory(self, tensor: Any, value: Value) -> None:
        """Look up a tensor's `Memory` again after its storage was replaced, as by `set_`."""
        value.memory = self._memory(tensor, None, value)

    def write(
        self, tensor: Any, value: Value, node: fx.Node, depends: int, *, overwrites: bool
    ) -> None:
        """Record that `node` wrote to a tensor. Every view of the same memory sees the write.

        Args:
            overwrites: Whether the op ignores the tensor's old values, as `copy_` does.
        """
        memory = value.memory
        if overwrites and _fills_storage(tensor):
            memory.replaced_at = len(memory.writes)
        memory.writes.append(node)
        memory.depends |= depends & ~SIZED_BY_VALUES

    def spec(self, tensor: Any) -> TensorSpec:
        """Return a tensor's shape, strides and dtype. Equal dense layouts share one object."""
        if type(tensor) not in _PLAIN and not isinstance(tensor, Tensor):
            return UNKNOWN  # a proxy
        try:
            key = tensor.shape, tensor.stride(), tensor.dtype, tensor.layout
            return self._specs[key]
        except KeyError:
            spec = self._specs[key] = _make_spec(
                key[0], key[1] if key[3] is torch.strided else None, key[2]
            )
            return spec
        except (RuntimeError, TypeError, ValueError):  # The tensor is sparse, ragged or lazy.
            try:
                return _make_spec(None if tensor.is_nested else tensor.shape, None, tensor.dtype)
            except (RuntimeError, ValueError):
                return UNKNOWN

    def specs(self, tensors: Iterable[Any]) -> list[TensorSpec]:
        return list(map(spec_of_value, map(self.value, tensors)))

    def live_values(self) -> Iterator[tuple[Any, Value]]:
        """Yield each tensor that is still alive, with its `Value`."""
        for value in list(self._values.values()):
            if (tensor := value.tensor()) is not None:
                yield tensor, value

    def live_memories(self) -> Iterator[tuple[Memory, Any]]:
        """Yield each `Memory` whose storage is still alive, with that storage."""
        for memory in list(self._memories.values()):
            if memory.storage and (storage := memory.storage()) is not None:
                yield memory, storage

    def _memory(self, tensor: Any, creator: fx.Node | None, base: Value | None = None) -> Memory:
        """Return the `Memory` of a tensor's storage. A new one gets `creator` as its creator."""
        storage = storage_of(tensor)
        if storage is None:
            return base.memory if base else Memory(None, creator)
        memory = self._memories.get(id(storage))
        if memory is None or memory.storage is None or memory.storage() is not storage:
            is_borrowed = creator is None and not storage.resizable()
            memory = (is_borrowed and self._owner_of(storage)) or Memory(storage, creator)
            self._memories[id(storage)] = memory
        return memory

    def _owner_of(self, storage: Any) -> Memory | None:
        """Return the `Memory` of this run that contains a storage's address, or else None.

        A round trip through NumPy or DLPack gives the same memory under a new storage object.
        """
        for memory in self._memories.values():
            other = memory.storage() if memory.storage and memory.creator else None
            if other is not None and 0 <= storage.data_ptr() - other.data_ptr() < other.nbytes():
                return memory
        return None


def _make_spec(shape: Any, stride: tuple[int, ...] | None, dtype: torch.dtype) -> TensorSpec:
    """Return the spec for a layout. A jagged tensor gets no shape, as one size is no number."""
    if shape is not None and torch.SymInt in map(type, shape):
        shape = None
    tensor_type = TensorType(None if shape is None else tuple(shape), dtype_name(dtype))
    nbytes = math.prod(shape or ()) * dtype.itemsize
    return TensorSpec(
        tensor_type, stride, dtype, nbytes, dtype.is_floating_point or dtype.is_complex
    )


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fills_storage(tensor: Any) -> bool:
    """Tell whether a tensor is as large as its whole storage."""
    storage = storage_of(tensor)
    return storage is not None and tensor.numel() * tensor.element_size() >= storage.nbytes()
