"""Tracing one example: choosing how to run the model, and trying again where that can help.

The first attempt is usually a shape-only run, which is quick. Each attempt ends in a `Report`, from
which the next is planned. For instance:

1. A shape-only run with a float input fails at an embedding, so its dtype was guessed wrong.
2. With integer ids the run gets further, until the model calls `.item()` on an activation.
3. That needs values, so the third attempt runs for real, and succeeds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, fx, nn

from modflow.errors import ModflowError, TraceError
from modflow.tracing import torch_compat
from modflow.tracing.facts import Failure, run_facts
from modflow.tracing.failure import explain, other_guesses
from modflow.tracing.inputs.example import LARGEST_REAL, Example
from modflow.tracing.modules.layers import has_packed_weights
from modflow.tracing.modules.offload import Offloaded
from modflow.tracing.nested import tensors_in
from modflow.tracing.recording import notes
from modflow.tracing.recording.limits import NeedsValues, OverLimit, Stop
from modflow.tracing.runners.meta import MetaRunner
from modflow.tracing.runners.offloaded import OffloadedRunner
from modflow.tracing.runners.real import Runner
from modflow.tracing.runners.symbolic import SymbolicRunner
from modflow.tracing.tracer import Report, TraceOptions, Tracer
from modflow.undo import UndoLog, undoing

_SMALL = 2**18  # Below this many weights and input elements together, computing is the quicker way.


@dataclass
class Outcome:
    """The last attempt's graph, input and options. `error` is ready to be raised."""

    graph: fx.Graph
    example: Example
    options: TraceOptions
    error: TraceError | None = None


@dataclass(frozen=True)
class _Plan:
    """How to make one attempt."""

    run: str  # "real", "shapes" or "symbolic"
    options: TraceOptions
    example: Example
    meta_inputs: bool = True  # whether a shape-only run leaves large float inputs without values
    # For a mixture of experts on `meta`: whether to make up the router's choices, so that it picks
    # the experts in turn.
    assume_routing: bool = False


@dataclass(frozen=True)
class _Attempt:
    plan: _Plan
    report: Report
    failure: Failure | None
    saw_routing: bool  # An op such as `topk` picked among options without having values.

    @property
    def progress(self) -> tuple[bool, float, bool]:
        """A value that is larger for an attempt that got further.

        Of two that fail at the same op, one with an index out of range is the better: at least its
        dtype was right.
        """
        is_range = self.failure is not None and self.failure.index_bound is not None
        return self.failure is None, self.report.work, is_range


class Attempts:
    """Makes attempts at one example. Each has a new `Tracer`, which leaves the model as it was.

    Args:
        modules: All modules of the model, with the model itself first.
        run: The option of that name: "auto", "real", "shapes" or "symbolic".
    """

    def __init__(
        self, modules: list[nn.Module], example: Example, run: str, offloaded: Offloaded
    ) -> None:
        self._modules, self._example, self._run, self._offloaded = modules, example, run, offloaded
        self._weights = torch_compat.all_tensors(modules, torch_compat.PARAMETERS)
        buffers = torch_compat.all_tensors(modules, torch_compat.BUFFERS)
        tensors = (*self._weights, *buffers, *tensors_in(example.named))
        self._is_weightless = any(id(t) not in offloaded.loaders for t in tensors if t.is_meta)
        self._may_compute = run == "auto" and not self._is_weightless  # A real run is an option.
        self._has_leaked = False  # A meta tensor has outlived an attempt; see `runners/leaks.py`.
        self._tracer: Tracer | None = None

    def status(self) -> str:
        """Return a line for the progress display."""
        work = self._tracer.work if self._tracer else 0
        return f"tracing {type(self._modules[0]).__name__}, {work:,.0f} ops"

    def best(self, options: TraceOptions) -> Outcome:
        """Make attempts until no other plan could do better, and return the last."""
        plan: _Plan | None = _Plan(self._first_run(), options, self._example)
        while plan is not None:
            attempt = self._with_best_guess(plan)
            plan = self._after_failure(attempt) if attempt.failure else self._after_success(attempt)
        graph, example = attempt.report.graph, attempt.plan.example
        if attempt.failure is None:
            return Outcome(graph, example, attempt.plan.options)
        error = explain(graph, self._modules[0], example, weightless=self._is_weightless)
        return Outcome(graph, example, attempt.plan.options, error)

    def _with_best_guess(self, plan: _Plan) -> _Attempt:
        """Change one guessed input at a time, and keep each change that gets the run further."""
        best = self._attempt(plan)
        while best.failure and not isinstance(best.failure.error, Stop) and plan.run != "symbolic":
            guesses = other_guesses(best.failure, best.plan.example)
            attempts = (self._attempt(replace(plan, example=example)) for example in guesses)
            further = next((each for each in attempts if each.progress > best.progress), None)
            if further is None:
                break
            best = further
        return best

    def _attempt(self, plan: _Plan) -> _Attempt:
        runner, example = self._runner(plan), plan.example
        tracer = self._tracer = Tracer(runner, plan.options)

        def repair_leaks() -> None:
            self._has_leaked |= not tracer.repair_leaks(partial(example.make, on_meta=False))

        def run(log: UndoLog) -> fx.Graph:
            if plan.run == "shapes":
                log.add(repair_leaks)
            for holder, name, value in example.settings:
                log.add(partial(setattr, holder, name, getattr(holder, name)))
                setattr(holder, name, value)
            arguments = example.make(on_meta=plan.run == "shapes" and plan.meta_inputs)
            return tracer.trace(self._modules[0], arguments, len(example.args), example.method)

        facts = run_facts(undoing(run))
        if self._has_leaked:
            facts.notes.append(notes.LEAKED)
        saw_routing = isinstance(runner, MetaRunner) and runner.saw_routing
        return _Attempt(plan, tracer.report(), facts.failure, saw_routing)

    def _first_run(self) -> str:
        """Return how to run the first attempt."""
        if self._run == "real" and self._is_weightless:
            raise ModflowError(
                "run='real' needs values, but some weights or inputs are on the meta device. "
                "Use run='auto' or run='shapes', or load the weights."
            )
        if not self._may_compute:
            return "shapes" if self._run == "auto" else self._run
        if not {nn.Parameter, Tensor}.issuperset(map(type, self._weights)):
            return "real"  # Some weights are lazy, sharded or quantized.
        if sum(map(Tensor.numel, self._weights)) + self._example.elements() < _SMALL:
            return "real"
        classes = set(map(type, self._modules))
        is_scripted = any(issubclass(cls, torch.jit.ScriptModule) for cls in classes)
        return "real" if is_scripted or has_packed_weights(*self._modules) else "shapes"

    def _runner(self, plan: _Plan) -> Runner:
        if plan.run == "shapes":
            device, routing = self._example.device, plan.assume_routing
            return MetaRunner(device, could_be_real=self._may_compute, assume_routing=routing)
        if plan.run == "symbolic":
            return SymbolicRunner()
        return OffloadedRunner(self._offloaded) if self._offloaded.devices else Runner()

    def _after_success(self, attempt: _Attempt) -> _Plan | None:
        """Return a plan that would give a truer graph than this finished run, if there is one."""
        plan, report, options = attempt.plan, attempt.report, attempt.plan.options
        if not report.not_leaves <= options.not_leaves:
            not_leaves = options.not_leaves | report.not_leaves
            return replace(plan, options=replace(options, not_leaves=not_leaves))
        if report.caught_an_error and plan.run == "shapes" and self._may_compute:
            return replace(plan, run="real")  # Skipping the arithmetic may have caused that error.
        if report.read_grad_mode and not options.gradients:
            return replace(plan, options=replace(options, gradients=True))
        return None

    def _after_failure(self, attempt: _Attempt) -> _Plan | None:
        """Return a plan that may get past this attempt's failure, if there is one."""
        plan, error = attempt.plan, attempt.failure and attempt.failure.error
        if isinstance(error, OverLimit) or plan.run == "symbolic":
            return None
        if plan.run == "shapes" and self._may_compute:
            return replace(plan, run="real")
        if attempt.report.used_autograd and not plan.options.gradients:
            return replace(plan, options=replace(plan.options, gradients=True))
        if isinstance(error, NeedsValues) and plan.run == "shapes":
            if self._is_weightless and attempt.saw_routing and not plan.assume_routing:
                return replace(plan, assume_routing=True)
            if plan.meta_inputs and self._example.elements() > LARGEST_REAL:
                return replace(plan, meta_inputs=False)
        return None
