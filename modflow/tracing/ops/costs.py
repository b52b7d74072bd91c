"""Formulas for the multiply-adds of matrix products, convolutions, attention and recurrent layers.

A formula takes the shape of the op's first result, and then the call's arguments by name, with an
`Extent` for each tensor. For `linear` from (8, 16) to (8, 32), each of the 256 results sums 16
products, which gives 4,096. Biases, norms, activations and softmax count as zero, and a mask does
not lower the count.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from modflow.record import Shape
from modflow.tracing.ops.calling import UnsupportedCall, accepts, require

# Built-in ops with such names do multiply-adds. Without a formula their cost is unknown, not zero.
_HEAVY = re.compile(
    r"mm($|_)|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|linear|linalg|dot|dist$|kron"
    r"|cholesky|solve|inverse|svd|^qr|^lu|det$|lowrank|matrix_|^cov$|corrcoef|affine_grid"
)
_LIGHT = re.compile(r"norm$|upsample")


@dataclass(frozen=True, slots=True)
class Extent:
    """Stands for a tensor in a formula's arguments."""

    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)


def apply_formula(
    formula: Callable[..., int], result_shape: Shape, arguments: dict[str, Any]
) -> int | None:
    """Return one call's multiply-adds, or None if the formula does not cover that form of call.

    Any exception other than `UnsupportedCall` is a bug in the formula, and propagates.
    """
    if not accepts(formula, arguments, Extent):
        return None
    try:
        return formula(result_shape, **arguments)
    except UnsupportedCall:
        return None


def may_be_heavy(name: str) -> bool:
    """Return whether a built-in op's name suggests that it does multiply-adds."""
    return bool(_HEAVY.search(name)) and not _LIGHT.search(name)


def product(result: Shape, /, **given: Any) -> int:
    """Count a matrix product. The factors are the last two tensors; an earlier one is added."""
    others = ("out", "beta", "alpha")  # These may be tensors too.
    tensors = [item for name, item in given.items() if type(item) is Extent and name not in others]
    require(len(tensors) >= 2, "two factors")
    left = tensors[-2]
    return prod(result) * (left.shape[-1] if left.shape else 0)


def reflected_product(result: Shape, /, input: Extent, other: Extent) -> int:
    """Count `other @ input`, which Python calls as `input.__rmatmul__(other)`."""
    return prod(result) * other.shape[-1]


def summed_products(result: Shape, /, batch1: Extent, **_: Any) -> int:
    """Count `addbmm`, which sums a batch of products into one matrix."""
    return batch1.size * result[-1]


def grouped_product(result: Shape, /, input: Extent, mat2: Extent, **_: Any) -> int:
    """Count a product in which each row meets one group's matrix, as a token meets its expert's."""
    rows = input.size if len(mat2.shape) == 3 else prod(input.shape[-2:])
    return rows * mat2.shape[-1]


def linear(result: Shape, /, input: Extent, **_: Any) -> int:
    return prod(result) * input.shape[-1]


def bilinear(result: Shape, /, weight: Extent, **_: Any) -> int:
    return prod(result[:-1]) * weight.size


def tensordot(result: Shape, /, **given: Any) -> int:
    """Count `tensordot`, deriving the summed size from the sizes of the operands and the result."""
    tensors = [item for item in given.values() if type(item) is Extent]
    require(len(tensors) >= 2, "two factors")
    left, right = tensors[:2]
    # The summed dimensions are in both operands, and each of the others in one and in the result.
    summed: int = round((left.size * right.size / max(prod(result), 1)) ** 0.5)
    return prod(result) * summed


def einsum(result: Shape, /, equation: str, tensors: Sequence[Extent], **_: Any) -> int:
    """Count the operands pair by pair from the left. A pair that sums over nothing is free."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    is_complete = inputs.count(",") + 1 == len(tensors)
    require(is_complete and all(type(t) is Extent for t in tensors), "a tensor for each term")
    sizes = [_sizes_by_letter(*pair) for pair in zip(inputs.split(","), tensors, strict=True)]
    letters = output if arrow else [letter for letter in inputs if inputs.count(letter) == 1]
    is_batch_kept = not arrow or "..." in output
    kept = {
        k for each in sizes for k in each if (k in letters if isinstance(k, str) else is_batch_kept)
    }
    macs, left = 0, sizes[0]
    for at, right in enumerate(sizes[1:], 2):
        needed = kept.union(*sizes[at:])
        summed = [size for key, size in left.items() if key in right and key not in needed]
        left = {key: size for key, size in (left | right).items() if key in needed}
        macs += prod(left.values()) * prod(summed) if summed else 0
    return macs


def _sizes_by_letter(subscripts: str, operand: Extent) -> dict[str | int, int]:
    """Return an operand's sizes by letter, or by negative position for those under `...`.

    Dimensions of size 1 are left out, because they only broadcast.
    """
    before, _, after = subscripts.partition("...")
    keys = [*before, *range(len(before) + len(after) - len(operand.shape), 0), *after]
    return {key: size for key, size in zip(keys, operand.shape, strict=True) if size != 1}


def convolution(
    result: Shape, /, input: Extent, weight: Extent, transposed: bool = False, **_: Any
) -> int:
    """Count one filter for each element of the result, or of the input if it is transposed."""
    return (input.size if transposed else prod(result)) * prod(weight.shape[1:])


def transposed_convolution(result: Shape, /, input: Extent, weight: Extent, **_: Any) -> int:
    return convolution(result, input, weight, transposed=True)


def attention(result: Shape, /, query: Extent, key: Extent, **_: Any) -> int:
    """Count the two products of attention: queries by keys, and scores by values."""
    return prod(result[:-1]) * key.shape[-2] * (query.shape[-1] + result[-1])


def multi_head_attention(
    result: Shape, /, query: Extent, key: Extent, value: Extent, **given: Any
) -> int:
    """Count the four projections and the two products of attention."""
    width = query.shape[-1]
    projections = (query.size + key.size + value.size + prod(result)) * width
    sources = given["static_k"].shape[1] if given["static_k"] else key.shape[0]
    sources += (given["bias_k"] is not None) + bool(given["add_zero_attn"])
    return projections + 2 * query.size * sources


def recurrent(result: Shape, /, params: Sequence[Extent], **_: Any) -> int:
    """Count each token against each weight matrix once, which holds for packed sequences too."""
    return prod(result[:-1]) * sum(each.size for each in params if len(each.shape) == 2)


def recurrent_cell(result: Shape, /, w_ih: Extent, w_hh: Extent, **_: Any) -> int:
    return recurrent(result, (w_ih, w_hh))
