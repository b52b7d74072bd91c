"""Which node produced each live tensor, and which later wrote to its memory.

Tensors are held weakly, so a real run frees its activations as it would without the tracer.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from modflow.tracing import private
from modflow.tracing.nodes import Node

# What a value depends on, as bits. A value that depends on none is the same in every run.
DATA, MASK, WEIGHT, CHANCE = 1, 2, 4, 8
INPUT = DATA | MASK


class Memory:
    """A storage, shared by all its views."""

    __slots__ = (
        "creator",
        "depends",
        "foreign",
        "owner",
        "replaced_at",
        "shape_only",
        "stale",
        "writes",
    )

    def __init__(self, storage: Any, creator: Node | None, *, foreign: bool) -> None:
        self.owner = None if storage is None else weakref.ref(storage)
        self.creator = creator
        self.foreign = foreign  # it was there before the trace, and must be left as it was
        self.writes: list[Node] = []
        self.replaced_at = -1  # the last write that left nothing of the older values
        self.depends = 0
        self.shape_only = False  # a shape-only run must not compute with it
        self.stale = False  # a shape-only run skipped a write to it


class Value:
    """One tensor object."""

    __slots__ = ("depends", "hidden", "memory", "node", "seen", "sized_by_values", "tensor")

    def __init__(self, tensor: Any, node: Node | None, memory: Memory, depends: int) -> None:
        self.tensor = weakref.ref(tensor)
        self.node = node  # None for a weight or a constant that the graph has not needed yet
        self.memory = memory
        self.depends = depends
        self.seen = len(memory.writes)  # the writes that `node` already accounts for
        self.hidden = False  # whether it is something other than `node`'s result
        self.sized_by_values = False

    def all_depends(self) -> int:
        """`depends`, with the writes since `node`."""
        return self.depends | (self.memory.depends if self.seen < len(self.memory.writes) else 0)

    def writers(self) -> tuple[list[Node], bool]:
        """The writes since `node`, and whether anything of `node`'s values is left."""
        replaced_at = self.memory.replaced_at
        return self.memory.writes[max(self.seen, replaced_at) :], replaced_at < self.seen


class Flow:
    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self._memories: dict[int, Memory] = {}

    def known(self, tensor: Any) -> Value | None:
        value = self._values.get(id(tensor))
        return value if value is not None and value.tensor() is tensor else None

    def meet(self, tensor: Any) -> Value:
        """Take in a tensor that was never seen before: a constant, or a view made unseen."""
        # `nn.Parameter(x)`, `x.as_subclass()` and `vmap` make tensors without running an op.
        memory = self._memory(tensor, None, foreign=True)
        value = self._values[id(tensor)] = Value(tensor, memory.creator, memory, memory.depends)
        value.seen, value.hidden = 0, memory.creator is not None
        return value

    def bind(self, tensor: Any, node: Node, depends: int, base: Value | None = None) -> Value:
        """Make `node` the producer of a tensor. `base` is what it views, if storage cannot tell."""
        memory = self._memory(tensor, node, foreign=False, base=base)
        if memory.creator is node:
            memory.depends |= depends
        value = self._values[id(tensor)] = Value(tensor, node, memory, depends)
        return value

    def write(
        self, tensor: Any, value: Value, node: Node, depends: int, *, overwrites: bool
    ) -> None:
        """Note a write, which every view of the same memory will see."""
        memory = value.memory
        if overwrites and _fills_storage(tensor):
            memory.replaced_at = len(memory.writes)
        memory.writes.append(node)
        memory.depends |= depends

    def _memory(
        self, tensor: Any, creator: Node | None, *, foreign: bool, base: Value | None = None
    ) -> Memory:
        storage = storage_of(tensor)
        if storage is None:
            return base.memory if base else Memory(None, creator, foreign=foreign)
        memory = self._memories.get(id(storage))
        if memory is None or memory.owner is None or memory.owner() is not storage:
            lender = self._lender(storage) if foreign and not storage.resizable() else None
            memory = self._memories[id(storage)] = lender or Memory(
                storage, creator, foreign=foreign
            )
        return memory

    def _lender(self, storage: Any) -> Memory | None:
        """DLPack and NumPy hand memory back under a storage of their own."""
        for memory in self._memories.values():
            other = memory.owner() if memory.owner and memory.creator else None
            if other is not None and 0 <= storage.data_ptr() - other.data_ptr() < other.nbytes():
                return memory
        return None


def storage_of(tensor: Any) -> Any:
    """None for a proxy, and for layouts without a storage of their own."""
    if not isinstance(tensor, Tensor):
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        inner = private.unwrapped(tensor)
        return None if inner is tensor else storage_of(inner)


def _fills_storage(tensor: Any) -> bool:
    storage = storage_of(tensor)
    return storage is not None and tensor.numel() * tensor.element_size() >= storage.nbytes()
