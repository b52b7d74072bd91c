"""Rules for matrix products. Each is an elementwise product that is then summed over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase

import torch
from torch import Tensor

from modflow.positions.rules.registry import Call, rule
from modflow.positions.states import State, either, with_ndim
from modflow.tracing import nested


def contract(call: Call, terms: Sequence[tuple[State, str]], result: str) -> State:
    """Return the state of an `einsum`, given each factor with one letter for each dimension.

    A mask in one factor, such as that of attention weights, hides the other factors' elements too.
    """
    algebra = call.algebra
    sizes: dict[str, int] = dict.fromkeys(result, 1)
    for state, letters in terms:
        sizes |= {x: n for x, n in zip(letters, state.shape, strict=True) if sizes.get(x, 1) == 1}
    summed = [letter for letter in sizes if letter not in result]
    mixes = any(
        state.varies_along(*(at for at, x in enumerate(letters) if x in summed))
        for state, letters in terms
    )
    aligned, masks = [], []
    for state, letters in terms:

        def align(x: Tensor, letters: str = letters) -> Tensor:
            order = [letters.index(letter) for letter in sizes if letter in letters]
            return x.permute(order)[
                tuple(slice(None) if each in letters else None for each in sizes)
            ]

        if state.tags:
            aligned.append(algebra.permute(state.without_masks(), align))
        if mixes and (mask := state.zero_mask()) is not None:
            masks.append(align(with_ndim(mask, len(letters))))
        algebra.needed_values |= mixes and state.lacks_values
    shape, dims = tuple(sizes.values()), range(len(result), len(sizes))
    # Each factor is summed by itself first, so that no tag spans the dimensions of several.
    parts = [algebra.reduce(replace(x, shape=shape, zeros=either(*masks)), dims) for x in aligned]
    parts.sort(key=lambda part: not any(tag.dims for tag in part.tags))
    made = algebra.join(parts, shape[: len(result)] + (1,) * len(summed))
    return algebra.permute(made, lambda x: x.reshape(shape[: len(result)]))


def matrix_product(call: Call, left: State, right: State) -> State:
    """Return the state of `left @ right`."""
    batch = ascii_uppercase[: max(len(left.shape), len(right.shape), 2) - 2]
    first, second = (batch + "ij")[-len(left.shape) :], (batch + "jk")[-len(right.shape) :]
    second = "j" if len(right.shape) == 1 else second
    result = batch + "i" * ("i" in first) + "k" * ("k" in second)
    return contract(call, [(left, first), (right, second)], result)


@rule("matmul linalg_matmul mm bmm mv dot vdot addmm baddbmm addmv")
def matmul(call: Call) -> State:
    states = [call.state(value) for value in list(call.given.values())[:2]]
    if "beta" in call.given:
        states = [
            call.of(x)
            for x in ("input", "mat1", "batch1", "mat", "mat2", "batch2", "vec")
            if x in call.given
        ]
    *added, left, right = states[::-1] if call.is_reflected else states
    made = matrix_product(call, left, right)
    if not added or call.given["beta"] == 0:
        return made
    return replace(call.algebra.join([made, *added], call.shape), floor=added[0].floor_mask())


@rule("linear")
def linear(call: Call) -> State:
    x, weight = call.of("input"), call.of("weight")
    if not x.varies_along(-1) and call.has_only("input") and len(x.shape) == len(call.shape):
        return State(call.shape, x.tags)
    if len(weight.shape) == 2:
        weight = replace(
            call.algebra.permute(weight, Tensor.t),
            zeros=None if (mask := weight.zero_mask()) is None else with_ndim(mask, 2).t(),
        )
    return call.algebra.join([matrix_product(call, x, weight), call.of("bias")], call.shape)


@rule("einsum")
def einsum(call: Call) -> State | None:
    equation = call.given.get("equation")
    if not isinstance(equation, str):
        return None
    states = list(map(call.state, nested.tensors_in(call.args)))
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    spare = "".join(chr(0x100 + at) for at in range(max(len(state.shape) for state in states)))

    def spelled(term: str, ndim: int) -> str:
        return term.replace("...", spare[len(spare) - ndim + len(term) - 3 :])

    terms = [spelled(term, len(state.shape)) for term, state in zip(terms, states, strict=True)]
    if any(len({*term}) < len(term) for term in terms):
        return None  # a diagonal
    return contract(call, list(zip(states, terms, strict=True)), spelled(result, len(call.shape)))


@rule("tensordot")
def tensordot(call: Call) -> State | None:
    left, right = map(call.state, nested.tensors_in(call.args)[:2])
    dims = call.given.get("dims")
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not isinstance(dims, list | tuple):
        return None
    first, second = ascii_uppercase[: len(left.shape)], list(ascii_lowercase[: len(right.shape)])
    for ours, theirs in zip(*dims, strict=True):
        second[theirs] = first[ours]
    result = [x for x in (*first, *second) if (x in first) != (x in second)]
    return contract(call, [(left, first), (right, "".join(second))], "".join(result))


@rule("inverse linalg_inv linalg_cholesky linalg_det linalg_svdvals linalg_solve_triangular")
def matrix_function(call: Call) -> State | None:
    """Each element depends on all of its own matrices, and on no others of the batch."""
    if len({tensor.ndim for tensor in call.read}) > 1:
        return None
    count = len(call.shape) - call.read[0].ndim + 2  # the dimensions of one matrix's result
    states = [call.algebra.reduce(call.state(x).without_masks(), [-2, -1]) for x in call.read]
    return call.algebra.join(
        [call.algebra.permute(x, lambda y: y[(..., 0, 0, *[None] * count)]) for x in states],
        call.shape,
    )


@rule("outer")
def outer(call: Call) -> State:
    left, right = (call.state(value) for value in list(call.given.values())[:2])
    return contract(call, [(left, "i"), (right, "j")], "ij")


@rule("cdist")
def distances(call: Call) -> State:
    right = call.algebra.permute(call.of("x2").without_masks(), lambda x: x.mT)
    return matrix_product(call, call.of("x1").without_masks(), right)


@rule("cosine_similarity pairwise_distance")
def similarity(call: Call) -> State:
    states = call.of("x1"), call.of("x2")
    joined = call.algebra.join(states, tuple(torch.broadcast_shapes(*(x.shape for x in states))))
    reduced = call.algebra.reduce(joined, [call.given.get("dim", -1)])
    return call.algebra.permute(reduced, lambda x: x.reshape(call.shape))


@rule("bilinear")
def bilinear(call: Call) -> State | None:
    states = [call.algebra.reduce(call.of(name), [-1]) for name in ("input1", "input2")]
    return call.algebra.join(states, call.shape) if call.has_only("input1", "input2") else None


@rule("grouped_mm transformers::grouped_mm_fallback")
def grouped(call: Call) -> State | None:
    """Each row is multiplied by its expert's matrix. The offsets only say where that changes."""
    rows, matrices = (call.state(value) for value in list(call.given.values())[:2])
    if matrices.tags or len(matrices.shape) != 3:
        return None
    call.read[2:] = []
    return call.algebra.join([call.algebra.reduce(rows, [-1])], call.shape)
