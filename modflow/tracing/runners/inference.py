"""Finds the shape, dtype and strides of an op's result, and its errors, without computing it.

torch's meta kernels give the right shapes, but they ignore channels-last and accept wrong dtypes.
So unless the op has a rule in `ops/shape_rules.py`, the real kernel is consulted too, on cheap
substitutes for the operands:

- A *miniature* has an operand's dtype and memory order, but sizes of at most 2.
- A *dummy* has an operand's full size and strides. Dummies are used where miniatures do not work,
  and only for small calls.

Take `F.interpolate(x, scale_factor=2)` on a channels-last `x` of shape (8, 64, 56, 56). The meta
kernel gives the shape (8, 64, 112, 112). The real kernel runs on a channels-last miniature of shape
(2, 2, 2, 2), which shows that it accepts the dtype and returns a channels-last result. The answer
is a meta tensor with the shape from the first kernel, and the dtype and memory order from the
second.

On a GPU, an index that is out of range is a device-side assert, after which the process cannot use
the device. So a substitute for an index holds zeros, which fit any size, and an op that may take
indices is tried on the CPU, whose kernels raise an ordinary error.

If no method gives a reliable answer, `NeedsValues` is raised, and `run="auto"` starts a real run.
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

# The most elements that an op's operands and results may have together, to use dummies.
LARGEST_DUMMY = 2**20
_SHRUNK_SIZE = 8  # The size in a larger miniature, which has room for a kernel or padding.
_CPU = torch.device("cpu")
_MOST_DIMENSIONS = 10  # A miniature with more dimensions would no longer be small.

Shrink = Callable[[Sequence[int]], list[int]]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def _capped(shape: Sequence[int]) -> list[int]:
    return [min(size, 2) for size in shape]


@dataclass(slots=True)
class Recipe:
    """Describes an op's result, so that a repeated call can make it without any kernel.

    Attributes:
        container: The type of a result with several items, or None for a single item.
        parts: For each item, the layout of a new tensor, the position of an operand that is
            returned as it is, or None for an item that is None.
    """

    container: type | None
    parts: list[Layout | int | None]

    @classmethod
    def of(cls, result: Any, operands: Sequence[Tensor]) -> Recipe | None:
        """Return the recipe for a result, or None if a recipe cannot describe it.

        It cannot describe views, named tuples, or items that are not ordinary dense tensors.
        """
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
        """Return a result of new meta tensors, for a call with these operands."""
        made = [
            torch.empty_strided(part[0], part[1], dtype=part[2], device=META)
            if isinstance(part, tuple)
            else (None if part is None else operands[part])
            for part in self.parts
        ]
        return made[0] if self.container is None else self.container(made)


class ResultInference:
    """Works out the results of ops as meta tensors. It keeps no state between calls.

    Args:
        home: The device on which the model would run, and on which most real kernels are tried.
        could_be_real: Whether a real run can take over. If so, an answer that cannot be checked
            raises `NeedsValues`. If not, the meta kernel is trusted.
    """

    def __init__(self, home: torch.device, *, could_be_real: bool) -> None:
        self._home, self._could_be_real = home, could_be_real

    def infer(self, call: OpCall) -> tuple[Any, bool]:
        """Return an op's result, and whether it may be cached by signature and layouts.

        The methods are tried from the cheapest on: the op's rule, miniatures alone for an op that
        broadcasts, and then the meta kernel with a check by the real one.
        """
        op, written = call.op, call.signature.written
        has_out = bool(written) and written[0] not in call.signature.read and not op.memory.in_place
        if (has_out or op.values.can_be_invalid) and self._could_be_real:
            raise NeedsValues(f"only a real run can check the values or the `out` of {op.name}")
        if self._could_be_real and any(map(_was_meta_before_run, call.tensors, call.values)):
            raise NeedsValues("it reads a tensor that was already on the meta device")
        if call.signature.sizes:
            return self._without_meta_kernel(call, NotImplementedError()), False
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
            return self._without_meta_kernel(call, error), False
        if not op.is_builtin or op.memory.changes_only_metadata or "device" in call.kwargs:
            return result, False
        # The op has no index check of its own, so the real kernel must see its integer operands on
        # every call.
        has_indices = not op.values.check_indices and any(
            map(_is_known_integer, call.tensors, call.values)
        )
        return self._checked_by_real_kernel(call, result, has_indices), not (has_indices or has_out)

    def from_meta_kernel(self, call: OpCall) -> Any:
        """Return the meta kernel's result, without a check by the real kernel.

        This serves views, whose meta kernels are the real ones, and ops under autocast or a
        `torch.func` transform, to which the rules and the checks do not apply.
        """
        try:
            if call.signature.places == [0] and not call.kwargs and call.args[0].is_meta:
                return call.func(*call.args)
            return on_meta(call.func, call.args, call.kwargs, call.tensors)
        except Exception as error:
            return self._without_meta_kernel(call, error)

    def _from_miniature(self, call: OpCall, shapes: Sequence[Any], shrink: Shrink = _capped) -> Any:
        """Run the real kernel on miniatures, and return its result enlarged to `shapes`.

        Returns None if the kernel fails, or if its result does not show the full-size layout.

        Args:
            shapes: The true shape of each tensor in the result.
            shrink: Gives the shape of an operand's miniature.
        """
        if any(0 in shape or len(shape) > _MOST_DIMENSIONS for shape in shapes):
            return None
        device = self._trial_device(call)

        def shrunk(tensor: Tensor, at: int) -> Tensor:
            return miniature(tensor, shrink(tensor.shape), device, int(not _may_be_index(call, at)))

        try:
            small, operands = self._run_on(call, shrunk)
        except Exception:
            return None
        made = nested.tensors_in(small, objects=False)
        # Strides show the memory order only for dimensions longer than 1, so the same dimensions
        # must be longer than 1 in both sizes.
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
            # The kernel returned an operand. That is expected of an in-place op, or of dropout in
            # eval mode. Any other op may have done so only because the sizes were shrunk.
            is_expected = at in call.signature.written or (
                call.op.values.is_random and not call.signature.draws
            )
            return call.tensors[at] if is_expected and tensor is operands[at] else None

        results = list(map(full_size, made))
        return None if any(item is None for item in results) else _with_tensors(small, results)

    def _checked_by_real_kernel(self, call: OpCall, result: Any, has_indices: bool) -> Any:
        """Return the meta kernel's result with the real kernel's layout, or raise its error.

        Args:
            has_indices: Whether the real kernel must see the true values of integer operands,
                which rules out miniatures.
        """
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
        except Exception as error:
            # With a single float dtype the call is probably valid: the dummies' values are to
            # blame, or only a GPU has the kernel. That is assumed only if no real run can tell.
            is_elsewhere = self._trial_device(call) != self._home
            lacks_kernel = is_elsewhere and isinstance(error, NotImplementedError)
            if self._could_be_real or not (lacks_kernel or _has_one_float_dtype(call)):
                raise
            return result
        return result if shares_memory else self._laid_out_as(call, real, operands)

    def _checked_without_dummies(self, call: OpCall, result: Any, shares_memory: bool) -> Any:
        """Return the result of a call that is too large for dummies.

        The meta kernel is trusted for views, and for an op whose entry says that it is exact. On
        other layouts than row-major, such an op is tried on larger miniatures. Any other call needs
        a real run, if one is possible.
        """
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
        """Return meta tensors laid out like `real`, the kernel's result on these dummies."""
        recipe = Recipe.of(real, operands)
        if recipe is None:
            raise NeedsValues(f"the result of {call.op.name} shares memory in an unusual way")
        return recipe.follow(call.tensors)

    def _without_meta_kernel(self, call: OpCall, error: Exception) -> Any:
        """Return the result of a call that the meta kernel alone cannot answer, or else raise.

        The kernel may only lack values that the run has, such as those of the mask in `x[mask]`, so
        the op is first tried with its real operands left real. If that fails, a wrong call raises
        torch's own error, and a valid one raises `NeedsValues`.

        Args:
            error: The meta kernel's exception.
        """
        skipped = [
            tensor.is_meta or value.memory.is_skipped or at in call.signature.written
            for at, (tensor, value) in enumerate(zip(call.tensors, call.values, strict=True))
        ]
        if not all(skipped) and call.op.is_builtin:
            try:  # A real operand, such as a mask, may decide the shape.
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
        """Run the op with `substitute(tensor, position)` in place of each operand.

        Returns the result and the substitutes.
        """
        operands = [substitute(tensor, at) for at, tensor in enumerate(call.tensors)]
        remaining = iter(operands)
        args, kwargs = nested.map_operands((call.args, call.kwargs), lambda _: next(remaining))
        return call.func(*args, **kwargs), operands

    def _trial_device(self, call: OpCall) -> torch.device:
        """Return the device for a call's miniatures and dummies: the CPU, if it may take indices.

        Zeros alone are not enough. An index may be a Python list or have known values, and some
        kernels assert on other integers, such as offsets or the count of a mask.
        """
        takes_indices = call.op.values.check_indices or not (
            call.op.shapes.broadcasts or all(spec.is_floating for spec in call.specs)
        )
        return _CPU if takes_indices else self._home

    def _dummy(self, call: OpCall, tensor: Tensor, at: int) -> Tensor:
        """Return a real tensor with an operand's layout, and its values if they are known integers.

        Otherwise the dummy holds ones, or zeros if it could be an index.
        """
        memory = torch.empty(_span(tensor), dtype=tensor.dtype, device=self._trial_device(call))
        is_floating = call.values[at].spec.is_floating
        dummy = memory.fill_(is_floating or call.op.shapes.broadcasts).as_strided(
            tensor.shape, tensor.stride()
        )
        if _is_known_integer(tensor, call.values[at]):
            memory.copy_(tensor.as_strided(memory.shape, (1,)))
        return dummy


def _with_tensors(result: Any, tensors: Sequence[Tensor | None]) -> Any:
    """Return a copy of a nested result with these tensors in place of its own, in order."""
    remaining = iter(tensors)
    return nested.replace(result, lambda _: next(remaining))


def _span(tensor: Tensor) -> int:
    """Return how many elements of storage a tensor covers, from its first to its last."""
    ends = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in ends) if tensor.numel() else 0


def _is_dense(item: Any) -> bool:
    return (
        type(item) in (Tensor, nn.Parameter)
        and item.layout is torch.strided
        and not item.is_quantized
    )


def _was_meta_before_run(tensor: Tensor, value: Value) -> bool:
    return tensor.is_meta and value.memory.creator is None


def _is_known_integer(tensor: Tensor, value: Value) -> bool:
    """Tell whether a tensor holds integers or booleans whose true values are available."""
    return not (value.spec.is_floating or tensor.is_meta or value.memory.is_stale)


def _may_be_index(call: OpCall, at: int) -> bool:
    """Tell whether an operand holds integers, in an op that is not elementwise."""
    spec = call.specs[at]
    return not (spec.is_floating or spec.dtype is torch.bool or call.op.shapes.broadcasts)


def _has_one_float_dtype(call: OpCall) -> bool:
    """Tell whether all operands have the same float dtype, apart from checked indices."""
    has_index = call.op.values.check_indices is not None
    dtypes = {spec.dtype for spec in call.specs if not (has_index and spec.dtype is torch.long)}
    return len(dtypes) == 1 and call.specs[0].is_floating
