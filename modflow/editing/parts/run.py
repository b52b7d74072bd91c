"""One call of an extracted module: skipping calls, supplying inputs and collecting outputs."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from modflow.editing.parts import absent, hooks
from modflow.editing.parts.absent import Absence, Absent, Missing, ResultCache, UnknownSize
from modflow.editing.parts.hooks import CallHook, Point
from modflow.errors import ModflowError
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.recording import call_site
from modflow.tracing.replay import Template, rebuild


class _Finished(BaseException):
    """All outputs are there. It is no `Exception`, so that the model does not catch it."""


class Run:
    """Owns the state of one call of the model's `forward`."""

    def __init__(
        self,
        own_hooks: set[CallHook],
        count: int,
        given: Mapping[str, Any],
        answers: Mapping[str, Any],
        cache: ResultCache,
    ) -> None:
        self.hooks, self.absence = own_hooks, Absence(answers, cache)
        self.results: dict[str, Any] = {}
        self.supplied: set[str] = set()
        self._waiting: dict[CallHook, list[Point]] = {}
        self._count, self._given, self._cache = count, given, cache
        self._calls: Counter[CallHook] = Counter()
        self._stack: list[CallHook] = []

    def start(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        outer = hooks.active.run, absent.active.absence
        try:
            hooks.active.run, absent.active.absence = self, self.absence
            call_site.call_model(model, args, kwargs)
        except _Finished:
            pass
        finally:
            hooks.active.run, absent.active.absence = outer
            self.absence.close()

    def call(self, hook: CallHook, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self._calls[hook] += 1
        points = [point for point in hook.points if point.number == self._calls[hook]]
        self.absence.surprises += bool(hook.points)  # a remembered caller would not get here
        whole = [point for point in points if point.op is None]
        self._stack.append(hook)
        try:
            if len(whole) < len(points):
                result = self._watch_ops(points, partial(forward, *args, **kwargs))
            elif hook.is_skipped or any(point.is_input for point in whole):
                result = self._skip(hook, module, forward, args, kwargs, is_given=bool(whole))
            else:
                result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        if hook.has_hooks:
            self._waiting[hook] = whole
            return result
        return self.finish(whole, result)

    def after_user_hooks(self, hook: CallHook, result: Any) -> Any:
        return self.finish(self._waiting.pop(hook, []), result)

    def finish(self, points: Sequence[Point], result: Any) -> Any:
        """Handle the result at these points, and return the one that the caller is to get."""
        for point in sorted(points, key=lambda point: not point.is_input):
            if point.is_input:
                result = self._supply(point, result)
            else:
                self._collect(point, result)
        return result

    def _supply(self, point: Point, expected: Any) -> Any:
        given = copied(self._given[point.name], Tensor.clone)  # the model may write to it
        before, after = (nested.tensors_in(each, objects=False) for each in (expected, given))
        if len(before) != len(after) or isinstance(given, Tensor) != isinstance(expected, Tensor):
            raise ModflowError(
                f"{point.name!r} returns a {type(expected).__name__} of {len(before)} tensors, and "
                f"was given as a {type(given).__name__} of {len(after)}. Pass its whole result."
            )
        for old, new in zip(before, after, strict=True):
            if absent.spec_of(old)[0] != new.shape:
                if self.absence.size_was_read or type(old) is not Absent:
                    raise UnknownSize
                self.absence.sizes_are_wrong = True
            if type(old) is Absent and old.value is None:
                old.value = new  # for whoever else holds it
        self.supplied.add(point.name)
        return given

    def _collect(self, point: Point, result: Any) -> None:
        if point.label is not None:
            found = (keys for keys, _ in nested.results(result))
            keys = next((keys for keys in found if nested.label(keys) == point.label), None)
            if keys is None:
                return
            result = nested.pick(result, keys)
        tensors = nested.tensors_in(result)
        if sources := reduce(or_, map(self.absence.sources_of, tensors), 0):
            raise Missing(sources)
        is_last = len(self.results) + 1 == self._count
        if not is_last or Absent in map(type, tensors):  # later ops may write to it
            result = copied(result, lambda tensor: absent.supplied(tensor).clone())
        self.results[point.name] = result
        if is_last and getattr(torch.compiler, "is_exporting", bool)():
            self.absence.skipping += 1  # `torch.export` cannot leave a module by an exception
        elif is_last:
            raise _Finished

    def _skip(
        self,
        hook: CallHook,
        module: nn.Module,
        forward: Any,
        args: Any,
        kwargs: Any,
        *,
        is_given: bool,
    ) -> Any:
        """Run a call whose values are not needed. If it is pure, its result is remembered."""
        absence, tensors = self.absence, list[Tensor]()
        arguments = _key((*args, *kwargs.items()), tensors)
        key = hook, module.training, torch_compat.autocast_state(), arguments
        sources = reduce(or_, map(absence.sources_of, tensors), 0)
        if arguments is not None and (known := self._cache.get(key)):
            return absent.renewed(known[0], known[1] | sources)

        surprises, assumed, state = absence.surprises, absence.assumed, vars(module).copy()
        size_reads = absence.skipped_size_reads
        absence.skipping, absence.assumed = absence.skipping + 1, 0
        try:
            result = forward(*args, **kwargs)
        finally:
            absence.skipping -= 1
        own_assumed, absence.assumed = absence.assumed, absence.assumed | assumed
        made = nested.tensors_in(result)
        is_changed = any(state.get(name) is not item for name, item in vars(module).items())
        is_all_absent = all(map(absence.sources_of, made)) and not nested.has_numbers(result)
        if is_changed or not (is_all_absent or is_given):
            # Attributes, numbers and ordinary tensors carry onward what it learned.
            if own_assumed and not absence.skipping:
                raise Missing(own_assumed)
            if absence.skipped_size_reads > size_reads:
                absence.note_size_read()
        for tensor in made:
            if type(tensor) is Absent and tensors and tensor.spec == absent.spec_of(tensors[0]):
                tensor.sources &= ~absent.UNSIZED | sources
        absence.surprises += is_changed
        is_pure = absence.surprises == surprises and arguments is not None
        is_new = not any(tensor is item for tensor in made for item in tensors)
        if is_pure and is_new and is_all_absent and _key(result, []) is not None:
            own = reduce(or_, map(absence.sources_of, made), 0)
            self._cache[key] = absent.renewed(result, 0), own
        return result

    def _watch_ops(self, points: Sequence[Point], forward: Callable[[], Any]) -> Any:
        depth, counts = len(self._stack), Counter[str]()

        def after(op: ops.Op, result: Any) -> Any:
            if len(self._stack) > depth or op.is_metadata or op.is_value_read:
                return result
            counts[op.name] += 1
            return self.finish([p for p in points if p.op == (op.name, counts[op.name])], result)

        watcher = _OpWatcher(after)
        try:
            watcher.__enter__()  # type: ignore[no-untyped-call]
            return forward()
        finally:
            torch_compat.remove_function_mode(watcher)


class _OpWatcher(TorchFunctionMode):
    def __init__(self, after: Callable[[ops.Op, Any], Any]) -> None:
        self._after = after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._after(ops.lookup(func), func(*args, **(kwargs or {})))


def copied(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value of any form with each of its tensors changed."""
    tensors = list({id(tensor): tensor for tensor in nested.tensors_in(value)}.values())
    if isinstance(value, Tensor):
        return change(value)
    if not tensors:
        return copy.copy(value) if type(value) in (list, dict, set) else value
    return rebuild(Template(value, tensors), *map(change, tensors))


def _key(value: Any, tensors: list[Tensor]) -> Hashable | None:
    """What a skipped call's result follows from. None if it could change this, or count by it."""
    kind = type(value)
    if kind in nested.LITERALS:
        return kind.__name__, value
    if isinstance(value, Tensor):
        tensors.append(value)
        spec = absent.spec_of(tensor := absent.supplied(value))
        is_count = not (spec[1].is_floating_point or spec[1] is torch.bool)
        return None if is_count and type(tensor) is not Absent else (type(tensor) is Absent, spec)
    if kind is not tuple and kind is not torch.Size:
        tensors += nested.tensors_in(value, objects=False)
        return None
    items = [_key(item, tensors) for item in value]
    return None if None in items else tuple(items)
