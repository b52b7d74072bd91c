"""What modflow knows about particular torch ops. Schemas are asked wherever they tell."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from modflow.tracing import private
from modflow.tracing.nested import operands


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They return a fact about a tensor that is none of its values.
SIZE_READS = _names("shape size numel nelement len sym_size sym_numel")
DEVICE_READS = _names("device is_cpu is_cuda is_meta is_mps is_xpu get_device type")
PRINTS = _names("repr format")
_METADATA = (SIZE_READS | DEVICE_READS | PRINTS) - {"type"} | _names(
    "dtype ndim dim ndimension layout stride storage_offset element_size itemsize nbytes "
    "requires_grad grad_fn is_leaf is_nested is_sparse is_quantized is_floating_point is_complex "
    "is_contiguous hash data_ptr dlpack_device result_type"
)
# They hand a tensor's values to Python.
BRANCHES = _names("bool is_nonzero equal allclose contains")
SHARES_MEMORY = _names("numpy array dlpack untyped_storage storage")
_ESCAPES = (
    BRANCHES
    | _names("item tolist int float index complex local_scalar_dense reduce_ex")
    | SHARES_MEMORY
)
# They take only the shape, dtype or device of their first argument...
_FIRST_IS_A_PATTERN = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros "
    "new_ones new_empty new_full new_tensor new_empty_strided shape_as_tensor"
)
# ...or of every other one.
_REST_ARE_PATTERNS = _names("type_as expand_as view_as reshape_as resize_as to")
# In-place, and nothing of the old values is left.
_OVERWRITES = _names(
    "copy fill zero normal uniform random exponential cauchy geometric log_normal set set_data "
    "constant kaiming_uniform"
)
# In-place, but the values are not touched.
_RELABELS = _names("requires_grad detach share_memory rename set set_data")
# They write to these arguments (position, keyword), which no schema or name admits.
_STATISTICS = ((1, "running_mean"), (2, "running_var"), (3, ""), (4, ""))
_UNDECLARED_WRITES: dict[str, tuple[tuple[int, str], ...]] = {
    **dict.fromkeys(
        _names("batch_norm instance_norm native_batch_norm cudnn_batch_norm"), _STATISTICS
    ),
    "fused_moving_avg_obs_fake_quant": tuple((position, "") for position in range(3, 7)),
}
LOOKUPS = _names("embedding embedding_bag")  # with `max_norm` they write to their table
# Each of their results has the values of one argument, and only the shapes of the others.
ONE_FOR_ONE = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
# A layer's weight in one of these is data, as a table of positions is, and the op no call of it.
MIXES_DATA = _names("add sub cat stack where")
ID_LOOKUPS = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)  # ids come first
SET_GRADIENTS = _names("backward set_grad")
# The shape of their result may depend on values.
_SIZED_BY_VALUES = _names(
    "nonzero argwhere masked_select unique unique_consecutive nms where getitem"
)
# They choose among alternatives, as the router of a mixture of experts does.
CHOICES = _names("topk argmax")
# Views that Python names differently from the dispatcher.
_VIEWS = _names("getitem T mT H mH data float half double bfloat16 long type_as cpu cuda type")
# Each result element comes from the matching input elements, beyond torch's `pointwise` tag.
_SHAPE_KEEPING = _names(
    "relu relu6 gelu silu mish elu selu celu leaky_relu hardswish hardsigmoid hardtanh softplus "
    "softmax log_softmax normalize dropout roll flip cumsum masked_fill where and or xor invert "
    "floordiv contiguous"
)
_DRAWS = ("rand", "bernoulli", "multinomial", "normal", "uniform")
_SPELLINGS = {
    "truediv": "div",
    "true_divide": "div",
    "floor_divide": "floordiv",
    "mod": "remainder",
    "concat": "cat",
    "concatenate": "cat",
}
_OPERATORS = _names("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")


class Kind(enum.Enum):
    COMPUTE = enum.auto()
    METADATA = enum.auto()
    ESCAPE = enum.auto()


@dataclass(slots=True)
class Op:
    name: str  # one spelling for `add`, `add_`, `__radd__` and `aten.add.Tensor`
    kind: Kind
    fx_op: str
    fx_target: Any
    fx_suffix: tuple[str, ...]  # the attribute's name, when the op gets or sets one
    writes: tuple[tuple[int, str], ...]
    relabels: bool
    view: bool
    keeps_shape: bool
    random: bool
    takes_functions: bool
    is_torchs: bool  # and so depends on its arguments alone
    may_select: bool
    protects: bool  # whether it may write to arguments without saying so

    @property
    def may_leak(self) -> bool:
        """Whether a number that it returns could be a tensor's value."""
        return not self.fx_suffix and not self.name.startswith(("is_", "sym_", "has_", "use_"))

    def is_sized_by_values(self, args: tuple[Any, ...], tensors: list[Any]) -> bool:
        """For an op that `may_select`: whether this call does."""
        if self.name == "where":
            return len(args) == 1
        return self.name != "getitem" or any(
            isinstance(index, torch.Tensor) and index.dtype is torch.bool for index in tensors[1:]
        )

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The tensors that this call writes to."""
        if not self.writes and not kwargs:
            return []
        targets = _select(self.writes, args, kwargs) if self.writes else []
        targets.append(kwargs.get("out"))
        if kwargs.get("inplace") is True:
            targets.append(args[0])
        return operands(targets, [])

    def quietly_written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """State that this call may update on the side. It needs protection, but makes no edge."""
        if self.name in LOOKUPS:
            return [args[1]] if kwargs.get("max_norm") is not None else []
        if kwargs.get("training") is False:
            return []
        return operands(_select(_UNDECLARED_WRITES[self.name], args, kwargs), [])

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> list[Any]:
        """Those of the call's tensors whose values reach the result."""
        if self.name in _REST_ARE_PATTERNS:
            return tensors[:1]
        if self.name in _FIRST_IS_A_PATTERN or (self.writes and self.overwrites(args)):
            return tensors[1:]
        if "out" in kwargs:
            return operands((args, [kwargs[key] for key in kwargs if key != "out"]), [])
        return tensors

    def overwrites(self, args: tuple[Any, ...]) -> bool:
        if self.name == "setitem":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            return all(
                part is ... or (type(part) is slice and part == slice(None)) for part in index
            )
        return self.name in _OVERWRITES


def is_mask_name(name: str) -> bool:
    return "mask" in name.lower()


def describe(func: Callable[..., Any]) -> Op:
    spelled = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    fx_op = "call_function"
    fx_target: Any = func
    if spelled in ("__get__", "__set__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return describe_attribute(attribute, setter=spelled == "__set__")
    for method in (spelled, f"__{spelled}__", f"__i{spelled.rstrip('_')}__"):
        if getattr(torch.Tensor, method, None) is func:
            fx_op, fx_target = "call_method", method
            break

    name = spelled.strip("_")
    is_operator = spelled.endswith("__") or getattr(func, "__module__", "") == "_operator"
    in_place = name == "setitem" or (spelled.endswith("_") and not is_operator)
    if (is_operator or name == "rsub") and name not in _OPERATORS and name[1:] in _OPERATORS:
        name, in_place = name[1:], name[0] == "i"
    overloads = private.overloads(func, spelled) or private.overloads(func, name)
    tags = {tag for overload in overloads for tag in overload.tags}
    writes: tuple[tuple[int, str], ...] = ((0, "tensor"), (0, "input")) if in_place else ()
    if private.is_dispatcher_op(func) and overloads:
        writes = _declared_writes(private.schema(overloads[0])) or writes

    kind = Kind.METADATA if name in _METADATA and not in_place else Kind.COMPUTE
    # `x.float()` is a cast and `float(x)` an escape; `aten.index` is neither.
    if name in _ESCAPES and (is_operator or name not in _names("bool int float index complex")):
        kind = Kind.ESCAPE
    name = _SPELLINGS.get(name, name)
    return Op(
        name=name,
        kind=kind,
        fx_op=fx_op,
        fx_target=fx_target,
        fx_suffix=(),
        writes=writes,
        relabels=in_place and (name in _RELABELS or torch.Tag.inplace_view in tags),
        view=name in _VIEWS or name in _REST_ARE_PATTERNS or _returns_view(overloads),
        keeps_shape=name in _SHAPE_KEEPING or torch.Tag.pointwise in tags,
        random=torch.Tag.nondeterministic_seeded in tags and name.startswith(_DRAWS),
        takes_functions=private.is_higher_order(func),
        is_torchs=_is_torchs(func),
        may_select=name in _SIZED_BY_VALUES,
        protects=name in _UNDECLARED_WRITES or name in LOOKUPS,
    )


def describe_attribute(attribute: str, *, setter: bool = False) -> Op:
    return Op(
        name=f"set_{attribute}" if setter else attribute,
        kind=Kind.METADATA if attribute in _METADATA and not setter else Kind.COMPUTE,
        fx_op="call_function",
        fx_target=setattr if setter else getattr,
        fx_suffix=(attribute,),
        writes=((0, ""),) if setter else (),
        relabels=setter and attribute not in ("real", "imag"),
        view=True,
        keeps_shape=False,
        random=False,
        takes_functions=False,
        is_torchs=True,
        may_select=False,
        protects=False,
    )


def _is_torchs(func: Any) -> bool:
    module = getattr(func, "__module__", None) or "torch"
    if module.startswith("torch._ops"):
        return module == "torch._ops.aten"
    return module.partition(".")[0] == "torch" and not private.is_higher_order(func)


def _declared_writes(schema: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def _returns_view(overloads: list[Any]) -> bool:
    returns = private.schema(overloads[0]).returns if overloads else ()
    return any(item.alias_info is not None and not item.alias_info.is_write for item in returns)


def _select(
    places: tuple[tuple[int, str], ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    found = (args[at] if at < len(args) else kwargs.get(keyword) for at, keyword in places)
    return list({id(value): value for value in found}.values())
