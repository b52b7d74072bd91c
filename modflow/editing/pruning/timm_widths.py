"""Update the widths that a timm model declares for other code, such as `num_features`.

timm's interface defines each of them as the number of channels of one tensor in the run:

    model.num_features                  the result of `model.forward_features`
    model.head_hidden_size              the input of `model.get_classifier()`
    model.feature_info[i]["num_chs"]    the result of the module `feature_info[i]["module"]`
    head.in_features                    the input of the head, the child that holds the classifier
    head.num_features, .hidden_size     the input of the classifier

`reset_classifier` and the wrappers for `features_only` build on these. The constructors compute
them in too many ways for `constructors.py` to follow. So the number trace notes the node of each
such tensor, whose axes give the new width. A width changes only if the tensor had the old one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, fx, nn

from modflow.editing.pruning.constructors import Change
from modflow.tracing.observer import LiveRun, ModuleEvent

# A tensor in the run: a module's id, and "input", "result" or "forward_features".
_Place = tuple[int, str]
_SizesOf = Callable[[fx.Node], list[Change]]  # gives the change of each dimension of a node


class TimmWidths:
    """The widths that the timm models among a run's modules declare, and the tensors behind them.

    Create one when the run starts, and pass it each finished module call.
    """

    def __init__(self, run: LiveRun) -> None:
        self._attributes: list[tuple[nn.Module, str, _Place]] = []
        self._entries: list[tuple[nn.Module, int, _Place]] = []  # by position in `feature_info`
        self._nodes: dict[_Place, fx.Node] = {}
        for module in run.modules:
            self._entries += [(module, *each) for each in _places_of_entries(module)]
            if all(hasattr(type(module), name) for name in ("forward_features", "get_classifier")):
                self._attributes += _declared_attributes(module)
                self._watch_features(module, run)
        self._places = {place for _, _, place in (*self._attributes, *self._entries)}

    def note_call(self, event: ModuleEvent, run: LiveRun) -> None:
        """Note the nodes of a module call's first input and result, if a width refers to them."""
        if self._places:
            key = id(event.call.site.module)
            self._note((key, "input"), next(iter(event.args), None), run)
            self._note((key, "result"), event.result, run)

    def attribute_changes(self, sizes_of: _SizesOf) -> Iterator[tuple[nn.Module, str, Change]]:
        """Yield each declared attribute that its tensor confirms, with its module and change."""
        for module, name, place in self._attributes:
            if change := self._change(vars(module).get(name), place, sizes_of):
                yield module, name, change

    def update_feature_info(self, copies: Mapping[int, nn.Module], sizes_of: _SizesOf) -> None:
        """Write the new widths to the `feature_info` of the copies, given by the originals' ids."""
        for module, position, place in self._entries:
            if change := self._change(_entries_of(module)[position]["num_chs"], place, sizes_of):
                _entries_of(copies[id(module)])[position]["num_chs"] = change.new

    def _change(self, old: Any, place: _Place, sizes_of: _SizesOf) -> Change | None:
        """Return the change of the channels of a tensor, or None unless it had `old` of them.

        The channels may be any dimension. A height that happens to equal `old` is told apart by
        keeping its size.
        """
        if type(old) is not int or place not in self._nodes:
            return None
        changes = {change for change in sizes_of(self._nodes[place]) if change.old == old}
        changes = changes - {Change(old, old)} or changes
        return changes.pop() if len(changes) == 1 else None

    def _watch_features(self, module: nn.Module, run: LiveRun) -> None:
        """Note the result of `forward_features`. The tracer removes the wrapper after the run."""
        method: Any = module.forward_features

        def forward_features(*args: Any, **kwargs: Any) -> Any:
            self._note((id(module), "forward_features"), result := method(*args, **kwargs), run)
            return result

        vars(module)["forward_features"] = forward_features

    def _note(self, place: _Place, value: Any, run: LiveRun) -> None:
        if place in self._places:
            if isinstance(value, tuple | list) and value:  # as in `return x, (height, width)`
                value = value[0]
            if isinstance(value, Tensor):
                self._nodes[place] = run.node_of(value)


def _declared_attributes(model: Any) -> Iterator[tuple[nn.Module, str, _Place]]:
    """Yield the width attributes of a timm model and of its head, each with its tensor's place."""
    features = id(model), "forward_features"
    yield model, "num_features", features
    try:
        classifier = model.get_classifier()
    except Exception:  # The user may have removed the head.
        return
    if isinstance(classifier, tuple) and classifier:  # A distilled model has two.
        classifier = classifier[0]
    pooled = id(classifier), "input"
    yield model, "head_hidden_size", pooled
    for head in model.children():
        if head is not classifier and any(each is classifier for each in head.modules()):
            yield head, "in_features", (id(head), "input")
            yield head, "num_features", pooled
            yield head, "hidden_size", pooled


def _entries_of(module: nn.Module) -> list[Any]:
    """Return the entries of a module's `feature_info`, which is a list or timm's `FeatureInfo`."""
    info = vars(module).get("feature_info")
    entries = getattr(info, "info", info)
    return list(entries) if isinstance(entries, list | tuple) else []


def _places_of_entries(module: nn.Module) -> Iterator[tuple[int, _Place]]:
    """Yield the position of each entry in a module's `feature_info`, with its tensor's place."""
    for position, entry in enumerate(_entries_of(module)):
        if isinstance(entry, dict) and {"module", "num_chs"} <= entry.keys():
            side = "input" if entry.get("hook_type") == "forward_pre" else "result"
            # A wrapper for `features_only` holds `stages.0` under the name `stages_0`.
            for path in (str(entry["module"]), str(entry["module"]).replace(".", "_", 1)):
                with suppress(AttributeError):
                    yield position, (id(module.get_submodule(path)), side)
                    break
