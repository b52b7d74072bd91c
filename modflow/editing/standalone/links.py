"""Find what would bring a hidden copy of other modules or weights into a part.

    self.head.parent = [self]                       # `head` may then use `parent[0].embed`
    self.layer.register_forward_hook(self.note)     # so may this hook

A copy of such a submodule holds a copy of what it refers to. If the part does not list that too, it
neither trains, nor follows the part's mode, nor loads a checkpoint. So the submodule is opened:
what its code uses then becomes a node, and its other branches are asserted.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from modflow.editing import models
from modflow.editing.reach import Reach
from modflow.editing.standalone.graph import PartGraph, Unfollowable
from modflow.editing.standalone.recording import Known
from modflow.tracing import torch_compat
from modflow.tracing.modules.layers import walk
from modflow.tracing.torch_compat import storage_of


def linked_modules(graph: PartGraph, known: Known) -> dict[str, str]:
    """Return the part's submodules that lead to something which it does not list.

    Each is given by its path, with words for the attribute or the hook that does so. Raises
    `Unfollowable` if the part holds a stored view of an unlisted weight, which opening cannot cure.
    """
    targets = {str(x.target) for x in graph.needed() if x.op in ("call_module", "get_attr")}
    held = {path: graph.held[path] for path in sorted(targets)}
    modules = {k: x for k, x in held.items() if isinstance(x, nn.Module) and id(x) in known.paths}
    unlisted = known.paths.keys() - map(id, held.values())
    for module in modules.values():
        unlisted.difference_update(map(id, walk(module)), models.tensor_paths(module))
    reaches = {path: Reach(module) for path, module in modules.items()}
    leading = {path: reach.with_holders(unlisted) for path, reach in reaches.items()}
    links = {k: _link_in(k, x, leading[k]) for k, x in modules.items() if id(x) in leading[k]}
    if not links:
        inside = (x for reach in reaches.values() for x in reach.found.values())
        _refuse_views([*held.values(), *inside], known, unlisted)
    return links


def _link_in(path: str, module: nn.Module, leading: Container[int]) -> str:
    """Name a hook or an attribute in a module whose id is among `leading`."""
    for inner, each in nn.Module.named_modules(module, prefix=path):
        for name, value in vars(each).items():
            if name in torch_compat.HOOK_TABLES and isinstance(value, dict):
                if any(id(hook) in leading for hook in value.values()):
                    return f"a hook on {inner}"
            elif name != torch_compat.CHILDREN and id(value) in leading:
                return f"{inner}.{name}"
    return path


def _refuse_views(values: list[Any], known: Known, unlisted: Container[int]) -> None:
    listed = {storage_of(x) for _, _, x in models.slots(known.model) if id(x) not in unlisted}
    for storage in (storage_of(x) for x in values if issubclass(type(x), Tensor)):
        if storage in known.storages and storage not in listed:
            raise Unfollowable(
                f"the model keeps a view of {known.storages[storage]} in an attribute, and a copy "
                "of that view would not follow the weight"
            )
