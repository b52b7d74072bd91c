"""Traces the model again when a replay is made, to learn what the first trace could not show.

Python code can ask for things that no op reveals. It can read an attribute that the user has set
since, or call `torch.is_grad_enabled()`. So the model is traced as it is now, once in each grad
mode, and the graphs are compared. For

    return self.a(x) if torch.is_grad_enabled() else self.b(x)

the graph calls `b`. It holds under `no_grad` and `inference_mode`, but not with gradients on.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from modflow.editing.reach import Reach
from modflow.editing.replays import program
from modflow.tracing import torch_compat
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import RunFacts, run_facts
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.start import repeat
from modflow.undo import UndoLog, undoing

GRAD_MODES = ("grad", "no_grad", "inference_mode")


@dataclass(frozen=True)
class Retraced:
    """What the model does now, on the traced input."""

    outcome: Outcome  # in the grad mode of the first trace
    digest: str | None  # of its graph; None if the model failed
    grad_modes: frozenset[str]  # those in which the model gives that same graph
    controls_gradients: bool  # in any of the modes


def grad_mode() -> str:
    """Return the name of this thread's grad mode."""
    if torch.is_inference_mode_enabled():
        return "inference_mode"
    return "grad" if torch.is_grad_enabled() else "no_grad"


def retrace(first: Outcome, digest: str, autocast: Sequence[Any]) -> Retraced:
    """Trace the model of an earlier trace in each grad mode.

    Args:
        digest: The hash of the earlier trace's graph.
        autocast: The autocast settings of the earlier trace.
    """
    reach = Reach(run_facts(first.graph).model)
    own_mode = "grad" if first.options.gradients else "no_grad"

    def trace_in(mode: str, log: UndoLog) -> Outcome:
        # The user has not asked for this run, so not even the list that a hook fills may show it.
        reach.keep(Snapshot(log), owned=False)
        reach.keep(owned := Snapshot(log), owned=True)
        torch_compat.set_inference_mode(mode == "inference_mode", log)
        outcome = repeat(first, gradients=mode == "grad")
        has_state = owned.has_changed()
        if mode == own_mode and (summary := _summary(outcome)) and summary[0] != digest:
            has_state |= _summary(repeat(outcome)) != summary  # It may differ in every run.
        run_facts(outcome.graph).unrecorded.has_state |= has_state
        return outcome

    with ExitStack() as stack:
        for device_type, dtype in torch_compat.autocast_changes(autocast):
            stack.enter_context(torch.autocast(device_type, dtype or None, enabled=bool(dtype)))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # The first trace has shown them.
        outcomes = {own_mode: undoing(partial(trace_in, own_mode))}
        for mode in filter(own_mode.__ne__, GRAD_MODES):
            with suppress(RuntimeError):  # A jagged input cannot even be copied in every mode.
                outcomes[mode] = undoing(partial(trace_in, mode))
    summaries = {mode: _summary(outcome) for mode, outcome in outcomes.items()}
    own = summaries[own_mode]
    runs = [run_facts(outcome.graph) for outcome in outcomes.values()]
    return Retraced(
        outcomes[own_mode],
        digest=own and own[0],
        grad_modes=frozenset(mode for mode, summary in summaries.items() if summary == own),
        controls_gradients=any(map(_controls_gradients, runs)),
    )


def _summary(outcome: Outcome) -> Any:
    """Return a graph's digest and the side effects of its run, or None if the run failed."""
    if outcome.error:
        return None
    unrecorded = run_facts(outcome.graph).unrecorded
    digest = program.digest(program.flatten(outcome.graph.nodes))
    return digest, unrecorded.has_state, unrecorded.switches_autocast


def _controls_gradients(run: RunFacts) -> bool:
    """Tell whether the model's gradients may differ from those of its graph.

    A layer keeps its backward hooks in a replay. They are in the wrong place if the ops of its
    forward hooks come after it in the graph, and any other module is not in the graph at all.
    """
    modules = {call.site.module: call.site.role for call in run.calls}
    return run.unrecorded.controls_gradients or any(
        torch_compat.has_backward_hooks(module)
        and (role != "layer" or any(vars(module).get(name) for name in torch_compat.FORWARD_HOOKS))
        for module, role in modules.items()
    )
