"""Calls a tail: runs the model with placeholders for the model inputs that were not given.

The placeholders need sizes, which `sizes.py` proposes. Each proposal is tried by running the model,
and is dropped if the run fails before the cut, or turns out to rely on a wrong size.

A guess that works may still be wrong. A detector scales every image to 800 × 800, so any image size
gives the right shape at the cut, but its boxes are scaled back to the size of the image. So if a
run has used a guessed size, it is repeated with larger placeholders. If those fit too and give
another result, the tail asks for the model's input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from modflow.editing import copying
from modflow.editing.parts import sizes
from modflow.editing.parts.absent import ValuesNeeded, WrongPlaceholderSize, spec_of
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Run
from modflow.errors import ModflowError
from modflow.record import Shape
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules import random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot, same_bytes
from modflow.undo import UndoLog, undoing
from modflow.wording import plural, shapes_text, shorten


class TailCall:
    """One call of a tail, with the `args` and `kwargs` that the user passed to it."""

    def __init__(
        self, extraction: Extraction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._extraction, self._model_kwargs = extraction, dict(kwargs)
        self._given = self._take_inputs(args)
        self._placeholders = {
            name: placeholder
            for name, placeholder in extraction.arguments.items()
            if name not in self._model_kwargs
        }
        # The shapes of all that was passed, in the trace and now. Guesses come from the difference.
        self._traced_shapes = _traced_input_shapes(extraction)
        self._given_shapes = _shapes(list(self._given.values()))
        for name, passed in self._model_kwargs.items():
            traced, given = _shapes(extraction.arguments.get(name)), _shapes(passed)
            if len(traced) == len(given):
                self._traced_shapes += traced
                self._given_shapes += given

    def results(self) -> dict[str, Any]:
        """Return the outputs by name, from the first placeholders with which the model runs."""
        cause: Exception | None = None
        for guess, placeholders in self._candidates():
            run = self._extraction.new_run(self._given)
            try:
                self._start(run, placeholders)
            except WrongPlaceholderSize:
                continue
            except Exception as error:
                # Only a failure of the model before the cut is blamed on the placeholders.
                if run.supplied or isinstance(error, ModflowError):
                    raise
                cause = error
                continue
            if unused := [name for name in self._given if name not in run.supplied]:
                raise ModflowError(
                    f"{unused[0]!r} did not run for this input, so the result that was passed for "
                    "it cannot be used: the model took another branch than in the trace."
                )
            if guess is None:
                sizes.remember_input_sizes(run.results, placeholders | self._model_kwargs)
            else:
                self._extraction.cache[self._guess_key] = guess
                if run.executor.size_was_read:
                    self._check_guess_is_unambiguous(placeholders)
            return run.results
        raise ModflowError(self._explain_no_size_fits(cause)) from cause

    @property
    def _guess_key(self) -> tuple[Any, ...]:
        """The key under which the cache has the guess that last worked for such a call."""
        return "guess", tuple(self._given_shapes), tuple(self._model_kwargs)

    def _take_inputs(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Return the tail's inputs by name, and remove any of them from the keyword arguments.

        They may be passed in order, by keyword, or as the dict that a head returns.
        """
        names, kwargs = list(self._extraction.inputs), self._model_kwargs
        if len(args) == 1 and type(args[0]) is dict and args[0].keys() == set(names):
            return {name: args[0][name] for name in names}
        rest = [kwargs.pop(name) for name in names[len(args) :] if name in kwargs]
        if len(args) + len(rest) != len(names):
            raise ModflowError(
                f"This module takes {plural(len(names), 'result')}, of {', '.join(names)}, and got "
                f"{len(args) + len(rest)}. Pass the model's own inputs by keyword."
            )
        return dict(zip(names, (*args, *rest), strict=True))

    def _candidates(self) -> Iterator[tuple[sizes.Resize | None, dict[str, Any]]]:
        """Yield the placeholders to try, each set after its guess, or None for recorded sizes."""
        placeholders = self._placeholders
        recorded = sizes.recall_input_sizes(self._given, placeholders, self._extraction.bits)
        if recorded is not None:
            yield None, recorded
        if (guess := self._extraction.cache.get(self._guess_key)) is not None:
            yield guess, sizes.resized(placeholders, guess)
        for guess in sizes.guesses(placeholders, self._traced_shapes, self._given_shapes):
            yield guess, sizes.resized(placeholders, guess)

    def _start(self, run: Run, placeholders: Mapping[str, Any]) -> None:
        """Start a run, and pass each argument by position or by keyword as the trace did."""
        extraction, kwargs = self._extraction, {**placeholders, **self._model_kwargs}
        args = [kwargs.pop(name) for name in list(extraction.arguments)[: extraction.positional]]
        run.start(extraction.entry, args, kwargs)

    def _check_guess_is_unambiguous(self, placeholders: dict[str, Any]) -> None:
        """Raise if larger placeholders fit the tail's inputs too, but give another result."""
        key = "guesses are unambiguous", tuple(self._model_kwargs)
        if key in self._extraction.cache:
            return
        is_conclusive = True
        for larger in sizes.enlarged(placeholders):
            other = undoing(partial(self._dry_run, larger))
            if other is None:
                continue
            own = undoing(partial(self._dry_run, placeholders)) or []
            if len(own) != len(other) or not all(map(same_bytes, own, other)):
                raise ModflowError(
                    "The result depends on the size of the model's input, which cannot be "
                    f"inferred from the shape at {', '.join(self._given)}. {self._advice()}"
                )
            # Empty results, as from a detector that found nothing, are equal at any size.
            is_conclusive &= all(tensor.numel() for tensor in own)
        if is_conclusive:
            self._extraction.cache[key] = True

    def _dry_run(self, placeholders: dict[str, Any], log: UndoLog) -> list[torch.Tensor] | None:
        """Return the output tensors for these placeholders, or None if the run fails.

        `log` rolls back the run's side effects: on modules, buffers and random generators.
        """
        model, snapshot = self._extraction.model, Snapshot(log)
        torch_compat.keep_thread_state(log)
        torch.set_grad_enabled(False)
        random_state.shared_random_state.hold(log)
        snapshot.keep_modules(walk(model))
        snapshot.keep((self._model_kwargs, random_state.generators_in_reach(list(walk(model)))))
        for _, _, tensor in copying.slots(model):
            if type(tensor) is torch.Tensor:  # a buffer, such as running statistics
                snapshot.keep_tensor(tensor)
        run = self._extraction.new_run(self._given)
        try:
            self._start(run, placeholders)
        except (Exception, ValuesNeeded, WrongPlaceholderSize):
            return None
        return nested.tensors_in(copying.map_tensors(run.results, torch.Tensor.clone))

    def _explain_no_size_fits(self, cause: Exception | None) -> str:
        """Return the error message for a call in which every set of placeholders has failed."""
        raised = f"The model raised {shorten(repr(cause), 200)}. " if cause else ""
        return (
            f"No size of the model's input was found that gives {shapes_text(_shapes(self._given))}"
            f" at {', '.join(self._given)}; the trace had "
            f"{shapes_text(_traced_input_shapes(self._extraction))}. {raised}{self._advice()}"
        )

    def _advice(self) -> str:
        """Return the sentence that tells the user how to make the input sizes known."""
        names = [name for name, each in self._placeholders.items() if nested.tensors_in(each)]
        if not names:
            return "The results must come from the same model inputs as those passed by keyword."
        return f"Pass {' and '.join(f'{name}=' for name in names)} too, so that its size is known."


def _traced_input_shapes(extraction: Extraction) -> list[Shape]:
    return [shape for shapes in extraction.inputs.values() for shape in shapes]


def _shapes(value: Any) -> list[Shape]:
    return [spec_of(tensor)[0] for tensor in nested.tensors_in(value, objects=False)]
