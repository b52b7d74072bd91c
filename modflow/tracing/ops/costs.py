"""Multiply-adds of matrix products, convolutions, attention and recurrent layers.

A formula takes the shape of the first result, then the call's arguments with an `Extent` for each
tensor. Biases, norms, activations and softmax count as nothing, and masks save nothing.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from modflow.record import Shape

# Torch's other kernels of these kinds have no formula. They are named, not counted as nothing.
_HEAVY = re.compile(
    r"mm($|_)|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|linear|linalg|dot|dist$|kron"
    r"|cholesky|solve|inverse|svd|^qr|^lu|det$|lowrank|matrix_|^cov$|corrcoef|affine_grid"
)
_LIGHT = re.compile(r"norm$|upsample")


@dataclass(frozen=True, slots=True)
class Extent:
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)


def may_be_heavy(name: str) -> bool:
    return bool(_HEAVY.search(name)) and not _LIGHT.search(name)


def product(result: Shape, /, **given: Any) -> int:
    """The left factor is the last tensor but one; what comes before it is added."""
    left = [item for name, item in given.items() if type(item) is Extent and name != "out"][-2]
    return prod(result) * (left.shape[-1] if left.shape else 0)


def reflected_product(result: Shape, /, input: Extent, other: Extent) -> int:
    return prod(result) * other.shape[-1]


def summed_products(result: Shape, /, batch1: Extent, **_: Any) -> int:
    return batch1.size * result[-1]


def grouped_product(result: Shape, /, input: Extent, mat2: Extent, **_: Any) -> int:
    """Each row meets one group's matrix, so an expert counts the tokens routed to it."""
    rows = input.size if len(mat2.shape) == 3 else prod(input.shape[-2:])
    return rows * mat2.shape[-1]


def linear(result: Shape, /, input: Extent, **_: Any) -> int:
    return prod(result) * input.shape[-1]


def bilinear(result: Shape, /, weight: Extent, **_: Any) -> int:
    return prod(result[:-1]) * weight.size


def tensordot(result: Shape, /, **given: Any) -> int:
    left, right = [item for item in given.values() if type(item) is Extent][:2]
    # The summed dimensions are in both operands, and each of the others in one and in the result.
    summed: int = round((left.size * right.size / max(prod(result), 1)) ** 0.5)
    return prod(result) * summed


def einsum(result: Shape, /, **given: Any) -> int:
    """Pair by pair from the left. A pair that sums over nothing is elementwise, and free."""
    equation, *rest = given.values()
    is_listed = isinstance(rest[0], tuple | list)
    operands: Sequence[Extent] = rest[0] if is_listed else [t for t in rest if type(t) is Extent]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sizes = [_sizes(*pair) for pair in zip(inputs.split(","), operands, strict=True)]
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


def _sizes(subscripts: str, operand: Extent) -> dict[str | int, int]:
    """By letter, or by place from the end within `...`. Dimensions of size 1 only broadcast."""
    before, _, after = subscripts.partition("...")
    keys = [*before, *range(len(before) + len(after) - len(operand.shape), 0), *after]
    return {key: size for key, size in zip(keys, operand.shape, strict=True) if size != 1}


def convolution(
    result: Shape, /, input: Extent, weight: Extent, transposed: bool = False, **_: Any
) -> int:
    return (input.size if transposed else prod(result)) * prod(weight.shape[1:])


def transposed_convolution(result: Shape, /, input: Extent, weight: Extent, **_: Any) -> int:
    return convolution(result, input, weight, transposed=True)


def attention(result: Shape, /, query: Extent, key: Extent, **_: Any) -> int:
    return prod(result[:-1]) * key.shape[-2] * (query.shape[-1] + result[-1])


def multi_head_attention(
    result: Shape, /, query: Extent, key: Extent, value: Extent, **given: Any
) -> int:
    width = query.shape[-1]
    projections = (query.size + key.size + value.size + prod(result)) * width
    sources = given["static_k"].shape[1] if given["static_k"] else key.shape[0]
    sources += (given["bias_k"] is not None) + bool(given["add_zero_attn"])
    return projections + 2 * query.size * sources


def recurrent(result: Shape, /, params: Sequence[Extent], **_: Any) -> int:
    """Each token meets each matrix once. That holds for packed sequences too."""
    return prod(result[:-1]) * sum(each.size for each in params if len(each.shape) == 2)


def recurrent_cell(result: Shape, /, w_ih: Extent, w_hh: Extent, **_: Any) -> int:
    return recurrent(result, (w_ih, w_hh))
