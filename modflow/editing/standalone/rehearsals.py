"""Carry out the calls of a recording: for real, or in a *rehearsal* that computes nothing.

A dtype, a device or None cannot be made symbolic as a size can. To learn what the opened code does
with one, the code is run again and is given another answer. In such a rehearsal each call returns
what it returned in the real run, so it takes no time, and a false dtype breaks no kernel.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from modflow.editing.standalone.recording import Recording
from modflow.tracing import nested, torch_compat
from modflow.tracing.recording import call_site
from modflow.tracing.recording.grad_mode import GradMode


class Diverged(BaseException):
    """A rehearsal made another call than the real run. The model must not be able to catch it."""


class Answer(NamedTuple):
    """What the opened code may branch on: a dtype, a device, a flag, None or a container."""

    node: fx.Node
    value: Any


class Executor:
    """Carries out the calls of one recording for real, and keeps their results.

    Create it under the autocast setting in which the recording starts.

    Attributes:
        results: What was called, and the result, for each call in turn.
        answers: What `answer` was asked, in turn.
        optional: The nodes of the helpers among those, which may return a tensor or None.
    """

    def __init__(self) -> None:
        self.results: list[tuple[Any, Any]] = []
        self.answers: list[Answer] = []
        self.optional: set[fx.Node] = set()
        self.grad_mode, self._autocast = GradMode(), torch_compat.autocast_state()

    def run(self, target: Any, call: Callable[[], Any]) -> Any:
        result = call()
        self.results.append((target, _with_new_containers(result)))
        return result

    def answer(self, recording: Recording, node: fx.Node, value: Any) -> Any:
        """Return what the model is told of a tensor's dtype or the like, or a call's result."""
        self.answers.append(Answer(node, value))
        if value is None or isinstance(value, torch.Tensor):
            self.optional.add(node)
        elif not isinstance(value, tuple | list | dict):
            recording.note_trouble()
        return value

    def are_gradients_turned_off(self) -> bool:
        """Tell whether the model has turned gradients off, or would have, had they been on."""
        return not self.grad_mode.enabled

    def is_autocast_switched(self) -> bool:
        return torch_compat.autocast_state() != self._autocast


class Rehearsal(Executor):
    """Hands out the results of a real run.

    Args:
        other_answers: What to answer instead, by the position in `Executor.answers`. A function
            makes that from the true answer.
    """

    def __init__(self, real: Executor, other_answers: Mapping[int, Any]) -> None:
        super().__init__()
        self._pending, self._other_answers = iter(real.results), other_answers

    def run(self, target: Any, call: Callable[[], Any]) -> Any:
        expected, result = next(self._pending, (self, None))
        if expected != target:
            raise Diverged
        return _with_new_containers(result)

    def answer(self, recording: Recording, node: fx.Node, value: Any) -> Any:
        other = self._other_answers.get(len(self.answers), value)
        value = other(value) if callable(other) else other
        self.answers.append(Answer(node, value))
        if isinstance(value, torch.Tensor) or callable(other):  # It stands for the node's value.
            recording.bind(value, node)
        return value


def noting_counts(items: Any, uses: list[str]) -> Any:
    """Return a tuple or list that notes in `uses` how the model's code learns its length."""

    def noting(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            takes_one = name == "__getitem__" and not isinstance(args[0], slice)
            if call_site.is_users(sys._getframe(1)) and not takes_one:
                uses.append(name)
            return args[0] + items if name == "__radd__" else getattr(items, name)(*args)

        return method

    names = ("len", "iter", "getitem", "add", "radd", "mul", "rmul")
    methods = {f"__{name}__": noting(f"__{name}__") for name in names}
    return type("Items", (type(items),), methods)(items)


def _with_new_containers(result: Any) -> Any:
    """Return a result with copies of its lists and dicts, which the model may go on to change."""
    return nested.replace(result, lambda tensor: tensor)
