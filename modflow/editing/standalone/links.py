"""Find the submodules that would bring a hidden copy of other modules or weights into a part.

    self.head.parent = [self]                       # `head` may then use `parent[0].embed`
    self.layer.register_forward_hook(self.note)     # so may this hook

A copy of such a submodule holds a copy of what it refers to. If the part does not list that too, it
neither trains, nor follows the part's mode, nor loads a checkpoint. So the submodule is opened:
what its code uses then becomes a node, and its other branches are asserted.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from modflow.editing import models
from modflow.editing.reach import Reach
from modflow.editing.standalone.graph import PartGraph
from modflow.tracing.modules.layers import walk


def linked_modules(graph: PartGraph, in_model: Iterable[int]) -> set[str]:
    """Return the paths of the part's submodules that lead to something which it does not list.

    Args:
        in_model: The ids of the model's modules, parameters and buffers.
    """
    targets = {str(x.target) for x in graph.needed() if x.op in ("call_module", "get_attr")}
    held = {path: graph.held[path] for path in targets}
    unlisted = set(in_model)
    modules = {
        path: x for path, x in held.items() if isinstance(x, nn.Module) and id(x) in unlisted
    }
    unlisted.difference_update(map(id, held.values()))
    for module in modules.values():
        unlisted.difference_update(map(id, walk(module)), models.tensor_paths(module))
    return {path for path, x in modules.items() if id(x) in Reach(x).with_holders(unlisted)}
