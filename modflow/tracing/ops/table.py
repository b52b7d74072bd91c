"""One entry for each op of which torch's schemas do not tell enough.

Entries are keyed by the functions themselves and by the dispatcher's qualified names, so a custom
op that is called `to` is not torch's `to`. An op without an entry reads all its operands.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modflow.tracing.ops import axes, costs, devices, expansions, index_checks, shape_rules
from modflow.tracing.ops.entry import (
    Arguments,
    AutogradUse,
    Kind,
    MemoryUse,
    Op,
    Reads,
    ShapeInference,
    Spelling,
    ValueUse,
)

ENTRIES: dict[Any, Op] = {}


def define(names: str, **facts: Any) -> None:
    """Give each of these ops an entry with the same facts.

    `add` means every spelling: function, method, operator, in-place form and dispatcher op.
    `Tensor.float` means that one object, `Tensor.data=` a setter, `aten::index` a dispatcher op.
    """
    entry = Op(has_entry=True, **facts)
    for name in names.split():
        for key in keys(name):
            if ENTRIES.setdefault(key, entry) is not entry:
                raise ValueError(f"{name} has two entries")


def keys(name: str) -> Iterator[Any]:
    if "::" in name:
        yield name
    elif "." in name:
        found: Any = torch
        for part in name.removeprefix("torch.").removesuffix("=").split("."):
            found = getattr(found, part, None)
        if found is not None:  # older torch lacks some
            yield (setattr, found) if name.endswith("=") else found
    else:
        yield from (f"aten::{name}", f"aten::{name}_")
        operators = (f"__{prefix}{name}__" for prefix in ("", "r", "i"))
        for spelling in (name, f"{name}_", *operators):
            # Not `getattr` on modules: torch imports and warns in its `__getattr__`.
            holders = (vars(torch), vars(nn.functional), vars(nn.init), vars(operator))
            for found in (getattr(Tensor, spelling, None), *(h.get(spelling) for h in holders)):
                if found is not None and not isinstance(found, type | torch.dtype | list):
                    yield found


def _always(arguments: Arguments) -> bool:
    return True


def _covers_all(arguments: Arguments) -> bool:
    index = list(arguments.values())[1]
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or (type(part) is slice and part == slice(None)) for part in parts)


def _has_mask_index(arguments: Arguments) -> bool:
    index = list(arguments.values())[1]
    parts = index if isinstance(index, tuple | list) else (index,)
    return any(isinstance(part, Tensor) and part.dtype is torch.bool for part in parts)


def _statistics(arguments: Arguments) -> tuple[str, ...]:
    is_frozen = not arguments.get("training", arguments.get("use_input_stats", True))
    return () if is_frozen else ("running_mean", "running_var")


def _renormed_table(arguments: Arguments) -> tuple[str, ...]:
    return () if arguments.get("max_norm") is None else ("weight",)


def _has_only_a_condition(arguments: Arguments) -> bool:
    return len(arguments) == 1


def _counts_classes(arguments: Arguments) -> bool:
    return isinstance(count := arguments.get("num_classes", -1), int) and count < 0


def _has_tensor(arguments: Arguments) -> bool:
    return any(isinstance(item, Tensor) for item in arguments.values())


def _repeats_vary(arguments: Arguments) -> bool:
    return isinstance(arguments.get("repeats"), Tensor)


# Facts about a tensor
define("Tensor.shape size numel nelement len sym_size sym_numel Tensor.nbytes", kind=Kind.SIZE)
define("Tensor.device", kind=Kind.DEVICE, shapes=ShapeInference(device_rule=devices.itself))
define("get_device", kind=Kind.DEVICE, shapes=ShapeInference(device_rule=devices.index))
for _type in ("cpu", "cuda", "meta", "mps", "xpu"):
    define(
        f"is_{_type}",
        kind=Kind.DEVICE,
        shapes=ShapeInference(device_rule=devices.is_of_type(_type)),
    )
define("Tensor.__repr__ Tensor.__format__", kind=Kind.TEXT)
define(
    """Tensor.dtype ndim dim ndimension Tensor.layout stride storage_offset element_size itemsize
    is_leaf is_nested is_sparse is_quantized is_floating_point
    is_complex is_contiguous Tensor.__hash__ Tensor.__dlpack_device__ result_type""",
    kind=Kind.METADATA,
)

define("Tensor.requires_grad grad_fn", kind=Kind.METADATA, autograd=AutogradUse(is_needed=True))

# Escapes
define("Tensor.__bool__ is_nonzero equal allclose contains", kind=Kind.TRUTH)
define(
    """item tolist Tensor.__int__ Tensor.__float__ Tensor.__index__ Tensor.__complex__
    aten::_local_scalar_dense""",
    kind=Kind.NUMBERS,
)
define(
    """Tensor.numpy Tensor.__array__ Tensor.__dlpack__ untyped_storage Tensor.storage
    Tensor.__reduce_ex__""",
    kind=Kind.MEMORY,
)
define("data_ptr const_data_ptr Tensor.__cuda_array_interface__", kind=Kind.POINTER)

# New tensors that are patterned on another
define(
    """zeros_like ones_like empty_like full_like rand_like randn_like randint_like Tensor.new
    new_zeros new_ones new_empty new_full new_empty_strided _shape_as_tensor""",
    reads=Reads.ALL_BUT_FIRST,
)

define("new_tensor", reads=Reads.ALL_BUT_FIRST, autograd=AutogradUse(detaches=True))

# Views, copies and casts
define("transpose permute unsqueeze squeeze expand t movedim", rearranges=axes.by_strides)
define("T mT", rearranges=axes.by_strides, memory=MemoryUse(is_view=True))
define("expand_as", reads=Reads.FIRST, rearranges=axes.by_strides, memory=MemoryUse(is_view=True))
define("view reshape flatten unflatten", rearranges=axes.by_order)
define(
    "view_as reshape_as",
    reads=Reads.FIRST,
    rearranges=axes.by_order,
    memory=MemoryUse(is_view=True),
)
define("resize_as", reads=Reads.FIRST, memory=MemoryUse(is_view=True))

_copy = partial(define, rearranges=axes.by_position)
_copy("clone")
_copy("contiguous", shapes=ShapeInference(broadcasts=True))
_copy("tensor Tensor.__deepcopy__", autograd=AutogradUse(detaches=True))
_copy("detach", memory=MemoryUse(keeps_values=True), autograd=AutogradUse(detaches=True))
_copy("Tensor.data", memory=MemoryUse(is_view=True), autograd=AutogradUse(detaches=True))
_copy(
    "Tensor.float Tensor.half Tensor.double Tensor.bfloat16 Tensor.long",
    memory=MemoryUse(is_view=True),
)
_copy(
    "to type_as",
    reads=Reads.FIRST,
    memory=MemoryUse(is_view=True),
    shapes=ShapeInference(changes_device=devices.to),
)
_copy(
    "Tensor.type",
    memory=MemoryUse(is_view=True),
    shapes=ShapeInference(changes_device=devices.cast),
)
_copy(
    "Tensor.pin_memory",
    memory=MemoryUse(is_view=True),
    shapes=ShapeInference(changes_device=devices.pin),
)
for _type in ("cpu", "cuda", "xpu"):
    _copy(
        f"Tensor.{_type}",
        memory=MemoryUse(is_view=True),
        shapes=ShapeInference(changes_device=devices.to_type(_type)),
    )

define("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d", reads=Reads.ONE_EACH)

# Indexing
define(
    "getitem",
    rearranges=axes.by_strides,
    memory=MemoryUse(is_view=True),
    values=ValueUse(decide_shape=_has_mask_index, check_indices=index_checks.subscript),
)
define(
    "aten::index",
    values=ValueUse(decide_shape=_has_mask_index, check_indices=index_checks.subscript),
)
define(
    "setitem",
    spelling=Spelling(returns_nothing=True),
    shapes=ShapeInference(meta_is_exact=True),
    memory=MemoryUse(overwrites=_covers_all),
    values=ValueUse(check_indices=index_checks.subscript),
)
define("index_put", values=ValueUse(check_indices=index_checks.subscript))
define(
    """index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce""",
    values=ValueUse(check_indices=index_checks.along_dim),
)
define(
    "embedding",
    memory=MemoryUse(updates=_renormed_table),
    shapes=ShapeInference(rule=shape_rules.embedding),
    values=ValueUse(check_indices=index_checks.rows),
)
define(
    "embedding_bag",
    memory=MemoryUse(updates=_renormed_table),
    values=ValueUse(check_indices=index_checks.rows),
)
define("one_hot", values=ValueUse(decide_shape=_counts_classes, check_indices=index_checks.classes))
define("cross_entropy nll_loss", values=ValueUse(check_indices=index_checks.labels))

# Writes
define(
    """copy fill zero normal uniform Tensor.random_ aten::random_ exponential cauchy geometric
    log_normal nn.init.constant_ nn.init.kaiming_uniform_""",
    memory=MemoryUse(overwrites=_always),
)
define("set Tensor.data=", memory=MemoryUse(overwrites=_always, keeps_values=True))
define("Tensor.requires_grad_ share_memory rename", memory=MemoryUse(keeps_values=True))

# Joins and arithmetic
define(
    "add sub", mixes_data=True, shapes=ShapeInference(broadcasts=True, rule=shape_rules.arithmetic)
)
define("mul", shapes=ShapeInference(broadcasts=True, rule=shape_rules.arithmetic))
define("torch.rsub aten::rsub", name="sub", mixes_data=True, shapes=ShapeInference(broadcasts=True))
define("stack", mixes_data=True)
define(
    "cat concat concatenate",
    name="cat",
    mixes_data=True,
    shapes=ShapeInference(rule=shape_rules.cat),
)
define(
    "where",
    mixes_data=True,
    shapes=ShapeInference(broadcasts=True),
    values=ValueUse(decide_shape=_has_only_a_condition),
)
define("div truediv true_divide", name="div", shapes=ShapeInference(broadcasts=True))
define("floordiv floor_divide", name="floordiv", shapes=ShapeInference(broadcasts=True))
define("mod remainder", name="remainder", shapes=ShapeInference(broadcasts=True))
define(
    "relu gelu silu sigmoid tanh",
    shapes=ShapeInference(broadcasts=True, rule=shape_rules.activation),
)
define(
    """relu6 mish elu selu celu leaky_relu hardswish hardsigmoid hardtanh softplus
    softmax log_softmax normalize roll flip cumsum masked_fill and or xor invert""",
    shapes=ShapeInference(broadcasts=True),
)
define(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu",
    shapes=ShapeInference(broadcasts=True),
    values=ValueUse(is_random=True),
)
define("gumbel_softmax", values=ValueUse(is_random=True))
define("multinomial", values=ValueUse(can_be_invalid=True))
define("mean sum", shapes=ShapeInference(rule=shape_rules.reduction))

# Layers
define("linear", cost=costs.linear, shapes=ShapeInference(rule=shape_rules.linear))
define("bilinear", cost=costs.bilinear)
define(
    "torch.matmul linalg.matmul Tensor.matmul Tensor.__matmul__ aten::matmul",
    cost=costs.product,
    shapes=ShapeInference(rule=shape_rules.matmul, meta_is_exact=True),
)
define(
    "Tensor.__rmatmul__", cost=costs.reflected_product, shapes=ShapeInference(meta_is_exact=True)
)
define(
    "addmm", cost=costs.product, shapes=ShapeInference(rule=shape_rules.addmm, meta_is_exact=True)
)
define(
    "mm bmm baddbmm mv addmv dot vdot inner",
    cost=costs.product,
    shapes=ShapeInference(meta_is_exact=True),
)
define("addbmm", cost=costs.summed_products)
define("tensordot", cost=costs.tensordot, shapes=ShapeInference(meta_is_exact=True))
define("einsum", cost=costs.einsum, shapes=ShapeInference(meta_is_exact=True))
define(
    "multi_head_attention_forward",
    cost=costs.multi_head_attention,
    values=ValueUse(is_random=True),
    shapes=ShapeInference(rule=shape_rules.multi_head_attention),
)
for _count in (1, 2, 3):
    _rule = shape_rules.convolution_of(_count)
    define(f"conv{_count}d", cost=costs.convolution, shapes=ShapeInference(rule=_rule))
    define(
        f"conv_transpose{_count}d",
        cost=costs.transposed_convolution,
        shapes=ShapeInference(meta_is_exact=True),
    )
define("convolution _convolution", cost=costs.convolution)
define(
    """max_pool1d max_pool3d avg_pool1d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool3d
    group_norm rms_norm interpolate pad pixel_shuffle pixel_unshuffle nn.functional.unfold
    nn.functional.fold repeat glu""",
    shapes=ShapeInference(meta_is_exact=True),
)
define("torchvision::roi_align torchvision::roi_pool")  # listed, so that they are known to be free
define("max_pool2d avg_pool2d", shapes=ShapeInference(rule=shape_rules.pool2d, meta_is_exact=True))
define("adaptive_avg_pool2d", shapes=ShapeInference(rule=shape_rules.adaptive_pool2d))
define(
    "batch_norm",
    memory=MemoryUse(updates=_statistics),
    shapes=ShapeInference(rule=shape_rules.batch_norm),
)
define("instance_norm native_batch_norm cudnn_batch_norm", memory=MemoryUse(updates=_statistics))
define("layer_norm", shapes=ShapeInference(rule=shape_rules.layer_norm))
define(
    "scaled_dot_product_attention",
    cost=costs.attention,
    shapes=ShapeInference(rule=shape_rules.attention, meta_is_exact=True),
)
define(
    "lstm gru rnn_tanh rnn_relu",
    cost=costs.recurrent,
    shapes=ShapeInference(rule=shape_rules.recurrent, has_gates=True),
)
define(
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    cost=costs.recurrent_cell,
    shapes=ShapeInference(has_gates=True),
)
define(
    "_grouped_mm", cost=costs.grouped_product, shapes=ShapeInference(rule=shape_rules.grouped_mm)
)

# Selection by values
define(
    """nonzero argwhere masked_select unique unique_consecutive bincount _pack_padded_sequence
    torchvision::nms""",
    values=ValueUse(decide_shape=_always),
)
define("arange", values=ValueUse(decide_shape=_has_tensor))
define("repeat_interleave", values=ValueUse(decide_shape=_repeats_vary))
define("unbind", values=ValueUse(counts_rows=lambda arguments: not arguments.get("dim")))
define("topk argmax", values=ValueUse(routes=True), shapes=ShapeInference(meta_is_exact=True))

# Autograd and control flow
define(
    "Tensor.backward autograd.backward", autograd=AutogradUse(is_needed=True, sets_gradients=True)
)
define("autograd.grad retain_grad", autograd=AutogradUse(is_needed=True))
define(
    "register_hook register_post_accumulate_grad_hook",
    autograd=AutogradUse(is_needed=True, adds_hook=True),
)
define("Tensor.grad", autograd=AutogradUse(reads_gradient=True))
define(
    "Tensor.grad=", autograd=AutogradUse(sets_gradients=True), memory=MemoryUse(keeps_values=True)
)
define("_C._set_grad_enabled", autograd=AutogradUse(sets_grad_mode=True))
define("_assert", values=ValueUse(asserts=True))
define("higher_order::cond", expand=expansions.cond)
