"""All that modflow knows about particular torch ops. No other package tests for an op's name."""

from modflow.tracing.ops.entry import Kind, Op, Reads
from modflow.tracing.ops.lookup import lookup, lookup_attribute
from modflow.tracing.ops.signature import Operand, Signature, SignatureCache

__all__ = [
    "Kind",
    "Op",
    "Operand",
    "Reads",
    "Signature",
    "SignatureCache",
    "lookup",
    "lookup_attribute",
]
