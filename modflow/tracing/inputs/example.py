"""Holds the example input, and generates tensors where the user gave only shapes.

`from_size` and `from_data` check the user's argument and return an `Example`. `Example.fit_to`
names its arguments after the model's parameters, and guesses dtypes. `Example.make` then builds
fresh tensors for each run.
"""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modflow.errors import ModflowError, suggestion
from modflow.options import is_count, over_limit
from modflow.record import Shape
from modflow.tracing import nested, torch_compat
from modflow.tracing.inputs import guesses

LARGEST_REAL = 2**16  # In a shape-only run, a float input with more elements goes on `meta`.
_MOST_IDS = 1000  # Generated ids stay below this, since a vocabulary often ends in special tokens.
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(eq=False)
class Generated:
    """An input that modflow generates, because only its shape was given."""

    shape: Shape
    dtypes: list[torch.dtype] = field(default_factory=list)  # The guess, then others to try.
    name: str = ""
    ids_below: int = 2  # The exclusive upper bound for generated integers.

    def make(self, device: torch.device, seed: int) -> Tensor:
        """Return a mask, random floats or random ids, as the name and the guessed dtype suggest."""
        dtype, generator = self.dtypes[0], torch.Generator().manual_seed(seed)
        if guesses.is_named_as_mask(self.name) or dtype is torch.bool:
            # Models often skip a mask of all ones, and its edges would then be missing.
            made = torch.ones(self.shape, dtype=dtype, device="cpu")
            if self.shape and self.shape[-1] > 1:
                made[..., -1] = 0
        elif dtype.is_floating_point or dtype.is_complex:
            made = torch.randn(self.shape, dtype=dtype, generator=generator, device="cpu")
        else:
            high = min(self.ids_below, torch.iinfo(dtype).max)
            low = 3 if high > 10 else 0  # The first ids tend to be special tokens.
            made = torch.randint(low, high, self.shape, generator=generator, device="cpu").to(dtype)
        return made.to(device)

    def alternatives(self, index_bound: int | None) -> Iterator[Generated]:
        """Yield other guesses for this input, after a failure that it may have caused.

        Args:
            index_bound: The size that an index exceeded, if that was the failure. The guesses
                then have smaller ids. If it is None, they have other dtypes.
        """
        if index_bound is None:
            for dtype in self.dtypes[1:]:
                others = [other for other in self.dtypes if other != dtype]
                yield replace(self, dtypes=[dtype, *others])
        elif self.dtypes[0] is not torch.bool:
            bounds = dict.fromkeys((index_bound, 2, 1))
            yield from (replace(self, ids_below=n) for n in bounds if 0 < n < self.ids_below)


@dataclass
class Example:
    """The arguments of a call, of which some may be `Generated`. Each run gets its own copy."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str] = field(default_factory=list)  # The names of the positional arguments.
    method: Callable[..., Any] | None = None  # The method to call, or None to call the model.
    is_chosen: bool = False  # Whether modflow chose this input, and not the user.
    # Attributes to set while this input runs, each as the object, the name and the value.
    settings: list[tuple[Any, str, Any]] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def named(self) -> dict[str, Any]:
        """All the arguments by name. `fit_to` must have named the positional ones."""
        return {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}

    def with_argument(self, name: str, given: Any) -> Example:
        """Return a copy of the example in which the argument `name` is `given`."""
        values = list((self.named | {name: given}).values())
        kwargs = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        return replace(self, args=tuple(values[: len(self.args)]), kwargs=kwargs)

    def on_device_of(self, modules: list[nn.Module], execution: list[torch.device]) -> Example:
        """Return the example with its tensors on the model's device, if all are on the CPU.

        An example with a tensor elsewhere was placed on purpose, and may need its other tensors on
        the CPU, as the lengths of a packed sequence must be.

        Args:
            execution: The devices on which accelerate's hooks run the model, if it has any.
        """
        device = execution[0] if execution else dtype_and_device(modules)[1]
        given = self.args, self.kwargs
        if device is None or not all(tensor.is_cpu for tensor in nested.tensors_in(given)):
            return self
        args, kwargs = nested.replace(given, lambda tensor: tensor.to(device), keep_unchanged=True)
        return replace(self, args=args, kwargs=kwargs)

    def elements(self) -> int:
        """Return the number of elements in all the input tensors together."""
        given = self.named.values()
        generated = sum(math.prod(item.shape) for item in given if isinstance(item, Generated))
        return generated + sum(item.numel() for item in nested.tensors_in(list(given)))

    def make(self, *, on_meta: bool) -> dict[str, Any]:
        """Return fresh arguments by name. With `on_meta`, large float tensors are put on `meta`."""

        def goes_on_meta(shape: Sequence[int], dtype: torch.dtype) -> bool:
            return on_meta and dtype.is_floating_point and math.prod(shape) > LARGEST_REAL

        def copy(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if is_plain and not tensor.is_nested and goes_on_meta(tensor.shape, tensor.dtype):
                made = torch.empty_like(tensor, device="meta")
            else:
                made = tensor.detach().clone()
            vars(made).update({**vars(tensor), **vars(made)})
            return made.requires_grad_() if tensor.requires_grad else made

        def make_one(seed: int, given: Any) -> Any:
            if not isinstance(given, Generated):
                return nested.replace(given, copy)
            if goes_on_meta(given.shape, given.dtypes[0]):
                return torch.empty(given.shape, dtype=given.dtypes[0], device="meta")
            return given.make(self.device, seed)

        return {name: make_one(at, given) for at, (name, given) in enumerate(self.named.items())}

    def fit_to(self, modules: list[nn.Module], dtypes: Any, byte_limit: int) -> None:
        """Name the positional arguments, and choose the device and a first guess at each dtype.

        Args:
            modules: All the model's modules, with the root first.
            dtypes: The user's `dtypes` argument.
            byte_limit: The most memory that the generated inputs may take together.
        """
        self.names = positional_names(parameters_of(modules[0], self.method), len(self.args))
        if twice := set(self.names) & set(self.kwargs):
            raise ModflowError(f"{min(twice)!r} is given both by position and in input_kwargs.")
        floats, device = dtype_and_device(modules)
        self.device = device or self.device
        generated = {key: item for key, item in self.named.items() if isinstance(item, Generated)}
        given = _dtypes_by_name(dtypes, list(generated))
        kinds = (nn.Embedding, nn.EmbeddingBag)
        tables = [m.num_embeddings for m in modules if isinstance(m, kinds)] if generated else []
        for name, item in generated.items():
            item.name, item.ids_below = name, min(max(tables, default=2), _MOST_IDS)
            item.dtypes = [given[name]] if name in given else guesses.dtypes_to_try(name, floats)
        size = sum(math.prod(item.shape) * item.dtypes[0].itemsize for item in generated.values())
        if size > byte_limit:
            shapes = ", ".join(str(item.shape) for item in generated.values())
            cause = f"An input of shape {shapes} takes {size:,} bytes; is the shape mistyped?"
            raise over_limit("input_bytes", cause, size)


def from_size(input_size: Any) -> Example:
    """Return the example for `input_size`: one shape, a list of shapes, or a dict of them."""
    if isinstance(input_size, Mapping) and input_size:
        return Example((), {name: Generated(_shape(size)) for name, size in input_size.items()})
    is_many = isinstance(input_size, tuple | list) and any(
        isinstance(item, tuple | list) for item in input_size
    )
    return Example(
        tuple(Generated(_shape(size)) for size in (input_size if is_many else [input_size])), {}
    )


def from_data(input_data: Any) -> Example:
    """Return the example for `input_data`. A mapping is `**kwargs`, a tuple or list `*args`."""
    if isinstance(input_data, Mapping):
        return Example((), dict(input_data))
    return Example(tuple(input_data) if type(input_data) in (tuple, list) else (input_data,), {})


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module that wrappers such as `DataParallel` pass their `*args` on to."""
    while len(children := torch_compat.children(model)) == 1 and children[0][1] is not model:
        kinds = {parameter.kind for parameter in signature(model)}
        if not kinds or not kinds.isdisjoint(_POSITIONAL):
            break
        model = children[0][1]
    return model


def entry(model: nn.Module, method: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return the callable that a trace runs: the model, or `method` bound to the model."""
    return model if method is None else types.MethodType(method, model)


def parameters_of(model: nn.Module, method: Callable[..., Any] | None) -> list[inspect.Parameter]:
    """Return the parameters of `method`, or else of the unwrapped model's `forward`."""
    return signature(entry(model, method) if method else unwrap(model))


def signature(model: Any) -> list[inspect.Parameter]:
    """Return the parameters of a function or a module's `forward`, or `*input` if unreadable."""
    try:
        function = model.forward if isinstance(model, nn.Module) else model
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError, AttributeError):
        return [inspect.Parameter("input", inspect.Parameter.VAR_POSITIONAL)]


def positional_names(parameters: list[inspect.Parameter], count: int) -> list[str]:
    """Return names for `count` positional arguments. Several in `*args` are args.0, args.1, ..."""
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL][:count]
    rest = next((p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL), "args")
    extra = count - len(names)
    return names + ([rest] if extra == 1 else [f"{rest}.{index}" for index in range(extra)])


def _shape(size: Any) -> Shape:
    """Return one shape from `input_size` as a tuple of ints, or raise `ModflowError`."""
    is_sequence = isinstance(size, tuple | list) and size != []
    if is_sequence and all(is_count(int(n) if isinstance(n, np.integer) else n, 1) for n in size):
        return tuple(map(int, size))
    if nested.tensors_in(size):
        raise ModflowError("input_size takes shapes, and this is a tensor. Pass it as input_data=.")
    raise ModflowError(
        f"{size!r} is no shape. input_size takes positive whole numbers with the batch dimension "
        "first, such as (1, 3, 224, 224), or a list or dict of such shapes."
    )


def dtype_and_device(modules: list[nn.Module]) -> tuple[torch.dtype, torch.device | None]:
    """Return the dtype of the model's first float weight, and the device of its first real one.

    8-bit floats are passed over. The fallbacks are torch's default dtype, and None for the device.
    """
    dtype = device = None
    for held in (torch_compat.parameters, torch_compat.buffers):
        for tensor in (tensor for module in modules for _, tensor in held(module)):
            if (tensor.is_floating_point() and tensor.dtype.itemsize > 1) or tensor.is_complex():
                dtype = dtype or tensor.dtype
            device = device or (None if tensor.is_meta else tensor.device)
            if dtype and device:
                return dtype, device
    return dtype or torch.get_default_dtype(), device


def _dtypes_by_name(dtypes: Any, names: list[str]) -> dict[str, torch.dtype]:
    """Return the user's `dtypes` (one for all, a list or a dict) by the generated inputs' names."""
    if dtypes is None:
        return {}
    if not names:
        raise ModflowError("dtypes applies only to input_size. With input_data, cast the tensors.")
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
    """Return a dtype that was given as itself or by name, such as "long"."""
    known = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
    found = known.get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        hint = suggestion(dtype, known) or " Use one such as torch.float32 or 'long'."
        raise ModflowError(f"{dtype!r} is not a torch dtype.{hint}")
    return found
