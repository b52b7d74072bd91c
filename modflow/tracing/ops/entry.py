"""What can be known about an op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Arguments = Mapping[str, Any]  # those of one call, by name, with the defaults filled in


class Kind(enum.Enum):
    """What an op returns."""

    TENSORS = enum.auto()
    # A fact about a tensor that is none of its values.
    SIZE = enum.auto()
    DEVICE = enum.auto()
    METADATA = enum.auto()
    TEXT = enum.auto()
    # An escape: the tensor's values leave torch.
    TRUTH = enum.auto()
    NUMBERS = enum.auto()
    MEMORY = enum.auto()
    POINTER = enum.auto()


METADATA_KINDS = (Kind.SIZE, Kind.DEVICE, Kind.METADATA, Kind.TEXT)
ESCAPE_KINDS = (Kind.TRUTH, Kind.NUMBERS, Kind.MEMORY, Kind.POINTER)


class Reads(enum.Enum):
    """Whose values reach the result. Of its other operands an op takes a shape, dtype or device."""

    ALL = enum.auto()
    FIRST = enum.auto()
    ALL_BUT_FIRST = enum.auto()
    ONE_EACH = enum.auto()  # the nth result has the values of the nth operand


@dataclass(frozen=True, slots=True)
class Parameter:
    """One parameter of an op, from its schema or its Python signature."""

    name: str
    type: str = ""  # as the schema spells it
    default: Any = ...
    is_positional: bool = True
    is_written: bool = False


@dataclass(slots=True, eq=False)
class Op:
    """One function that torch lets the tracer see. `lookup` makes it, and nobody changes it.

    The fields down to `expand` come from the op's entry in `table.py`; the rest come from torch's
    schemas and from how the function is spelled. Rules take the call's arguments as keywords.
    """

    name: str = ""  # one spelling for `add`, `add_`, `__radd__` and `aten.add.Tensor`
    kind: Kind = Kind.TENSORS
    reads: Reads = Reads.ALL

    # Memory
    view: bool = False  # its result may share memory with its first operand
    overwrites: Callable[[Arguments], bool] | None = None  # in place, it leaves no old value
    keeps_values: bool = False  # in place, it changes only a shape or a flag
    updates: Callable[[Arguments], Sequence[str]] | None = None  # what it writes undeclared

    # Values
    rearranges: Callable[..., tuple[int | None, ...]] | None = None  # see `axes.py`
    cost: Callable[..., int] | None = None
    mixes_data: bool = False  # a layer's weight in it is data, and the op no call of that layer
    random: bool = False
    sized_by_values: Callable[[Arguments], bool] | None = None
    counts_rows: Callable[[Arguments], bool] | None = None  # Python learns a size, as in a loop
    routes: bool = False  # it picks among options, as the router of a mixture of experts does
    asserts: bool = False
    returns_nothing: bool = False

    # Gradients
    detaches: bool = False
    needs_autograd: bool = False
    sets_gradients: bool = False
    reads_gradient: bool = False
    sets_grad_mode: bool = False
    adds_hook: bool = False

    # Running on shapes alone
    keeps_shape: bool = False  # its result has the broadcast shape of its operands
    changes_device: Callable[..., Any] | None = None
    device_rule: Callable[[Any], Any] | None = None  # its answer for a tensor on that device
    shape_rule: Callable[..., Any] | None = None
    meta_is_exact: bool = (
        False  # for row-major floats, its meta kernel is as strict as the real one
    )
    has_gates: bool = False  # its weights' sizes are multiples, which a miniature would not keep
    checks_values: bool = False  # it fails on some floats, which only a real run can tell
    check_indices: Callable[..., None] | None = None

    # Does the op's work with other ops, which are traced in its place.
    expand: Callable[..., Any] | None = None

    channels: Callable[..., Any] | None = None  # from `channels/table.py`
    namespace: str = "aten"  # that of all torch's own ops, which depend on their arguments alone
    is_listed: bool = False  # whether it has an entry
    may_be_heavy: bool = False  # without a `cost`: whether it may do multiply-adds all the same
    is_metadata: bool = False
    is_escape: bool = False
    in_place: bool = False
    reflected: bool = False  # `1 - x` is `x.__rsub__(1)`
    takes_functions: bool = False
    overloads: tuple[tuple[Parameter, ...], ...] = ()
    fx_op: str = "call_function"
    fx_target: Any = None
    attribute: str | None = None  # the one that it gets or sets

    @property
    def is_torchs(self) -> bool:
        return self.namespace == "aten"

    @property
    def qualified_name(self) -> str:
        return self.name if self.is_torchs else f"{self.namespace}::{self.name}"

    @property
    def gives_plain_values(self) -> bool:
        """For an escape: whether it gives truth values or numbers, and not memory."""
        return self.kind not in (Kind.MEMORY, Kind.POINTER)

    @property
    def may_leak(self) -> bool:
        """Whether a number that it returns could be a tensor's value."""
        is_predicate = self.is_torchs and self.name.startswith(("is_", "sym_", "has_", "use_"))
        return self.attribute is None and not is_predicate
