"""Everything that modflow knows about particular torch ops.

`lookup` turns a function that the tracer sees into an `Op`, from torch's schemas and the entries in
`table/`. A `Signature` adds what follows from one call's arguments, which `binding.py` names. The
other files hold the rules that the entries refer to. Code outside this package asks an `Op` for its
facts, and does not test an op's name.
"""

from modflow.tracing.ops.binding import Operand
from modflow.tracing.ops.entry import Kind, Op, Reads
from modflow.tracing.ops.lookup import lookup, lookup_attribute
from modflow.tracing.ops.signature import Signature, signature_of

__all__ = [
    "Kind",
    "Op",
    "Operand",
    "Reads",
    "Signature",
    "lookup",
    "lookup_attribute",
    "signature_of",
]
