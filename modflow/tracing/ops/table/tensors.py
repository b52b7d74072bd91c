"""Entries for the ops that create, copy, overwrite, rearrange, join and split tensors."""

from functools import partial

from torch import Tensor

from modflow.tracing.ops import axes, devices, shape_rules
from modflow.tracing.ops.channels import computing, moving, slicing
from modflow.tracing.ops.entry import (
    Arguments,
    AutogradUse,
    MemoryUse,
    Reads,
    ShapeInference,
    Spelling,
    ValueUse,
    overload_of,
)
from modflow.tracing.ops.table.registry import always, define

_VIEW = MemoryUse(is_view=True)
_DETACHES = AutogradUse(detaches=True)


def _has_tensor_argument(arguments: Arguments) -> bool:
    return any(isinstance(item, Tensor) for item in arguments.values())


def _has_tensor_repeats(arguments: Arguments) -> bool:
    return isinstance(arguments.get("repeats"), Tensor)


def _splits_first_dimension(arguments: Arguments) -> bool:
    return not arguments.get("dim")


# New tensors
# A plain `rand` would also mean `__rand__`, the reflected `&`.
define("zeros ones empty full torch.rand aten::rand randn", channels=moving.factory)
define("arange", values=ValueUse(decide_shape=_has_tensor_argument))

# New tensors that take only the shape, dtype or device of their first operand
_like = partial(define, reads=Reads.ALL_BUT_FIRST)
_like("zeros_like ones_like empty_like full_like rand_like randn_like", channels=moving.unchanged)
_like("new_zeros new_ones new_empty new_full", channels=moving.factory)
_like("randint_like Tensor.new new_empty_strided _shape_as_tensor")
_like("new_tensor", autograd=_DETACHES)

# Copies and casts. A cast counts as a view, since it returns its operand if nothing changes.
define("tensor Tensor.__deepcopy__", rearranges=axes.by_position, autograd=_DETACHES)
_copy = partial(define, rearranges=axes.by_position, channels=moving.unchanged)
_copy("clone")
_copy("contiguous", shapes=ShapeInference(broadcasts=True))
_copy("detach", memory=MemoryUse(changes_only_metadata=True), autograd=_DETACHES)
_copy("Tensor.data", memory=_VIEW, autograd=_DETACHES)
_cast = partial(_copy, memory=_VIEW)
_cast("Tensor.float Tensor.half Tensor.double Tensor.bfloat16 Tensor.long")
_cast("to type_as", reads=Reads.FIRST, shapes=ShapeInference(changes_device=devices.to))
_TYPE = Spelling(overloads=(overload_of("input", dtype=None, non_blocking=False),))
_cast("Tensor.type", spelling=_TYPE, shapes=ShapeInference(changes_device=devices.cast))
_cast("Tensor.pin_memory", shapes=ShapeInference(changes_device=devices.pin), channels=None)
_cast("Tensor.cpu", shapes=ShapeInference(changes_device=devices.to_type("cpu")))
for _type in ("cuda", "xpu"):
    _cast(
        f"Tensor.{_type}",
        spelling=Spelling(overloads=(overload_of("input", device=None, non_blocking=False),)),
        shapes=ShapeInference(changes_device=devices.to_type(_type)),
    )
define("Tensor.int Tensor.bool", channels=moving.unchanged)

# Writes
_overwrite = partial(define, memory=MemoryUse(overwrites=always))
_overwrite("copy fill", channels=computing.pointwise)
_overwrite("zero normal uniform", channels=moving.unchanged)
_overwrite(
    """Tensor.random_ aten::random_ exponential cauchy geometric log_normal nn.init.constant_
    nn.init.kaiming_uniform_"""
)
define("set Tensor.data=", memory=MemoryUse(overwrites=always, changes_only_metadata=True))
define("share_memory rename", memory=MemoryUse(changes_only_metadata=True))

# Views that reorder, add or drop dimensions
_strided = partial(define, rearranges=axes.by_strides)
_strided("permute", channels=moving.permute)
_strided("transpose", channels=moving.transpose)
_strided("mT", memory=_VIEW, channels=moving.transpose)
define("swapdims", channels=moving.transpose)
define("swapaxes", channels=moving.swapaxes)
_strided("t", channels=moving.reverse_dims)
_strided("T", memory=_VIEW, channels=moving.reverse_dims)
_strided("movedim", channels=moving.movedim)
define("moveaxis", channels=moving.movedim)
_strided("squeeze unsqueeze", channels=moving.squeeze)
_strided("expand", channels=moving.expand)
_strided("expand_as", reads=Reads.FIRST, memory=_VIEW, channels=moving.expand)
define("broadcast_to", channels=moving.expand)
define("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d", reads=Reads.ONE_EACH)

# Reshapes
_reshape = partial(define, rearranges=axes.by_order, channels=moving.reshape)
_reshape("view reshape flatten unflatten")
_reshape("view_as reshape_as", reads=Reads.FIRST, memory=_VIEW)
define("resize_as", reads=Reads.FIRST, memory=_VIEW)

# Repeating, joining and splitting
define("repeat", shapes=ShapeInference(meta_is_exact=True), channels=moving.repeat)
define(
    "repeat_interleave",
    values=ValueUse(decide_shape=_has_tensor_repeats),
    channels=moving.repeat_interleave,
)
define(
    "cat concat concatenate",
    name="cat",
    mixes_data=True,
    shapes=ShapeInference(rule=shape_rules.cat),
    channels=moving.cat,
)
define("stack", mixes_data=True, channels=moving.stack)
define("chunk", channels=slicing.chunk)
define("split split_with_sizes", channels=slicing.split)
define("tensor_split", channels=slicing.tensor_split)
define("unbind", values=ValueUse(counts_rows=_splits_first_dimension), channels=slicing.unbind)
