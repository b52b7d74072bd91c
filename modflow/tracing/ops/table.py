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
from modflow.tracing.ops.entry import Arguments, Kind, Op, Reads

ENTRIES: dict[Any, Op] = {}


def define(names: str, **facts: Any) -> None:
    """Give each of these ops an entry with the same facts.

    `add` means every spelling: function, method, operator, in-place form and dispatcher op.
    `Tensor.float` means that one object, `Tensor.data=` a setter, `aten::index` a dispatcher op.
    """
    entry = Op(is_listed=True, **facts)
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
define("Tensor.device", kind=Kind.DEVICE, device_rule=devices.itself)
define("get_device", kind=Kind.DEVICE, device_rule=devices.index)
for _type in ("cpu", "cuda", "meta", "mps", "xpu"):
    define(f"is_{_type}", kind=Kind.DEVICE, device_rule=devices.is_of_type(_type))
define("Tensor.__repr__ Tensor.__format__", kind=Kind.TEXT)
define(
    """Tensor.dtype ndim dim ndimension Tensor.layout stride storage_offset element_size itemsize
    is_leaf is_nested is_sparse is_quantized is_floating_point
    is_complex is_contiguous Tensor.__hash__ Tensor.__dlpack_device__ result_type""",
    kind=Kind.METADATA,
)

define("Tensor.requires_grad grad_fn", kind=Kind.METADATA, needs_autograd=True)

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

define("new_tensor", reads=Reads.ALL_BUT_FIRST, detaches=True)

# Views, copies and casts
define("transpose permute unsqueeze squeeze expand t movedim", rearranges=axes.by_strides)
define("T mT", view=True, rearranges=axes.by_strides)
define("expand_as", reads=Reads.FIRST, view=True, rearranges=axes.by_strides)
define("view reshape flatten unflatten", rearranges=axes.by_order)
define("view_as reshape_as", reads=Reads.FIRST, view=True, rearranges=axes.by_order)
define("resize_as", reads=Reads.FIRST, view=True)

_copy = partial(define, rearranges=axes.by_position)
_copy("clone")
_copy("contiguous", keeps_shape=True)
_copy("tensor Tensor.__deepcopy__", detaches=True)
_copy("detach", keeps_values=True, detaches=True)
_copy("Tensor.data", view=True, detaches=True)
_copy("Tensor.float Tensor.half Tensor.double Tensor.bfloat16 Tensor.long", view=True)
_copy("to type_as", reads=Reads.FIRST, view=True, changes_device=devices.to)
_copy("Tensor.type", view=True, changes_device=devices.cast)
_copy("Tensor.pin_memory", view=True, changes_device=devices.pin)
for _type in ("cpu", "cuda", "xpu"):
    _copy(f"Tensor.{_type}", view=True, changes_device=devices.to_type(_type))

define("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d", reads=Reads.ONE_EACH)

# Indexing
define(
    "getitem",
    view=True,
    rearranges=axes.by_strides,
    sized_by_values=_has_mask_index,
    check_indices=index_checks.subscript,
)
define("aten::index", sized_by_values=_has_mask_index, check_indices=index_checks.subscript)
define(
    "setitem",
    returns_nothing=True,
    meta_is_exact=True,
    overwrites=_covers_all,
    check_indices=index_checks.subscript,
)
define("index_put", check_indices=index_checks.subscript)
define(
    """index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce""",
    check_indices=index_checks.along_dim,
)
define(
    "embedding",
    updates=_renormed_table,
    shape_rule=shape_rules.embedding,
    check_indices=index_checks.rows,
)
define("embedding_bag", updates=_renormed_table, check_indices=index_checks.rows)
define("one_hot", sized_by_values=_counts_classes, check_indices=index_checks.classes)
define("cross_entropy nll_loss", check_indices=index_checks.labels)

# Writes
define(
    """copy fill zero normal uniform Tensor.random_ aten::random_ exponential cauchy geometric
    log_normal nn.init.constant_ nn.init.kaiming_uniform_""",
    overwrites=_always,
)
define("set Tensor.data=", overwrites=_always, keeps_values=True)
define("Tensor.requires_grad_ share_memory rename", keeps_values=True)

# Joins and arithmetic
define("add sub", mixes_data=True, keeps_shape=True, shape_rule=shape_rules.arithmetic)
define("mul", keeps_shape=True, shape_rule=shape_rules.arithmetic)
define("torch.rsub aten::rsub", name="sub", mixes_data=True, keeps_shape=True)
define("stack", mixes_data=True)
define("cat concat concatenate", name="cat", mixes_data=True, shape_rule=shape_rules.cat)
define("where", mixes_data=True, keeps_shape=True, sized_by_values=_has_only_a_condition)
define("div truediv true_divide", name="div", keeps_shape=True)
define("floordiv floor_divide", name="floordiv", keeps_shape=True)
define("mod remainder", name="remainder", keeps_shape=True)
define("relu gelu silu sigmoid tanh", keeps_shape=True, shape_rule=shape_rules.activation)
define(
    """relu6 mish elu selu celu leaky_relu hardswish hardsigmoid hardtanh softplus
    softmax log_softmax normalize roll flip cumsum masked_fill and or xor invert""",
    keeps_shape=True,
)
define(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu",
    keeps_shape=True,
    random=True,
)
define("gumbel_softmax", random=True)
define("multinomial", checks_values=True)
define("mean sum", shape_rule=shape_rules.reduction)

# Layers
define("linear", shape_rule=shape_rules.linear, cost=costs.linear)
define("bilinear", cost=costs.bilinear)
define(
    "torch.matmul linalg.matmul Tensor.matmul Tensor.__matmul__ aten::matmul",
    shape_rule=shape_rules.matmul,
    meta_is_exact=True,
    cost=costs.product,
)
define("Tensor.__rmatmul__", meta_is_exact=True, cost=costs.reflected_product)
define("addmm", shape_rule=shape_rules.addmm, meta_is_exact=True, cost=costs.product)
define("mm bmm baddbmm mv addmv dot vdot inner", meta_is_exact=True, cost=costs.product)
define("addbmm", cost=costs.summed_products)
define("tensordot", meta_is_exact=True, cost=costs.tensordot)
define("einsum", meta_is_exact=True, cost=costs.einsum)
define(
    "multi_head_attention_forward",
    random=True,
    shape_rule=shape_rules.multi_head_attention,
    cost=costs.multi_head_attention,
)
for _count in (1, 2, 3):
    _rule = shape_rules.convolution_of(_count)
    define(f"conv{_count}d", shape_rule=_rule, cost=costs.convolution)
    define(f"conv_transpose{_count}d", meta_is_exact=True, cost=costs.transposed_convolution)
define("convolution _convolution", cost=costs.convolution)
define(
    """max_pool1d max_pool3d avg_pool1d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool3d
    group_norm rms_norm interpolate pad pixel_shuffle pixel_unshuffle nn.functional.unfold
    nn.functional.fold repeat glu""",
    meta_is_exact=True,
)
define("torchvision::roi_align torchvision::roi_pool")  # listed, so that they are known to be free
define("max_pool2d avg_pool2d", shape_rule=shape_rules.pool2d, meta_is_exact=True)
define("adaptive_avg_pool2d", shape_rule=shape_rules.adaptive_pool2d)
define("batch_norm", updates=_statistics, shape_rule=shape_rules.batch_norm)
define("instance_norm native_batch_norm cudnn_batch_norm", updates=_statistics)
define("layer_norm", shape_rule=shape_rules.layer_norm)
define(
    "scaled_dot_product_attention",
    shape_rule=shape_rules.attention,
    meta_is_exact=True,
    cost=costs.attention,
)
define(
    "lstm gru rnn_tanh rnn_relu",
    shape_rule=shape_rules.recurrent,
    cost=costs.recurrent,
    has_gates=True,
)
define("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", cost=costs.recurrent_cell, has_gates=True)
define("_grouped_mm", shape_rule=shape_rules.grouped_mm, cost=costs.grouped_product)

# Selection by values
define(
    """nonzero argwhere masked_select unique unique_consecutive bincount _pack_padded_sequence
    torchvision::nms""",
    sized_by_values=_always,
)
define("arange", sized_by_values=_has_tensor)
define("repeat_interleave", sized_by_values=_repeats_vary)
define("unbind", counts_rows=lambda arguments: not arguments.get("dim"))
define("topk argmax", routes=True, meta_is_exact=True)

# Autograd and control flow
define("Tensor.backward autograd.backward", needs_autograd=True, sets_gradients=True)
define("autograd.grad retain_grad", needs_autograd=True)
define("register_hook register_post_accumulate_grad_hook", needs_autograd=True, adds_hook=True)
define("Tensor.grad", reads_gradient=True)
define("Tensor.grad=", sets_gradients=True, keeps_values=True)
define("_C._set_grad_enabled", sets_grad_mode=True)
define("_assert", asserts=True)
define("higher_order::cond", expand=expansions.cond)
