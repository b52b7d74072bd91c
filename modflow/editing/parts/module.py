"""The `nn.Module` that `extract` returns.

It runs the copy of the model in its `Extraction`, and registers only the needed submodules and
weights of that copy as its own (see `listing.py`). If an input takes a branch that needs weights
which were left out, it takes them from the original model and runs again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from modflow.editing import bases, models, sharing
from modflow.editing.parts import cleanup, heads, listing, trials
from modflow.editing.parts.absent import Absent, ValuesNeeded, spec_of
from modflow.editing.parts.arguments import CallersArguments, is_mutable
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import Call
from modflow.editing.parts.tail import TailCall
from modflow.errors import ModflowError
from modflow.tracing import nested, torch_compat
from modflow.tracing.inputs.example import positional_names
from modflow.tracing.modules import intercept
from modflow.tracing.recording.call_site import warn
from modflow.wording import some

_NEEDS_STANDALONE = (
    "This part runs the model's own Python code, and cannot be {}. For a plain graph module that "
    "can, call extract(..., standalone=True)."
)


class Extracted(bases.RunsAnother):
    """A part of a model. Its parameters, buffers and submodules are those that the part needs."""

    def __init__(self, extraction: Extraction, listed: listing.Listed) -> None:
        super().__init__()
        self._extraction = extraction
        extraction.listings = listing.register(self, extraction.model, listed)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the part's output, or a dict by name if a list of outputs was asked for."""
        if torch.compiler.is_dynamo_compiling():
            torch_compat.break_graph(_NEEDS_STANDALONE.format("compiled as one graph"))
            # The compiler cannot follow absent tensors. Applying this any earlier would import it.
            return torch.compiler.disable(Extracted.forward)(self, *args, **kwargs)
        if (source := vars(self).get("_replica_of")) is not None:
            replica = copy.copy(source)
            replica._extraction = source._extraction.with_tensors(
                models.replica_tensors(source, self)
            )
            return replica.forward(*args, **kwargs)
        extraction = self._extraction
        extraction.cache.trim()
        listing.sync_to_model(extraction.listings)
        if intercept.is_tracing():
            intercept.run_as(
                listing.with_listings(extraction.entry, extraction.model, extraction.listings)
            )
        try:
            with (
                extraction.buffers.following(),
                extraction.flags.following(),
                cleanup.removing_absent_tensors(extraction.outside),
            ):
                results = self._run_with_retries(args, kwargs)
        except Exception as error:
            if isinstance(error, ModflowError) or not torch.compiler.is_compiling():
                raise
            raise ModflowError(_NEEDS_STANDALONE.format(f"exported this way ({error})")) from error
        finally:
            listing.sync_from_model(extraction.listings)
        if missing := [name for name in extraction.outputs if name not in results]:
            raise ModflowError(
                f"{some(list(map(repr, missing)))} did not run for this input in "
                f"{'train' if self.training else 'eval'} mode: the model took another branch "
                "than in the trace, or that module was replaced in this part."
            )
        ordered = {name: results[name] for name in extraction.outputs}
        return ordered if extraction.as_dict else ordered[extraction.outputs[0]]

    def train(self, mode: bool = True) -> Extracted:
        """Set the mode of the whole copy of the model, whose code may read any module's flag."""
        extraction = self._extraction
        listing.sync_to_model(extraction.listings)
        if mode != extraction.model.training:
            extraction.verdicts.clear()  # Other code may run in this mode.
        models.set_training(extraction.model, mode, partial(_warn_if_cut_short, mode))
        listing.sync_from_model(extraction.listings)
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise ModflowError(_NEEDS_STANDALONE.format("compiled by TorchScript"))

    def extra_repr(self) -> str:
        extraction = self._extraction
        start = f" from {', '.join(extraction.inputs)}" if extraction.inputs else ""
        return f"{', '.join(extraction.outputs)} of {type(extraction.model).__name__}{start}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Extracted:
        """Convert every tensor with `fn`. torch calls this for `to`, `cuda`, `half` and the like.

        torch's own version converts parameters in place, which would convert a portion of the
        original model too. So a parameter that is shared with the model is replaced instead.
        """
        extraction = self._extraction

        def convert(tensor: Tensor) -> Tensor:
            if type(tensor) is Absent:
                return _convert_absent(tensor, fn)
            return sharing.converted(tensor, fn)

        listing.sync_to_model(extraction.listings)
        sharing.swap_tensors([extraction.model], convert, recurse=recurse)
        sharing.flatten_own_rnns(extraction.model)
        extraction.arguments = models.map_tensors(extraction.arguments, convert)
        extraction.cache.clear()
        listing.sync_from_model(extraction.listings)
        return self

    def _replicate_for_data_parallel(self) -> Extracted:
        """Return a replica that knows its source, since torch replicates only what is listed."""
        replica: Extracted = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        vars(replica)["_replica_of"] = self
        return replica

    def _run_with_retries(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the outputs by name, and run again each time that more weights had to be taken.

        Retrying is safe only if the first attempt did not modify the arguments.
        """
        extraction = self._extraction
        has_mutable = any(map(is_mutable, (*args, *kwargs.values())))
        tensors = [] if has_mutable else nested.tensors_in((args, kwargs), objects=False)
        versions = list(map(torch_compat.version, tensors))  # An in-place write adds to these.
        while True:
            try:
                if extraction.inputs:
                    return TailCall(extraction, args, kwargs).results()
                return self._run_head(args, kwargs)
            except ValuesNeeded as needed:
                self._refuse_if_input_is_needed(needed)
                self._take_weights_from_model(needed)
            if has_mutable or versions != list(map(torch_compat.version, tensors)):
                raise ModflowError(
                    "This input needed more of the model's weights, which this part now holds. "
                    "The call was not repeated, because its first attempt may have modified the "
                    "arguments. Call the part again with fresh arguments."
                )

    def _run_head(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Run the model on its own arguments, and return the outputs by name."""
        extraction = self._extraction
        names = list(extraction.arguments)[: extraction.positional]
        if len(args) > len(names):
            names += positional_names(extraction.parameters(), len(args))[len(names) :]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        run, call = extraction.new_run(), Call({}, args, kwargs)
        with trials.undone_if_repeated(extraction):
            run.start(call, CallersArguments(arguments))
            trials.verify_checks(extraction, call, run)
        heads.remember(run.results, extraction.describe_call(names[: len(args)], arguments))
        return run.results

    def _refuse_if_input_is_needed(self, needed: ValuesNeeded) -> None:
        """Raise if the absent values include a model input, which only the caller can provide."""
        if keywords := [k for k, bit in self._extraction.bits.items() if bit & needed.sources]:
            raise ModflowError(
                f"This part still needs the model's input {' and '.join(map(repr, keywords))}"
                f"{_location(needed)}. Pass it by keyword, as {keywords[0]}=…"
            ) from None

    def _take_weights_from_model(self, needed: ValuesNeeded) -> None:
        """Put the original model's weights in the places of the needed absent ones, and list them.

        Raises if the originals are gone, or no longer have the same shape, dtype and device.
        """
        extraction = self._extraction
        names = {bit: name for bit, name in extraction.names.items() if bit & needed.sources}
        originals: dict[int, Any] = {
            bit: extraction.originals[bit]() if bit in extraction.originals else None
            for bit in names
        }
        slots = [
            (table, name, tensor)
            for table, name, tensor in models.slots(extraction.model)
            if type(tensor) is Absent and tensor.sources in names
        ]

        def is_available(absent: Absent) -> bool:
            original = originals[absent.sources]
            return original is not None and spec_of(original) == absent.spec

        def restore(tensor: Tensor) -> Tensor:
            return originals.get(tensor.sources, tensor) if type(tensor) is Absent else tensor

        if not slots or not all(is_available(absent) for _, _, absent in slots):
            raise ModflowError(
                f"This input takes another branch than the traced one{_location(needed)}, and "
                f"needs {some(list(names.values()))}, which this module does not hold. Trace the "
                "model with such an input, and extract again."
            ) from None
        listed = listing.listed_in(self, extraction.listings)
        listed |= {(id(table), name) for table, name, _ in slots}
        sharing.swap_tensors([extraction.model], restore)
        extraction.cache.clear()
        extraction.listings = listing.register(self, extraction.model, listed)


def _convert_absent(tensor: Absent, fn: Callable[[Tensor], Tensor]) -> Absent:
    """Return an absent tensor with the dtype and device that `fn` gives to an empty real one."""
    shape = tensor.spec[0]
    _, dtype, device = spec_of(
        fn(torch.empty([0] * len(shape), dtype=tensor.dtype, device=tensor.device))
    )
    return Absent((shape, dtype, device), tensor.sources)


def _location(needed: ValuesNeeded) -> str:
    return f" at {needed.line}" if needed.line else ""


def _warn_if_cut_short(training: bool, module: nn.Module, error: Exception) -> None:
    """Warn if a module that the part uses has stopped its own `train` at an absent weight."""
    is_used = any(type(each) is not Absent for _, _, each in models.slots(module))
    if training and is_used and isinstance(error, ModflowError):
        warn(
            f"{type(module).__name__}.train() uses the values of a weight that this part does not "
            "hold, and has stopped there. If the rest of it keeps layers in eval mode, call eval() "
            "on those layers of the part."
        )
