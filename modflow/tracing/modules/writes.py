"""Saves tensors just before an op changes them, in a run that the tracer does not record.

Such a run shares the user's weights, and copying all of them first would double the memory. The
tracer's executor does the same job in a recorded run, by the same rules, which are in this file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.modules.snapshot import Snapshot, has_own_dispatch, same_bytes
from modflow.tracing.torch_compat import storage_of

_LARGE_WEIGHT_BYTES = 2**20


def save_before_read(op: ops.Op, tensor: Tensor, snapshot: Snapshot) -> None:
    """Save a tensor if an op such as `numpy()` is about to let other code write to it."""
    points_to_a_weight = op.kind is ops.Kind.POINTER and isinstance(tensor, nn.Parameter)
    if points_to_a_weight and tensor.nbytes > _LARGE_WEIGHT_BYTES:
        # A quantized model passes a pointer to every weight to its kernels. Keeping copies of them
        # all would double its memory.
        snapshot.keep_for_a_while(tensor)
    elif op.kind in (ops.Kind.POINTER, ops.Kind.MEMORY):
        snapshot.keep_tensor(tensor)


def declares_its_writes(op: ops.Op) -> bool:
    """Tell whether an op writes only where its schema or its entry in `ops/table/` says.

    That holds for the ops that their entry vouches for, and for pointwise ops and views.
    """
    return op.is_vetted or op.shapes.broadcasts or (op.memory.is_view and op.is_builtin)


def is_about_gradients(op: ops.Op) -> bool:
    """Tell whether an op only gets or sets a tensor's gradient, or sets its `requires_grad`."""
    return op.spelling.attribute == "grad" or _sets_requires_grad(op)


def _sets_requires_grad(op: ops.Op) -> bool:
    return op.memory.in_place and op.name in ("requires_grad", "set_requires_grad")


class Operands:
    """Copies of an op's operands, by position, which reveal the writes that it does not declare.

    A built-in op makes such writes only to state like running statistics, so its parameters are not
    copied. A custom kernel may write to any operand.
    """

    def __init__(self, op: ops.Op, tensors: Mapping[int, Tensor]) -> None:
        self._copies = {
            at: (tensor, tensor.detach().clone(), torch_compat.version(tensor))
            for at, tensor in tensors.items()
            if not (op.is_builtin and type(tensor) is nn.Parameter)
            and not torch_compat.is_transformed(tensor)
        }

    def changed(self) -> Iterator[tuple[int, Tensor, int | None]]:
        """Yield the position of each changed operand, with its earlier values and version."""
        for at, (tensor, values, version) in self._copies.items():
            if not same_bytes(tensor, values):
                yield at, values, version


class WriteGuard(TorchFunctionMode):
    """A mode that saves a tensor's values, gradient or hooks just before an op changes them.

    Args:
        tensors: Those to save, with their gradients and their views. By default it saves any,
            apart from the results of its own ops, which have no earlier values to restore.

    Attributes:
        written: The storages of those tensors to whose values an op has written.
    """

    def __init__(self, snapshot: Snapshot, tensors: Sequence[Tensor] | None = None) -> None:
        self.written: set[Any] = set()
        self._snapshot = snapshot
        self._made: set[Any] = set()  # the storages of those results
        self._kernels = torch_compat.KernelWatch(self._run)
        with torch_compat.no_function_modes():
            self._leaves = [each for each in tensors or () if each.is_leaf]
            gradients = (each.grad for each in self._leaves if each.grad is not None)
            kept = (*(tensors or ()), *gradients)
            # By id, the tensors that wrap others, and so have no storage of their own.
            self._wrappers = {id(each): each for each in kept if has_own_dispatch(each)}
            others = (each for each in kept if id(each) not in self._wrappers)
            self._storages = None if tensors is None else set(map(storage_of, others))

    def __enter__(self) -> Any:
        self._kernels.start()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._kernels.stop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_watching = self._kernels.stop()  # The op's own kernels are not further ops.
        try:
            return self._run(func, args, kwargs or {})
        finally:
            if was_watching:
                self._kernels.start()

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        op = ops.lookup(func)
        if op.is_metadata:
            return func(*args, **kwargs)
        signature, tensors = ops.signature_of(op, args, kwargs)
        with torch_compat.no_function_modes():
            operands = self._save(op, signature, tensors)
        try:
            result = func(*args, **kwargs)
            if self._storages is None and type(result) is Tensor:
                self._note_if_new(op, result, args, kwargs)
            return result
        finally:
            with torch_compat.no_function_modes():
                for at, values, version in operands.changed() if operands else ():
                    self._snapshot.keep_earlier_values(tensors[at], values, version)
                    self.written.add(storage_of(tensors[at]))

    def _save(self, op: ops.Op, signature: ops.Signature, tensors: list[Any]) -> Operands | None:
        """Save what an op is known to change, and return copies of what else it might."""
        if _sets_requires_grad(op):
            if self._guards(tensors[0]):
                self._snapshot.keep_requires_grad(tensors[0])
            return None
        # After `a.data = weight.data`, `a` is guarded too, and must have been saved as it was.
        gets_guarded = op.spelling.attribute == "data" and any(map(self._guards, tensors))
        for at in (*signature.written, *signature.updated):
            if gets_guarded or self._guards(tensors[at]):
                self._snapshot.keep_tensor(tensors[at])
                self.written.add(storage_of(tensors[at]))
        if op.autograd.sets_gradients:
            if self._storages is None and tensors:  # as `zero_grad` in a model's own `train`
                self._snapshot.keep_gradient(tensors[0])
            while self._leaves:
                self._snapshot.keep_gradient(self._leaves.pop())
        elif op.autograd.adds_hook:
            if self._guards(tensors[0]):
                self._snapshot.keep_hooks(tensors[0])
        elif op.is_value_read:
            if self._guards(tensors[0]):
                save_before_read(op, tensors[0], self._snapshot)
        elif not declares_its_writes(op):
            at_risk = {
                at: tensor
                for at, tensor in enumerate(tensors)
                if at not in signature.written and self._guards(tensor) and not tensor.is_meta
            }
            return Operands(op, at_risk)
        return None

    def _note_if_new(self, op: ops.Op, result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        """Note a result's storage, unless it may be an operand's, a gradient's or an array's."""
        given = [*args, *kwargs.values()]
        if op.is_builtin and not op.memory.is_view and np.ndarray not in map(type, given):
            operands = nested.tensors_in(given, objects=False)
            self._made |= {storage_of(result)} - {None, *map(storage_of, operands)}

    def _guards(self, tensor: Tensor) -> bool:
        if self._storages is None:
            return type(tensor) is not Tensor or storage_of(tensor) not in self._made
        if id(tensor) in self._wrappers:
            return True
        has_storage = isinstance(tensor, Tensor) and not has_own_dispatch(tensor)
        return has_storage and storage_of(tensor) in self._storages
