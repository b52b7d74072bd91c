"""One run of a part's copy of the model: skips calls, supplies inputs and collects outputs.

The hooks of `hooks.py` hand each hooked module call to the `Run`. For the tail from `a` to `c` of
a model that calls `a`, `b`, `c` and `d`:

    a   is skipped, and its result is replaced with the tensor that the user gave
    b   has no hook, and runs as usual
    c   runs, and its result is collected; an exception then ends `forward`
    d   is never reached

To *skip* a call is to run its code on absent tensors, since the code after it may need the shape
of its result. That absent result is cached, so later runs with these shapes do not enter the call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from ubelt import group_items

from modflow.editing import models
from modflow.editing.parts import absent, checkpoints, hooks
from modflow.editing.parts.absent import Absent, ValuesNeeded, WrongPlaceholderSize
from modflow.editing.parts.absent_ops import AbsentExecutor, ResultCache
from modflow.editing.parts.arguments import CallersArguments
from modflow.editing.parts.hooks import CallHook, Point
from modflow.editing.parts.indices import IndexGuard
from modflow.errors import ModflowError
from modflow.tracing import nested, ops, torch_compat
from modflow.tracing.modules import intercept
from modflow.tracing.recording import call_site
from modflow.tracing.recording.limits import EarlyExit
from modflow.wording import plural


class Call(NamedTuple):
    """What one run is given."""

    given: Mapping[str, Any]  # a tail's inputs by name
    args: Sequence[Any]  # for the model
    kwargs: Mapping[str, Any]


class Run:
    """Owns the state of one call of the model's `forward`.

    Args:
        entry: The module to call.
        own_hooks: The part's hooks. Those of any other part pass their calls straight through.
        output_count: The number of outputs after which the run stops.
        cache: The part's cache.
    """

    def __init__(
        self,
        entry: nn.Module,
        executor: AbsentExecutor,
        *,
        own_hooks: set[CallHook],
        output_count: int,
        cache: ResultCache,
    ) -> None:
        self.hooks, self.executor = own_hooks, executor
        self.results: dict[str, Any] = {}  # the outputs collected so far, by name
        self.supplied: set[str] = set()  # the names of the inputs that were put in so far
        self.at_cut: Callable[[], None] | None = None  # is called once all inputs are put in
        self._entry, self._output_count, self._cache = entry, output_count, cache
        self._points: dict[tuple[CallHook, int], list[Point]] = {}  # by which call they lie in
        for hook in own_hooks:
            for point in hook.points:
                self._points.setdefault((hook, point.number), []).append(point)
        self._awaiting_user_hooks: dict[CallHook, list[Point]] = {}
        self._call_counts: Counter[CallHook] = Counter()
        self._stack: list[CallHook] = []  # the hooked calls that are running
        self._stop_guarding: Callable[[], None] = lambda: None
        self._has_gradients = torch.is_grad_enabled()
        self._without_gradient: dict[str, bool] = {}  # whether each such point is an input

    def start(
        self, call: Call, callers: CallersArguments | None = None, *, guards_indices: bool = False
    ) -> None:
        """Call the model, until it returns or `results` has every output.

        Args:
            callers: Those arguments that the caller will go on using. If the run fails, or leaves
                an absent tensor in one of them, they are put back as they were.
            guards_indices: Whether to check each index up to the cut, because the placeholders
                may have sizes that do not fit the other arguments.
        """
        self._given, self._callers = call.given, callers
        outer = hooks.active.run, absent.active.executor
        hiding = _HideFromTracer(self.executor) if intercept.is_tracing() else nullcontext()
        try:
            hooks.active.run, absent.active.executor = self, self.executor
            with suppress(EarlyExit), hiding, closing(self.executor), ExitStack() as guarding:
                if guards_indices:  # Left on, the mode would keep the tail from fused kernels.
                    self._stop_guarding = guarding.close
                    guard = IndexGuard().__enter__()  # type: ignore[no-untyped-call]
                    guarding.callback(torch_compat.remove_function_mode, guard)
                call_site.call_model(self._entry, call.args, call.kwargs)
            if callers:
                callers.check(self.executor.sources_of)
        except BaseException:
            if callers:
                callers.restore()
            raise
        finally:
            hooks.active.run, absent.active.executor = outer
        for cut, is_input in self._without_gradient.items():
            for name in self.results if is_input else (cut,):
                self.results[name] = checkpoints.without_backward(self.results[name], cut)

    def call(self, hook: CallHook, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Run or skip one call of a hooked module, and return the result for its caller."""
        self._call_counts[hook] += 1
        points = self._points.get((hook, self._call_counts[hook]), [])
        # No call around this one may be cached, or later runs would not get to these points.
        self.executor.side_effects += bool(hook.points)
        at_result = [point for point in points if point.op is None]
        self._stack.append(hook)
        try:
            if len(at_result) < len(points):
                result = self._watch_ops(points, partial(forward, *args, **kwargs))
            elif hook.is_skipped or any(point.is_input for point in at_result):
                result = self._skip(hook, module, forward, args, kwargs, is_given=bool(at_result))
            else:
                result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        if hook.has_hooks:
            self._awaiting_user_hooks[hook] = at_result
            return result
        return self._handle_points(at_result, result)

    def after_user_hooks(self, hook: CallHook, result: Any) -> Any:
        """Handle the points of a call once the user's forward hooks have settled its result."""
        return self._handle_points(self._awaiting_user_hooks.pop(hook, []), result)

    def _handle_points(self, points: Sequence[Point], result: Any) -> Any:
        """Supply the inputs among these points, then collect the outputs. Returns the result."""
        for point in sorted(points, key=lambda point: not point.is_input):
            if self._has_gradients and checkpoints.loses_gradient(
                is_input=point.is_input, is_op=point.op is not None
            ):
                self._without_gradient[point.name] = point.is_input
            if point.is_input:
                result = self._supply(point, result)
            else:
                self._collect(point, result)
        return result

    def _supply(self, point: Point, expected: Any) -> Any:
        """Return a copy of the user's input for a point, to take the place of `expected`.

        `expected` is what the model made of the placeholders. If its shape is not that of the
        user's input, the placeholders have the wrong size. That does no harm as long as needed
        code uses no size of an absent tensor.
        """
        if self._callers and not self.supplied:
            self._callers.check_at_cut(self.executor.sources_of)
        given = models.map_tensors(self._given[point.name], Tensor.clone)  # The model may write.
        olds, news = (nested.tensors_in(each, objects=False) for each in (expected, given))
        if len(olds) != len(news) or isinstance(given, Tensor) != isinstance(expected, Tensor):
            raise ModflowError(
                f"{point.name!r} returns {_describe(expected)}, but this part was given "
                f"{_describe(given)} in its place. Pass its whole result."
            )
        for old, new in zip(olds, news, strict=True):
            if absent.spec_of(old)[0] != new.shape:
                if self.executor.size_was_read or type(old) is not Absent:
                    raise WrongPlaceholderSize
                self.executor.sizes_are_wrong = True
            if type(old) is Absent and old.value is None:
                old.value = new  # The model may have stored `old` somewhere, as in a list.
        self.supplied.add(point.name)
        if len(self.supplied) == len(self._given):
            self._stop_guarding()
            if self.at_cut:
                self.at_cut()
        return given

    def _collect(self, point: Point, result: Any) -> None:
        """Store the output at a point in `results`, and end the run if it was the last one."""
        if point.label is not None:
            found = (keys for keys, _ in nested.results(result))
            keys = next((keys for keys in found if nested.label(keys) == point.label), None)
            if keys is None:
                return
            result = nested.pick(result, keys)
        tensors = nested.tensors_in(result)
        if sources := self.executor.sources_of_all(tensors):
            raise ValuesNeeded(sources)
        is_last = len(self.results) + 1 == self._output_count
        is_exporting = torch_compat.is_exporting()
        # Later ops may write to an output in place, and the user must not get an `Absent`.
        if not is_last or is_exporting or Absent in map(type, tensors):
            result = models.map_tensors(result, lambda tensor: absent.resolve(tensor).clone())
        self.results[point.name] = result
        if is_last and is_exporting:
            # `torch.export` cannot leave a module by an exception, so the rest runs as skipped.
            self.executor.skip_depth += 1
        elif is_last:
            raise EarlyExit(result)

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
        """Return the result of a call whose values are not needed, from the cache if possible.

        `is_given` says that one of the tail's inputs is about to replace the result.
        """
        executor, operands = self.executor, list[Tensor]()
        arguments_key = _cache_key((*args, *kwargs.items()), operands)
        key = hook, module.training, torch_compat.autocast_state(), arguments_key
        sources = executor.sources_of_all(operands)
        if arguments_key is not None and (cached := self._cache.get(key)):
            result, own_sources = cached
            return absent.with_sources(result, own_sources | sources)

        with _SkippedCall(executor, module) as call, intercept.untraced():
            result = forward(*args, **kwargs)
        tensors = nested.tensors_in(result)
        is_all_absent = all(map(executor.sources_of, tensors)) and not nested.has_numbers(result)
        if call.did_set_attributes or not (is_all_absent or is_given):
            call.pass_reads_to_caller()
        _trust_preserved_shapes(tensors, operands, sources)
        is_repeatable = arguments_key is not None and not call.had_side_effects
        if is_repeatable and is_all_absent and _can_be_rebuilt(result, tensors, operands):
            self._cache[key] = absent.with_sources(result, 0), executor.sources_of_all(tensors)
        return result

    def _watch_ops(self, points: Sequence[Point], forward: Callable[[], Any]) -> Any:
        """Return `forward()`, and handle the points that lie at ops directly inside that call."""
        depth, counts = len(self._stack), Counter[str]()
        by_op = group_items(points, lambda point: point.op)

        def after_op(op: ops.Op, result: Any) -> Any:
            if len(self._stack) > depth or op.is_metadata or op.is_value_read:
                return result
            counts[op.name] += 1
            return self._handle_points(by_op.get((op.name, counts[op.name]), ()), result)

        watcher = _OpWatcher(after_op)
        try:
            watcher.__enter__()  # type: ignore[no-untyped-call]
            return forward()
        finally:  # A `with` block would pop the top mode, and the executor may have pushed its own.
            torch_compat.remove_function_mode(watcher)


class _SkippedCall:
    """A context in which code counts as skipped. Afterwards it tells what else that code did."""

    def __init__(self, executor: AbsentExecutor, module: nn.Module) -> None:
        self.did_set_attributes = False  # The code assigned to an attribute of the module.
        self.had_side_effects = False
        self._executor, self._module = executor, module
        self._assumed_sources = 0
        self._attributes_before = vars(module).copy()
        self._side_effects_before = executor.side_effects
        self._size_reads_before = executor.skipped_size_reads
        self._assumed_before = executor.assumed_sources
        self._pointers_before = len(executor.pointed_at)

    def __enter__(self) -> _SkippedCall:
        self._executor.skip_depth += 1
        self._executor.assumed_sources = 0
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        executor, before = self._executor, self._attributes_before
        executor.skip_depth -= 1
        while len(executor.pointed_at) > self._pointers_before:
            executor.pointed_at.popitem()
        if error_type is not None:
            return
        self._assumed_sources = executor.assumed_sources
        executor.assumed_sources |= self._assumed_before
        self.did_set_attributes = any(
            before.get(name) is not item for name, item in vars(self._module).items()
        )
        executor.side_effects += self.did_set_attributes
        self.had_side_effects = executor.side_effects != self._side_effects_before

    def pass_reads_to_caller(self) -> None:
        """Treat the call's reads of absent values and sizes as if its caller had made them.

        This is for a call that leaves something real behind: an attribute, a number or a real
        tensor. Any of those may have been computed from a made-up answer or a wrong size.
        """
        executor = self._executor
        if self._assumed_sources and not executor.skip_depth:
            raise ValuesNeeded(self._assumed_sources)
        if executor.skipped_size_reads > self._size_reads_before:
            executor.note_size_read()


class _OpWatcher(TorchFunctionMode):
    """Passes each op and its result to `after_op`, which returns the result to go on with."""

    def __init__(self, after_op: Callable[[ops.Op, Any], Any]) -> None:
        self._after_op = after_op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._after_op(ops.lookup(func), func(*args, **(kwargs or {})))


class _HideFromTracer(TorchFunctionMode):
    """While a part is traced, keeps the ops that it skips from the tracer's own mode."""

    def __init__(self, executor: AbsentExecutor) -> None:
        self._executor = executor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Absent in types:
            return self._executor.apply(func, args, kwargs)
        # The tracer must see a write even in skipped code, in order to undo it.
        if (
            self._executor.skip_depth
            and not ops.signature_of(ops.lookup(func), args, kwargs)[0].written
        ):
            with torch_compat.no_function_modes():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _trust_preserved_shapes(
    results: Sequence[Tensor], operands: Sequence[Tensor], operand_sources: int
) -> None:
    """Clear `UNKNOWN_SHAPE` on a skipped call's results that are shaped like its first operand.

    A mixture of experts has shapes that depend on values inside, but returns its input's shape.
    Nothing is cleared if the shape of an operand is unknown itself.
    """
    if not operands or operand_sources & absent.UNKNOWN_SHAPE:
        return
    for tensor in results:
        if type(tensor) is Absent and tensor.spec == absent.spec_of(operands[0]):
            tensor.sources &= ~absent.UNKNOWN_SHAPE


def _can_be_rebuilt(result: Any, tensors: Sequence[Tensor], operands: Sequence[Tensor]) -> bool:
    """Tell whether a result made anew from the cache would do as well as this one.

    It would not if the call returns one of its operands, or a mutable container. `tensors` are
    those in the result.
    """
    returns_operand = any(tensor is operand for tensor in tensors for operand in operands)
    return not returns_operand and _cache_key(result, []) is not None


def _cache_key(value: Any, tensors: list[Tensor]) -> Hashable | None:
    """Return a cache key for a skipped call's arguments, or None if the call cannot be cached.

    The call may modify a mutable argument, and a real integer tensor may determine its output
    shape. The tensors in `value` are appended to `tensors` in either case.
    """
    kind = type(value)
    if kind in nested.LITERALS:
        return kind.__name__, value
    if isinstance(value, Tensor):
        tensors.append(value)
        spec = absent.spec_of(tensor := absent.resolve(value))
        is_absent = type(tensor) is Absent
        is_integer = not (spec[1].is_floating_point or spec[1] is torch.bool)
        return None if is_integer and not is_absent else (is_absent, spec)
    if kind is not tuple and kind is not torch.Size:
        tensors += nested.tensors_in(value, objects=False)
        return None
    items = [_cache_key(item, tensors) for item in value]
    return None if None in items else tuple(items)


def _describe(result: Any) -> str:
    """Return words for a result's structure, such as "a tuple of 2 tensors"."""
    if isinstance(result, Tensor):
        return "a tensor"
    count = len(nested.tensors_in(result, objects=False))
    return f"a {type(result).__name__} of {plural(count, 'tensor')}"
