"""Make one graph follow the model in both train and eval mode.

Whole submodules follow their own `training` flags. The opened code is recorded in each mode, and
the graphs are compared. For `F.dropout(x, 0.1, self.training)` they differ in one constant, which
becomes a node that reads the mode. If they differ in more, the part asserts the traced mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from torch import fx, nn
from torch.nn import functional as F

from modflow.editing.dry_runs import dry_run
from modflow.editing.standalone.following import differences
from modflow.editing.standalone.graph import (
    Origin,
    PartGraph,
    Unfollowable,
    leaves_of,
    origin_of,
    set_leaves,
)
from modflow.tracing.modules import prepare
from modflow.tracing.modules.layers import walk
from modflow.tracing.modules.snapshot import Snapshot
from modflow.tracing.nested import LITERALS
from modflow.undo import UndoLog

T = TypeVar("T")
ModesByPath = dict[str, bool]


def merge_modes(graph: PartGraph, other: PartGraph, *, is_training: bool) -> None:
    """Make a graph give the arguments of `other` when the part is in the other mode.

    Args:
        is_training: Whether `graph` was recorded in train mode.
    """
    nodes, others = graph.needed(), other.needed()
    found = differences(nodes, others)
    if found is None or any(
        isinstance(each, fx.Node)
        for node, at, leaf in found
        for each in (leaf, leaves_of(node)[at])
    ):
        extra = set(map(_place, nodes)) ^ set(map(_place, others))
        places = (_place(node) for node in (*others, *nodes) if _place(node) in extra)
        raise Unfollowable(f"{next(places, ('the code around the cut',))[0]} runs other ops")
    for node, at, leaf in found:
        origin, leaves = origin_of(node), leaves_of(node)
        by_flag = (leaf, leaves[at]) if is_training else (leaves[at], leaf)
        is_flag = all(map(operator.is_, by_flag, (False, True)))
        is_plain = len(node.all_input_nodes) == sum(each is node for each, *_ in found) == 1
        if is_flag and is_plain and node.target is F.dropout:
            _use_dropout_layer(graph, node, is_training=is_training)
            continue
        with graph.graph.inserting_before(node):
            flag = graph.flag(origin, origin.scope, is_training=is_training)
            leaves[at] = flag if is_flag else graph.call(origin, operator.getitem, by_flag, flag)
        set_leaves(node, leaves)


def require_mode(graph: PartGraph, reason: str, traced: ModesByPath) -> None:
    """Assert that the part and some opened modules are in the modes in which they were traced.

    Args:
        reason: A clause that says why.
    """
    with graph.graph.inserting_before(graph.first_step()):
        for path, is_training in traced.items():
            origin = _in_other_mode(is_training)
            flag = graph.flag(origin, path, is_training=is_training)
            graph.require_equal(origin, flag, is_training, reason)


def require_submodule_modes(graph: PartGraph, reason: str, paths: Iterable[str]) -> None:
    """Assert the traced mode of some whole submodules, and of all modules inside them.

    A user may switch such a module alone, as for Monte Carlo dropout.
    """
    inside = [x for path in paths for x in nn.Module.named_modules(graph.held[path], prefix=path)]
    with graph.graph.inserting_before(graph.first_step()):
        for path, module in dict(inside).items():
            origin, graph.held[path] = _in_other_mode(module.training), module
            flag = graph.call(origin, getattr, graph.add(origin, "get_attr", path), "training")
            origin_of(flag).is_helper = True
            graph.require_equal(origin, flag, module.training, reason)


def _in_other_mode(is_training: bool) -> Origin:
    return Origin("", f"With mode={'eval' if is_training else 'train'!r},")


def _place(node: fx.Node) -> tuple[str, str]:
    return origin_of(node).place, str(node.target)


def _use_dropout_layer(graph: PartGraph, node: fx.Node, *, is_training: bool) -> None:
    """Turn a call of `F.dropout` into one of `nn.Dropout`, which TorchScript can compile."""
    given = dict(zip(("input", "p", "training", "inplace"), node.args, strict=False)) | node.kwargs
    target = f"{origin_of(node).scope}._{node.name}".lstrip(".")
    layer = nn.Dropout(given.get("p", 0.5), given.get("inplace", False))  # type: ignore[arg-type]
    graph.held[target] = layer.train(is_training)
    with graph.graph.inserting_before(node):
        call = graph.add(origin_of(node), "call_module", target, (given["input"],))
    graph.replace(node, call)


def keep_frozen(part: nn.Module, in_train: ModesByPath, in_eval: ModesByPath) -> None:
    """Keep submodules in their mode if the model's own `train` does, as with frozen batch norms.

    Args:
        in_train, in_eval: The `training` flags in the model, after its `train()` and its `eval()`.
    """
    frozen = {path for path, flag in in_train.items() if path and in_eval[path] == flag}
    for path, module in nn.Module.named_modules(part) if frozen else ():
        inside = (each for each, _ in nn.Module.named_modules(module, prefix=path))
        if path in frozen and all(each in frozen or each not in in_train for each in inside):
            for each in walk(module):
                each.training = in_eval[path]
            # This returns the module whatever the mode, and can be saved without modflow.
            vars(module)["train"] = partial(dict.get, {0: module}, 0)


def settings_of(model: nn.Module) -> dict[str, Any]:
    """Return the attributes of all modules that are literals or tuples of those, by path."""
    return {
        f"{path}.{name}": value
        for path, module in nn.Module.named_modules(model)
        for name, value in vars(module).items()
        if name != "training"
        and LITERALS.issuperset(map(type, value if type(value) is tuple else (value,)))
    }


def read_in_mode(model: nn.Module, mode: str, read: Callable[[nn.Module], T]) -> T:
    """Return `read(model)` as it would be after the model's own `train` or `eval`."""

    def switch_and_read(log: UndoLog) -> T:
        prepare.set_mode(list(walk(model)), mode, Snapshot(log))
        return read(model)

    return dry_run(model, switch_and_read)


def training_flags(model: nn.Module) -> dict[str, bool]:
    return {path: each.training for path, each in nn.Module.named_modules(model)}


def trainable_flags(model: nn.Module) -> dict[str, bool]:
    named = nn.Module.named_parameters(model, remove_duplicate=False)
    return {path: each.requires_grad for path, each in named}
