"""Defines `Op`, the record of what modflow knows about one torch op, and its groups of facts.

The entries in `table/` set these fields, and `lookup.py` adds what torch's schemas tell. An op's
*operands* are the tensors among its arguments.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Arguments = Mapping[str, Any]  # The arguments of one call by name, with the defaults filled in.


class Kind(enum.Enum):
    """What an op returns."""

    TENSORS = enum.auto()
    # Metadata: a fact about a tensor, and not its values.
    SIZE = enum.auto()
    DEVICE = enum.auto()
    LAYOUT = enum.auto()  # its strides, or whether autograd follows it
    METADATA = enum.auto()
    TEXT = enum.auto()
    # Value reads: the tensor's values reach Python, as a bool, numbers, an array or an address.
    TRUTH = enum.auto()
    NUMBERS = enum.auto()
    MEMORY = enum.auto()
    POINTER = enum.auto()


METADATA_KINDS = (Kind.SIZE, Kind.DEVICE, Kind.LAYOUT, Kind.METADATA, Kind.TEXT)
VALUE_READ_KINDS = (Kind.TRUTH, Kind.NUMBERS, Kind.MEMORY, Kind.POINTER)


class Reads(enum.Enum):
    """Which operands' values reach the result.

    From its other operands an op takes only a shape, dtype or device, as `x.view_as(y)` does from
    `y`.
    """

    ALL = enum.auto()
    FIRST = enum.auto()
    ALL_BUT_FIRST = enum.auto()
    ONE_EACH = enum.auto()  # The nth result has the values of the nth operand.


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of an op, from its schema or its Python signature."""

    name: str
    type: str = ""  # As the schema spells it. Empty for a function that is written in Python.
    default: Any = ...  # `...` if it has none.
    position: int | None = None  # Its place among the positional ones. None if keyword-only.
    is_written: bool = False
    repeats_a_number: bool = False  # It is a list for which one number may stand, as in `stride=2`.


Overload = tuple[Parameter, ...]  # The parameters of one form of call, in the schema's order.


def overload_of(*required: str, **defaults: Any) -> Overload:
    """Return an overload with these positional parameters, for an op that has no schema."""
    pairs = (dict.fromkeys(required, ...) | defaults).items()
    return tuple(Parameter(name, "", default, at) for at, (name, default) in enumerate(pairs))


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """How an op shares its operands' memory, or writes to it."""

    is_view: bool = False  # Its result may share memory with its first operand.
    in_place: bool = False  # It writes to its first operand, as `add_` does.
    changes_only_metadata: bool = False  # It sets only a shape or a flag, as `unsqueeze_` does.
    # Whether an in-place call leaves none of the old values, as `copy_` does.
    overwrites: Callable[[Arguments], bool] | None = None
    # The arguments that it writes to although its schema does not say so, such as `running_mean`.
    updates: Callable[[Arguments], Sequence[str]] | None = None


@dataclass(frozen=True, slots=True)
class ValueUse:
    """What the values of an op's operands, or randomness, decide besides the result's values."""

    is_random: bool = False
    # Whether the values decide the shape of a call's result, as they do in `nonzero`.
    decide_shape: Callable[[Arguments], bool] | None = None
    # Whether Python learns the first dimension's size from the call, as in `for row in x`.
    counts_rows: Callable[[Arguments], bool] | None = None
    routes: bool = False  # It picks among options, as the router of a mixture of experts does.
    asserts: bool = False  # It only raises if a condition is false.
    can_be_invalid: bool = False  # It fails on some values, as `multinomial` does.
    check_indices: Callable[..., None] | None = None  # See `index_checks.py`.


@dataclass(frozen=True, slots=True)
class AutogradUse:
    """What an op has to do with gradients."""

    needs_autograd: bool = False  # It fails, or answers differently, while gradients are off.
    detaches: bool = False
    sets_gradients: bool = False  # It writes to `.grad`, as `backward` does.
    reads_gradient: bool = False
    sets_grad_mode: bool = False
    adds_hook: bool = False


@dataclass(frozen=True, slots=True)
class ShapeInference:
    """How a shape-only run finds an op's result without computing it."""

    broadcasts: bool = False  # Its result has the broadcast shape of its operands.
    rule: Callable[..., Any] | None = None  # See `shape_rules.py`.
    # On contiguous floats, its meta kernel accepts and returns exactly what the real kernel does.
    meta_is_exact: bool = False
    # Its weights stack several gates, so their sizes cannot be shrunk to try the op on a miniature.
    has_gates: bool = False
    changes_device: Callable[..., Any] | None = None  # Gives the new device; see `devices.py`.
    device_rule: Callable[[Any], Any] | None = None  # Its answer for a tensor on a given device.


@dataclass(frozen=True, slots=True)
class Spelling:
    """How an op is called from Python, and how an fx node writes that call."""

    namespace: str = "aten"  # "aten" for every built-in op.
    overloads: tuple[Overload, ...] = ()  # An entry gives these only if no schema describes the op.
    is_parsed: bool = False  # Torch's C++ parser reads its arguments; see `binding.py`.
    has_varargs: bool = False  # It is written in Python and takes `*args`.
    is_reflected: bool = False  # `1 - x` is `x.__rsub__(1)`.
    takes_functions: bool = False  # It is a higher-order op, such as `flex_attention`.
    returns_nothing: bool = False
    attribute: str | None = None  # The attribute that it gets or sets, such as "T".
    fx_op: str = "call_function"
    fx_target: Any = None


@dataclass(slots=True, eq=False)
class Op:
    """One torch function that the tracer can see. Only its `signatures` change later.

    Its facts come from the op's entry in `table/`, from torch's schemas and from the function's own
    name.
    """

    name: str = ""  # One name for `add`, `add_`, `__radd__` and `aten.add.Tensor`.
    kind: Kind = Kind.TENSORS
    reads: Reads = Reads.ALL
    # Whether the table vouches for the op: it writes only where its entry or schema says, it does
    # no multiply-adds unless it has a `cost`, and it may be tried on shrunken operands. An entry
    # that holds only a channel rule does not set this.
    is_vetted: bool = False

    memory: MemoryUse = MemoryUse()
    values: ValueUse = ValueUse()
    autograd: AutogradUse = AutogradUse()
    shapes: ShapeInference = ShapeInference()
    spelling: Spelling = Spelling()

    channels: Callable[..., Any] | None = None  # Relates its tensors' axes; see `channels/`.
    cost: Callable[..., int] | None = None  # Counts its multiply-adds; see `costs.py`.
    # If it only moves dimensions: which one goes where. See `axes.py`.
    rearranges: Callable[..., tuple[int | None, ...]] | None = None
    expand: Callable[..., Any] | None = None  # Runs it as simpler ops; see `expansions.py`.
    # A weight among its operands is used as data, as in `x + pos.weight`, and not as a layer.
    mixes_data: bool = False
    may_be_heavy: bool = False  # It has no `cost`, but may do multiply-adds all the same.

    # These follow from the fields above. They are stored because the tracer reads them so often.
    is_metadata: bool = field(init=False)
    is_value_read: bool = field(init=False)
    is_builtin: bool = field(init=False)  # A built-in op depends on its arguments alone.

    # The calls seen so far, by their non-tensor arguments. `signature.signature_of` fills this.
    signatures: dict[Any, Any] = field(init=False, repr=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.is_metadata = self.kind in METADATA_KINDS
        self.is_value_read = self.kind in VALUE_READ_KINDS
        self.is_builtin = self.spelling.namespace == "aten"

    @property
    def qualified_name(self) -> str:
        """The op's name, with its namespace unless it is a built-in op."""
        return self.name if self.is_builtin else f"{self.spelling.namespace}::{self.name}"

    @property
    def gives_plain_values(self) -> bool:
        """Whether a value read gives truth values or numbers, and not the tensor's memory."""
        return self.kind not in (Kind.MEMORY, Kind.POINTER)

    @property
    def may_return_a_value(self) -> bool:
        """Whether a Python number that the op returns could be one of a tensor's values."""
        is_predicate = self.is_builtin and self.name.startswith(("is_", "sym_", "has_", "use_"))
        return self.spelling.attribute is None and not is_predicate
