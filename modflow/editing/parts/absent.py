"""Tensors that have a shape but no values, and what ops make of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modflow.saved import Reference
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.recording import call_site
from modflow.tracing.runners import meta_kernels

Spec = tuple[tuple[int, ...], torch.dtype, torch.device]
UNSIZED = 1  # in `sources`: the shape too depends on absent values
_QUANTIZED = frozenset({torch.quint8, torch.qint8, torch.qint32})
_MOST_REMEMBERED = 20_000


class Absent(Tensor):
    """Stands for a weight that was left out, an input that was not given, or what comes of them.

    `sources` has a bit for each of those. `value` is set once the caller has supplied the tensor.
    """

    spec: Spec
    sources: int
    value: Tensor | None = None

    def __new__(cls, spec: Spec, sources: int) -> Absent:
        shape, dtype, device = spec
        dtype = torch.uint8 if dtype in _QUANTIZED else dtype  # those cannot be without values
        self: Absent = torch_compat.tensor_without_storage(cls, shape, dtype, device)
        self.spec, self.sources = spec, sources
        return self

    def __init__(self, spec: Spec, sources: int) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (active.absence or Absence({}, ResultCache())).apply(func, args, kwargs or {})

    # TorchScript and extensions come this way.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Reference(Absent), (self.spec, self.sources)

    def __deepcopy__(self, memo: Any) -> Absent:
        return Absent(self.spec, self.sources)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<absent tensor of shape {self.spec[0]}>"


class Missing(BaseException):
    """Absent values were needed. It is no `Exception`, so that the model does not catch it."""

    def __init__(self, sources: int, line: str = "") -> None:
        self.sources, self.line = sources, line


class UnknownSize(BaseException):
    """The size of an absent tensor was read, and is known to be wrong."""


class ResultCache(dict[Hashable, Any]):
    """Results that were worked out in earlier calls of a part."""

    def __init__(self) -> None:
        pass

    def trim(self) -> None:
        if len(self) > _MOST_REMEMBERED:
            self.clear()


class Absence:
    """Carries out the ops on absent tensors for one run, and knows what Python learned from them.

    `answers` has what each line got when it read values in the trace.
    """

    def __init__(self, answers: Mapping[str, Any], cache: ResultCache) -> None:
        self.skipping = 0  # how many calls are running whose results are not needed
        self.size_was_read = False  # by code that is needed
        self.skipped_size_reads = 0
        self.sizes_are_wrong = False
        self.assumed = 0  # the sources of the values that skipped code was only assumed to read
        self.surprises = 0  # counts what a remembered result would not repeat
        self._answers, self._cache = answers, cache
        self._written = _WrittenTo()

    def close(self) -> None:
        if self._written.storages:
            torch_compat.remove_function_mode(self._written)

    def sources_of(self, tensor: Tensor) -> int:
        if type(tensor) is Absent:
            return tensor.sources if tensor.value is None else 0
        return self._written.sources_of(tensor) if self._written.storages else 0

    def note_size_read(self, sources: int = 0) -> None:
        if self.skipping:
            self.skipped_size_reads += 1
        else:
            if sources & UNSIZED:
                raise Missing(sources, call_site.users_line())
            if self.sizes_are_wrong:
                raise UnknownSize
            self.size_was_read = True

    def apply(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        op = ops.lookup(func)
        signature, tensors = ops.signature_of(op, args, kwargs)
        if any(type(tensor) is Absent and tensor.value is not None for tensor in tensors):
            args, kwargs = nested.map_operands((args, kwargs), supplied)
            return func(*args, **kwargs)
        with torch_compat.no_function_modes():
            if op.kind is ops.Kind.TEXT:
                return repr(args[0])
            if op.is_metadata:
                if op.kind is ops.Kind.SIZE:
                    self.note_size_read(self.sources_of(tensors[0]))
                return func(*args, **kwargs)
            sources = 0
            for at in (*signature.read, *signature.written):
                sources |= self.sources_of(tensors[at])
            if op.values.asserts:
                return None
            if op.is_value_read:
                return self._read_values(op, func, args, kwargs, sources)
            if sources:
                return self._without_values(signature, func, args, kwargs, tensors, sources)
        if not op.shapes.changes_device:
            self.note_size_read(UNSIZED & max(map(self.sources_of, tensors)))
        args, kwargs = nested.map_operands((args, kwargs), _zeros_if_absent)
        return func(*args, **kwargs)

    def _read_values(self, op: ops.Op, func: Any, args: Any, kwargs: Any, sources: int) -> Any:
        line = call_site.users_line()
        key = answer_key(line, op)
        if key in self._answers and call_site.is_only_a_check():
            return self._answers[key]
        if not self.skipping:
            raise Missing(sources, line)
        self.assumed |= sources
        if key in self._answers and op.kind is ops.Kind.TRUTH:
            return self._answers[key]
        return _on_zeros(func, args, kwargs)

    def _without_values(
        self,
        signature: ops.Signature,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: Any,
        sources: int,
    ) -> Any:
        op = signature.op
        key = signature, tuple(map(spec_of, tensors)), torch_compat.autocast_state()
        result = self._cache.get(key)
        if result is None:
            by_values = op.values.decide_shape and op.values.decide_shape(signature.named(tensors))
            if by_values or signature.sizes:
                self.surprises += 1
                result, sources = _on_zeros(func, args, kwargs), sources | UNSIZED
            else:
                result = _result_like(signature, func, args, kwargs, tensors)
            if type(result) in (bool, int, float) and op.may_return_a_value:
                return self._read_values(op, func, args, kwargs, sources)
            result = nested.replace(result, lambda tensor: Absent(spec_of(tensor), 0))
            if not (by_values or signature.sizes):
                self._cache[key] = result
        for at in signature.written:
            self._write(tensors[at], sources)
        if signature.written and type(result) is Absent:
            target = tensors[signature.written[0]]
            if spec_of(target) == result.spec:
                return target
        return renewed(result, sources)

    def _write(self, target: Tensor, sources: int) -> None:
        if type(target) is Absent:
            target.sources |= sources & ~UNSIZED
            return
        self.surprises += 1
        if not self._written.storages:
            self._written.__enter__()  # type: ignore[no-untyped-call]
        self._written.storages[torch_compat.storage_of(target)] = sources & ~UNSIZED


class _WrittenTo(TorchFunctionMode):
    """Has ordinary tensors count as absent once a write to their memory was skipped."""

    def __init__(self) -> None:
        self.storages: dict[Any, int] = {}

    def sources_of(self, tensor: Tensor) -> int:
        with torch_compat.no_function_modes():
            is_plain = type(tensor) is not Absent
            return self.storages.get(torch_compat.storage_of(tensor), 0) if is_plain else 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def as_absent(tensor: Tensor) -> Tensor:
            sources = self.sources_of(tensor)
            return Absent(spec_of(tensor), sources) if sources else tensor

        if any(map(self.sources_of, nested.tensors_in((args, kwargs), objects=False))):
            args, kwargs = nested.map_operands((args, kwargs), as_absent)
        return func(*args, **(kwargs or {}))


class _Active(threading.local):
    absence: Absence | None = None


active = _Active()


def answer_key(line: str, op: ops.Op) -> str:
    return f"{line} {op.name}"


def spec_of(tensor: Tensor) -> Spec:
    if type(tensor) is Absent:
        return tensor.spec
    return tuple(tensor.shape), tensor.dtype, tensor.device


def supplied(tensor: Tensor) -> Tensor:
    return tensor.value if type(tensor) is Absent and tensor.value is not None else tensor


def renewed(result: Any, sources: int) -> Any:
    """A result of absent tensors, with new ones in their places."""
    return nested.replace(result, lambda tensor: Absent(tensor.spec, sources))


def _result_like(
    signature: ops.Signature, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]
) -> Any:
    """Return tensors with the shapes, dtypes and devices of an op's results."""
    specs = list(map(spec_of, tensors))
    dtypes = (item for item in (*args, *kwargs.values()) if type(item) is torch.dtype)
    is_cast = torch_compat.autocast_state() and not signature.op.shapes.changes_device
    if is_cast or not _QUANTIZED.isdisjoint((specs[0][1], *dtypes)):
        return _on_zeros(func, args, kwargs)  # Meta kernels know neither autocast nor quantization.
    metas = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, _ in specs]
    devices = {id(meta): device for meta, (_, _, device) in zip(metas, specs, strict=True)}
    meta_args, meta_kwargs = signature.spelled(metas, lambda item: item)
    try:
        if signature.op.shapes.changes_device:
            result, device = meta_kernels.moved(
                signature.op, func, meta_args, meta_kwargs, lambda meta: devices[id(meta)]
            )
        else:
            device = meta_kernels.result_device(kwargs, list(devices.values()))
            result = meta_kernels.from_rule(signature, metas)
            if result is None:
                result = meta_kernels.on_meta(func, meta_args, meta_kwargs, metas)
    except Exception:  # The op has no meta kernel, or the real kernel gives the proper error.
        return _on_zeros(func, args, kwargs)
    return nested.replace(result, lambda each: Absent((tuple(each.shape), each.dtype, device), 0))


def _zeros_if_absent(tensor: Tensor) -> Tensor:
    if type(tensor) is not Absent:
        return tensor
    shape, dtype, device = tensor.spec
    if dtype in _QUANTIZED:
        return torch.quantize_per_tensor(torch.zeros(shape, device=device), 1.0, 0, dtype)
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _on_zeros(func: Any, args: Any, kwargs: Any) -> Any:
    """Run the real kernel. It gets copies, as it may write to its operands."""
    args, kwargs = nested.map_operands(
        (args, kwargs), lambda x: _zeros_if_absent(x).detach().clone()
    )
    return func(*args, **kwargs)
