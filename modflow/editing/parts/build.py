"""Builds a part from a trace and the names of its outputs and inputs.

The steps are: find the named places in the trace, work out what they need, copy the model, replace
the copy's unneeded weights with absent tensors, and hook the calls to skip, replace or collect.
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from modflow.editing import bases, copying, models, sharing
from modflow.editing.parts.absent import UNKNOWN_SHAPE, Absent, spec_of
from modflow.editing.parts.absent_ops import answer_key
from modflow.editing.parts.caches import find_caches
from modflow.editing.parts.cuts import Cuts
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.flag_search import link_flags
from modflow.editing.parts.hooks import CallHook, HookedForward, Point
from modflow.editing.parts.missed import find_missed, warn_of_mode_switches
from modflow.editing.parts.module import Extracted
from modflow.editing.parts.needs import Needs
from modflow.editing.parts.places import Place, Places
from modflow.editing.parts.weights import WeightChoice
from modflow.editing.stores import outside_stores
from modflow.errors import ModflowError
from modflow.record import Record, Shape
from modflow.tracing import torch_compat
from modflow.tracing.attempts import Outcome
from modflow.tracing.facts import (
    ModuleCall,
    RunFacts,
    StateFacts,
    ValueReadFacts,
    facts_of,
    run_facts,
    shapes_of,
)
from modflow.tracing.inputs.example import Example, Generated
from modflow.tracing.lowering import lower
from modflow.tracing.modules.intercept import reroute_bound_forwards
from modflow.tracing.modules.layers import walk
from modflow.tracing.nested import tensors_in
from modflow.tracing.recording.call_site import warn
from modflow.tracing.start import repeat

Names = str | Sequence[str]


@dataclass(frozen=True)
class Request:
    """The user's outputs and inputs as places in a trace of the model as it is now."""

    traced: Outcome
    run: RunFacts
    record: Record
    ends: list[Place]
    starts: list[Place]
    needs: Needs
    as_dict: bool  # The outputs were given as a list.
    takes_dict: bool  # The inputs were.


def resolve(traced: Outcome, record: Record, outputs: Names, inputs: Names | None) -> Request:
    """Find the named places and what they need, or raise if they make no part."""
    run = run_facts(traced.graph)
    models.check_can_be_copied(run.model, "extract")
    if _is_outdated(run):
        if error := (traced := repeat(traced)).error:
            raise ModflowError(
                "The model's modules or weights were replaced after the trace, and it no longer "
                "runs on the traced input. Trace it again."
            ) from error
        run, record = run_facts(traced.graph), lower(traced.graph)
    places = Places(run, record)
    ends = _find_places(places, "outputs", outputs)
    starts = [] if inputs is None else _find_places(places, "inputs", inputs)
    needs = Needs(run, ends, starts)
    if starts:
        record.require_ops("extract(inputs=)")
        Cuts(run, places, ends).check(starts, needs)
    as_dict, takes_dict = (isinstance(names, list | tuple) for names in (outputs, inputs))
    return Request(traced, run, record, ends, starts, needs, as_dict, takes_dict)


def extract(traced: Outcome, record: Record, outputs: Names, inputs: Names | None) -> Extracted:
    """Return the part that computes `outputs`, from `inputs` or else from the model's arguments."""
    request = resolve(traced, record, outputs, inputs)
    caches = find_caches(request.traced, request.needs)
    part = unlinked_part(request, caches.weights)
    extraction, run = part._extraction, request.run
    if missed := find_missed(request.traced, request.record, request.needs):
        warn(missed.text)
    extraction.buffers = sharing.BufferLinks(run.model, [extraction.model])
    extraction.flags = link_flags(request.traced, extraction.model, request.ends)
    warn_of_mode_switches(run.model, caches, extraction.flags)
    return part


def unlinked_part(request: Request, behind_caches: Container[int]) -> Extracted:
    """Return a part that shares the model's weights, and passes no new buffer or flag on to it.

    Args:
        behind_caches: The ids of the weights from which the part's caches are filled.
    """
    run, ends, starts, needs = request.run, request.ends, request.starts, request.needs
    example = request.traced.example
    copier = copying.ModelCopier(share_weights=True)
    model = copier.copy(run.model)
    sharing.protect(map(copier.copy_of, copier.reach.modules), copier.weight_holders)
    if run.mode is not None:
        models.set_training(model, run.mode == "train")
    weights = WeightChoice(run, needs, copier, behind_caches)
    source_names: dict[int, str] = {}
    originals = _make_weights_absent(run.model, model, weights.left_out, source_names)
    bits = {name: _add_source(source_names, name) for name in example.named}
    entry = model if example.method is None else bases.MethodCall(model, example.method)
    extraction = Extraction(
        model=model,
        entry=entry,
        hooks=_install_hooks(run, needs, starts, ends, copier, entry),
        outputs=[place.name for place in ends],
        as_dict=request.as_dict,
        inputs={place.name: _traced_shapes(place) for place in starts},
        arguments={
            name: _placeholder(example, name, bit) if starts else _has_tensors(example.named[name])
            for name, bit in bits.items()
        },
        bits=bits,
        positional=len(example.args),
        names=source_names,
        answers=_traced_answers(run),
        listings=[],
        originals=originals,
        has_state=run.unrecorded.has_state,
        outside=outside_stores(copier.reach),
    )
    return Extracted(extraction, weights.listed)


def _is_outdated(run: RunFacts) -> bool:
    """Tell whether a module or a weight was added, removed or replaced since the trace."""
    pending = [run.calls[0].site]
    while pending:
        site = pending.pop()
        now = {name: id(child) for name, child in torch_compat.children(site.module)}
        if now != {name: id(child.module) for name, child in site.children.items()}:
            return True
        pending += site.children.values()
    return any(
        getattr(facts.holder[0].module, facts.holder[1], None) is not facts.value
        for facts in map(facts_of, run.nodes)
        if isinstance(facts, StateFacts) and facts.holder
    )


def _find_places(places: Places, option: str, names: Names) -> list[Place]:
    """Return the place of each distinct name. `option` is the argument that holds the names."""
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not listed:
        raise ModflowError(f"{option} is empty. Name a node or a module, such as 'layer3'.")
    return list({place.name: place for place in map(places.find, listed)}.values())


def _traced_shapes(place: Place) -> list[Shape]:
    return list(shapes_of(facts_of(place.nodes[0]).results if place.op else place.call.results))


def _make_weights_absent(
    model: nn.Module, copied: nn.Module, left_out: set[int], source_names: dict[int, str]
) -> dict[int, weakref.ref[Tensor]]:
    """Replace the tensors whose ids are in `left_out` with absent ones, in the model's copy.

    Every parameter and buffer gets a bit in `source_names`. Returns the model's own tensors by
    those bits.
    """
    paths = models.tensor_paths(model)
    originals = {}

    def replace(tensor: Tensor) -> Tensor:
        bit = _add_source(source_names, paths.get(id(tensor), "a weight"))
        originals[bit] = weakref.ref(tensor)
        return Absent(spec_of(tensor), bit) if id(tensor) in left_out else tensor

    sharing.swap_tensors([copied], replace)
    return originals


def _add_source(source_names: dict[int, str], name: str) -> int:
    """Give the next free bit of `Absent.sources` to a weight or an argument, and return it."""
    bit = UNKNOWN_SHAPE << (len(source_names) + 1)
    source_names[bit] = name
    return bit


def _install_hooks(
    run: RunFacts,
    needs: Needs,
    starts: Sequence[Place],
    ends: Sequence[Place],
    copier: copying.ModelCopier,
    entry: nn.Module,
) -> set[CallHook]:
    """Hook the copied modules that are skipped or hold an input or output. Returns the hooks."""
    hooks: dict[int, tuple[nn.Module, CallHook]] = {}

    def module_of(call: ModuleCall) -> nn.Module:
        return copier.copy_of(call.site.module) if call.index else entry

    def ensure_hook(call: ModuleCall) -> CallHook:
        module = module_of(call)
        return hooks.setdefault(id(module), (module, CallHook()))[1]

    needed = {id(call.site.module) for call in needs.calls}
    end = max(place.end for place in ends)
    for call in run.calls:
        if call.site.path and id(call.site.module) not in needed and call.end <= end:
            ensure_hook(call).is_skipped = True

    numbers = call_numbers(run, lambda call: id(module_of(call)))
    children = defaultdict(list)
    for call in run.calls:
        children[call.parent].append(call)

    for is_input, places in ((True, starts), (False, ends)):
        for place in places:
            call, point = place.call, point_at(place, numbers, is_input=is_input)
            ensure_hook(call).points.append(point)
            # An op is found by counting the call's own ops. Hooks on the inner calls let the run
            # tell which ops are theirs.
            for inner in children.pop(call, ()) if place.op else ():
                if module_of(inner) is not inner.site.module:
                    ensure_hook(inner)  # It is the copy's, and not a module that all code shares.

    for module, hook in hooks.values():
        hook.install(module)
    reroute_bound_forwards(list(walk(copier.copy_of(run.model))), HookedForward)
    return {hook for _, hook in hooks.values()}


def call_numbers(run: RunFacts, module_key: Callable[[ModuleCall], int]) -> list[int]:
    """Return which call of its module each call is, counted from 1."""
    numbers, counts = [], Counter[int]()
    for key in map(module_key, run.calls):
        counts[key] += 1
        numbers.append(counts[key])
    return numbers


def point_at(place: Place, numbers: Sequence[int], *, is_input: bool) -> Point:
    """Return the point by which a later run finds a place. `numbers` are from `call_numbers`."""
    if place.call.site.path is None:
        raise ModflowError(
            f"{place.name!r} lies in a module that is not a registered submodule of the model, "
            "and so may be made anew in each run. Name the call around it, or a call inside it."
        )
    return Point(place.name, is_input, numbers[place.call.index], place.op, place.label)


def _has_tensors(argument: Any) -> bool:
    return isinstance(argument, Generated) or bool(tensors_in(argument))


def _placeholder(example: Example, name: str, bit: int) -> Any:
    """Return one of the traced arguments, with absent tensors in the places of its tensors."""
    argument = example.named[name]
    if isinstance(argument, Generated):
        return Absent((argument.shape, argument.dtypes[0], example.device), bit)
    return models.map_tensors(argument, lambda tensor: Absent(spec_of(tensor), bit))


def _traced_answers(run: RunFacts) -> dict[str, Any]:
    """Return what each value read gave in the trace. For a line that ran twice, the last counts."""
    return {
        answer_key(facts.line, facts.signature.op): facts.answer
        for facts in map(facts_of, run.nodes)
        if isinstance(facts, ValueReadFacts) and facts.answer is not None
    }
