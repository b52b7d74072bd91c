"""Record a standalone part, assemble it, and check it against the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import fx, nn

from modflow.editing import models
from modflow.editing.copying import ModelCopier
from modflow.editing.parts import build as parts
from modflow.editing.parts.caches import find_caches
from modflow.editing.parts.draws import generators_of
from modflow.editing.reach import Reach
from modflow.editing.standalone import draws, modes, retraining, tails
from modflow.editing.standalone.assembly import Assembly
from modflow.editing.standalone.cautions import Built, left_out_calls
from modflow.editing.standalone.checks import Expected, Reference
from modflow.editing.standalone.following import (
    DOES_NOT_RUN,
    Subject,
    Take,
    follow_circumstances,
    settled_takes,
)
from modflow.editing.standalone.graph import PartGraph, Unfollowable, placeholder_name
from modflow.editing.standalone.links import linked_modules
from modflow.editing.standalone.plan import Plan
from modflow.editing.standalone.recording import ON_VALUES, Known
from modflow.editing.standalone.samples import (
    Arguments,
    other_dtypes,
    other_sizes,
    with_longer_lists,
)
from modflow.editing.stores import outside_stores
from modflow.errors import ModflowError
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import InputFacts, facts_of
from modflow.tracing.modules.layers import walk
from modflow.tracing.torch_compat import storage_of
from modflow.wording import some

_REFERS = "refers to modules or weights that the part does not hold"


class Builder:
    """Makes one standalone part, on a copy of the model that shares its weights.

    Args:
        links: The paths of further modules to open, as `links.py` has found them.
        asserts_dtypes: See `tails.start_at_cut`.
    """

    def __init__(
        self,
        request: parts.Request,
        links: Mapping[str, str] = MappingProxyType({}),
        *,
        asserts_dtypes: bool = False,
    ) -> None:
        self._links, self._asserts_dtypes = links, asserts_dtypes
        self._twins: dict[fx.Node, fx.Node] = {}  # `Assembly.twins` of the latest module
        self._request, run, example = request, request.run, request.traced.example
        copier = ModelCopier(share_weights=True)
        model = self._model = copier.copy(run.model)
        if run.mode is not None:
            models.set_training(model, run.mode == "train")
        self._is_training = model.training
        self._other_mode = "eval" if model.training else "train"
        usual = modes.read_in_mode(
            model, "train" if model.training else "eval", modes.training_flags
        )
        unusual = {path for path, x in nn.Module.named_modules(model) if x.training != usual[path]}
        self._new_plan = partial(_plan, request, copier, links, unusual)
        plan = self._new_plan()
        self._caches = find_caches(request.traced, request.needs)
        called = (copier.copy_of(call.site.module) for call in request.needs.calls)
        retraining.empty_caches(
            model, self._caches, [x for x in called if id(x) not in plan.opened]
        )
        self._subject = Subject(
            known=_known(model, run.model, example.named),
            plan=plan,
            example=example,
            outputs=[place.name for place in request.ends],
            as_dict=request.as_dict,
            needs_gradients=request.traced.options.gradients,
        )
        self._reference = self._new_reference()
        if "<output>" not in self._subject.outputs:
            with suppress(ModflowError):  # The model may return nothing that a part can.
                self._reference.to_the_end = self._new_reference("<output>")
        self._arguments = example.make(on_meta=False)
        self._resized_inputs = list(other_sizes(self._arguments))

    def _new_reference(self, *more_outputs: str) -> Reference:
        request, subject = self._request, self._subject
        inputs = [place.name for place in request.starts]
        names = list(dict.fromkeys([*inputs, *subject.outputs, *more_outputs]))
        resolved = parts.resolve(request.traced, request.record, names, None)
        head = parts.unlinked_part(resolved, self._caches.weights)
        opened = sorted(subject.known.paths[key] for key in subject.plan.opened)
        gradients, weights = subject.needs_gradients, subject.known.storages
        needed = {call.site for call in request.needs.calls}
        skipped = tuple(
            f"{x.site.path}." for x in left_out_calls(request, opened) if x.site in needed
        )
        return Reference(
            head, head._extraction, opened, inputs, subject.outputs, gradients, weights, skipped
        )

    def build(self) -> Built:
        """Return the part once it has matched the model, or raise `Unfollowable`."""
        own, other = self._takes()
        graph = self._graph_of(own)
        reason = None  # why the part can run only in the traced mode
        if links := linked_modules(graph, self._subject.known):
            return self._build_with({**self._links, **links})
        asks_for_no_grad = not self._subject.needs_gradients and any(
            node.target is torch.is_grad_enabled for node in graph.needed()
        )
        if asks_for_no_grad and self._is_training:  # Such a part could not be trained.
            with suppress(Unfollowable):
                return self._build_with_gradients()
        try:
            modes.merge_modes(graph, self._graph_of(other), is_training=self._is_training)
        except Unfollowable as error:
            reason = str(error)
        module = self._assemble(graph)
        reference, read_early = self._reference, self._subject.plan.read_early
        if not reference.compare_two_calls(module, self._arguments, None, read_early):
            raise Unfollowable("the model fails when it is called twice on the traced input")
        reference.compare_at_other_sizes(module, self._expected_at_other_sizes())
        if longer := with_longer_lists(self._arguments):
            reference.compare_unless_refused(module, longer)
        try:
            for arguments in other_dtypes(self._arguments) if self._request.starts else ():
                reference.compare_unless_refused(module, arguments)
        except Unfollowable:
            if self._asserts_dtypes:
                raise
            return Builder(self._request, self._links, asserts_dtypes=True).build()
        reason = reason or self._difference_in_other_mode(module)
        reason = reason or self._lost_setting(module)
        runs_in_eval_mode = not (reason and self._is_training)
        if runs_in_eval_mode:
            lost_reset = retraining.check_after_switch(
                reference, module, self._arguments, self._caches
            )
            reason = reason or lost_reset
        if not reason:  # A mode of None is the traced one.
            self._compare_gradients(module, "train")
        elif self._is_training:
            self._compare_gradients(module, None)
        if drawing := self._repeated_draws(graph, module, None):
            raise Unfollowable(draws.describe(drawing))
        if drawing := self._repeated_draws(graph, module, not self._is_training):
            reason = draws.describe(drawing)
            paths = sorted(str(node.target) for node in drawing if node.op == "call_module")
            modes.require_submodule_modes(graph, reason, paths)
        if reason:
            paths = sorted({"", *self._subject.plan.read_their_mode})
            modes.require_mode(
                graph, reason, {x: self._model.get_submodule(x).training for x in paths}
            )
            module = self._assemble(graph)
        elif late := self._subject.plan.assigned_late:  # Neither mode has shown a change.
            raise Unfollowable(
                f"after the part's last output, the model may change its attribute {min(late)}, "
                "which its next call reads"
            )
        return Built(module, reference.opened, self._links, None if reason else self._other_mode)

    def _build_with(self, links: Mapping[str, str]) -> Built:
        """Start again with these modules opened too, and name their links if that fails."""
        try:
            return Builder(self._request, links, asserts_dtypes=self._asserts_dtypes).build()
        except Unfollowable as error:
            if not self._links:
                causes = some(sorted(set(links.values())))
                error.args = (f"{error}. That code is in the graph because {causes} {_REFERS}",)
            raise

    def _build_with_gradients(self) -> Built:
        traced = self._request.traced
        traced = replace(traced, options=replace(traced.options, gradients=True))
        request = replace(self._request, traced=traced)
        return Builder(request, self._links, asserts_dtypes=self._asserts_dtypes).build()

    @property
    def _inputs_for_training(self) -> list[Arguments]:
        """The traced arguments, and a larger batch, since a batch norm may need two samples."""
        return [self._arguments, *(way[0] for way in self._resized_inputs[:1])]

    def _compare_gradients(self, module: fx.GraphModule, mode: str | None) -> None:
        for arguments in self._inputs_for_training:
            if self._reference.compare_gradients(module, arguments, mode):
                return

    def _lost_setting(self, module: fx.GraphModule) -> str | None:
        """Name an attribute that switching the mode sets in the model, and not in the part."""
        own, wanted = (
            modes.read_in_mode(x, self._other_mode, modes.settings_of)
            for x in (module, self._model)
        )
        before = modes.settings_of(self._model)
        changed = (x for x in own.keys() & wanted.keys() if wanted[x] != before.get(x))
        lost = min((path for path in changed if own[path] != wanted[path]), default=None)
        return lost and f"the model's own train() sets {lost}"

    def _repeated_draws(
        self, graph: PartGraph, module: fx.GraphModule, training: bool | None
    ) -> list[fx.Node]:
        """Return the nodes at which a tail draws again what its head has drawn."""
        shared = {self._twins[x]: x for x in draws.before_the_cut(graph) if x in self._twins}
        has_steps = any(node.op.startswith("call") for node in shared)
        for arguments in self._inputs_for_training if has_steps else ():
            if expected := self._reference.run(None, arguments):
                args = self._reference.arguments_for(module, expected)
                found = draws.repeated_draws(module, shared, args, training=training)
                if found is not None:
                    return [shared[node] for node in found]
        return []

    def _takes(self) -> list[Take]:
        """Record both modes, and retry on a larger batch if one fails, as a batch norm may."""
        subject, both = self._subject, [None, self._other_mode]
        takes = settled_takes(subject, both)
        if takes[1].error and self._resized_inputs:
            example = subject.example
            for name, given in self._resized_inputs[0][0].items():
                example = example.with_argument(name, given)
            larger = replace(subject, example=example, plan=self._new_plan())
            retaken = settled_takes(larger, both)
            if not any(take.error for take in retaken):
                self._subject, takes = larger, retaken
        return takes

    def _graph_of(self, take: Take) -> PartGraph:
        graph = follow_circumstances(self._subject, take)
        if self._request.starts:
            needed = map(facts_of, self._request.needs.nodes)
            names = {each.name for each in needed if isinstance(each, InputFacts)}
            used = {
                placeholder_name(name)
                for name in self._arguments
                if any(f"{each}.".startswith(f"{name}.") for each in names)
            }
            traced = {placeholder_name(name): x for name, x in self._arguments.items()}
            if lost := [x.name for x in self._request.starts if x.name not in graph.cuts]:
                raise Unfollowable(f"{lost[0]!r} {DOES_NOT_RUN}")
            graph.cuts = {place.name: graph.cuts[place.name] for place in self._request.starts}
            tails.start_at_cut(
                graph, self._model, traced, used, asserts_dtypes=self._asserts_dtypes
            )
            if self._request.takes_dict:
                tails.accept_a_dict(graph)
        return graph

    def _assemble(self, graph: PartGraph) -> fx.GraphModule:
        assembly = Assembly(graph, self._model)
        module, self._twins = assembly.module(), assembly.twins
        # The model's own `train` may freeze a stem.
        in_train, trainable = modes.read_in_mode(
            self._model, "train", lambda x: (modes.training_flags(x), modes.trainable_flags(x))
        )
        in_eval = modes.read_in_mode(self._model, "eval", modes.training_flags)
        modes.keep_frozen(module, in_train, in_eval)
        for path, parameter in module.named_parameters():
            parameter.requires_grad_(trainable.get(path, parameter.requires_grad))
        return module

    def _expected_at_other_sizes(self) -> Iterator[Iterator[Expected]]:
        for way in self._resized_inputs:
            yield filter(None, (self._reference.run(None, arguments) for arguments in way))

    def _difference_in_other_mode(self, module: fx.GraphModule) -> str | None:
        """Return how the part differs from the model in the mode that was not traced, or None."""
        candidates = self._inputs_for_training
        compare, read_early = self._reference.compare_two_calls, self._subject.plan.read_early
        try:
            if any(compare(module, each, self._other_mode, read_early) for each in candidates):
                return None
        except Unfollowable as error:
            return None if ON_VALUES in str(error) else str(error)
        return "the model fails on the traced arguments"


def _known(model: nn.Module, original: nn.Module, arguments: dict[str, object]) -> Known:
    paths = {id(module): path for path, module in nn.Module.named_modules(model)}
    paths |= models.tensor_paths(model)
    reach = Reach(model)
    stores: list[Any] = [x for x in outside_stores(reach) if isinstance(x, type | dict)]
    stored = (
        x for each in stores for x in (each if isinstance(each, dict) else vars(each)).values()
    )
    others = (*reach.uncopied, *stored, *arguments.values())
    objects = reach.found | {id(each): each for each in others}
    generators = generators_of(model, objects.values())
    weights = (each for _, _, each in models.slots(model))
    storages = {key: paths[id(x)] for x in weights if (key := storage_of(x)) is not None}
    leading_to_model, users_modules = reach.with_holders(paths), set(map(id, walk(original)))
    return Known(model, paths, objects, generators, leading_to_model, users_modules, storages)


def _plan(
    request: parts.Request, copier: ModelCopier, linked: Iterable[str], in_another_mode: set[str]
) -> Plan:
    """Return the first plan: which modules of the copy to open, and where the cuts lie."""
    run = request.run
    key_of = {call: id(copier.copy_of(call.site.module)) for call in run.calls}
    numbers = parts.call_numbers(run, key_of.__getitem__)
    plan = Plan(opened={key_of[run.calls[0]]}, points={}, needed_calls=set())
    plan.opened.update(id(copier.copy_of(run.model).get_submodule(path)) for path in linked)
    plan.in_another_mode = in_another_mode
    plan.needed_calls = {(key_of[call], numbers[call.index]) for call in request.needs.calls}
    for is_input, places in ((True, request.starts), (False, request.ends)):
        for place in places:
            around = enclosing(place.call if place.op else place.call.parent)
            plan.opened.update(key_of[call] for call in around if call.site.path)
            point = parts.point_at(place, numbers, is_input=is_input)
            plan.points.setdefault(key_of[place.call], []).append(point)
    return plan
