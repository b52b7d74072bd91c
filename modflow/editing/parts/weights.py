"""Decides what becomes of each parameter and buffer of the model in a part.

A trace shows only one branch, so a weight that it did not need may be needed for another input.
That gives three outcomes:

- *Listed*: the part holds the weight, and shows it in `parameters()` and `state_dict()`.
- *Kept*: the part holds and saves the weight, in case of another branch, but does not show it.
- *Left out*: an absent tensor takes the weight's place.

Take a model in eval mode that runs `a`, then `b`, and `aux` only in training. The tail from `a`
to `b` lists the weights of `b`, keeps those of `aux`, and leaves out those of `a`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from modflow.editing import copying
from modflow.editing.models import slots
from modflow.editing.parts.listing import Listed
from modflow.editing.parts.needs import Needs, is_a_draw, is_data_input, written_by
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import enclosing, upstream
from modflow.tracing.facts import (
    AttributeFacts,
    OpFacts,
    RunFacts,
    StateFacts,
    WeightFacts,
    facts_of,
)
from modflow.tracing.modules.sites import Site


@dataclass(frozen=True)
class _Surroundings:
    """What the trace says about the modules around a module, the module itself included."""

    nearest_called: Site  # the innermost one that was called; a `ModuleList` never is
    any_branches: bool  # One of them branches on values that come from data or weights.


class WeightChoice:
    """Sorts the weights of the model's copy, which `copier` has made.

    Args:
        behind_caches: The ids of the weights from which the caches that the part reads are filled.

    Attributes:
        listed: The submodules, parameters and buffers that the part shows.
        left_out: The ids of the tensors to make absent. All others are listed or kept.
    """

    def __init__(
        self,
        run: RunFacts,
        needs: Needs,
        copier: copying.ModelCopier,
        behind_caches: Container[int],
    ) -> None:
        self._needed_sites = {call.site for call in needs.calls}
        self._called_sites = {call.site for call in run.calls}
        self._branching_sites = {
            call.site for node, call in needs.python_reads if _depends_on_data_or_weights(node)
        }
        self._random_sites = {  # as with LayerDrop
            call.site
            for node, call in needs.python_reads
            if any(is_a_draw(facts_of(x)) for x in upstream([node]))
        }
        self._idle_sites, self._behind_caches = _idle_sites(run, needs), behind_caches
        # A weight that needed code overwrites is needed too, although its old values are not.
        needed = (*map(facts_of, needs.nodes), *written_by(needs.nodes))
        self._needed_slots = {facts.holder for facts in needed if isinstance(facts, StateFacts)}
        self._used = attribute_ids(run.nodes)
        self._used_before_inputs = attribute_ids(
            upstream(node for place in needs.inputs for node in place.nodes)
        )

        self.listed: Listed = set()
        held, dropped = attribute_ids(needs.nodes), set[int]()
        for site, around in self._walk(run.calls[0].site):
            module = copier.copy_of(site.module)
            for table, name, tensor in torch_compat.own_slots(module):
                if self._is_listed(site, around, name, tensor):
                    self.listed.add((id(table), name))
                    held.add(id(tensor))
                elif self._is_kept(around, tensor):
                    held.add(id(tensor))
                else:
                    dropped.add(id(tensor))
            children = getattr(module, torch_compat.CHILDREN)
            for name, child in site.children.items():
                is_needed = self._is_listed_whole(site) or child in self._needed_sites
                if is_needed or self._is_idle(child, around):
                    self.listed.add((id(children), name))
        self.left_out = dropped - held  # A tied weight stays if any of its names needs it.

    def _walk(self, root: Site) -> Iterator[tuple[Site, _Surroundings]]:
        """Yield every module of the model under each of its names, with its surroundings."""
        pending = [(root, _Surroundings(nearest_called=root, any_branches=False))]
        while pending:
            site, outer = pending.pop()
            around = _Surroundings(
                nearest_called=site if site in self._called_sites else outer.nearest_called,
                any_branches=outer.any_branches or site in self._branching_sites,
            )
            pending += [(child, around) for child in site.children.values()]
            yield site, around

    def _is_listed_whole(self, site: Site) -> bool:
        """Tell whether a module belongs to a needed layer or is scripted. Neither is split up."""
        return site.layer in self._needed_sites or isinstance(site.module, torch.jit.ScriptModule)

    def _is_idle(self, site: Site, around: _Surroundings) -> bool:
        """Tell whether a weightless module ran no op in the trace, but may in another mode."""
        if around.nearest_called not in self._needed_sites or any(slots(site.module)):
            return False
        if site in self._called_sites or site.children:
            return site in self._idle_sites
        # What the model itself holds and never calls, such as a loss, has no place in a part.
        return around.nearest_called.parent is not None or isinstance(site.module, nn.Dropout)

    def _is_listed(self, site: Site, around: _Surroundings, name: str, tensor: Tensor) -> bool:
        """Tell whether the part shows the tensor that a module holds under this name."""
        is_needed = (site, name) in self._needed_slots or id(tensor) in self._behind_caches
        if is_needed or self._is_listed_whole(site):
            return True
        # An expert that the router did not choose in the trace must still be trained, and so must
        # a layer that was dropped.
        groups = self._branching_sites, self._random_sites
        is_optional = any(around.nearest_called in sites for sites in groups)
        return self._is_spare(around, tensor) and is_optional

    def _is_kept(self, around: _Surroundings, tensor: Tensor) -> bool:
        """Tell whether another branch may need a tensor that is not listed."""
        return self._is_spare(around, tensor) or (
            around.any_branches and id(tensor) not in self._used_before_inputs
        )

    def _is_spare(self, around: _Surroundings, tensor: Tensor) -> bool:
        """Tell whether a tensor lies in a needed module, and the trace did not use it at all."""
        return around.nearest_called in self._needed_sites and id(tensor) not in self._used


def _idle_sites(run: RunFacts, needs: Needs) -> set[Site]:
    """Return the modules that the part calls and that ran no op, as a drop path in eval mode."""
    with_ops = {x.call for x in map(facts_of, run.nodes) if isinstance(x, OpFacts)}
    busy = {each for call in with_ops for each in enclosing(call)}
    return {
        call.site
        for call in run.calls
        if call not in busy and not needs.is_late(call)
        if not any(place.comes_after(call) for place in needs.inputs)
    }


def attribute_ids(nodes: Iterable[fx.Node]) -> set[int]:
    """Return the ids of the weights, buffers and constants among these nodes."""
    return {id(facts.value) for facts in map(facts_of, nodes) if isinstance(facts, AttributeFacts)}


def _depends_on_data_or_weights(node: fx.Node) -> bool:
    """Tell whether a node is computed from more than masks, buffers and constants."""
    return any(
        is_data_input(facts) or type(facts) is WeightFacts
        for facts in map(facts_of, upstream([node]))
    )
