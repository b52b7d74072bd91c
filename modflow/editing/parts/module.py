"""The module that `extract` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing import copying
from modflow.editing.parts import sizes
from modflow.editing.parts.absent import Absent, Missing, spec_of
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.run import copied
from modflow.editing.parts.tail import TailCall
from modflow.errors import ModflowError
from modflow.tracing import nested, torch_compat
from modflow.tracing.modules.layers import walk
from modflow.wording import some

_TABLES = (torch_compat.CHILDREN, torch_compat.PARAMETERS, torch_compat.BUFFERS)


class Extracted(copying.RunsAnother):
    """A part of a model. Its parameters, buffers and modules are those that the part needs."""

    def __init__(self, extraction: Extraction, listed: set[tuple[int, str]]) -> None:
        """`listed` has the id of each table of the copy, with each name in it that is needed."""
        super().__init__()
        self._extraction = extraction
        self._list(listed)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        extraction = self._extraction
        extraction.cache.trim()
        self._pass_on(to_copy=True)
        try:
            results = self._results(args, kwargs)
        finally:
            self._pass_on(to_copy=False)
        if absent := [name for name in extraction.outputs if name not in results]:
            raise ModflowError(
                f"{some(list(map(repr, absent)))} did not run for this input in "
                f"{'train' if self.training else 'eval'} mode: the model took another way."
            )
        ordered = {name: results[name] for name in extraction.outputs}
        return ordered if extraction.as_dict else ordered[extraction.outputs[0]]

    def train(self, mode: bool = True) -> Extracted:
        self._pass_on(to_copy=True)
        copying.set_training(self._extraction.model, mode)
        self._pass_on(to_copy=False)
        return self

    def extra_repr(self) -> str:
        extraction = self._extraction
        start = f" from {', '.join(extraction.inputs)}" if extraction.inputs else ""
        return f"{', '.join(extraction.outputs)} of {type(extraction.model).__name__}{start}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Extracted:
        """Behind `to` and its kin. torch converts in place, which would break the model."""
        extraction = self._extraction
        shared = {id(original()) for original in extraction.originals.values()}

        def convert(held: Tensor) -> Tensor:
            if type(held) is Absent:
                probe = fn(
                    torch.empty([0] * len(held.spec[0]), dtype=held.dtype, device=held.device)
                )
                return Absent((held.spec[0], *spec_of(probe)[1:]), held.sources)
            with torch.no_grad():
                converted = fn(held)
            if converted is held or not isinstance(held, nn.Parameter):
                return converted
            if id(held) in shared or converted.is_meta != held.is_meta:
                return nn.Parameter(converted, held.requires_grad)
            gradient, held.data = held.grad, converted
            held.grad = None if gradient is None else fn(gradient)
            return held

        self._pass_on(to_copy=True)
        copying.swap_tensors(extraction.model, convert)
        extraction.arguments = copied(extraction.arguments, convert)
        extraction.cache.clear()
        self._pass_on(to_copy=False)
        return self

    def _results(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        extraction = self._extraction
        objects = [item for item in (*args, *kwargs.values()) if not _is_plain(item)]
        tensors = [] if objects else nested.tensors_in((args, kwargs), objects=False)
        versions = list(map(torch_compat.version, tensors))
        while True:
            try:
                if extraction.inputs:
                    return TailCall(extraction, args, kwargs).results()
                (run := extraction.new_run({})).start(extraction.entry, args, kwargs)
                sizes.remember(
                    run.results, dict(zip(extraction.arguments, args, strict=False)) | kwargs
                )
                return run.results
            except Missing as missing:
                self._take_from_model(missing)
            if objects or versions != list(map(torch_compat.version, tensors)):
                raise ModflowError(
                    "This input needs more of the model's weights, which the module now holds, "
                    "but its arguments may have been changed on the way. Call it with new ones."
                )

    def _take_from_model(self, missing: Missing) -> None:
        """Hold the weights that another branch needs, or say what the caller must do."""
        extraction, where = self._extraction, f" at {missing.line}" if missing.line else ""
        names = {bit: name for bit, name in extraction.names.items() if bit & missing.sources}
        if keywords := [name for name, bit in extraction.bits.items() if bit in names]:
            raise ModflowError(
                f"This part still needs the model's input {' and '.join(map(repr, keywords))}"
                f"{where}. Pass it by keyword, as {keywords[0]}=…"
            ) from None
        originals = {bit: extraction.originals.get(bit, lambda: None)() for bit in names}
        blanks = [slot for slot in copying.slots(extraction.model) if type(slot[2]) is Absent]
        blanks = [slot for slot in blanks if slot[2].sources in names]  # type: ignore[attr-defined]
        fits = blanks and all(
            (held := originals[blank.sources]) is not None and spec_of(held) == spec_of(blank)  # type: ignore[attr-defined]
            for _, _, blank in blanks
        )
        if not fits:
            raise ModflowError(
                f"This input takes another way{where}, and needs {some(list(names.values()))}, "
                "which this module does not hold. Trace with such an input, and extract again."
            ) from None
        listed = {
            (id(getattr(module, kind)), name)
            for module, listing in (*extraction.listings, *((m, m) for m in self._whole_modules()))
            for kind in _TABLES
            for name in getattr(listing, kind)
        }
        listed |= {(id(table), name) for table, name, _ in blanks}
        copying.swap_tensors(extraction.model, lambda held: _original(held, originals))
        extraction.cache.clear()
        self._list(listed)

    def _whole_modules(self) -> list[nn.Module]:
        partial = {id(listing) for _, listing in self._extraction.listings}
        return [module for module in walk(self) if id(module) not in partial]

    def _list(self, listed: set[tuple[int, str]]) -> None:
        """Register what is needed. A module that is needed whole is the one that runs."""
        extraction = self._extraction
        extraction.listings = []
        shown: dict[int, nn.Module | None] = {}

        def show(module: nn.Module, listing: nn.Module | None = None) -> nn.Module | None:
            if id(module) in shown:
                return shown[id(module)]
            shown[id(module)] = None  # a child may refer back to it
            tables: dict[str, dict[str, Any]] = {}
            for kind in _TABLES[1:]:
                table = getattr(module, kind)
                tables[kind] = {k: v for k, v in table.items() if (id(table), k) in listed}
            table = getattr(module, torch_compat.CHILDREN)
            children = {name: show(child) for name, child in torch_compat.children(module)}
            tables[_TABLES[0]] = {
                name: child
                for name, child in children.items()
                if child is not None and ((id(table), name) in listed or any(copying.slots(child)))
            }
            is_whole = all(
                tables[kind].get(name) is item
                for kind in _TABLES
                for name, item in getattr(module, kind).items()
            )
            if listing is None and not is_whole:
                listing = object.__new__(type(module))
                vars(listing).update({k: v for k, v in vars(module).items() if k != "forward"})
            if listing is not None:
                unsaved: set[str] = getattr(module, torch_compat.UNSAVED_BUFFERS, set())
                vars(listing).update(tables, training=module.training)
                vars(listing)[torch_compat.UNSAVED_BUFFERS] = unsaved
                extraction.listings.append((module, listing))
            shown[id(module)] = module if listing is None else listing
            return shown[id(module)]

        show(extraction.model, self)
        under = set(map(id, walk(self)))
        extraction.listings = [pair for pair in extraction.listings if id(pair[1]) in under]

    def _pass_on(self, *, to_copy: bool) -> None:
        """Keep the listings and the copy alike, as when a layer was replaced or a buffer set."""
        listings = self._extraction.listings
        partial = {id(listing) for _, listing in listings}
        for module, listing in listings:
            source, target = (listing, module) if to_copy else (module, listing)
            if target.training != source.training:
                target.training = source.training
            for kind in _TABLES:
                shown, own = getattr(listing, kind), getattr(module, kind)
                for name, item in shown.items():
                    if name in own and id(item) not in partial and own[name] is not item:
                        if to_copy:
                            own[name] = item
                        else:
                            shown[name] = own[name]


def _is_plain(value: Any) -> bool:
    """Whether a run can change an argument only by writing to a tensor."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in nested.LITERALS or isinstance(value, Tensor)


def _original(held: Tensor, originals: Mapping[int, Any]) -> Tensor:
    return originals.get(held.sources, held) if type(held) is Absent else held
