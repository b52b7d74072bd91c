"""Build transformers models without weights from changed copies of a config.

`config_fields.py` learns from such builds what each field of a config does, and `configs.py` proves
a new config with one. transformers is never imported here: a config is known by its methods.
"""

from __future__ import annotations

import copy
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modflow.tracing.modules.random_state import shared_random_state
from modflow.undo import UndoLog, undoing

_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn
_LARGEST_COMPUTED = 2**16  # the most elements of a tensor that `build_as_loaded` allocates


class Field(NamedTuple):
    """The place of one integer in a config, such as `text_config.hidden_sizes[2]`."""

    owner: tuple[str, ...]  # the names that lead from the model's config to a sub-config
    name: str
    item: int | None = None  # the position, if the field holds a list


def is_config(value: Any) -> bool:
    """Tell whether a value is a transformers config."""
    return all(hasattr(type(value), name) for name in ("to_json_string", "from_dict", "model_type"))


def sub_configs(config: Any, owner: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield a config and each config nested in it, with the names that lead there."""
    yield owner, config
    for name, value in vars(config).items():
        if is_config(value):
            yield from sub_configs(value, (*owner, name))


def integers_of(config: Any) -> dict[Field, int]:
    """Return the integers in a config and its sub-configs, including those in lists."""
    found: dict[Field, int] = {}
    for owner, each in sub_configs(config):
        for name, value in vars(each).items():
            items = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
            found |= {Field(owner, name, at): item for at, item in items if type(item) is int}
    return found


def set_fields(config: Any, values: Mapping[Field, int]) -> None:
    """Write integers to a config. A list is replaced, since another config may share it."""
    owners = dict(sub_configs(config))
    for (owner, name, item), value in values.items():
        if item is None:
            setattr(owners[owner], name, value)
        else:
            old = getattr(owners[owner], name)
            setattr(owners[owner], name, type(old)([*old[:item], value, *old[item + 1 :]]))


def build_on_meta(model: Any, values: Mapping[Field, int]) -> nn.Module:
    """Return a weightless model of `model`'s class, from its config with some fields changed."""
    return _construct(type(model), lambda: _changed_config(model, values), torch.device("meta"))


def build_as_loaded(model: Any, values: Mapping[Field, int]) -> nn.Module:
    """Return a model as `from_pretrained` builds it, from `model`'s config with changed fields.

    The config goes through JSON, so its class validates it and derives fields anew. Small tensors
    have values, so that buffers such as a scale can be compared. Large ones are on `meta`.
    """

    def reloaded_config() -> Any:
        config = _changed_config(model, values)
        reloaded = type(config).from_dict(json.loads(config.to_json_string()))
        saved = dict(sub_configs(config))
        for owner, each in sub_configs(reloaded):
            # Choices that are made at loading, such as the attention kernel, are not saved.
            vars(each).update({k: v for k, v in vars(saved[owner]).items() if k.startswith("_")})
        return reloaded

    return _construct(type(model), reloaded_config, _LargeTensorsOnMeta())


def fields_read(model: Any) -> tuple[list[Field], list[Field]]:
    """Return the integer fields that building the model reads, and the unset fields it asks for.

    An unset field is None, or absent as in `getattr(config, "head_dim", default)`.
    """
    read: dict[Field, None] = {}
    unset: dict[Field, None] = {}

    def watch(owner: tuple[str, ...], config: Any) -> None:
        cls: Any = type(config)

        def get(self: Any, name: str) -> Any:
            value = None
            try:
                return (value := cls.__getattribute__(self, name))
            finally:
                read[field := Field(owner, cls.attribute_map.get(name, name))] = None
                # Other code, such as that for generation, asks for dozens of unset fields.
                if value is None and sys._getframe(1).f_code.co_name == "__init__":
                    unset[field] = None

        # transformers finds the model for a sub-config by the name of the config's class.
        members = {"__getattribute__": get, "__module__": cls.__module__}
        object.__setattr__(config, "__class__", type(cls)(cls.__name__, (cls,), members))

    def watched_config() -> Any:
        config = copy.deepcopy(model.config)
        for owner, each in list(sub_configs(config)):
            watch(owner, each)
        return config

    integers = list(integers_of(model.config))
    with suppress(Exception):  # If the model refuses a subclass of its config, all fields count.
        _construct(type(model), watched_config, torch.device("meta"))
        integers = [field for field in integers if field._replace(item=None) in read]
    return integers, [field for field in unset if not field.name.startswith("_")]


def _changed_config(model: Any, values: Mapping[Field, int]) -> Any:
    config = copy.deepcopy(model.config)
    set_fields(config, values)
    return config


def _construct(
    cls: type[nn.Module], make_config: Callable[[], Any], placement: AbstractContextManager[Any]
) -> nn.Module:
    """Return `cls(make_config())`, without warnings or log lines, and keep the random state."""

    def construct(log: UndoLog) -> nn.Module:
        shared_random_state.hold(log)
        logger = logging.getLogger("transformers")
        level = logger.level
        log.add(lambda: logger.setLevel(level))
        logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = make_config()
            with placement:
                return cls(config)

    return undoing(construct)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Puts the results of factories such as `torch.empty` on `meta` if they are large."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            weightless = func(*args, **(kwargs or {}) | {"device": "meta"})
            if prod(weightless.shape) > _LARGEST_COMPUTED:
                return weightless
        return func(*args, **kwargs or {})
