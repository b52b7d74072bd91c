"""Find the random numbers that a standalone tail would draw again after its head.

`parts/draws.py` explains the problem. Here the graph tells which nodes feed the cut. If the tail
runs one of those too, and that node's draws change the outputs, the two halves would disagree. The
comparisons in `checks.py` cannot see this, since they give every draw the same seed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, fx

from modflow.editing import models
from modflow.editing.dry_runs import dry_run
from modflow.editing.parts.draws import (
    generators_of,
    not_zero,
    replace_zero_parameters,
    varies_with_seed,
)
from modflow.editing.parts.trials import Outcome
from modflow.editing.standalone.graph import PartGraph, origin_of, passed_on, prerequisites
from modflow.tracing import nested
from modflow.tracing.dependencies import upstream
from modflow.tracing.modules import random_state
from modflow.undo import UndoLog


def before_the_cut(graph: PartGraph) -> set[fx.Node]:
    """Return the nodes from which the head computes a tail's inputs."""
    return upstream((x for x in graph.graph.nodes if x.target is passed_on), prerequisites)


def repeated_draws(
    tail: fx.GraphModule, shared: Collection[fx.Node], args: list[Any], *, training: bool | None
) -> set[fx.Node] | None:
    """Return the nodes among `shared` that draw numbers on which the outputs depend.

    Returns None if the tail fails on these arguments.

    Args:
        training: The mode in which to run the tail. None leaves it as it is.
    """
    interpreter, args = _Seeding(tail, shared), models.map_tensors(args, not_zero)

    def run(seed: int) -> Outcome:
        def attempt(log: UndoLog) -> Outcome:
            if training is not None:
                tail.train(training)
            replace_zero_parameters(tail)
            interpreter.seed = seed
            try:
                return nested.tensors_in(interpreter.run(*models.map_tensors(args, Tensor.clone)))
            except Exception as error:
                return error

        return dry_run(tail, attempt, interpreter.generators)

    if isinstance(run(0), BaseException):
        return None
    return interpreter.drawing if interpreter.drawing and varies_with_seed(run) else set()


class _Seeding(fx.Interpreter):
    """Runs the `shared` nodes with `seed`, and all others with a fixed seed."""

    def __init__(self, tail: fx.GraphModule, shared: Collection[fx.Node]) -> None:
        super().__init__(tail)
        self.seed, self.drawing, self.generators = 0, set[fx.Node](), generators_of(tail)
        self._shared = shared

    def run_node(self, n: fx.Node) -> Any:
        random_state.seed_all(self.seed if n in self._shared else 0, self.generators)
        if n not in self._shared:
            return super().run_node(n)
        before, result = random_state.all_states(self.generators), super().run_node(n)
        if random_state.all_states(self.generators) != before:
            self.drawing.add(n)
        return result


def describe(drawing: Iterable[fx.Node]) -> str:
    """Return a clause for a message about these nodes of a part's graph."""
    names = (repr(x.target) if x.op == "call_module" else origin_of(x).place for x in drawing)
    return f"random numbers from {min(names)} bypass the cut"
