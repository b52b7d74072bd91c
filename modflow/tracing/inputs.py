"""The example input: checked, named, and generated where only shapes are given."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modflow.errors import ModflowError, suggestion
from modflow.options import is_count, over_limit
from modflow.record import Shape
from modflow.tracing import nested, private
from modflow.tracing.ops import is_mask_name

LARGEST_REAL = 2**16  # elements of a float input that a shape-only run still computes with
_MOST_IDS = 1000  # special tokens tend to sit at the far end of a vocabulary, or at its start
_ID_NAMES = re.compile(r"(^|_)(ids?|idx|index|indices|tokens|labels|positions?)$")
_ABOUT_RANGE = re.compile(r"out of (range|bounds)|class values", re.IGNORECASE)
_ABOUT_DTYPE = re.compile(r"dtype|scalar type|long|bool|indices|integr|float|half|double", re.I)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(eq=False)
class Generated:
    """An input of which only the shape was given."""

    shape: Shape
    dtypes: list[torch.dtype] = field(default_factory=list)  # the guess, then others to try
    name: str = ""
    ids_below: int = 2

    def make(self, device: torch.device, seed: int) -> Tensor:
        dtype, generator = self.dtypes[0], torch.Generator().manual_seed(seed)
        if is_mask_name(self.name) or dtype is torch.bool:
            # An all-ones mask is often dropped, and its edges with it.
            made = torch.ones(self.shape, dtype=dtype, device="cpu")
            if self.shape and self.shape[-1] > 1:
                made[..., -1] = 0
        elif dtype.is_floating_point or dtype.is_complex:
            made = torch.randn(self.shape, dtype=dtype, generator=generator, device="cpu")
        else:
            high = min(self.ids_below, torch.iinfo(dtype).max)
            low = 3 if high > 10 else 0
            made = torch.randint(low, high, self.shape, generator=generator, device="cpu").to(dtype)
        return made.to(device)

    def revise(self, message: str, rows: int | None) -> bool:
        """Change the guess after a failure that may be its fault, and say whether it changed."""
        dtype = self.dtypes[0]
        if _ABOUT_RANGE.search(message):
            if dtype.is_floating_point:
                return self._switch_to(torch.long)
            fewer = rows if rows and rows < self.ids_below else min(2, self.ids_below - 1)
            changed, self.ids_below = fewer > 0 and dtype is not torch.bool, max(fewer, 1)
            return changed
        if not _ABOUT_DTYPE.search(message) or len(self.dtypes) == 1:
            return False
        wants_bool = "bool" in message.lower() and not re.search("long|int64", message, re.I)
        return (wants_bool and self._switch_to(torch.bool)) or self._switch_to(self.dtypes[1])

    def _switch_to(self, dtype: torch.dtype) -> bool:
        if dtype not in self.dtypes[1:]:
            return False
        self.dtypes = [dtype, *(other for other in self.dtypes[1:] if other != dtype)]
        return True


@dataclass
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str] = field(default_factory=list)  # of the positional arguments
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def named(self) -> dict[str, Any]:
        return {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}

    def elements(self) -> int:
        given = self.named.values()
        generated = sum(math.prod(item.shape) for item in given if isinstance(item, Generated))
        return generated + sum(item.numel() for item in nested.tensors_in(list(given)))

    def make(self, *, hollow: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh arguments for one run. With `hollow`, large float tensors have no values."""

        def is_left_hollow(shape: Sequence[int], dtype: torch.dtype) -> bool:
            return hollow and dtype.is_floating_point and math.prod(shape) > LARGEST_REAL

        def copy(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if is_plain and not tensor.is_nested and is_left_hollow(tensor.shape, tensor.dtype):
                made = torch.empty_like(tensor, device="meta")
            else:
                made = tensor.detach().clone()
            vars(made).update({**vars(tensor), **vars(made)})
            return made.requires_grad_() if tensor.requires_grad else made

        def make_one(seed: int, given: Any) -> Any:
            if not isinstance(given, Generated):
                return nested.replace(given, copy)
            if is_left_hollow(given.shape, given.dtypes[0]):
                return torch.empty(given.shape, dtype=given.dtypes[0], device="meta")
            return given.make(self.device, seed)

        made = [make_one(*item) for item in enumerate((*self.args, *self.kwargs.values()))]
        count = len(self.args)
        return tuple(made[:count]), dict(zip(self.kwargs, made[count:], strict=True))

    def fit_to(self, modules: list[nn.Module], dtypes: Any, byte_limit: int) -> None:
        """Name the arguments, and settle the device and a first guess at each dtype."""
        self.names = _positional_names(modules[0], len(self.args))
        if twice := set(self.names) & set(self.kwargs):
            raise ModflowError(f"{min(twice)!r} is given both by position and in input_kwargs.")
        floats, device = _first_weights(modules)
        self.device = device or self.device
        generated = {key: item for key, item in self.named.items() if isinstance(item, Generated)}
        given = _dtypes_by_name(dtypes, list(generated))
        tables = [
            m.num_embeddings for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        ]
        for name, item in generated.items():
            item.name, item.ids_below = name, min(max(tables, default=2), _MOST_IDS)
            guesses = [floats, torch.long, torch.bool, torch.float32]
            if is_mask_name(name) or _ID_NAMES.search(name):
                guesses.insert(0, torch.bool if is_mask_name(name) else torch.long)
            item.dtypes = [given[name]] if name in given else list(dict.fromkeys(guesses))
        size = sum(math.prod(item.shape) * item.dtypes[0].itemsize for item in generated.values())
        if size > byte_limit:
            shapes = ", ".join(str(item.shape) for item in generated.values())
            cause = f"An input of shape {shapes} takes {size:,} bytes; is the shape mistyped?"
            raise over_limit("input_bytes", cause, size)


def from_size(input_size: Any) -> Example:
    if isinstance(input_size, Mapping) and input_size:
        return Example((), {name: Generated(_shape(size)) for name, size in input_size.items()})
    is_many = isinstance(input_size, tuple | list) and any(
        isinstance(item, tuple | list) for item in input_size
    )
    return Example(
        tuple(Generated(_shape(size)) for size in (input_size if is_many else [input_size])), {}
    )


def from_data(input_data: Any) -> Example:
    if isinstance(input_data, Mapping):
        return Example((), dict(input_data))
    return Example(tuple(input_data) if type(input_data) in (tuple, list) else (input_data,), {})


def unwrap(model: nn.Module) -> nn.Module:
    """The module that wrappers such as DataParallel hand their `*args` to."""
    while len(children := private.children(model)) == 1 and children[0][1] is not model:
        if any(parameter.kind in _POSITIONAL for parameter in signature(model)):
            break
        model = children[0][1]
    return model


def signature(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):
        return [inspect.Parameter("input", inspect.Parameter.VAR_POSITIONAL)]


def _positional_names(model: nn.Module, count: int) -> list[str]:
    parameters = signature(unwrap(model))
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL][:count]
    rest = next((p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL), "args")
    extra = count - len(names)
    return names + ([rest] if extra == 1 else [f"{rest}.{index}" for index in range(extra)])


def _shape(size: Any) -> Shape:
    is_sequence = isinstance(size, tuple | list) and size != []
    if is_sequence and all(is_count(int(n) if isinstance(n, np.integer) else n, 1) for n in size):
        return tuple(map(int, size))
    if nested.tensors_in(size):
        raise ModflowError("input_size takes shapes, and this is a tensor. Pass it as input_data=.")
    raise ModflowError(
        f"{size!r} is no shape. input_size takes positive whole numbers with the batch dimension "
        "first, such as (1, 3, 224, 224), or a list or dict of such shapes."
    )


def _first_weights(modules: list[nn.Module]) -> tuple[torch.dtype, torch.device | None]:
    dtype = device = None
    for held in (private.parameters, private.buffers):
        for tensor in (tensor for module in modules for _, tensor in held(module)):
            if (tensor.is_floating_point() and tensor.dtype.itemsize > 1) or tensor.is_complex():
                dtype = dtype or tensor.dtype
            device = device or (None if tensor.is_meta else tensor.device)
            if dtype and device:
                return dtype, device
    return dtype or torch.get_default_dtype(), device


def _dtypes_by_name(dtypes: Any, names: list[str]) -> dict[str, torch.dtype]:
    if dtypes is None:
        return {}
    if not names:
        raise ModflowError("dtypes applies to input_size alone; input_data brings its own dtypes.")
    if isinstance(dtypes, tuple | list):
        if len(dtypes) != len(names):
            raise ModflowError(
                f"dtypes has {len(dtypes)} entries for {len(names)} inputs. Give one for each, "
                "one for all, or a dict by name."
            )
        dtypes = dict(zip(names, dtypes, strict=True))
    elif not isinstance(dtypes, Mapping):
        dtypes = dict.fromkeys(names, dtypes)
    for name in dtypes:
        if name not in names:
            raise ModflowError(f"dtypes names {name!r}, but the inputs are {', '.join(names)}.")
    return {name: _dtype(dtype) for name, dtype in dtypes.items() if dtype is not None}


def _dtype(dtype: Any) -> torch.dtype:
    known = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
    found = known.get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        hint = suggestion(dtype, known) or " Use one such as torch.float32 or 'long'."
        raise ModflowError(f"{dtype!r} is no torch dtype.{hint}")
    return found
