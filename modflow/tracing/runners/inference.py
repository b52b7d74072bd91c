"""The shape, dtype and layout of an op's result, and its errors, without its operands' values.

Meta kernels give shapes, but they ignore channels-last and accept wrong dtypes. So what they say is
checked against the real kernel, on tiny tensors where that works and else on dummies of full size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing import nested
from modflow.tracing.ops.layouts import (
    META,
    broadcast,
    enlarged,
    is_row_major,
    meta_twin,
    miniature,
)
from modflow.tracing.recording.dataflow import Value
from modflow.tracing.recording.limits import NeedsValues
from modflow.tracing.runners.meta_kernels import from_rule, on_meta
from modflow.tracing.runners.real import OpCall
from modflow.tracing.torch_compat import storage_of

LARGEST_DUMMY = 2**20  # elements of an op's operands and results together
_SHRUNK_SIZE = 8  # room for a kernel or a padding
_MOST_DIMENSIONS = 10  # of a miniature

Shrink = Callable[[Sequence[int]], list[int]]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def _capped(shape: Sequence[int]) -> list[int]:
    return [min(size, 2) for size in shape]


@dataclass(slots=True)
class Recipe:
    """How to make an op's result again. A part is a layout, an operand's position, or None."""

    container: type | None
    parts: list[Layout | int | None]

    @classmethod
    def of(cls, result: Any, operands: Sequence[Tensor]) -> Recipe | None:
        """None when the result shares memory in a way that a recipe cannot repeat."""
        is_many = isinstance(result, tuple | list)
        positions = {id(tensor): position for position, tensor in enumerate(operands)}
        storages = [storage_of(tensor) for tensor in operands]
        parts: list[Layout | int | None] = []
        for item in result if is_many else (result,):
            if item is None or (id(item) in positions and len(positions) == len(operands)):
                parts.append(positions.get(id(item)))
            elif _is_dense(item) and id(storage_of(item)) not in map(id, storages):
                storages.append(storage_of(item))
                parts.append((item.shape, item.stride(), item.dtype))
            else:
                return None
        if is_many and hasattr(result, "_make"):
            return None
        return cls(type(result) if is_many else None, parts)

    def follow(self, operands: Sequence[Tensor]) -> Any:
        made = [
            torch.empty_strided(part[0], part[1], dtype=part[2], device=META)
            if isinstance(part, tuple)
            else (None if part is None else operands[part])
            for part in self.parts
        ]
        return made[0] if self.container is None else self.container(made)


class ResultInference:
    """Works out results as meta tensors. It keeps nothing between calls."""

    def __init__(self, home: torch.device, *, could_be_real: bool) -> None:
        self._home, self._could_be_real = home, could_be_real

    def infer(self, call: OpCall) -> tuple[Any, bool]:
        """The result, and whether any call with the same signature and layouts has the same."""
        op, written = call.op, call.signature.written
        has_out = bool(written) and written[0] not in call.signature.read and not op.memory.in_place
        if (has_out or op.values.can_be_invalid) and self._could_be_real:
            raise NeedsValues("only the real kernel checks these values, or the memory of `out`")
        if self._could_be_real and any(map(_was_never_real, call.tensors, call.values)):
            raise NeedsValues("it reads a meta tensor of its own")
        if call.signature.sizes:
            return self._despite_meta_kernel(call, NotImplementedError()), False
        if not has_out and (result := from_rule(call.signature, call.tensors)) is not None:
            if not written:
                return result, True
            if result.shape == (target := call.tensors[written[0]]).shape and is_row_major(target):
                return target, True
        if op.is_builtin and op.shapes.broadcasts and not (has_out or call.is_sized_by_values()):
            shape = broadcast([tensor.shape for tensor in call.tensors])
            fits = shape is not None and all(
                list(call.tensors[at].shape) == shape for at in written
            )
            if fits and (result := self._from_miniature(call, [shape])) is not None:
                return result, True
        try:
            result = on_meta(call.func, call.args, call.kwargs, call.tensors)
        except Exception as error:
            return self._despite_meta_kernel(call, error), False
        if not op.is_builtin or op.memory.keeps_values or "device" in call.kwargs:
            return result, False
        # Nothing else checks the values of these, so they are looked at on every call.
        has_indices = not op.values.check_indices and any(
            map(_is_known_integer, call.tensors, call.values)
        )
        return self._checked(call, result, has_indices), not (has_indices or has_out)

    def from_meta_kernel(self, call: OpCall) -> Any:
        """For views, whose meta kernels are the real ones, and for runs that no rule knows."""
        try:
            if call.signature.places == [0] and not call.kwargs and call.args[0].is_meta:
                return call.func(*call.args)
            return on_meta(call.func, call.args, call.kwargs, call.tensors)
        except Exception as error:
            return self._despite_meta_kernel(call, error)

    def _from_miniature(self, call: OpCall, shapes: Sequence[Any], shrink: Shrink = _capped) -> Any:
        """The real kernel's result on tiny tensors, enlarged to these shapes; or else None."""
        if any(0 in shape or len(shape) > _MOST_DIMENSIONS for shape in shapes):
            return None
        try:
            small, operands = self._run_on(
                call, lambda tensor, _: miniature(tensor, shrink(tensor.shape), self._home)
            )
        except Exception:
            return None
        made = nested.tensors_in(small, objects=False)
        # Its strides tell the order of the dimensions only where those are longer than 1.
        if [_capped(each.shape) for each in made] != list(map(_capped, shapes)):
            return None
        if not all(map(_is_dense, made)):
            return None
        storages = {id(storage_of(tensor)): at for at, tensor in enumerate(operands)}
        wanted = iter(shapes)

        def full_size(tensor: Tensor) -> Tensor | None:
            shape, at = next(wanted), storages.get(id(storage_of(tensor)))
            if at is None:
                return enlarged(tensor, shape)
            # Unless the op says so, its miniature might be why an operand came back.
            is_sure = at in call.signature.written or (
                call.op.values.is_random and not call.signature.draws
            )
            return call.tensors[at] if is_sure and tensor is operands[at] else None

        results = list(map(full_size, made))
        return None if any(item is None for item in results) else _refilled(small, results)

    def _checked(self, call: OpCall, result: Any, has_indices: bool) -> Any:
        """The meta kernel's result as the real kernel would lay it out, or that kernel's error."""
        made = nested.tensors_in(result, objects=False)
        if not all(map(_is_dense, made)):
            raise NeedsValues(f"{call.op.name} gives a tensor that has no shape-only form")
        shares_memory = Recipe.of(result, call.tensors) is None
        # A kernel may crash on operands whose sizes do not fit each other.
        may_shrink = len(call.tensors) == 1 or (call.op.is_vetted and not call.op.shapes.has_gates)
        if made and may_shrink and not has_indices and not shares_memory:
            quick = self._from_miniature(call, [tensor.shape for tensor in made])
            if quick is not None:
                return quick
        if sum(map(_span, (*call.tensors, *made))) > LARGEST_DUMMY:
            return self._checked_without_dummies(call, result, shares_memory)
        try:
            real, operands = self._run_on(call, partial(self._dummy, call))
        except Exception:
            # With one float dtype the dummies' values are to blame, or a kernel that a GPU has.
            if self._could_be_real or not _has_one_float_dtype(call):
                raise
            return result
        return result if shares_memory else self._laid_out_as(call, real, operands)

    def _checked_without_dummies(self, call: OpCall, result: Any, shares_memory: bool) -> Any:
        is_exact = call.op.shapes.meta_is_exact and _has_one_float_dtype(call)
        has_known_layout = call.signature.written or all(map(is_row_major, call.tensors))
        if (is_exact and has_known_layout) or (shares_memory and call.op.memory.is_view):
            return result
        # A miniature may work if it keeps the sizes of the other operands, such as the channels.
        kept = {size for tensor in call.tensors[1:] for size in tensor.shape}

        def shrink(shape: Sequence[int]) -> list[int]:
            return [size if size in kept else min(size, _SHRUNK_SIZE) for size in shape]

        if is_exact and sum(math.prod(shrink(each.shape)) for each in call.tensors) <= 2**22:
            shapes = [tensor.shape for tensor in nested.tensors_in(result, objects=False)]
            if (checked := self._from_miniature(call, shapes, shrink)) is not None:
                return checked
        if self._could_be_real:
            raise NeedsValues(f"the meta kernel of {call.op.name} cannot be checked")
        return result

    def _laid_out_as(self, call: OpCall, real: Any, operands: list[Tensor]) -> Any:
        recipe = Recipe.of(real, operands)
        if recipe is None:
            raise NeedsValues(f"the result of {call.op.name} shares memory in an unusual way")
        return recipe.follow(call.tensors)

    def _despite_meta_kernel(self, call: OpCall, error: Exception) -> Any:
        """The meta kernel failed: for want of values that are at hand or are not, or rightly."""
        skipped = [
            tensor.is_meta or value.memory.is_skipped or at in call.signature.written
            for at, (tensor, value) in enumerate(zip(call.tensors, call.values, strict=True))
        ]
        if not all(skipped) and call.op.is_builtin:
            try:  # a mask, say, decides the shape
                result, _ = self._run_on(call, lambda t, at: meta_twin(t) if skipped[at] else t)
                written = call.signature.written
                return call.tensors[written[0]] if written and result is not None else result
            except Exception:
                pass
        if call.op.is_builtin and sum(map(_span, call.tensors)) <= LARGEST_DUMMY:
            if not call.is_sized_by_values():
                # A wrong call gets the real kernel's own error.
                self._run_on(call, partial(self._dummy, call))
        elif not isinstance(error, NotImplementedError) and not call.is_sized_by_values():
            raise error
        raise NeedsValues(f"{call.op.name} has no shape-only result here") from error

    def _run_on(
        self, call: OpCall, substitute: Callable[[Tensor, int], Tensor]
    ) -> tuple[Any, list[Tensor]]:
        operands = [substitute(tensor, at) for at, tensor in enumerate(call.tensors)]
        remaining = iter(operands)
        args, kwargs = nested.map_operands((call.args, call.kwargs), lambda _: next(remaining))
        return call.func(*args, **kwargs), operands

    def _dummy(self, call: OpCall, tensor: Tensor, at: int) -> Tensor:
        """A real tensor laid out like an operand, with its values if they matter and are known."""
        memory = torch.empty(_span(tensor), dtype=tensor.dtype, device=self._home)
        is_floating = call.values[at].spec.is_floating
        dummy = memory.fill_(is_floating or call.op.shapes.broadcasts).as_strided(
            tensor.shape, tensor.stride()
        )
        if _is_known_integer(tensor, call.values[at]):
            memory.copy_(tensor.as_strided(memory.shape, (1,)))
        return dummy


def _refilled(result: Any, tensors: Sequence[Tensor | None]) -> Any:
    remaining = iter(tensors)
    return nested.replace(result, lambda _: next(remaining))


def _span(tensor: Tensor) -> int:
    """How many elements of memory lie between its first and its last."""
    ends = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in ends) if tensor.numel() else 0


def _is_dense(item: Any) -> bool:
    return (
        type(item) in (Tensor, nn.Parameter)
        and item.layout is torch.strided
        and not item.is_quantized
    )


def _was_never_real(tensor: Tensor, value: Value) -> bool:
    return tensor.is_meta and value.memory.creator is None


def _is_known_integer(tensor: Tensor, value: Value) -> bool:
    return not (value.spec.is_floating or tensor.is_meta or value.memory.is_stale)


def _has_one_float_dtype(call: OpCall) -> bool:
    """Whether the call's data are floats of one kind. Checked indices are no data."""
    has_index = call.op.values.check_indices is not None
    dtypes = {spec.dtype for spec in call.specs if not (has_index and spec.dtype is torch.long)}
    return len(dtypes) == 1 and call.specs[0].is_floating
