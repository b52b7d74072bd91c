"""Rules for the ops that only move elements. Most repeat the op itself on the tags."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modflow.positions.algebra import Move, Window
from modflow.positions.rules.registry import Call, rule
from modflow.positions.states import State
from modflow.tracing import nested


@rule("view reshape flatten unflatten view_as reshape_as ravel unsafe_view")
def reshape(call: Call) -> State | None:
    if call.results[0].numel() != torch.Size(call.first.shape).numel():
        return None  # a view as a dtype of another size
    return call.algebra.reshape(call.first, call.shape)


@rule("squeeze unsqueeze")
def squeeze(call: Call) -> State:
    return call.algebra.permute(call.first, lambda x: x.reshape(call.shape))


@rule("expand expand_as broadcast_to")
def expand(call: Call) -> State:
    return call.algebra.permute(call.first, lambda x: x.expand(call.shape))


@rule("broadcast_tensors")
def expand_each(call: Call) -> list[State]:
    return [call.algebra.join([call.state(tensor)], call.shape) for tensor in call.read]


@rule("view_as_complex")
def to_complex(call: Call) -> State:
    return call.algebra.permute(call.algebra.reduce(call.first, [-1]), lambda x: x[..., 0])


@rule("view_as_real")
def to_real(call: Call) -> State:
    return call.algebra.permute(call.first, lambda x: x[..., None].expand(call.shape))


@rule("permute transpose swapdims swapaxes movedim moveaxis t T mT H mH adjoint")
def permute(call: Call) -> Sequence[State] | None:
    return repeated(call, call.read, "permute")


@rule(
    """cat stack hstack vstack dstack column_stack chunk split tensor_split hsplit vsplit unbind
    select narrow slice roll flip fliplr flipud rot90 repeat tile repeat_interleave pixel_shuffle
    pixel_unshuffle channel_shuffle diagonal diag_embed atleast_1d atleast_2d atleast_3d meshgrid
    unsafe_chunk unsafe_split diag take fft_fftshift fft_ifftshift"""
)
def select(call: Call) -> Sequence[State] | None:
    first = next(iter(call.given.values()))
    moved = nested.tensors_in(first) if call.name != "meshgrid" else call.read
    return repeated(call, moved if "atleast" not in call.name else call.read)


def repeated(call: Call, tensors: Sequence[Tensor], how: Move = "select") -> Sequence[State] | None:
    """Return the states of the results, by calling the op on stand-ins for some of its tensors.

    The other tensors, such as counts or lengths, are passed as they are.
    """
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    others = {id(x): call.values(x) for x in call.read if not any(x is y for y in tensors)}
    if any(value is None for value in others.values()):
        return None
    if "pack" not in call.name and any(call.states[key].tags for key in others):
        return None  # The counts or indices come from the input, as they may for `take`.

    def again(*stand_ins: Tensor) -> list[Tensor]:
        given: dict[int, Any] = others | {
            id(x): y[...] for x, y in zip(tensors, stand_ins, strict=True)
        }
        kwargs = {name: value for name, value in call.kwargs.items() if name != "out"}
        args, kwargs = nested.replace((call.args, kwargs), lambda tensor: given[id(tensor)])
        return nested.tensors_in(call.func(*args, **kwargs))

    return call.algebra.move(list(map(call.state, tensors)), again, how)


@rule("pad constant_pad_nd")
def pad(call: Call) -> State:
    state, sizes = call.first.without_masks(), list(map(int, call.given["pad"]))
    for at, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True)):
        if before or after:
            dim = len(state.shape) - 1 - at
            taps = torch.arange(-before, state.shape[dim] + after)[:, None]
            state = call.algebra.window(
                state, Window(dim, taps, 1, None, call.given.get("mode", "constant"))
            )
    return state


@rule("unfold")
def unfold(call: Call) -> Sequence[State] | None:
    if "kernel_size" not in call.given:  # `Tensor.unfold`
        return repeated(call, call.read)
    return call.algebra.move([call.first], lambda x: [_patches(call, x)])


def _patches(call: Call, image: Tensor) -> Tensor:
    names = ("kernel_size", "dilation", "padding", "stride")
    return functional.unfold(image, **{name: call.given[name] for name in names})


@rule("fold")
def fold(call: Call) -> State:
    numbers = torch.arange(1, call.results[0].numel() + 1).double().view(call.shape)
    places, count = _patches(call, numbers).long() - 1, numbers.numel()
    # Each element that falls into the padding gets a spare place of its own, so that none meet.
    spare = int((places < 0).sum())
    places[places < 0] = torch.arange(count, count + spare)
    flat = call.algebra.scatter(call.first, places, (count + spare,))
    return call.algebra.move([flat], lambda x: [x[:count].reshape(call.shape)])[0]
