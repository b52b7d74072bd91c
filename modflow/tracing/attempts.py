"""Tracing one example: choosing how to run, and trying again where that can help."""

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
from modflow.tracing.runners import leaks
from modflow.tracing.runners.meta import MetaRunner
from modflow.tracing.runners.offloaded import OffloadedRunner
from modflow.tracing.runners.real import Runner
from modflow.tracing.runners.symbolic import SymbolicRunner
from modflow.tracing.tracer import Settings, Tracer
from modflow.undo import UndoLog, undoing

_SMALL = 2**18  # weights and input elements together, below which computing is the quicker way


@dataclass
class Outcome:
    graph: fx.Graph
    example: Example
    error: TraceError | None = None


@dataclass(frozen=True)
class _Plan:
    run: str
    settings: Settings
    example: Example
    meta_inputs: bool = True
    assume_routing: bool = False


@dataclass
class _Attempt:
    plan: _Plan
    tracer: Tracer
    graph: fx.Graph
    failure: Failure | None

    @property
    def progress(self) -> tuple[bool, float, bool]:
        """An index that is out of range has at least the right dtype."""
        is_range = self.failure is not None and self.failure.index_bound is not None
        return self.failure is None, self.tracer.budget.ops, is_range


class Attempts:
    """The retry policy. Each attempt is a new `Tracer`, which leaves the model as it was."""

    def __init__(
        self, modules: list[nn.Module], example: Example, run: str, offloaded: Offloaded
    ) -> None:
        self.offloaded = offloaded
        self.modules, self.example, self.run = modules, example, run
        self.weights = [held for module in modules for _, held in torch_compat.parameters(module)]
        buffers = (held for module in modules for _, held in torch_compat.buffers(module))
        tensors = (*self.weights, *buffers, *tensors_in(example.named))
        self.weightless = any(
            each.is_meta and id(each) not in offloaded.loaders for each in tensors
        )
        self.may_compute = run == "auto" and not self.weightless
        self.has_leaked = False
        self.tracer: Tracer | None = None

    def status(self) -> str:
        budget = getattr(self.tracer, "budget", None)
        return f"tracing {type(self.modules[0]).__name__}, {budget.ops if budget else 0:,.0f} ops"

    def best(self, settings: Settings) -> Outcome:
        plan: _Plan | None = _Plan(self._first_run(), settings, self.example)
        while plan is not None:
            attempt = self._with_best_guess(plan)
            plan = self._after_failure(attempt) if attempt.failure else self._after_success(attempt)
        graph, example = attempt.graph, attempt.plan.example
        if attempt.failure is None:
            return Outcome(graph, example)
        error = explain(graph, self.modules[0], example, weightless=self.weightless)
        return Outcome(graph, example, error)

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
        tracer = self.tracer = Tracer(self._runner(plan), plan.settings)
        on_meta = plan.run == "shapes" and plan.meta_inputs

        def repair() -> None:
            if hasattr(tracer, "graph"):  # or else it was interrupted before anything ran
                real_inputs = partial(plan.example.make, on_meta=False)
                nodes, errors = tracer.builder.all_nodes, tracer.executor.errors
                self.has_leaked |= not leaks.repair(tracer.dataflow, nodes, real_inputs, errors)

        def run(log: UndoLog) -> fx.Graph:
            if plan.run == "shapes":
                log.add(repair)
            example = plan.example
            for holder, name, value in example.settings:
                log.add(partial(setattr, holder, name, getattr(holder, name)))
                setattr(holder, name, value)
            arguments = example.make(on_meta=on_meta)
            return tracer.trace(self.modules[0], arguments, len(example.args), example.method)

        facts = run_facts(graph := undoing(run))
        if self.has_leaked:
            facts.notes.append(notes.LEAKED)
        return _Attempt(plan, tracer, graph, facts.failure)

    def _first_run(self) -> str:
        if self.run == "real" and self.weightless:
            raise ModflowError(
                "run='real' needs values, but some weights or inputs are on the meta device. "
                "Use run='auto' or run='shapes', or load the weights."
            )
        if not self.may_compute:
            return "shapes" if self.run == "auto" else self.run
        if any(type(weight) not in (nn.Parameter, Tensor) for weight in self.weights):
            return "real"  # lazy, sharded or quantized
        if sum(weight.numel() for weight in self.weights) + self.example.elements() < _SMALL:
            return "real"
        is_opaque = any(
            isinstance(module, torch.jit.ScriptModule) or has_packed_weights(module)
            for module in self.modules
        )
        return "real" if is_opaque else "shapes"

    def _runner(self, plan: _Plan) -> Runner:
        if plan.run == "shapes":
            device, routing = self.example.device, plan.assume_routing
            return MetaRunner(device, could_be_real=self.may_compute, assume_routing=routing)
        if plan.run == "symbolic":
            return SymbolicRunner()
        return OffloadedRunner(self.offloaded) if self.offloaded.devices else Runner()

    def _after_success(self, attempt: _Attempt) -> _Plan | None:
        plan, tracer, settings = attempt.plan, attempt.tracer, attempt.plan.settings
        if not tracer.hiding_layers <= settings.not_leaves:
            not_leaves = settings.not_leaves | tracer.hiding_layers
            return replace(plan, settings=replace(settings, not_leaves=not_leaves))
        if tracer.executor.failure and plan.run == "shapes" and self.may_compute:
            return replace(plan, run="real")  # `forward` caught an error that we may have caused
        if tracer.recorder.grad_mode.is_uncertain and not settings.gradients:
            return replace(plan, settings=replace(settings, gradients=True))
        return None

    def _after_failure(self, attempt: _Attempt) -> _Plan | None:
        plan, tracer = attempt.plan, attempt.tracer
        error = attempt.failure and attempt.failure.error
        if isinstance(error, OverLimit) or plan.run == "symbolic":
            return None
        if plan.run == "shapes" and self.may_compute:
            return replace(plan, run="real")
        if tracer.recorder.used_autograd and not plan.settings.gradients:
            return replace(plan, settings=replace(plan.settings, gradients=True))
        if isinstance(error, NeedsValues) and isinstance(tracer.runner, MetaRunner):
            if self.weightless and tracer.runner.saw_routing and not plan.assume_routing:
                return replace(plan, assume_routing=True)
            if plan.meta_inputs and self.example.elements() > LARGEST_REAL:
                return replace(plan, meta_inputs=False)
        return None
