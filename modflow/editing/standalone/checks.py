"""Run a standalone part beside the model before it is returned.

The model is run as an ordinary part that returns both the cuts and the outputs. It shares no code
with the recording, and runs the model's own `forward`. On the traced input and in the other mode,
both are called twice, to reveal state that carries over between calls. That is done again with a
model that runs to its end, since the code after the part's last output may change that state.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from modflow.editing import models
from modflow.editing.dry_runs import dry_run
from modflow.editing.parts.draws import generators_of
from modflow.editing.parts.extraction import Extraction
from modflow.editing.standalone.gradients import reached_parameters, run_for_autograd_graph
from modflow.editing.standalone.graph import ASSERTION_ADVICE, Unfollowable, placeholder_name
from modflow.editing.standalone.recording import ON_VALUES
from modflow.editing.standalone.samples import Arguments, with_other_values
from modflow.tracing import nested, ops
from modflow.tracing.modules import prepare, random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot, is_close, stored_items
from modflow.tracing.modules.writes import WriteGuard
from modflow.tracing.recording import call_site
from modflow.tracing.torch_compat import storage_of
from modflow.undo import UndoLog
from modflow.wording import shapes_text

T = TypeVar("T")
Interlude = Callable[[nn.Module, UndoLog], Any]  # what to do to a model or a part between two calls


class AssertionFailed(Unfollowable):
    """The part has refused an input that the model takes."""


@dataclass
class Expected:
    """What the model did in one or two calls."""

    inputs: list[Arguments]  # of each call
    results: list[dict[str, Any]]  # likewise: the cuts and the outputs by name
    buffers: dict[str, Tensor]  # afterwards, by path
    numbers: list[dict[str, Any]]  # after each call, those in the opened modules' attributes

    def without_buffers(self, calls: int | None = None) -> Expected:
        return Expected(self.inputs[:calls], self.results[:calls], {}, self.numbers[:calls])


def _changed_numbers(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the paths of the attributes that differ between two items of `Expected.numbers`."""
    return [path for path, value in second.items() if first.get(path) != value]


@dataclass
class Reference:
    """The model, as an ordinary part.

    Attributes:
        opened: The paths of the modules whose code is in the standalone part's graph.
        weights: The paths of the original model's parameters and buffers, by storage.
        also_skipped: The paths, each with a final dot, of the submodules that the model calls more
            often than the standalone part. Their buffers may differ, of which `cautions.py` warns.
        to_the_end: A reference that also runs the code after the last output.
    """

    part: nn.Module
    extraction: Extraction
    opened: list[str]
    inputs: list[str]
    outputs: list[str]
    gradients: bool  # whether the trace had them on
    weights: Mapping[Any, str]
    also_skipped: tuple[str, ...]
    to_the_end: Reference | None = None
    _generators: dict[nn.Module, list[Any]] = field(default_factory=dict)  # of each standalone part

    def run(
        self, mode: str | None, *calls: Arguments, between: Interlude | None = None
    ) -> Expected | None:
        """Return what the model does in these calls, or None if it does not take them."""
        inputs = list(calls)

        def run(log: UndoLog) -> Expected | None:
            self._prepare(mode, log)
            results, numbers = list[Any](), []
            for each in inputs:
                if results and between:
                    between(self.extraction.model, log)
                try:
                    results.append(self._call_model(each))
                except Exception:
                    return None
                numbers.append(self._numbers())
            return Expected(inputs, results, _buffers(self.part), numbers)

        return self._dry_run(run)

    def _dry_run(self, work: Callable[[UndoLog], T]) -> T:
        weights = [x for each in self.extraction.originals.values() if (x := each()) is not None]
        return dry_run(self.extraction.model, work, self.extraction.outside, weights)

    def _prepare(self, mode: str | None, log: UndoLog) -> None:
        Snapshot(log).keep_modules(walk(self.part))
        torch.set_grad_enabled(self.gradients)
        if mode is not None:
            prepare.set_mode(list(walk(self.extraction.model)), mode, Snapshot(log))
            for module, listing in self.extraction.listings:
                listing.training = module.training

    def _call_model(self, arguments: Arguments) -> Any:
        kwargs = _cloned(arguments)
        args = [kwargs.pop(name) for name in list(kwargs)[: self.extraction.positional]]
        with _SameRandomNumbers():  # A global hook is not to see the default part's own call.
            return _cloned(self.part.forward(*args, **kwargs))

    def _numbers(self) -> dict[str, Any]:
        """Return the numbers in the opened modules' attributes, and in the objects among those."""
        found = {}
        for path in self.opened:
            for name, value in vars(self.extraction.model.get_submodule(path)).items():
                if nested.is_dead_proxy(value):
                    continue
                parts = value if isinstance(value, dict) else nested.attributes(value)
                items = value if isinstance(value, list) else stored_items(parts).values()
                numbers = [repr(x) for x in (value, *items) if type(x) in (int, float)]
                found[f"{path}.{name}".lstrip(".")] = numbers
        return found

    def arguments_for(self, module: fx.GraphModule, expected: Expected, call: int = 0) -> list[Any]:
        """Return what to pass a standalone part in order to repeat one of the model's calls."""
        names = [str(node.target) for node in module.graph.nodes if node.op == "placeholder"]
        given = {placeholder_name(name): value for name, value in expected.inputs[call].items()}
        args = [expected.results[call][name] for name in self.inputs]
        return args + [given[name] for name in names[len(args) :]]

    def compare_gradients(
        self, module: fx.GraphModule, arguments: Arguments, mode: str | None
    ) -> bool:
        """Raise if other parameters get gradients than in the model. Returns whether both ran."""
        model = self.extraction.model

        def in_model(log: UndoLog) -> tuple[Expected, set[str], set[str]]:
            self._prepare(mode, log)
            results = run_for_autograd_graph(partial(self._call_model, arguments))
            expected = Expected([arguments], [models.map_tensors(results, Tensor.detach)], {}, [])
            outputs, inputs = ([results[x] for x in names] for names in (self.outputs, self.inputs))
            return expected, reached_parameters(model, outputs), reached_parameters(model, inputs)

        def in_part(log: UndoLog) -> set[str]:
            if mode is not None:
                module.train(mode == "train")
            args = _cloned(self.arguments_for(module, expected))
            with _SameRandomNumbers():
                result = run_for_autograd_graph(partial(type(module).forward, module, *args))
            return reached_parameters(module, result)

        try:
            expected, reached, before_cut = self._dry_run(in_model)
            own = dry_run(module, in_part, self._generators_of(module))
        except Exception:  # Some models cannot run with gradients, or take them in `forward`.
            return False
        held = {path for path, _ in nn.Module.named_parameters(module, remove_duplicate=False)}
        names = {path for path, _ in nn.Module.named_parameters(model, remove_duplicate=False)}
        for paths, where, other in (
            ((own - reached) & names, "part", "model"),
            ((reached - before_cut - own) & held, "model", "part"),
        ):
            if paths:
                raise Unfollowable(
                    f"gradients would reach {min(paths)} in the {where} and not in the {other}, as "
                    "when a call under no_grad keeps a tensor or returns its argument"
                )
        return True

    def compare(
        self,
        module: fx.GraphModule,
        expected: Expected,
        mode: str | None,
        between: Interlude | None = None,
    ) -> None:
        """Raise `Unfollowable` unless a standalone part does as the model did."""
        sizes = shapes_text(x.shape for x in nested.tensors_in(expected.inputs[0], objects=False))

        def run(log: UndoLog) -> None:
            torch.set_grad_enabled(self.gradients)
            if mode is not None:
                with WriteGuard(Snapshot(log)):
                    module.train(mode == "train")
            differs = False
            for call, results in enumerate(expected.results):
                if call and between:
                    between(module, log)
                args = _cloned(self.arguments_for(module, expected, call))
                with _SameRandomNumbers(), _WeightWatch(self.weights) as watch:
                    actual = _call(module, args, sizes)
                if watch.complaint:
                    raise Unfollowable(watch.complaint)
                differs |= not _are_close(actual, [results[name] for name in self.outputs])
            for path, buffer in _buffers(module).items():
                if self.inputs or path.startswith(self.also_skipped):
                    continue
                if not _are_close(buffer, expected.buffers.get(path, buffer)):
                    raise Unfollowable(f"the code in {self._scopes()} replaces the buffer {path}")
            if differs:
                raise Unfollowable(
                    f"the recorded graph gives another result than the model on an input of "
                    f"{sizes}, so the code in {self._scopes()} depends on something unseen. If the "
                    "model changes itself in its first call, call it once and trace it again"
                )

        dry_run(module, run, self._generators_of(module))

    def compare_unless_refused(self, module: fx.GraphModule, arguments: Arguments) -> None:
        """Compare on an input that the model may not take, and that the part may assert against."""
        if expected := self.run(None, arguments):
            with suppress(AssertionFailed):
                self.compare(module, expected, None)

    def compare_two_calls(
        self,
        module: fx.GraphModule,
        arguments: Arguments,
        mode: str | None,
        read_early: Mapping[str, bool],
    ) -> bool:
        """Raise if state makes the part differ from the model. Returns whether the model ran.

        Args:
            read_early: For the path of each attribute that the opened code reads before any write,
                whether a node reads it.
        """
        calls = [arguments, with_other_values(arguments)]
        if (expected := self.run(mode, *calls)) is None:
            calls = [arguments, arguments]  # Other values may be invalid, as a box's corners are.
            if (expected := self.run(mode, *calls)) is None:
                return False
        for path in _changed_numbers(*expected.numbers):
            if read_early.get(path) is False:
                raise Unfollowable(f"the model changes its attribute {path} in every call")
        try:
            self.compare(module, expected, mode)
        except AssertionFailed as error:
            # Other values may rightly fail an assertion, but the same ones must pass it again.
            calls = [arguments, arguments]
            if ON_VALUES not in str(error) or (expected := self.run(mode, *calls)) is None:
                raise
            self.compare(module, expected.without_buffers(calls=1), mode)
            try:
                self.compare(module, expected, mode)
            except AssertionFailed as again:
                raise Unfollowable(f"{again}, which its first call changes") from None
        if ended := self.to_the_end and self.to_the_end.run(mode, *calls):
            after = "after the part's last output, the model changes"
            for path in _changed_numbers(expected.numbers[0], ended.numbers[0]):
                if path in read_early:
                    raise Unfollowable(f"{after} its attribute {path}, which its next call reads")
            try:
                self.compare(module, ended.without_buffers(), mode)
            except Unfollowable:
                raise Unfollowable(f"{after} state on which its next call depends") from None
        return True

    def _generators_of(self, module: fx.GraphModule) -> list[Any]:
        if module not in self._generators:
            self._generators[module] = generators_of(module)
        return self._generators[module]

    def _scopes(self) -> str:
        return " or ".join(path or type(self.extraction.model).__name__ for path in self.opened)

    def compare_at_other_sizes(
        self, module: fx.GraphModule, ways: Iterable[Iterable[Expected]]
    ) -> None:
        """Raise unless the part matches the model on one of the inputs for each way to resize."""
        for way in ways:
            refusal = None
            for expected in way:
                try:
                    self.compare(module, expected, None)
                except AssertionFailed as error:
                    refusal = None if ON_VALUES in str(error) else error
                else:
                    break
            else:
                if refusal:
                    raise refusal


def _call(module: Callable[..., Any], args: list[Any], sizes: str) -> Any:
    try:
        return type(module).forward(module, *args)  # type: ignore[attr-defined]
    except Exception as error:
        raise failure_of(module, error, f"an input of {sizes}") from error


def failure_of(module: Any, error: Exception, what: str) -> Unfollowable:
    """Return the refusal for a graph that has raised on some input, with the submodule's line."""
    if isinstance(error, AssertionError) and str(error).endswith(ASSERTION_ADVICE):
        return AssertionFailed(str(error).removesuffix(ASSERTION_ADVICE))
    steps = traceback.walk_tb(error.__traceback__)
    place = call_site.innermost(x for x in steps if x[0].f_locals.get("self") is not module)
    return Unfollowable(f"the recorded graph fails on {what}: {place or 'it'} raises {error!r}")


class _SameRandomNumbers(TorchFunctionMode):
    """Seeds torch before each random op, so that a draw which one run skips changes no other."""

    def __enter__(self) -> Any:
        random_state.seed_all(0)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ops.lookup(func).values.is_random:
            random_state.seed_torch(0)
        return func(*args, **(kwargs or {}))


class _WeightWatch(TorchFunctionMode):
    """Sets `complaint` if an op gets one of the original model's weights, or a view of one."""

    def __init__(self, weights: Mapping[Any, str]) -> None:
        self.complaint: str | None = None
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in nested.tensors_in((args, kwargs), objects=False):
            if path := self._weights.get(storage_of(tensor)):
                self.complaint = (
                    f"the code at {call_site.users_line()} gets the original model's {path} from "
                    "outside the model, and so would not use the part's copy"
                )
        return func(*args, **(kwargs or {}))


def _cloned(value: Any) -> Any:
    return models.map_tensors(value, Tensor.clone)


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    saved = nn.Module.state_dict(module, keep_vars=True)
    return {path: x.clone() for path, x in nn.Module.named_buffers(module) if path in saved}


def _are_close(actual: Any, expected: Any) -> bool:
    """Tell whether two results hold the same tensors, but for rounding."""
    firsts, seconds = nested.tensors_in(actual), nested.tensors_in(expected)
    return len(firsts) == len(seconds) and all(map(is_close, firsts, seconds))
