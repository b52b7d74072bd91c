"""Attributes that describe a module's sizes, and that `forward` does not use: `out_features`.

Only their names and values tell what they mean. They cannot change a result.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from modflow.editing.pruning.following import Following
from modflow.editing.pruning.numbers import Attribute, NumberedRun
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import facts_of
from modflow.tracing.modules.layers import walk
from modflow.tracing.ops.channels.system import Axis

_WIDTH = re.compile(r"(channels?|chs|chans|features|planes|parameters|dims?|size|width|embd)$")
_OTHER = re.compile(
    r"(kernel|patch|window|img|image|block|chunk|vocab|pool|grid|group|^head)_|_head_dim"
)
_HEADS = re.compile(r"heads?$")


def descriptions(
    numbered: NumberedRun, following: Following, resized: Callable[[Axis], int]
) -> Iterator[tuple[Attribute, int]]:
    """Each such attribute with its new value, where only one fits."""
    system = following.system
    factors = {system.root(axis) for _, parts in system.products for axis in parts}
    split = {system.root(whole) for whole, _ in system.products}
    read, made, seen = (defaultdict[int, list[Axis]](list) for _ in range(3))
    for node, results in following.results.items():
        call = facts_of(node).call
        seen[id(call.site.module)] += [axis for axes in results for axis in axes]
        for outer in enclosing(call) if node in following.made else ():
            read[id(outer.site.module)] += following.read[node]
            made[id(outer.site.module)] += following.made[node]

    for position, module in enumerate(numbered.modules):
        for name, value in vars(module).items():
            is_width = _WIDTH.search(name) and not _OTHER.search(name)
            if not isinstance(value, int) or not (is_width or _HEADS.search(name)):
                continue
            key, size = id(module), int(value)
            held = (
                following.held.get(id(each))
                for part in walk(module)
                for *_, each in torch_compat.own_slots(part)
            )
            own = [axis for each in held if each for axis in each.axes]
            if _HEADS.search(name):
                choices = [
                    [a for a in seen[key] if system.root(a) in factors and resized(a) != size]
                ]
            elif "head" in name:
                choices = [[axis for axis in own if system.root(axis) in split]]
            elif name.startswith("in"):
                choices = [read[key][:1], own]
            elif name.startswith(("out", "num_features")):
                choices = [made[key][-1:], own]
            else:
                choices = [own, made[key] + read[key]]
            sizes = ({resized(a) for a in axes if system.sizes[a] == size} for axes in choices)
            if len(found := next(filter(None, sizes), set())) == 1:
                yield Attribute(position, name, None, size), found.pop()
