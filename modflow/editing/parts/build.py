"""From a trace and names to an extracted module."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from modflow.editing import copying
from modflow.editing.parts.absent import Absent, answer_key, spec_of
from modflow.editing.parts.extraction import Extraction
from modflow.editing.parts.hooks import CallHook, HookedForward, Point
from modflow.editing.parts.module import Extracted
from modflow.editing.parts.needs import Cuts, Needs, is_data_input
from modflow.editing.parts.places import Place, Places
from modflow.editing.parts.run import copied
from modflow.errors import ModflowError
from modflow.record import Record
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import upstream
from modflow.tracing.facts import (
    AttributeFacts,
    ModuleCall,
    RunFacts,
    StateFacts,
    ValueReadFacts,
    WeightFacts,
    facts_of,
    shapes_of,
)
from modflow.tracing.inputs.example import Example, Generated
from modflow.tracing.modules.intercept import reroute_bound_forwards
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.sites import Site

Names = str | Sequence[str]


def extract(
    run: RunFacts, record: Record, example: Example, outputs: Names, inputs: Names | None
) -> Extracted:
    copying.check_can_be_copied(run.model, "extract")
    places = Places(run, record)
    ends = _find(places, "outputs", outputs)
    starts = [] if inputs is None else _find(places, "inputs", inputs)
    needs = Needs(run, ends, starts)
    if starts:
        record.require_ops("extract(inputs=)")
        Cuts(run, places, ends).check(starts, needs)

    copier = copying.ModelCopier()
    model = copier.copy(run.model)
    if run.mode is not None:
        copying.set_training(model, run.mode == "train")
    names: dict[int, str] = {}
    listed, left_out = _choose_weights(run, needs, starts, copier)
    originals = _leave_out(run.calls[0].site, model, left_out, names)
    bits = {name: _next_bit(names, name) for name in example.named}
    entry = model if example.method is None else copying.MethodCall(model, example.method)
    extraction = Extraction(
        model,
        entry,
        _install_hooks(run, needs, starts, ends, copier, entry),
        [place.name for place in ends],
        not isinstance(outputs, str),
        {place.name: list(shapes_of(_results(place))) for place in starts},
        {name: _blank(example, name, bits[name]) if starts else None for name in bits},
        bits,
        len(example.args),
        names,
        _answers(run),
        [],
        originals,
    )
    return Extracted(extraction, listed)


def _find(places: Places, option: str, names: Names) -> list[Place]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not listed:
        raise ModflowError(f"{option} is empty. Name a node or a module, such as 'layer3'.")
    return list({place.name: place for place in map(places.find, listed)}.values())


def _results(place: Place) -> Sequence[Any]:
    return facts_of(place.nodes[0]).results if place.op else place.call.results


def _choose_weights(
    run: RunFacts, needs: Needs, starts: Sequence[Place], copier: copying.ModelCopier
) -> tuple[set[tuple[int, str]], set[int]]:
    """What the module lists, and the ids of the tensors that it leaves out.

    What is neither stays at hand: the trace did not use it, or chose its way by values.
    """
    live = {call.site for call in needs.calls}
    ran = {call.site for call in run.calls}
    steered = {call.site for node, call in needs.steering if _carries_data(node)}
    read, kept = _values_read(run.nodes), _values_read(needs.nodes)
    skipped = _values_read(upstream(node for place in starts for node in place.nodes))
    holders = {each.holder for each in map(facts_of, needs.nodes) if isinstance(each, StateFacts)}
    listed: set[tuple[int, str]] = set()
    left_out: set[int] = set()

    # Each site, with the nearest around it that ran, and whether any around it is steered.
    pending = [(run.calls[0].site, run.calls[0].site, False)]
    while pending:
        site, caller, is_steered = pending.pop()
        caller, is_steered = site if site in ran else caller, is_steered or site in steered
        pending += [(child, caller, is_steered) for child in site.children.values()]
        module = copier.copy(site.module)
        is_whole = site.layer in live or _is_scripted(site)
        for table, name, held in torch_compat.own_slots(module):
            is_spare = caller in live and id(held) not in read
            if is_whole or (site, name) in holders or (is_spare and caller in steered):
                listed.add((id(table), name))
                kept.add(id(held))
            elif is_spare or (is_steered and id(held) not in skipped):
                kept.add(id(held))
            else:
                left_out.add(id(held))
        table = getattr(module, torch_compat.CHILDREN)
        for name, child in site.children.items():
            if is_whole or child in live:
                listed.add((id(table), name))
    return listed, left_out - kept


def _values_read(nodes: Iterable[fx.Node]) -> set[int]:
    """Return the ids of the weights, buffers and constants among these nodes."""
    return {id(each.value) for each in map(facts_of, nodes) if isinstance(each, AttributeFacts)}


def _carries_data(node: Any) -> bool:
    return any(
        is_data_input(each) or type(each) is WeightFacts for each in map(facts_of, upstream([node]))
    )


def _is_scripted(site: Site) -> bool:
    return isinstance(site.module, torch.jit.ScriptModule)


def _leave_out(
    root: Site, model: nn.Module, left_out: set[int], names: dict[int, str]
) -> dict[int, weakref.ref[Tensor]]:
    paths = copying.tensor_paths(root.module)
    originals = {}

    def blank(held: Tensor) -> Tensor:
        bit = _next_bit(names, paths.get(id(held), "a weight"))
        originals[bit] = weakref.ref(held)
        return Absent(spec_of(held), bit) if id(held) in left_out else held

    copying.swap_tensors(model, blank)
    return originals


def _next_bit(names: dict[int, str], name: str) -> int:
    bit = 2 << len(names)  # the lowest is `UNSIZED`
    names[bit] = name
    return bit


def _install_hooks(
    run: RunFacts,
    needs: Needs,
    starts: Sequence[Place],
    ends: Sequence[Place],
    copier: copying.ModelCopier,
    entry: nn.Module,
) -> set[CallHook]:
    hooks: dict[int, tuple[nn.Module, CallHook]] = {}

    def called(call: ModuleCall) -> nn.Module:
        return copier.copy(call.site.module) if call.index else entry

    def hook(call: ModuleCall) -> CallHook:
        return hooks.setdefault(id(called(call)), (called(call), CallHook()))[1]

    live = {id(call.site.module) for call in needs.calls}
    end = max(place.end for place in ends)
    for call in run.calls:
        if call.site.path and id(call.site.module) not in live and call.end <= end:
            hook(call).is_skipped = True
    for is_input, places in ((True, starts), (False, ends)):
        for place in places:
            call = place.call
            if call.site.path is None:
                raise ModflowError(
                    f"{place.name!r} lies in a module that the model does not list, and that may "
                    "be made anew in each run. Name the call around it, or one inside it."
                )
            number = sum(called(each) is called(call) for each in run.calls[: call.index + 1])
            point = Point(place.name, is_input, number, place.op, place.label)
            hook(call).points.append(point)
            for inner in run.calls if place.op else ():  # so that their ops are not counted
                if inner.parent is call:
                    hook(inner)
    for module, each in hooks.values():
        each.install(module)
    reroute_bound_forwards(list(walk(copier.copy(run.model))), HookedForward)
    return {each for _, each in hooks.values()}


def _blank(example: Example, name: str, bit: int) -> Any:
    given = example.named[name]
    if isinstance(given, Generated):
        return Absent((given.shape, given.dtypes[0], example.device), bit)
    return copied(given, lambda tensor: Absent(spec_of(tensor), bit))


def _answers(run: RunFacts) -> dict[str, Any]:
    """What each line got that read a tensor's values."""
    return {
        answer_key(facts.line, facts.signature.op): facts.answer
        for facts in map(facts_of, run.nodes)
        if isinstance(facts, ValueReadFacts) and facts.answer is not None
    }
