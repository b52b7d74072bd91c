"""Define what `modflow.match` and `modflow.compare` return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from modflow.analysis.matching import summary
from modflow.analysis.matching.doubts import doubts
from modflow.analysis.matching.pairing import Pairing
from modflow.options import check_flag
from modflow.wording import plural, printable

if TYPE_CHECKING:
    from torch import Tensor


class Match:
    """The layers and loose parameters of one model, paired with those of another.

    Printing it shows the pairs, with repeated blocks once.

    Attributes:
        pairs: The node ids on each side of each pair, such as `(["qkv"], ["q", "k", "v"])`.
        only_a, only_b: The nodes of each model that have no partner.
        choices: Groups of nodes, in the form of `pairs`, that the wiring lets be paired in more
            than one way. They are in neither `pairs` nor `only_a` and `only_b`.
        notes: Reasons why converted weights may not give the first model's results.
    """

    def __init__(self, pairing: Pairing, state_of_b: Callable[[], Mapping[str, Any]]) -> None:
        self._pairing, self._state_of_b = pairing, state_of_b
        self.pairs, self.choices = (
            [(pairing.names(0, ours), pairing.names(1, theirs)) for ours, theirs in groups]
            for groups in (pairing.pairs, pairing.choices)
        )
        self.only_a, self.only_b = (pairing.names(side, pairing.unpaired(side)) for side in (0, 1))
        self.notes = doubts(pairing)

    def convert(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> dict[str, Tensor]:
        """Convert the first model's state dict into one for the second model.

        Tensors are copied, and split, joined, transposed and reshaped as needed. Each entry of
        `notes` is issued as a warning.

        Args:
            strict: Whether a parameter of the second model that has no source is an error.
                Otherwise it is left out.

        Raises:
            ModflowError: If a parameter has no source, or `state_dict` is not the first model's.
        """
        from modflow.porting.conversion import convert  # imports torch

        check_flag("strict", strict)
        return convert(self._pairing, state_dict, self._state_of_b(), self.notes, strict=strict)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data that `json.dumps` accepts."""
        names = ("pairs", "only_a", "only_b", "choices", "notes")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        models = self._pairing.a.record.name, self._pairing.b.record.name
        lines = summary.lines(models, self.pairs, self.choices, (self.only_a, self.only_b))
        return "\n".join(map(printable, [*lines, *(f"note: {note}" for note in self.notes)]))

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class Divergence:
    """A pair whose results disagree. Printing it shows the code that led there in both models.

    Attributes:
        a, b: The node ids in the first and the second model.
        error: The relative error. It is infinite if the shapes differ, or only one side is finite.
    """

    a: str
    b: str
    error: float
    _lines: tuple[str, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines)) or f"{self.a} and {self.b} diverge"


@dataclass(frozen=True, repr=False)
class Comparison:
    """How far the results of two models are apart, pair by pair.

    Attributes:
        errors: The relative error at each compared node of the first model, in execution order.
        first: The earliest pair that disagrees, or None.
        notes: What could not be compared, and other limits of this result.
    """

    errors: dict[str, float]
    first: Divergence | None
    notes: list[str]

    def __repr__(self) -> str:
        largest = max(self.errors.values(), default=0)
        agreed = (
            f"no divergence in {plural(len(self.errors), 'node')}; "
            f"the largest relative error is {largest:.2g}"
        )
        return "\n".join(
            [str(self.first or agreed), *(f"note: {printable(x)}" for x in self.notes)]
        )
