"""Find the values that a transformers config needs for a pruned model, by experiment.

A model's *sizes* are the dimensions of its tensors and the integer attributes of its modules. Each
integer field of the config is doubled in turn, and a weightless model is built. The sizes that
double or halve tell how they depend on the field. For a Llama:

    rows of gate_proj.weight    follow   intermediate_size
    self_attn.head_dim          follows  head_dim
    rows of q_proj.weight       follow   num_attention_heads × head_dim

The pruned model's sizes then give the fields one by one. If `self_attn.head_dim` is still 64 and
`q_proj` has half its rows, `head_dim` stays and `num_attention_heads` is halved.

A field that is unset, such as GPT-2's `n_inner=None`, is first given the value with which the model
stays the same. The result of all this is only a proposal, which `configs.py` proves.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from fractions import Fraction
from itertools import count
from typing import NamedTuple

from torch import nn

from modflow.editing.pruning.config_builds import Field, build_on_meta, fields_read, integers_of
from modflow.tracing import torch_compat


class Size(NamedTuple):
    """A dimension of a module's tensor or, if `dim` is None, an integer attribute of a module."""

    module: str
    name: str
    dim: int | None


def sizes_of(model: nn.Module) -> dict[Size, int]:
    """Return the dimensions of a model's tensors and the integer attributes of its modules."""
    sizes: dict[Size, int] = {}
    for path, module in model.named_modules():
        for _, name, tensor in torch_compat.own_slots(module):
            sizes |= {Size(path, name, dim): size for dim, size in enumerate(tensor.shape)}
        sizes |= {Size(path, name, None): n for name, n in vars(module).items() if type(n) is int}
    return sizes


class FieldEffects:
    """How the sizes of a transformers model depend on the fields of its config.

    Creating one builds a weightless model for each field that the constructor reads.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._sizes = model, sizes_of(build_on_meta(model, {}))
        read, unset = fields_read(model)
        self._defaults: dict[Field, int] = {}  # the value that each unset field stands for
        for field in unset:
            if value := self._default_of(field):
                self._defaults[field] = value
        integers = integers_of(model.config)
        self._values = {field: integers[field] for field in read if integers[field] > 0}
        self._values |= self._defaults
        # For each size, its exponent in each field: 1, -1, or None for any other dependence.
        self._exponents: dict[Size, dict[Field, int | None]] = defaultdict(dict)
        for field in self._values:
            self._measure(field)

    def propose(self, pruned: nn.Module, used: Collection[tuple[str, str]]) -> dict[Field, int]:
        """Return the fields to change, with their values, so that the config fits a pruned model.

        Args:
            used: The attributes that `forward` uses, each as a module's path and a name. Any other
                attribute that pruning has left unchanged may be out of date, and counts last.
        """
        old, new = self._sizes, sizes_of(pruned)
        ratios = {
            size: Fraction(new[size], old[size])
            for size, exponents in self._exponents.items()
            if new.get(size) and None not in exponents.values()
        }
        certain = {
            size: ratio
            for size, ratio in ratios.items()
            if size.dim is not None or ratio != 1 or size[:2] in used
        }
        factors: dict[Field, Fraction] = {}
        while found := self._next_factor(certain, factors) or self._next_factor(ratios, factors):
            factors[found[0]] = found[1]
        values = self._defaults | {
            field: int(self._values[field] * factor)
            for field, factor in factors.items()
            if factor != 1
        }
        expected = self._sizes_with(values) if self._defaults else None
        for field in self._defaults:  # A field stays unset if the model derives the same value.
            others = {other: value for other, value in values.items() if other != field}
            if self._sizes_with(others) == expected:
                values = others
        return values

    def _next_factor(
        self, ratios: Mapping[Size, Fraction], factors: Mapping[Field, Fraction]
    ) -> tuple[Field, Fraction] | None:
        """Return one more field with the factor by which it changes, or None if no size gives one.

        A size gives the factor of a field if those of its other fields are known. Sizes may
        disagree, so the answer is the one that most sizes give.
        """
        votes = Counter[tuple[Field, Fraction]]()
        for size, ratio in ratios.items():
            exponents = self._exponents[size]
            if len(unknown := exponents.keys() - factors.keys()) == 1:
                (field,) = unknown
                for other in exponents.keys() - unknown:
                    ratio /= factors[other] if exponents[other] == 1 else 1 / factors[other]
                factor = ratio if exponents[field] == 1 else 1 / ratio
                if (self._values[field] * factor).denominator == 1:
                    votes[field, factor] += 1
        return max(votes, key=votes.__getitem__, default=None)

    def _measure(self, field: Field) -> None:
        """Record the sizes that follow a field. It is halved if the model refuses its double."""
        for factor in (Fraction(2), Fraction(1, 2)):
            value = self._values[field] * factor
            if value.denominator > 1:
                continue
            if (sizes := self._sizes_with(self._defaults | {field: int(value)})) is not None:
                for size, (old, new) in self._differences(sizes).items():
                    exponent = {factor: 1, 1 / factor: -1}.get(Fraction(new, old))
                    self._exponents[size][field] = exponent
                return

    def _default_of(self, field: Field) -> int | None:
        """Return the value of an unset field that leaves all sizes as they are, if it sets any."""
        taken = set(self._sizes.values())
        trial = next(value for value in count(2, 2) if value not in taken)
        changed = self._differences(self._sizes_with(self._defaults | {field: trial}) or {})
        candidates = Counter(
            old * trial // new
            for size, (old, new) in changed.items()
            if size.dim is not None and new and old * trial % new == 0
        )
        for value, _ in candidates.most_common(2):
            if self._sizes_with(self._defaults | {field: value}) == self._sizes:
                return value
        return None

    def _differences(self, sizes: Mapping[Size, int]) -> dict[Size, tuple[int, int]]:
        """Return the old and the new value of each size that differs from the original's."""
        pairs = ((size, self._sizes.get(size), new) for size, new in sizes.items())
        return {size: (old, new) for size, old, new in pairs if old and old != new}

    def _sizes_with(self, values: Mapping[Field, int]) -> dict[Size, int] | None:
        """Return the sizes of a model with changed fields, or None if it cannot be built."""
        try:
            return sizes_of(build_on_meta(self._model, values))
        except Exception:
            return None
