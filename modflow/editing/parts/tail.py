"""Calls a tail: runs the model with placeholders for the model inputs that were not given.

The placeholders need sizes, which `sizes.py` proposes. Each proposal is tried by running the model,
and is dropped if the run fails before the cut, or turns out to rely on a wrong size.

A guess that works may still be wrong. A detector scales every image to 800 × 800, so any image size
gives the right shape at the cut, but its boxes are scaled back to the size of the image. So if a
run has used a guessed size, it is repeated with each size doubled and halved. If such placeholders
fit too and give another result, the tail asks for the model's input. If only sizes next to the
guess do, as behind a stride, it warns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from modflow.editing.parts import heads, sizes, trials
from modflow.editing.parts.absent import WrongPlaceholderSize, spec_of, with_sources
from modflow.editing.parts.arguments import CallersArguments
from modflow.editing.parts.draws import DrawWatch
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Call
from modflow.errors import ModflowError
from modflow.record import Shape
from modflow.tracing import nested
from modflow.tracing.recording.call_site import warn
from modflow.wording import plural, shapes_text, shorten


class TailCall:
    """One call of a tail, with the `args` and `kwargs` that the user passed to it."""

    def __init__(
        self, extraction: Extraction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._extraction, self._model_kwargs = extraction, dict(kwargs)
        self._given = self._take_inputs(args)
        self._positional = list(extraction.arguments)[: extraction.positional]
        self._head = heads.recall(self._given, extraction.model_name)
        if self._head:
            self._model_kwargs = self._head.others | self._model_kwargs
            self._positional += self._head.positional[len(self._positional) :]
        self._placeholders = {
            name: placeholder
            for name, placeholder in extraction.arguments.items()
            if name not in self._model_kwargs and (not self._head or name in self._head.names)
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
            run, call = self._extraction.new_run(), self._call(placeholders)
            draws = DrawWatch(self._extraction, run)
            heads_own = self._head.others.values() if self._head else ()
            callers = CallersArguments(self._model_kwargs, heads_own)
            is_untried = guess is not None and guess != self._extraction.cache.get(self._guess_key)
            try:
                with trials.undone_if_repeated(self._extraction):
                    run.start(call, callers, guards_indices=is_untried and trials.are_possible())
                    trials.verify_checks(self._extraction, call, run)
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
            draws.warn_if_repeated(call)
            if guess is not None:
                self._extraction.cache[self._guess_key] = guess
                if run.executor.size_was_read and trials.are_possible():
                    self._check_guess_is_unambiguous(placeholders)
            note = self._extraction.describe_call(
                self._positional, placeholders | self._model_kwargs
            )
            for name in () if guess is None else placeholders:
                note.sizes.pop(name, None)  # A further part must not take a guess for a fact.
            heads.remember(run.results, note)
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
        known, bits = self._head.sizes if self._head else {}, self._extraction.bits
        unknown = {name: each for name, each in placeholders.items() if name not in known}
        if not nested.tensors_in(unknown):
            recorded = {
                name: with_sources(known[name], bits[name])
                for name in placeholders.keys() & known.keys()
            }
            yield None, sizes.resized(unknown, {}) | recorded
        if (guess := self._extraction.cache.get(self._guess_key)) is not None:
            yield guess, sizes.resized(placeholders, guess)
        for guess in sizes.guesses(placeholders, self._traced_shapes, self._given_shapes):
            yield guess, sizes.resized(placeholders, guess)

    def _call(self, placeholders: Mapping[str, Any]) -> Call:
        """Return the call, with each argument by position or by keyword as it was before."""
        kwargs = {**placeholders, **self._model_kwargs}
        args = [kwargs.pop(name) for name in takewhile(kwargs.__contains__, self._positional)]
        return Call(self._given, args, kwargs)

    def _check_guess_is_unambiguous(self, placeholders: dict[str, Any]) -> None:
        """Raise or warn if other placeholders fit the tail's inputs, and give another result."""
        extraction = self._extraction
        key = "guesses are unambiguous", tuple(self._model_kwargs)
        if key in extraction.verdicts:
            return
        own = trials.Baseline(lambda: trials.trial(extraction, self._call(placeholders)))
        is_conclusive = True

        def gives_another_result(other: dict[str, Any]) -> bool:
            nonlocal is_conclusive
            outcome = trials.trial(extraction, self._call(other))
            if isinstance(outcome, BaseException):
                return False
            is_conclusive &= trials.is_telling(outcome)
            return not own.matches(outcome)

        problem = (
            "The result depends on the size of the model's input, which cannot be inferred from "
            f"the shape at {', '.join(self._given)}."
        )
        if any(map(gives_another_result, sizes.far_from(placeholders))):
            raise ModflowError(f"{problem} {self._advice()}")
        if any(map(gives_another_result, sizes.next_to(placeholders))):
            assumed = shapes_text(_shapes(placeholders))
            warn(f"{problem} It is taken to be {assumed}. {self._advice()}")
        if is_conclusive:
            extraction.verdicts[key] = True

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
