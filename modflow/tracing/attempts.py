"""One trace from start to end: choosing how to run, and trying again where that can help."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from modflow.errors import ModflowError, TraceError, check_choice
from modflow.options import MODES, RUNS, Limits
from modflow.record import Record
from modflow.tracing import inputs, notes, prepare, private
from modflow.tracing.arguments import check_model, choose_example
from modflow.tracing.failure import explain, revise_guess
from modflow.tracing.intercept import claimed, intercepted
from modflow.tracing.layers import LayerChoice, Matcher, has_packed_weights, matcher
from modflow.tracing.lowering import lower
from modflow.tracing.nested import tensors_in
from modflow.tracing.op_tracer import Failure
from modflow.tracing.progress import progress
from modflow.tracing.replay import Trace, detached_copy
from modflow.tracing.runner import NeedsValues, Runner, Stop, TooManyOps
from modflow.tracing.shapes import ShapeRunner
from modflow.tracing.sites import Sites
from modflow.tracing.state import Snapshot
from modflow.tracing.symbolic import SymbolicRunner, SymbolicTracer
from modflow.tracing.tracer import Tracer

_PARTIAL_NODES = 20_000  # the start of an endless run shows it, and the refusal comes sooner
_SMALL = 2**18  # weights and input elements together, below which computing is the quicker way


@dataclass
class Outcome:
    record: Record
    trace: Trace | None = None
    error: TraceError | None = None


@dataclass(frozen=True)
class _Plan:
    run: str
    hollow_inputs: bool = True
    assume_routing: bool = False
    gradients: bool = False
    opened: frozenset[int] = field(default_factory=frozenset)


def trace_model(
    model: Any,
    input_size: Any,
    input_data: Any,
    input_kwargs: Mapping[str, Any] | None,
    dtypes: Any,
    mode: str | None,
    run: str,
    layers: LayerChoice,
    limits: Limits,
    *,
    keep_fx: bool,
) -> Outcome:
    check_model(model)
    check_choice("mode", mode, MODES)
    check_choice("run", run, RUNS)
    matches = matcher(layers)
    with claimed(model) as modules:
        example, run = choose_example(model, input_size, input_data, input_kwargs, run)
        example.fit_to(modules, dtypes, limits.input_bytes)
        job = _Job(modules, example, mode, run, matches, limits.ops_for(len(modules)), keep_fx)
        with progress(job.status):
            return job.finish()


class _Job:
    def __init__(
        self,
        modules: list[nn.Module],
        example: inputs.Example,
        mode: str | None,
        run: str,
        matches: Matcher,
        op_limit: int,
        keep_fx: bool,
    ) -> None:
        self.modules, self.example, self.mode, self.run = modules, example, mode, run
        self.matches, self.op_limit, self.keep_fx = matches, op_limit, keep_fx
        self.weights = [weight for module in modules for _, weight in private.parameters(module)]
        buffers = (buffer for module in modules for _, buffer in private.buffers(module))
        held = (*self.weights, *buffers, *tensors_in(example.named))
        self.weightless = any(tensor.is_meta for tensor in held)
        self.may_compute = run == "auto" and not self.weightless
        self.tracer: Tracer | None = None

    def status(self) -> str:
        count = self.tracer.op_count if self.tracer else 0
        return f"tracing {type(self.modules[0]).__name__}, {count:,} ops"

    def finish(self) -> Outcome:
        plan: _Plan | None = _Plan(self._first_run())
        failures: list[tuple[int, Outcome]] = []
        while plan is not None:
            tracer, failure, outcome = self._attempt(plan)
            if failure is None:
                if not tracer.false_leaves <= plan.opened:
                    plan = replace(plan, opened=plan.opened | tracer.false_leaves)
                elif tracer.failure and plan.run == "shapes" and self.may_compute:
                    plan = replace(plan, run="real")  # `forward` caught what may be our doing
                else:
                    return outcome
                continue
            following = self._after_failure(plan, tracer, failure)
            if following is not None and following != plan and not following.assume_routing:
                failures.clear()  # the next way of running has the better word on what is wrong
            else:
                failures.append((tracer.op_count, outcome))
            plan = following
        # Of several guesses at a dtype, the one that got furthest was the best.
        return max(failures, key=lambda entry: entry[0])[1]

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

    def _after_failure(self, plan: _Plan, tracer: Tracer, failure: Failure) -> _Plan | None:
        error = failure.error
        if isinstance(error, TooManyOps) or plan.run == "symbolic":
            return None
        if not isinstance(error, Stop) and revise_guess(tracer, failure, self.example):
            return plan
        if plan.run == "real":
            needs_gradients = "grad" in str(error) and not plan.gradients
            return replace(plan, gradients=True) if needs_gradients else None
        if self.may_compute:
            return replace(plan, run="real")
        if isinstance(error, NeedsValues) and isinstance(tracer.runner, ShapeRunner):
            if self.weightless and tracer.runner.saw_routing and not plan.assume_routing:
                return replace(plan, assume_routing=True)
            if plan.hollow_inputs and self.example.elements() > inputs.LARGEST_REAL:
                return replace(plan, hollow_inputs=False)
        return None

    def _attempt(self, plan: _Plan) -> tuple[Tracer, Failure | None, Outcome]:
        args, kwargs = self.example.make(hollow=plan.run == "shapes" and plan.hollow_inputs)
        for module in prepare.sharded(self.modules):
            private.finish_fsdp_setup(module)
        snapshot = Snapshot()
        try:
            snapshot.keep_modules(self.modules)
            snapshot.keep((args, kwargs))
            prepare.make_lazy_weights_disposable(self.modules)
            prepare.set_mode(self.modules, self.mode, snapshot)
            tracer = self.tracer = self._make_tracer(plan, snapshot)
            prepare.calm_wrappers(self.modules, tracer)
            failure = None
            gradients = torch.enable_grad() if plan.gradients else torch.no_grad()
            outside_inference = torch.inference_mode(False) if plan.gradients else nullcontext()
            try:
                with outside_inference, gradients, intercepted(tracer):
                    tracer.follow(self.example.names, args, kwargs)
            except (Exception, Stop) as error:
                failure = tracer.failure
                if failure is None or not (
                    failure.error is error or isinstance(failure.error, Stop)
                ):
                    failure = Failure(error, tracer.frames[0], tensors_in((args, kwargs)))
            return tracer, failure, self._conclude(tracer, failure)
        finally:
            snapshot.restore()

    def _make_tracer(self, plan: _Plan, snapshot: Snapshot) -> Tracer:
        sites = Sites(self.modules[0], self.matches, plan.opened)
        common: dict[str, Any] = {"op_limit": self.op_limit, "replayable": self.keep_fx}
        if plan.run == "symbolic":
            return SymbolicTracer(sites, SymbolicRunner(), snapshot, **common)
        if plan.run == "real":
            return Tracer(sites, Runner(), snapshot, **common)
        runner = ShapeRunner(
            self.example.device, could_be_real=self.may_compute, assume_routing=plan.assume_routing
        )
        tracer = Tracer(sites, runner, snapshot, **common)
        runner.assumed = lambda name: tracer.note(notes.ASSUMED.format(name))
        return tracer

    def _conclude(self, tracer: Tracer, failure: Failure | None) -> Outcome:
        """Read off the modules all that is needed, while they are still as they ran."""
        if failure is not None and isinstance(failure.error, TooManyOps):
            del tracer.nodes[_PARTIAL_NODES:]
        outcome = Outcome(lower(tracer, self.mode))
        if failure is not None:
            outcome.error = explain(tracer, failure, self.example, weightless=self.weightless)
            is_ours = isinstance(failure.error, Stop)
            outcome.error.__cause__ = failure.error.__cause__ if is_ours else failure.error
            outcome.record.notes.append(f"the trace stopped in {failure.frame.scope}")
        elif self.keep_fx:
            layers = {n.target: n.frame.site.module for n in tracer.nodes if n.role == "layer"}
            targets = {name: detached_copy(module) for name, module in layers.items()}
            outcome.trace = Trace(
                tracer.fx_graph(),
                outcome.record.notes,
                outcome.record.run,
                targets | tracer.targets,
                tracer.unreplayable,
            )
        return outcome
