"""Give a pruned transformers model a config that describes it, or warn that none does.

`from_pretrained` builds a model from the saved config and then loads the weights. So after pruning,
`config_fields.py` proposes new values for the config, and a model is built from them. The config is
proved if that model passes three checks:

1. Its tensors have the pruned model's names and shapes.
2. The tensors that are not saved, such as a table of sines, have the pruned model's values.
3. With the pruned model's weights, it runs the same ops with the same arguments.

The shapes alone would not do. A model that multiplies by `hidden_size ** 0.5` keeps that number
when it is pruned, but its constructor computes another from the smaller `hidden_size`. It would
load without an error and give other outputs.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.editing import copying
from modflow.editing.pruning.checks import argument_text, lasting_changes
from modflow.editing.pruning.comparison import compare_with_copy
from modflow.editing.pruning.config_builds import (
    build_as_loaded,
    integers_of,
    is_config,
    set_fields,
)
from modflow.editing.pruning.config_fields import FieldEffects
from modflow.editing.pruning.groups import ChannelAnalysis, Group
from modflow.editing.pruning.plans import Plan
from modflow.editing.pruning.surgery import new_sizes, pruned_copy
from modflow.editing.pruning.tracked_int import Attribute, leaves_of
from modflow.editing.sparing import sparing_stores
from modflow.errors import ModflowError
from modflow.tracing import torch_compat
from modflow.tracing.recording.call_site import warn

_MODULE_FIELDS = frozenset(vars(nn.Module()))  # torch's own tables of weights, children and hooks
_MOST_KINDS = 6  # how many kinds of groups are tried for the advice in the warning


_HeldConfigs = dict[tuple[str, str], Any]  # by the path of a module and the name of its attribute


class _NoConfigError(Exception):
    """No config was found for a pruned model. The message says why the best candidate fails."""


def update_configs(pruned: nn.Module, analysis: ChannelAnalysis, plan: Plan) -> None:
    """Update the config of each transformers model in `pruned` whose shapes changed, or warn."""
    for path in _transformers_models(analysis.model):
        original, model = analysis.model.get_submodule(path), pruned.get_submodule(path)
        if _shapes(original) == _shapes(model):
            continue
        search = _ConfigSearch(analysis, path)
        try:
            _adopt_configs(model, search.prove(pruned, plan))
        except _NoConfigError as reason:
            globs = search.describable_groups(plan)
            options = (
                f"A config does describe the result of only={globs}."
                if globs
                else "A config usually needs the same sizes in every block, which ratio= gives, "
                "and may need round_to=. Leave out the groups that it cannot size with only= or "
                "skip=."
            )
            warn(
                f"No config describes the pruned {type(model).__name__}: {reason}. It keeps the "
                "old config, so from_pretrained cannot load what save_pretrained writes. To "
                "reload it, save its state_dict() and the plan (keep=, or pruning_plan() with the "
                "same options), call prune(keep=plan) on a trace of the original, and load the "
                f"state dict into the result. {options}"
            )


class _ConfigSearch:
    """Finds and proves configs for the transformers model at `path` in an analysed model."""

    def __init__(self, analysis: ChannelAnalysis, path: str) -> None:
        self._analysis, self._path = analysis, path
        self._original = analysis.model.get_submodule(path)
        self._effects = cache(partial(FieldEffects, self._original))
        self._built_unchanged = cache(partial(build_as_loaded, self._original, {}))
        self._used = set(_used_attributes(analysis, self._original))

    def prove(self, pruned: nn.Module, plan: Plan) -> _HeldConfigs:
        """Return the configs of a model that passed all checks, or raise `_NoConfigError`.

        Args:
            pruned: The pruned copy of the whole analysed model.
        """
        model = pruned.get_submodule(self._path)
        try:
            rebuilt = build_as_loaded(self._original, self._effects().propose(model, self._used))
        except Exception as error:
            cause = " ".join(str(error).split())[:200].rstrip(".")
            raise _NoConfigError(f"the best candidate is refused ({cause})") from error
        _check_layout(model, rebuilt)
        self._check_unsaved_tensors(model, rebuilt)
        configs = {
            (path, name): value
            for path, module in rebuilt.named_modules()
            for name, value in vars(module).items()
            if is_config(value)
        }
        sparing_stores(self._analysis.model, partial(self._check_run, pruned, rebuilt, plan))
        return configs

    def describable_groups(self, plan: Plan) -> list[str]:
        """Return globs for a part of the plan whose result has a proved config, or an empty list.

        Groups whose names differ only in numbers are of one kind. The kinds with the most groups
        are tried first, and each is added if a config still describes the result.
        """
        kinds: dict[str, dict[Group, list[int]]] = defaultdict(dict)
        for group, units in plan.items():
            if len(units) < group.size:
                kinds[re.sub(r"\b\d+\b", "*", group.name)][group] = units
        globs: list[str] = []
        accepted: dict[Group, list[int]] = {}
        for glob in sorted(kinds, key=lambda glob: -len(kinds[glob]))[:_MOST_KINDS]:
            if len(globs) + 1 == len(kinds):
                break  # That would be the whole plan, which has no config.
            with suppress(_NoConfigError, ModflowError):
                trial = accepted | kinds[glob]
                self.prove(pruned_copy(self._analysis, trial, only_shapes=True), trial)
                accepted, globs = trial, [*globs, glob]
        return globs

    def _check_unsaved_tensors(self, model: nn.Module, rebuilt: nn.Module) -> None:
        """Raise unless the constructor gives each tensor that is not saved the pruned values.

        A tensor without values, being large or weightless, must at least have the original's shape.
        """
        skipped = getattr(model, "_keys_to_ignore_on_save", None) or ()
        saved = model.state_dict(keep_vars=True).keys() - set(skipped)
        built, old_shapes = _tensors(rebuilt), _shapes(self._original)
        for name, tensor in _tensors(model).items():
            if name in saved:
                continue
            if tensor.is_meta and tensor.shape == old_shapes[name]:
                tensor = _tensors(self._built_unchanged())[name]
            if tensor.is_meta or built[name].is_meta:
                is_same = tensor.shape == old_shapes[name]
            else:
                is_same = torch.allclose(built[name].to(tensor), tensor, atol=0, equal_nan=True)
            if not is_same:
                raise _NoConfigError(f"{name} is not saved, and would be computed differently")

    def _check_run(self, pruned: nn.Module, rebuilt: nn.Module, plan: Plan) -> None:
        """Raise unless the model runs as before with the attributes that the constructor derived.

        The run is that of a copy of `pruned`, so it has the weights, the hooks and any wrapper.
        """
        trial = copying.ModelCopier(share_weights=True).copy(pruned)
        twins = dict(rebuilt.named_modules(remove_duplicate=False))
        for path, module in trial.get_submodule(self._path).named_modules():
            derived = {
                name: value
                for name, value in vars(twins[path]).items()
                if name not in _MODULE_FIELDS and not (isinstance(value, Tensor) and value.is_meta)
            }
            vars(module).update(derived)
            # An attribute may be a method that is bound to the twin, which then needs the weights.
            vars(twins[path]).update({name: vars(module)[name] for name in _MODULE_FIELDS})
        analysis = self._analysis
        outcome, found = compare_with_copy(analysis, trial, new_sizes(analysis, plan))
        if outcome.error:
            cause = str(outcome.error).partition("\n")[0].rstrip(".")
            raise _NoConfigError(f"a model built from the best candidate fails ({cause})")
        if found.other_branch:
            raise _NoConfigError(f"the best candidate branches off {found.other_branch}")
        for node, (old, new) in lasting_changes(analysis, found).items():
            raise _NoConfigError(
                f"with the best candidate, {node.name} in {analysis.run_axes.places[node]} would "
                f"get {argument_text(new)} in place of {argument_text(old)}"
            )


def _transformers_models(module: nn.Module) -> Iterator[str]:
    """Yield the paths of the outermost modules that `from_pretrained` builds from a config."""
    inside: tuple[str, ...] = ()
    for path, each in nn.Module.named_modules(module):
        is_model = hasattr(type(each), "from_pretrained") and is_config(vars(each).get("config"))
        if is_model and not path.startswith(inside):
            inside += (f"{path}." if path else "",)
            yield path


def _used_attributes(analysis: ChannelAnalysis, model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the path within `model` and the name of each attribute that the run uses as a size."""
    paths = {id(module): path for path, module in model.named_modules()}
    modules = analysis.numbers.modules
    for equation in analysis.run_axes.equations:
        for leaf in leaves_of(equation.number) | leaves_of(equation.offset):
            if isinstance(leaf, Attribute) and (key := id(modules[leaf.module])) in paths:
                yield paths[key], leaf.name


def _check_layout(model: nn.Module, rebuilt: nn.Module) -> None:
    """Raise unless two models have the same classes of modules and the same shapes of tensors."""
    twins = dict(rebuilt.named_modules(remove_duplicate=False))
    for path, module in model.named_modules():
        if type(module).__name__ != type(twins.get(path)).__name__:
            raise _NoConfigError(
                f"its class does not build the {type(module).__name__} at {path} (if that is an "
                "adapter, merge it before you prune)"
            )
    shapes, built = _shapes(model), _shapes(rebuilt)
    for name in shapes | built:
        if name not in shapes or name not in built:
            raise _NoConfigError(f"only one of the pruned and a newly built model has {name}")
        if shapes[name] != built[name]:
            raise _NoConfigError(
                f"the best candidate gives {name} the shape {built[name]}, and not {shapes[name]}"
            )


def _adopt_configs(model: nn.Module, configs: _HeldConfigs) -> None:
    """Write the integers of proved configs to those that the pruned modules hold.

    Most modules share the model's config, but some have a copy, as an encoder and a decoder may.
    """
    pairs: dict[int, tuple[Any, Any]] = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for (path, name), proved in configs.items():
        if path in modules and is_config(config := vars(modules[path]).get(name)):
            pairs.setdefault(id(config), (config, proved))
    for config, proved in pairs.values():
        old = integers_of(config)
        set_fields(config, {k: new for k, new in integers_of(proved).items() if old.get(k) != new})


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers under each of their names."""
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for _, name, tensor in torch_compat.own_slots(module)
    }


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in _tensors(model).items()}
