"""Update the attributes that only describe a module's sizes, such as `out_features`.

`forward` does not use these attributes, so no equation tells what they mean. They still show in a
module's `repr`, and other code may read them. An attribute is known in one of three ways:

- By its class. The `out_features` of any `nn.Linear` is the number of rows of its weight.
- By timm's interface, which `timm_widths.py` ties to the tensors of the run.
- By the constructor argument that set it, which `constructors.py` follows to a layer or a weight.

Any other attribute keeps its value, whatever it is called and whichever size it happens to equal.
"""

from __future__ import annotations

from abc import ABC
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from modflow.editing.pruning.constructors import Change, ConstructorReader
from modflow.editing.pruning.following import RunAxes, SizeEquation
from modflow.editing.pruning.number_trace import NumberTrace
from modflow.editing.pruning.tracked_int import Attribute, leaves_of, tracked_leaf
from modflow.record import qualified_name
from modflow.tracing import torch_compat
from modflow.tracing.facts import facts_of
from modflow.tracing.modules.layers import walk
from modflow.tracing.ops.channels.system import Axis


class _DeformConv2d(ABC):
    """Stands for torchvision's class in `isinstance`, since torchvision may not be installed."""

    groups: int

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return "torchvision.ops.deform_conv.DeformConv2d" in map(qualified_name, other.__mro__)


_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, _DeformConv2d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_NORMS = *_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d

# Each row has classes, an attribute, and the tensor and dimension whose size the attribute follows.
# Where several rows name one attribute, the first whose tensor exists applies.
_WEIGHT_SIZES: list[tuple[Any, str, str, int]] = [
    ((nn.Linear, nn.Bilinear), "out_features", "weight", 0),
    (nn.Linear, "in_features", "weight", 1),
    (nn.Bilinear, "in1_features", "weight", 1),
    (nn.Bilinear, "in2_features", "weight", 2),
    (_CONVOLUTIONS, "out_channels", "weight", 0),
    (_CONVOLUTIONS, "in_channels", "weight", 1),
    (_TRANSPOSED, "in_channels", "weight", 0),
    (_TRANSPOSED, "out_channels", "weight", 1),
    (_NORMS, "num_features", "weight", 0),
    (_NORMS, "num_features", "running_mean", 0),
    (nn.GroupNorm, "num_channels", "weight", 0),
    (nn.PReLU, "num_parameters", "weight", 0),
    ((nn.Embedding, nn.EmbeddingBag), "embedding_dim", "weight", 1),
    (nn.RNNBase, "input_size", "weight_ih_l0", 1),
    (nn.RNNBase, "hidden_size", "weight_ih_l0", 0),
    (nn.RNNBase, "proj_size", "weight_hr_l0", 0),
    (nn.RNNCellBase, "input_size", "weight_ih", 1),
    (nn.RNNCellBase, "hidden_size", "weight_hh", 1),
    (nn.MultiheadAttention, "embed_dim", "in_proj_weight", 1),
    (nn.MultiheadAttention, "embed_dim", "q_proj_weight", 1),
    (nn.MultiheadAttention, "kdim", "in_proj_weight", 1),
    (nn.MultiheadAttention, "kdim", "k_proj_weight", 1),
    (nn.MultiheadAttention, "vdim", "in_proj_weight", 1),
    (nn.MultiheadAttention, "vdim", "v_proj_weight", 1),
]
# These layers may have no weights. The attribute is the size of dimension 1 of their result.
_RESULT_SIZES: list[tuple[Any, str]] = [
    (_BATCH_NORMS, "num_features"),
    (nn.GroupNorm, "num_channels"),
]


def equations_by_class(modules: list[nn.Module], run_axes: RunAxes) -> list[SizeEquation]:
    """Return an equation with its weight's size for each attribute of torch's that the code uses.

    Without it, `math.sqrt(self.fc.out_features)` would be satisfied by leaving that attribute as
    it is while the layer shrinks.
    """
    leaves = {
        leaf
        for equation in run_axes.equations
        for leaf in leaves_of(equation.number) | leaves_of(equation.offset)
        if isinstance(leaf, Attribute) and leaf.item is None
    }
    equations = []
    for leaf in sorted(leaves):
        module = modules[leaf.module]
        used = {name: run_axes.state.get(id(t)) for _, name, t in torch_compat.own_slots(module)}
        for classes, name, tensor_name, dim in _WEIGHT_SIZES:
            state = used.get(tensor_name) if name == leaf.name else None
            if state and isinstance(module, classes) and _multiplier(module, dim) == 1:
                if state.tensor.shape[dim : dim + 1] == (leaf.value,):
                    number, place = tracked_leaf(leaf, leaf.value), str(state.site.join(name))
                    equations.append(SizeEquation(number, [state.axes[dim]], 1, 0, place))
                break
    return equations


def update_descriptive_attributes(
    pruned: nn.Module,
    numbers: NumberTrace,
    solved: Mapping[Attribute, int],
    run_axes: RunAxes,
    new_size: Callable[[Axis], int],
) -> None:
    """Give the descriptive attributes of a pruned copy the values that fit its tensors.

    Args:
        numbers: The number trace of the original.
        solved: The attributes that `forward` uses. The copy has their values, and keeps them.
        new_size: Returns the size of an axis after pruning.
    """
    originals, copies = numbers.modules, list(walk(pruned))
    known: dict[int, dict[str, Change]] = {id(module): {} for module in originals}
    for (position, name, item, old), new in solved.items():
        if item in (None, 0):  # `LayerNorm(8)` stores its argument as `(8,)`.
            known[id(originals[position])][name] = Change(old, new)
    last_results = {
        id(facts_of(node).call.site.module): results[0]
        for node, results in run_axes.results.items()
        if results
    }
    for original, copied in zip(originals, copies, strict=True):
        changes = known[id(original)]
        if "groups" not in changes:
            _update_groups(original, copied, run_axes, new_size)
        for name, change in _changes_by_class(original, copied).items():
            changes.setdefault(name, change)
        for classes, name in _RESULT_SIZES:
            if (
                isinstance(original, classes)
                and len(axes := last_results.get(id(original), ())) > 1
            ):
                changes.setdefault(name, Change(run_axes.system.sizes[axes[1]], new_size(axes[1])))

    copy_of = dict(zip(map(id, originals), copies, strict=True))

    def sizes_of(node: fx.Node) -> list[Change]:
        sizes = run_axes.system.sizes
        return [Change(sizes[axis], new_size(axis)) for axis in run_axes.axes_of(node)]

    if widths := numbers.timm_widths:
        widths.update_feature_info(copy_of, sizes_of)
        for module, name, change in widths.attribute_changes(sizes_of):
            known[id(module)].setdefault(name, change)
    reader = ConstructorReader(known, copy_of, _piece_counts(originals, run_axes, new_size))
    for original, copied in reversed(list(zip(originals, copies, strict=True))):
        for name, (old, new) in reader.attributes(original).items():
            if type(value := vars(original).get(name)) is int and value == old:
                vars(copied)[name] = new


def _piece_counts(
    modules: list[nn.Module], run_axes: RunAxes, new_size: Callable[[Axis], int]
) -> dict[tuple[int, str], set[Change]]:
    """Return how many pieces the run splits an axis into, where an attribute gives a piece's size.

    For `view(-1, self.head_dim)` that is the number of heads. The keys are a module's id and the
    attribute's name.
    """
    system, outer_factors = run_axes.system, defaultdict(list)
    for _, factors in system.products:
        outer_factors[factors[-1]].append(factors[-2])
    counts = defaultdict(set)
    for number, axes, *_ in run_axes.equations:
        leaf, *others = leaves_of(number) or [None]
        if isinstance(leaf, Attribute) and not others and len(axes) == 1:
            for axis in outer_factors[axes[0]]:
                change = Change(system.sizes[axis], new_size(axis))
                counts[id(modules[leaf.module]), leaf.name].add(change)
    return counts


def _changes_by_class(original: nn.Module, copied: nn.Module) -> dict[str, Change]:
    """Return the old and new values of the attributes that torch's own layers define."""
    changes: dict[str, Change] = {}
    for classes, name, tensor_name, dim in _WEIGHT_SIZES:
        if name in changes or not isinstance(original, classes):
            continue
        shape, old = _shape_of(copied, tensor_name), vars(original).get(name)
        if shape is None or len(shape) <= dim or type(old) is not int:
            continue
        new = shape[dim] * _multiplier(copied, dim)
        if isinstance(original, nn.RNNBase) and name == "hidden_size":  # The rows stack the gates.
            new //= {"LSTM": 4, "GRU": 3}.get(original.mode, 1)
        elif not parametrize.is_parametrized(original, tensor_name):
            old_shape = _shape_of(original, tensor_name)
            if old_shape is None or old_shape[dim] * _multiplier(original, dim) != old:
                continue  # A subclass gives the attribute or the weight another meaning.
        changes[name] = Change(old, new)
    return changes


def _update_groups(
    original: nn.Module, copied: nn.Module, run_axes: RunAxes, new_size: Callable[[Axis], int]
) -> None:
    """Set the `groups` of a convolution whose op is not passed that attribute.

    The weight's shape does not tell whether whole groups went or channels of each. So the number
    follows from the channels of the op that runs in the layer, or that takes the layer's weight.
    """
    if not isinstance(original, _CONVOLUTIONS + _TRANSPOSED) or original.groups == 1:
        return
    old, new = _shape_of(original, "weight"), _shape_of(copied, "weight")
    weight = run_axes.state.get(id(dict(torch_compat.parameters(original)).get("weight")))
    sides = run_axes.out_channels if isinstance(original, _TRANSPOSED) else run_axes.in_channels
    for node, axes in sides.items():
        is_its_op = facts_of(node).call.site.module is original or (
            weight and any(run_axes.axes_of(n)[:2] == weight.axes[:2] for n in node.all_input_nodes)
        )
        sizes = [run_axes.system.sizes[axis] for axis in axes]
        if is_its_op and old and new and sizes == [original.groups * old[1]]:
            vars(copied)["groups"] = new_size(axes[0]) // new[1]


def _multiplier(module: nn.Module, dim: int) -> int:
    """Return how many channels an index of a weight stands for: one in each group, or just one."""
    return module.groups if dim == 1 and isinstance(module, _CONVOLUTIONS + _TRANSPOSED) else 1


def _shape_of(module: nn.Module, name: str) -> torch.Size | None:
    """Return the shape of a module's tensor, which may be parametrized, or None if it has none."""
    parts = list(walk(module)) if parametrize.is_parametrized(module, name) else []
    flags = [part.training for part in parts]
    tensor = None
    try:
        for part in parts:
            part.training = False  # In training mode, a spectral norm would update its buffers.
        with torch.no_grad(), suppress(Exception):  # The check of the pruned model reports it.
            tensor = getattr(module, name)
    finally:
        for part, flag in zip(parts, flags, strict=True):
            part.training = flag
    return tensor.shape if isinstance(tensor, Tensor) else None
