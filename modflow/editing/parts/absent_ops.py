"""Carries out ops on absent tensors, and tracks what the model's Python code learns from them.

An op that needs the values of an absent operand gives an absent result, whose shape comes from a
shape rule or a meta kernel. The harder cases are those in which something reaches Python. They
depend on whether the running code is needed, or lies inside a skipped call. For an absent `x`:

    op                      in needed code                    inside a skipped call
    x + 1                   an absent tensor                  the same
    x.shape, zeros_like(x)  real; sets `size_was_read`        real; adds to `skipped_size_reads`
    if x.any(): ...         raises `ValuesNeeded`             the traced answer is assumed
    assert x.any()          the traced answer, for now        the same
    buffer.add_(x)          `buffer` is absent from then on   the same

`run.py` uses these notes to decide whether skipping a call was safe, and whether to cache it.
`trials.py` tests afterwards whether a read that looked like a mere check was one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modflow.editing.parts.absent import (
    QUANTIZED,
    UNKNOWN_SHAPE,
    Absent,
    ValuesNeeded,
    WrongPlaceholderSize,
    resolve,
    spec_of,
    with_sources,
)
from modflow.editing.parts.indices import check_indices
from modflow.errors import ModflowError
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.modules.writes import is_about_gradients
from modflow.tracing.recording import call_site
from modflow.tracing.runners import meta_kernels

_MAX_CACHE_ENTRIES = 20_000


class ResultCache(dict[Hashable, Any]):
    """What a part keeps between its calls, so that skipping is cheap from the second call on.

    It holds the absent results of ops and of skipped calls, and the sizes that a tail has found.
    """

    def trim(self) -> None:
        """Empty the cache if it has grown too large, as it does when input sizes keep changing."""
        if len(self) > _MAX_CACHE_ENTRIES:
            self.clear()


class AbsentExecutor:
    """Carries out the ops on absent tensors for one run of a part.

    Args:
        answers: What each value read gave in the trace, by `answer_key`.
        cache: The part's cache.
        verdicts: What the part's trials have found so far.
    """

    def __init__(
        self, answers: Mapping[str, Any], cache: ResultCache, verdicts: Mapping[Hashable, bool]
    ) -> None:
        # The untested checks that got the traced answer, each with what to raise if it is none.
        self.assumed_checks: dict[str, ValuesNeeded] = {}
        self.skip_depth = 0  # how many skipped calls the running code lies in
        self.size_was_read = False  # Needed code has used the size of an absent tensor.
        self.skipped_size_reads = 0  # how often skipped code has done so
        self.sizes_are_wrong = (
            False  # A tail's input has another shape than its placeholders led to.
        )
        self.assumed_sources = 0  # Skipped code read tensors with these sources, and got a guess.
        self.side_effects = 0  # A skipped call is cached only if it had none, such as a write.
        self._answers, self._cache, self._verdicts = answers, cache, verdicts
        self._stale = _StaleTensors()
        # By id, the absent tensors whose addresses the running skipped calls have asked for, each
        # with the zeros that were given in its place.
        self.pointed_at: dict[int, tuple[Tensor, Tensor]] = {}

    def close(self) -> None:
        """Stop watching for stale tensors. Call this when the run ends."""
        self.pointed_at.clear()
        if self._stale.storages:
            torch_compat.remove_function_mode(self._stale)

    def sources_of(self, tensor: Tensor) -> int:
        """Return the bits of the weights and inputs that a tensor lacks, or 0 if it lacks none."""
        if type(tensor) is Absent:
            return tensor.sources if tensor.value is None else 0
        return self._stale.sources_of(tensor) if self._stale.storages else 0

    def sources_of_all(self, tensors: Iterable[Tensor]) -> int:
        """Return the union of the sources that these tensors lack."""
        return reduce(or_, map(self.sources_of, tensors), 0)

    def note_size_read(self, sources: int = 0) -> None:
        """Note that code used the size of an absent tensor with these sources.

        If that code is needed and the size cannot be trusted, this stops the run.
        """
        if self.skip_depth:
            self.skipped_size_reads += 1
            return
        if sources & UNKNOWN_SHAPE:
            raise ValuesNeeded(sources, call_site.users_line())
        if self.sizes_are_wrong:
            raise WrongPlaceholderSize
        self.size_was_read = True

    def apply(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of an op that has at least one absent operand."""
        op = ops.lookup(func)
        signature, tensors = ops.signature_of(op, args, kwargs)
        if any(type(tensor) is Absent and tensor.value is not None for tensor in tensors):
            args, kwargs = nested.map_operands((args, kwargs), resolve)
            return func(*args, **kwargs)
        with torch_compat.no_function_modes():
            if op.kind is ops.Kind.TEXT:
                return repr(args[0])
            if op.is_metadata:
                if op.kind is ops.Kind.SIZE or op.name == "stride":
                    self.note_size_read(self.sources_of(tensors[0]))
                return func(*args, **kwargs)
            used = (*signature.read, *signature.written)
            sources = self.sources_of_all([tensors[at] for at in used])
            if op.values.asserts:
                return None
            if _is_asked_for_flattening(op):
                return 0  # That method leaves weights alone if two have the same address.
            if op.is_value_read:
                return self._answer_value_read(op, func, args, kwargs, sources)
            if sources:
                return self._absent_result(signature, func, args, kwargs, tensors, sources)
        # The op takes only a shape, a dtype or a device from its absent operands, as `view_as`
        # does. So it can run for real, with zeros in their places.
        if not op.shapes.changes_device:
            self.note_size_read(self.sources_of_all(tensors))
        args, kwargs = nested.map_operands((args, kwargs), _zeros_if_absent)
        return func(*args, **kwargs)

    def _answer_value_read(
        self, op: ops.Op, func: Any, args: Any, kwargs: Any, sources: int
    ) -> Any:
        """Return an answer for a value read such as `item()`, or raise if it must be the true one.

        A read that looks like a mere check gets the traced answer, unless a trial has shown that it
        is none. Skipped code gets the traced truth value, or else the answer for zeros.
        """
        line = call_site.users_line()
        key = answer_key(line, op)
        verdict = self._verdicts.get(verdict_key(key))
        if key in self._answers and verdict is not False and call_site.is_only_a_check():
            if verdict is None:
                self.assumed_checks[key] = ValuesNeeded(sources, line)
            return self._answers[key]
        if not self.skip_depth:
            raise ValuesNeeded(sources, line)
        self.assumed_sources |= sources
        if key in self._answers and op.kind is ops.Kind.TRUTH:
            return self._answers[key]
        if op.kind is ops.Kind.POINTER:  # A kernel is about to use the memory, so it must stay.
            if id(absent := args[0]) not in self.pointed_at:
                self.pointed_at[id(absent)] = absent, _zeros_if_absent(absent).detach().clone()
            return func(self.pointed_at[id(absent)][1])
        return _run_on_zeros(func, args, kwargs)

    def _absent_result(
        self,
        signature: ops.Signature,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: Sequence[Tensor],
        sources: int,
    ) -> Any:
        """Return the result of an op that needs absent values, and note its in-place writes."""
        op = signature.op
        key = signature, tuple(map(spec_of, tensors)), torch_compat.autocast_state()
        result = self._cache.get(key)
        if result is None:
            is_sized_by_values = _is_sized_by_values(signature, tensors)
            if is_sized_by_values:
                self.side_effects += 1  # The shape is made up, so no caller may be cached either.
                result, sources = _run_on_zeros(func, args, kwargs), sources | UNKNOWN_SHAPE
            else:
                result = _infer_result(signature, func, args, kwargs, tensors)
            if type(result) in (bool, int, float) and op.may_return_a_value:
                return self._answer_value_read(op, func, args, kwargs, sources)
            result = nested.replace(result, lambda tensor: Absent(spec_of(tensor), 0))
            if not is_sized_by_values:
                self._cache[key] = result
        for at in signature.written:
            self._note_write(tensors[at], sources)
        if signature.written and type(result) is Absent:
            target = tensors[signature.written[0]]
            if spec_of(target) == result.spec:
                return target  # An in-place op returns the tensor that it wrote to.
        return with_sources(result, sources)

    def _note_write(self, target: Tensor, sources: int) -> None:
        """Note that `target` lacks these sources, since a write to it was not carried out."""
        if type(target) is Absent:
            target.sources |= sources & ~UNKNOWN_SHAPE
            return
        self.side_effects += 1
        if not self._stale.storages:  # The mode slows every op, so it starts only when needed.
            self._stale.__enter__()  # type: ignore[no-untyped-call]
        self._stale.storages[torch_compat.storage_of(target)] = sources & ~UNKNOWN_SHAPE


class _OutsideARun(AbsentExecutor):
    """Handles an absent tensor while no part is running.

    Only a checkpoint that recomputes a skipped call has a right to one then.
    """

    def __init__(self) -> None:
        super().__init__(answers={}, cache=ResultCache(), verdicts={})

    def apply(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = nested.tensors_in((args, kwargs), objects=False)
        op = ops.lookup(func)
        if is_about_gradients(op):  # A model's own `train` may freeze all of its weights.
            return None if op.spelling.attribute else tensors[0]
        is_allowed = torch_compat.is_in_backward() or op.is_metadata or _is_asked_for_flattening(op)
        with suppress(ValuesNeeded):
            if is_allowed or not self.sources_of_all(tensors):
                return super().apply(func, args, kwargs)
        raise ModflowError(
            "This tensor has no values: it comes from code that a module from extract skipped. "
            "Clear the cache that holds it, or add the layer that makes it to the part's outputs."
        )


Absent.outside_a_run = _OutsideARun


class _StaleTensors(TorchFunctionMode):
    """Treats real tensors as absent once a write to their memory was left out.

    It goes by storage, so that views of such a tensor are covered too.
    """

    def __init__(self) -> None:
        self.storages: dict[Any, int] = {}  # the sources that each stale storage lacks

    def sources_of(self, tensor: Tensor) -> int:
        with torch_compat.no_function_modes():
            is_real = type(tensor) is not Absent
            return self.storages.get(torch_compat.storage_of(tensor), 0) if is_real else 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def absent_if_stale(tensor: Tensor) -> Tensor:
            sources = self.sources_of(tensor)
            return Absent(spec_of(tensor), sources) if sources else tensor

        if any(map(self.sources_of, nested.tensors_in((args, kwargs), objects=False))):
            args, kwargs = nested.map_operands((args, kwargs), absent_if_stale)
        return func(*args, **(kwargs or {}))


def answer_key(line: str, op: ops.Op) -> str:
    """Return the key under which a value read's traced answer is kept. Saved parts hold these."""
    return f"{line} {op.name}"


def verdict_key(key: str) -> Hashable:
    """Return the key among a part's verdicts that tells whether a value read is a mere check."""
    return "is a check", key


def _is_asked_for_flattening(op: ops.Op) -> bool:
    """Tell whether an RNN on CUDA asks for a weight's address, in `flatten_parameters`."""
    return op.kind is ops.Kind.POINTER and call_site.is_in_an_rnn()


def _is_sized_by_values(signature: ops.Signature, tensors: Sequence[Tensor]) -> bool:
    """Tell whether tensor values decide the result's shape, as in `x[mask]` and `x[:length]`."""
    decides_shape = signature.op.values.decide_shape
    return bool((decides_shape and decides_shape(signature.named(tensors))) or signature.sizes)


def _infer_result(
    signature: ops.Signature, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]
) -> Any:
    """Return tensors with the shapes, dtypes and devices of an op's results."""
    specs = list(map(spec_of, tensors))
    dtypes = (item for item in (*args, *kwargs.values()) if type(item) is torch.dtype)
    is_autocast = torch_compat.autocast_state() and not signature.op.shapes.changes_device
    if is_autocast or not QUANTIZED.isdisjoint((specs[0][1], *dtypes)):
        return _run_on_zeros(func, args, kwargs)  # Meta kernels support neither of the two.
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
        return _run_on_zeros(func, args, kwargs)
    return nested.replace(result, lambda each: Absent((tuple(each.shape), each.dtype, device), 0))


def _zeros_if_absent(tensor: Tensor) -> Tensor:
    if type(tensor) is not Absent:
        return tensor
    shape, dtype, device = tensor.spec
    if dtype in QUANTIZED:
        return torch.quantize_per_tensor(torch.zeros(shape, device=device), 1.0, 0, dtype)
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _run_on_zeros(func: Any, args: Any, kwargs: Any) -> Any:
    """Return the real kernel's result, with zeros in the places of absent operands.

    The kernel gets copies of all its operands, since it may write to them.
    """
    args, kwargs = nested.map_operands(
        (args, kwargs), lambda tensor: _zeros_if_absent(tensor).detach().clone()
    )
    check_indices(func, args, kwargs)
    return func(*args, **kwargs)
