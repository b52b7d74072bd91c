"""Entries for the ops that pick, place or reorder elements by index or by value."""

from functools import partial

import torch
from torch import Tensor

from modflow.tracing.ops import axes, index_checks
from modflow.tracing.ops.channels import computing, slicing
from modflow.tracing.ops.entry import (
    Arguments,
    MemoryUse,
    ShapeInference,
    Spelling,
    ValueUse,
    overload_of,
)
from modflow.tracing.ops.table.registry import always, define


def _selects_everything(arguments: Arguments) -> bool:
    """Return whether a subscript covers the whole tensor, as `x[:]` and `x[...]` do."""
    index = list(arguments.values())[1]
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or (type(part) is slice and part == slice(None)) for part in parts)


def _has_mask_index(arguments: Arguments) -> bool:
    index = list(arguments.values())[1]
    parts = index if isinstance(index, tuple | list) else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)


def _infers_class_count(arguments: Arguments) -> bool:
    """Return whether `one_hot` takes its number of classes from the largest value."""
    return isinstance(count := arguments.get("num_classes", -1), int) and count < 0


# Subscripts and slices
_SUBSCRIPT = ValueUse(decide_shape=_has_mask_index, check_indices=index_checks.subscript)
define(
    "getitem",
    spelling=Spelling(overloads=(overload_of("input", "key"),)),
    rearranges=axes.by_strides,
    memory=MemoryUse(is_view=True),
    values=_SUBSCRIPT,
    channels=slicing.getitem,
)
define("aten::index", values=_SUBSCRIPT)
define(
    "setitem",
    spelling=Spelling(overloads=(overload_of("input", "key", "value"),), returns_nothing=True),
    shapes=ShapeInference(meta_is_exact=True),
    memory=MemoryUse(overwrites=_selects_everything),
    values=ValueUse(check_indices=index_checks.subscript),
    channels=slicing.setitem,
)
define("index_put", values=ValueUse(check_indices=index_checks.subscript))
define("take put", values=ValueUse(check_indices=index_checks.flat))
define("select", channels=slicing.unbind)
define("narrow", channels=slicing.narrow)

# Ops that depend on the positions along one dimension
_along = partial(define, channels=slicing.along())
_ALONG_DIM = ValueUse(check_indices=index_checks.along_dim)
_along(
    "index_select index_add index_copy gather scatter scatter_add scatter_reduce", values=_ALONG_DIM
)
define("index_reduce", values=_ALONG_DIM)
_along("roll flip cumsum", shapes=ShapeInference(broadcasts=True))
_along("cumprod index_fill sort argsort")
define("tril triu", channels=slicing.along(-2, -1))

# Class labels
define(
    "one_hot", values=ValueUse(decide_shape=_infers_class_count, check_indices=index_checks.classes)
)
define("cross_entropy nll_loss", values=ValueUse(check_indices=index_checks.labels))

# Selection by values
define(
    "nonzero argwhere masked_select unique unique_consecutive bincount torchvision::nms",
    values=ValueUse(decide_shape=always),
)
_router = partial(define, values=ValueUse(routes=True), shapes=ShapeInference(meta_is_exact=True))
_router("topk", channels=slicing.along())
_router("argmax", channels=computing.argmax)
define("argmin", channels=computing.argmax)
