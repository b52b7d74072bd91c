"""The entry points of tracing: from the user's arguments to a finished trace.

`trace_model` checks the options, decides what to call and on which input, and hands that to
`attempts.py`. `repeat`, `trace_again` and `watch` trace on an input that is already known.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from modflow.errors import check_choice
from modflow.options import MODES, RUNS, Limits
from modflow.record import Record
from modflow.tracing import coverage, progress
from modflow.tracing.attempts import Attempts, Outcome
from modflow.tracing.facts import RunFacts, run_facts
from modflow.tracing.inputs import arguments, conventions, target
from modflow.tracing.inputs.declared import declared_example
from modflow.tracing.inputs.example import Example, unwrap
from modflow.tracing.modules import intercept, offload
from modflow.tracing.modules.layers import LayerChoice, matcher
from modflow.tracing.modules.random_state import shared_random_state
from modflow.tracing.observer import Observer
from modflow.tracing.overrides import torch_overrides
from modflow.tracing.tracer import TraceOptions
from modflow.undo import UndoLog, undoing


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
    for_editing: bool,
    modules: Mapping[str, Any] | None = None,
    gradients: bool = False,
) -> Outcome:
    """Trace a model with the arguments of `modflow.trace`, and return the best attempt.

    The input is the user's, if there is one. Otherwise it is one that the model declares, the best
    that a search by transformers' conventions finds, or the default from `inputs/arguments.py`. If
    the model raises, the error is returned in the outcome, with the partial graph.

    Args:
        for_editing: Whether to keep what `extract` and `graph_module` need.
        modules: If `model` is a function, the modules that it calls, by name.
        gradients: Whether autograd is on from the first attempt.
    """
    root, method = target.resolve(model, modules)
    check_choice("mode", mode, MODES)
    check_choice("run", run, RUNS)
    options = TraceOptions(
        mode, matcher(layers), limits, gradients, keep_bodies=for_editing, for_editing=for_editing
    )
    extra = {} if input_kwargs is None else input_kwargs
    given = arguments.given_example(input_size, input_data, extra)

    def trace(log: UndoLog) -> Outcome:
        claimed, offloaded = _claim_model(root, log)
        latest: list[Attempts] = []  # It holds the running attempt, for the progress line.
        progress.show(
            lambda: latest[0].status() if latest else f"tracing {type(root).__name__}", log
        )

        def attempt(example: Example, run: str = run) -> Outcome:
            if example.is_chosen:
                example = example.on_device_of(claimed, offloaded.devices)
            example = replace(arguments.with_keywords(example, extra), method=method)
            example.fit_to(claimed, dtypes, limits.input_bytes)
            example.device = next(iter(offloaded.devices), example.device)
            latest[:] = [Attempts(claimed, example, run, offloaded)]
            return latest[0].best(options)

        if given is not None:
            first = attempt(given)
            may_lack_ids = first.error and input_size is not None and method is None
            return _with_decoder_ids(root, given, first, attempt) if may_lack_ids else first
        outcome = None
        if arguments.may_choose(root, method, extra) and not declared_example(root):
            outcome = _search_inputs(root, lambda each: attempt(arguments.as_chosen(each, extra)))
        outcome = outcome or attempt(*arguments.default_example(root, method, extra, run))
        if outcome.example.is_chosen and not outcome.error:
            facts = run_facts(outcome.graph)
            facts.notes[:0] = coverage.note_on_idle_parts(facts)
        return outcome

    return undoing(trace)


def trace_again(
    model: nn.Module,
    example: Example,
    earlier: RunFacts,
    limits: Limits,
    observer: Observer | None = None,
) -> Outcome:
    """Trace a model that resembles an earlier one, such as a pruned copy, on the same example.

    Every layer gets a body. The layers are the default ones, whichever the earlier trace used. The
    run may be shape-only, so the tensors that `observer` is shown may have no values.
    """
    options = TraceOptions(earlier.mode, limits=limits, keep_bodies=True, observer=observer)
    return _trace_example(model, example, "real" if earlier.runner == "real" else "auto", options)


def repeat(
    earlier: Outcome,
    *,
    gradients: bool | None = None,
    mode: str | None = None,
    observer: Observer | None = None,
) -> Outcome:
    """Trace the same model, as it is now, with the same input and options as before.

    `gradients` says whether autograd is on, `mode` is "train" or "eval", and `observer` is told of
    the run. None leaves each as it was.
    """
    facts, options = run_facts(earlier.graph), earlier.options
    if gradients is not None:
        options = replace(options, gradients=gradients)
    if mode is not None:
        options = replace(options, mode=mode)
    if observer is not None:
        options = replace(options, observer=observer)
    run = "auto" if facts.runner == "shapes" else facts.runner
    return _trace_example(facts.model, earlier.example, run, options)


def watch(
    model: nn.Module,
    example: Example,
    record: Record,
    limits: Limits,
    observer: Observer,
    *,
    gradients: bool = False,
    run: str = "real",
) -> Outcome:
    """Run a traced model, by default for real, and tell `observer` of each module call and op.

    The run has the mode and the layers of the trace behind `record`, and the events name the calls
    as that record does. The model is left as it was.
    """
    layers = {
        (module.path or "", module.type) for module in record.modules if module.role == "layer"
    }
    options = TraceOptions(
        record.mode,
        lambda path, module, is_leaf: (path, type(module).__name__) in layers,
        limits,
        gradients=gradients,
        keep_bodies=run != "real",  # Otherwise stock layers would be passed over.
        observer=observer,
        call_ids=record.call_ids,
    )
    return _trace_example(model, example, run, options)


def _trace_example(model: nn.Module, example: Example, run: str, options: TraceOptions) -> Outcome:
    """Trace a model on a complete example, and undo all changes to the model afterwards."""

    def trace(log: UndoLog) -> Outcome:
        modules, offloaded = _claim_model(model, log)
        return Attempts(modules, example, run, offloaded).best(options)

    return undoing(trace)


def _claim_model(root: nn.Module, log: UndoLog) -> tuple[list[nn.Module], offload.Offloaded]:
    """Reserve a model for this thread, save the random state and remove offloading hooks.

    Returns the model's modules and its offloaded weights. `log` undoes these changes, and the
    overrides of torch that every trace needs.
    """
    modules = intercept.claim(root, log)
    shared_random_state.hold(log)
    torch_overrides.hold(log)
    return modules, offload.remove_hooks(modules, log)


def _with_decoder_ids(
    root: nn.Module, given: Example, failed: Outcome, attempt: Callable[[Example], Outcome]
) -> Outcome:
    """Try a failed input again with ids for the decoder, if a transformers model may lack them.

    Returns the new outcome if the run got further, and otherwise the one that failed.
    """
    model = next(filter(conventions.follows_conventions, (root, unwrap(root))), None)
    ids = None if model is None else conventions.Search(model).decoder_ids(failed.example)
    if ids is None:
        return failed
    outcome = attempt(replace(given, kwargs=given.kwargs | {"decoder_input_ids": ids}))
    facts = run_facts(outcome.graph)
    nodes_without_ids = len(facts.nodes) - 1  # The new input is a node itself.
    if outcome.error and nodes_without_ids <= len(run_facts(failed.graph).nodes):
        return failed
    facts.notes.insert(0, f"modflow added decoder_input_ids of shape {tuple(ids.shape)}")
    return outcome


def _search_inputs(root: nn.Module, attempt: Callable[[Example], Outcome]) -> Outcome | None:
    """Try the inputs that transformers' conventions suggest, and return the best outcome.

    The best is the successful run that leaves the fewest parameters unused. If all runs fail, it is
    the one that got furthest. Returns None if the conventions give no input for this model.
    """
    model = next(filter(conventions.follows_conventions, (root, unwrap(root))), None)
    failures: dict[float, str] = {}  # The first line of each error, by the nodes made before it.
    best: list[tuple[tuple[bool, float], Outcome]] = []  # the best outcome so far, and its rank

    def keep_best(example: Example) -> RunFacts:
        run = run_facts((outcome := attempt(example)).graph)
        if run.failure:
            rank = False, len(run.nodes)
        else:
            unused_parameters = sum(map(sum, coverage.idle_parts(run).values()))
            rank = True, -unused_parameters
        if outcome.error and len(run.nodes) > max(failures, default=0):
            failures[len(run.nodes)] = str(outcome.error).partition("\n")[0]
        if not best or rank > best[0][0] or (rank == best[0][0] and not run.failure):
            best[:] = [(rank, outcome)]
        return run

    if model is not None:
        conventions.Search(model).run(keep_best)
    if not best:
        return None
    facts = run_facts(best[0][1].graph)
    if failures and not facts.failure and coverage.note_on_idle_parts(facts):
        facts.notes.append(f"with the likeliest image or sound, {failures[max(failures)]}")
    return best[0][1]
