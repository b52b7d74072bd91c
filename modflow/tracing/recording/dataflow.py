"""Which node produced each live tensor, and which nodes later wrote to its memory."""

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

# What a value depends on, as bits. A value that depends on none is the same in every run.
DATA, MASK, WEIGHT, RANDOM = 1, 2, 4, 8
INPUT = DATA | MASK
SIZED_BY_VALUES = 16  # its very shape may differ from run to run

_PLAIN = (nn.Parameter, Tensor)
UNKNOWN = TensorSpec(TensorType(None, None))
spec_of_value = operator.attrgetter("spec")


class Memory:
    """A storage, shared by all its views."""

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
        self.is_older = creator is None  # than the run, and so must be left as it was
        self.was_changed = False  # by any op, even one whose write is no dataflow
        self.writes: list[fx.Node] = []
        self.replaced_at = -1  # the last write that left nothing of the older values
        self.depends = 0
        self.is_skipped = False  # a shape-only run must not compute with it
        self.is_stale = False  # a shape-only run skipped a write to it


class Value:
    """One tensor object."""

    __slots__ = ("depends", "memory", "node", "seen", "spec", "tensor")

    def __init__(
        self, tensor: Any, spec: TensorSpec, node: fx.Node | None, memory: Memory, depends: int
    ) -> None:
        self.tensor = weakref.ref(tensor)
        self.spec = spec
        self.node = node  # None if no op made it, and no node has stood for it yet
        self.memory = memory
        self.depends = depends
        self.seen = len(memory.writes)  # the writes that `node` already accounts for

    def rebind(self, node: fx.Node, depends: int) -> None:
        """Let `node` stand for the tensor from now on, with all writes so far accounted for."""
        self.node, self.depends, self.seen = node, depends, len(self.memory.writes)

    def all_depends(self) -> int:
        """`depends`, with the writes since `node`."""
        return self.depends | (self.memory.depends if self.seen < len(self.memory.writes) else 0)


class Dataflow:
    """Owns a `Value` for each tensor of one run, and a `Memory` for each storage.

    Tensors are held weakly, so a real run frees its activations as it would without the tracer.
    """

    def __init__(self, find_weight: Callable[[Any], Any]) -> None:
        self._find_weight = find_weight
        self._values: dict[int, Value] = {}
        self._memories: dict[int, Memory] = {}
        self._specs: dict[Hashable, TensorSpec] = {}

    def known(self, tensor: Any) -> Value | None:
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
        """A tensor's value. A new one is a weight, a constant or a view made without an op."""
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
        """Make `node` the producer of a new tensor. One without a storage shares `base`'s."""
        memory = self._memory(tensor, node, base)
        if memory.creator is node:
            memory.depends |= depends
        value = self._values[id(tensor)] = Value(tensor, spec, node, memory, depends)
        return value

    def bind_input(self, tensor: Any, node: fx.Node, depends: int) -> None:
        """Like `bind`, for a tensor whose memory is the caller's."""
        value = Value(tensor, self.spec(tensor), node, self._memory(tensor, None), depends)
        self._values[id(tensor)] = value
        value.memory.creator = value.memory.creator or node
        value.memory.depends |= depends

    def refresh_memory(self, tensor: Any, value: Value) -> None:
        """Call when a tensor was given another's storage, as by `set_`."""
        value.memory = self._memory(tensor, None, value)

    def write(
        self, tensor: Any, value: Value, node: fx.Node, depends: int, *, overwrites: bool
    ) -> None:
        """Note a write, which every view of the same memory will see."""
        memory = value.memory
        if overwrites and _fills_storage(tensor):
            memory.replaced_at = len(memory.writes)
        memory.writes.append(node)
        memory.depends |= depends & ~SIZED_BY_VALUES

    def spec(self, tensor: Any) -> TensorSpec:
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
        except (RuntimeError, TypeError, ValueError):  # sparse, ragged or lazy
            try:
                return _make_spec(None if tensor.is_nested else tensor.shape, None, tensor.dtype)
            except (RuntimeError, ValueError):
                return UNKNOWN

    def specs(self, tensors: Iterable[Any]) -> list[TensorSpec]:
        return list(map(spec_of_value, map(self.value, tensors)))

    def live_values(self) -> Iterator[tuple[Any, Value]]:
        for value in list(self._values.values()):
            if (tensor := value.tensor()) is not None:
                yield tensor, value

    def live_memories(self) -> Iterator[tuple[Memory, Any]]:
        for memory in list(self._memories.values()):
            if memory.storage and (storage := memory.storage()) is not None:
                yield memory, storage

    def _memory(self, tensor: Any, creator: fx.Node | None, base: Value | None = None) -> Memory:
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
        """DLPack and NumPy hand memory back under a storage of their own."""
        for memory in self._memories.values():
            other = memory.storage() if memory.storage and memory.creator else None
            if other is not None and 0 <= storage.data_ptr() - other.data_ptr() < other.nbytes():
                return memory
        return None


def _make_spec(shape: Any, stride: tuple[int, ...] | None, dtype: torch.dtype) -> TensorSpec:
    tensor_type = TensorType(None if shape is None else tuple(shape), dtype_name(dtype))
    nbytes = math.prod(shape or ()) * dtype.itemsize
    return TensorSpec(
        tensor_type, stride, dtype, nbytes, dtype.is_floating_point or dtype.is_complex
    )


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fills_storage(tensor: Any) -> bool:
    storage = storage_of(tensor)
    return storage is not None and tensor.numel() * tensor.element_size() >= storage.nbytes()
