"""Define what `Trace.mixing` and `Trace.receptive_fields` return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from modflow.wording import printable


@dataclass(frozen=True)
class Mixing:
    """A place where different positions of the input come together.

    Attributes:
        path: The innermost module in which it happens, or "" for the model's own `forward`.
        op: The op's name, such as "batch_norm" or "view".
        source: The line that ran the op, or None if only torch's own code was involved.
        doubt: None if the positions do come together. Otherwise why modflow cannot tell.
    """

    path: str
    op: str
    source: str | None
    doubt: str | None = None

    def __str__(self) -> str:
        text = f"{self.path or '<model>'}: {self.op}"
        text += f"  at {self.source}" if self.source else ""
        return printable(f"{text}  (undecided: {self.doubt})" if self.doubt else text)


class ReceptiveField(NamedTuple):
    """The part of the input that one element of a result sees, along each spatial dimension.

    Attributes:
        size: Its extent in input positions, or None where it is the whole input.
        stride: How far it moves from one element to the next, or None after global pooling. It is
            a fraction where the result is finer than the input.
    """

    size: tuple[int | None, ...]
    stride: tuple[float | None, ...]
