"""Find new values for attributes that only describe a module's sizes, such as `out_features`.

`forward` does not use these attributes, so no equation tells what they mean. They still show in a
module's `repr`, and other code may read them. So they are matched to axes by name and value: if
`out_features` is 64, and the module's last op that mixes channels produces an axis of 64 that
shrinks to 48, then `out_features` becomes 48.

This is a guess, but it cannot change what the traced code computes: where an equation gives a value
for the same attribute, `prune.py` takes that one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

from torch import nn

from modflow.editing.pruning.following import RunAxes
from modflow.editing.pruning.tracked_int import Attribute
from modflow.tracing import torch_compat
from modflow.tracing.dependencies import enclosing
from modflow.tracing.facts import facts_of
from modflow.tracing.modules.layers import walk
from modflow.tracing.ops.channels.system import Axis

_WIDTH = re.compile(r"(channels?|chs|chans|features|planes|parameters|dims?|size|width|embd)$")
_NOT_A_WIDTH = re.compile(
    r"(kernel|patch|window|img|image|block|chunk|vocab|pool|grid|group|^head)_|_head_dim"
)
_HEAD_COUNT = re.compile(r"heads?$")


def descriptive_attributes(
    modules: list[nn.Module], run_axes: RunAxes, new_size: Callable[[Axis], int]
) -> dict[Attribute, int]:
    """Return the new value of each attribute that is named like a size, where just one value fits.

    Args:
        modules: The model's modules, in the order that `Attribute.module` refers to.
        new_size: Returns the size of an axis after pruning.
    """
    matcher, values = _AxisMatcher(run_axes, new_size), {}
    for position, module in enumerate(modules):
        for name, value in vars(module).items():
            if isinstance(value, int) and _is_named_like_a_size(name):
                new_value = matcher.new_value(module, name, int(value))
                if new_value is not None:
                    values[Attribute(position, name, None, int(value))] = new_value
    return values


def _is_named_like_a_size(name: str) -> bool:
    is_width = _WIDTH.search(name) and not _NOT_A_WIDTH.search(name)
    return bool(is_width or _HEAD_COUNT.search(name))


class _AxisMatcher:
    """Finds the axes that an attribute of a module may describe."""

    def __init__(self, run_axes: RunAxes, new_size: Callable[[Axis], int]) -> None:
        self._state, self._system, self._new_size = run_axes.state, run_axes.system, new_size
        root, products = self._system.root, self._system.products
        self._factors = {root(axis) for _, factors in products for axis in factors}
        self._wholes = {root(whole) for whole, _ in products}

        # These are keyed by a module's id, and list axes in execution order. A module's input and
        # output channels include those of its submodules.
        self._result_axes = defaultdict[int, list[Axis]](list)
        self._in_channels = defaultdict[int, list[Axis]](list)
        self._out_channels = defaultdict[int, list[Axis]](list)
        for node, results in run_axes.results.items():
            call = facts_of(node).call
            self._result_axes[id(call.site.module)] += [axis for axes in results for axis in axes]
            if node in run_axes.out_channels:
                for outer in enclosing(call):
                    self._in_channels[id(outer.site.module)] += run_axes.in_channels[node]
                    self._out_channels[id(outer.site.module)] += run_axes.out_channels[node]

    def new_value(self, module: nn.Module, name: str, value: int) -> int | None:
        """Return the new size of the axes that match an attribute; None if none do or they differ.

        The matching axes are those of size `value` in the first list of candidates that has any.
        """
        for axes in self._candidates(module, name, value):
            sizes = {self._new_size(axis) for axis in axes if self._system.sizes[axis] == value}
            if sizes:
                return sizes.pop() if len(sizes) == 1 else None
        return None

    def _candidates(self, module: nn.Module, name: str, value: int) -> list[list[Axis]]:
        """Return lists of the axes that an attribute of this name may mean, the likeliest first."""
        root = self._system.root
        if _HEAD_COUNT.search(name):  # such as `num_heads`: a factor whose size changes
            factors = [a for a in self._result_axes[id(module)] if root(a) in self._factors]
            return [[axis for axis in factors if self._new_size(axis) != value]]
        weight_axes = self._weight_axes(module)
        if "head" in name:  # such as `all_head_size`: an axis that is split into heads
            return [[axis for axis in weight_axes if root(axis) in self._wholes]]
        in_channels, out_channels = self._in_channels[id(module)], self._out_channels[id(module)]
        if name.startswith("in"):
            return [in_channels[:1], weight_axes]
        if name.startswith(("out", "num_features")):
            return [out_channels[-1:], weight_axes]
        return [weight_axes, out_channels + in_channels]

    def _weight_axes(self, module: nn.Module) -> list[Axis]:
        """Return the axes of the used parameters and buffers of a module and its submodules."""
        return [
            axis
            for submodule in walk(module)
            for _, _, tensor in torch_compat.own_slots(submodule)
            if id(tensor) in self._state
            for axis in self._state[id(tensor)].axes
        ]
