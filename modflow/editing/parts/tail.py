"""Running a model from given results on, with absent tensors for the inputs not given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from modflow.editing import copying
from modflow.editing.parts import sizes
from modflow.editing.parts.absent import Missing, UnknownSize, spec_of
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Run, copied
from modflow.errors import ModflowError
from modflow.record import Shape
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules import random_state
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot, same_bytes
from modflow.undo import UndoLog, undoing
from modflow.wording import plural, shapes_text, shorten


class TailCall:
    """One call of a module that was extracted with `inputs`."""

    def __init__(
        self, extraction: Extraction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._extraction, self._kwargs = extraction, dict(kwargs)
        self._given = self._take_results(args)
        self._blanks = {k: v for k, v in extraction.arguments.items() if k not in self._kwargs}
        self._before = [shape for shapes in extraction.inputs.values() for shape in shapes]
        self._after = _shapes(list(self._given.values()))
        for name, passed in self._kwargs.items():
            if len(old := _shapes(extraction.arguments.get(name))) == len(new := _shapes(passed)):
                self._before, self._after = self._before + old, self._after + new

    def results(self) -> dict[str, Any]:
        cause: Exception | None = None
        for change, blanks in self._candidates():
            run = self._extraction.new_run(self._given)
            try:
                self._start(run, blanks)
            except UnknownSize:
                continue
            except Exception as error:
                if run.supplied or isinstance(error, ModflowError):
                    raise
                cause = error
                continue
            if unused := [name for name in self._given if name not in run.supplied]:
                raise ModflowError(
                    f"{unused[0]!r} did not run for this input, so its result has no place."
                )
            if change is not None:
                self._extraction.cache[self._key] = change
                if run.absence.size_was_read:
                    self._check_that_sizes_show(blanks)
            else:
                sizes.remember(run.results, blanks | self._kwargs)
            return run.results
        traced = [shape for shapes in self._extraction.inputs.values() for shape in shapes]
        raise ModflowError(
            f"No input to the model was found that leads to {shapes_text(_shapes(self._given))} at "
            f"{', '.join(self._given)}; the trace had {shapes_text(traced)}. "
            f"{f'The model raised {shorten(repr(cause), 200)}. ' if cause else ''}{self._advice()}"
        ) from cause

    @property
    def _key(self) -> tuple[Any, ...]:
        return "sizes", tuple(self._after), tuple(self._kwargs)

    def _take_results(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """The results of the input calls: in order, by keyword, or as a head's dict."""
        names = list(self._extraction.inputs)
        if len(args) == 1 and type(args[0]) is dict and args[0].keys() == set(names):
            return {name: args[0][name] for name in names}
        rest = [self._kwargs.pop(name) for name in names[len(args) :] if name in self._kwargs]
        if len(args) + len(rest) != len(names):
            raise ModflowError(
                f"This module takes {plural(len(names), 'result')}, of {', '.join(names)}, and got "
                f"{len(args) + len(rest)}. The model's own inputs go by keyword."
            )
        return dict(zip(names, (*args, *rest), strict=True))

    def _candidates(self) -> Iterator[tuple[sizes.Change | None, dict[str, Any]]]:
        """Stand-ins for the missing inputs, with the guess that each is, if it is one."""
        if (known := sizes.recall(self._given, self._blanks, self._extraction.bits)) is not None:
            yield None, known
        if (change := self._extraction.cache.get(self._key)) is not None:
            yield change, sizes.resized(self._blanks, change)
        for change in sizes.guesses(self._blanks, self._before, self._after):
            yield change, sizes.resized(self._blanks, change)

    def _start(self, run: Run, blanks: Mapping[str, Any]) -> None:
        extraction, named = self._extraction, {**blanks, **self._kwargs}
        first = [named.pop(name) for name in list(extraction.arguments)[: extraction.positional]]
        run.start(extraction.entry, first, named)

    def _check_that_sizes_show(self, blanks: dict[str, Any]) -> None:
        """A detector scales every image to one size, and its boxes back to the size that it had."""
        key = "sizes show", tuple(self._kwargs)
        if key in self._extraction.cache:
            return
        is_proven = True
        for larger in sizes.enlarged(blanks):
            other = undoing(partial(self._try, larger))
            if other is None:
                continue
            own = undoing(partial(self._try, blanks)) or []
            if len(own) != len(other) or not all(map(same_bytes, own, other)):
                raise ModflowError(
                    "The result depends on the size of the model's input, which the shape at "
                    f"{', '.join(self._given)} does not tell. {self._advice()}"
                )
            is_proven &= all(tensor.numel() for tensor in own)
        if is_proven:
            self._extraction.cache[key] = True

    def _try(self, blanks: dict[str, Any], log: UndoLog) -> list[torch.Tensor] | None:
        """The results with these stand-ins, if they fit. The run leaves no trace."""
        model, snapshot = self._extraction.model, Snapshot(log)
        torch_compat.keep_thread_state(log)
        torch.set_grad_enabled(False)
        random_state.shared_random_state.hold(log)
        snapshot.keep_modules(walk(model))
        snapshot.keep((self._kwargs, random_state.generators_in_reach(list(walk(model)))))
        for _, _, held in copying.slots(model):
            if type(held) is torch.Tensor:  # running statistics
                snapshot.keep_tensor(held)
        run = self._extraction.new_run(self._given)
        try:
            self._start(run, blanks)
        except (Exception, Missing, UnknownSize):
            return None
        return nested.tensors_in(copied(run.results, torch.Tensor.clone))

    def _advice(self) -> str:
        keywords = [f"{name}=" for name, blank in self._blanks.items() if nested.tensors_in(blank)]
        if not keywords:
            return "The results must come from the same inputs as those passed by keyword."
        return f"Pass {' and '.join(keywords)} too, which tells the sizes."


def _shapes(value: Any) -> list[Shape]:
    return [spec_of(tensor)[0] for tensor in nested.tensors_in(value, objects=False)]
