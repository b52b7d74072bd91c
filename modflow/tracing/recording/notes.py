"""Collects the notes that tell the user what a trace could not see or had to assume.

A note names a module and, where it is known, a line of the user's code. The texts below are saved
with a graph and printed by `--json`, so programs may rely on them.
"""

from __future__ import annotations

from modflow.tracing.modules.calls import CallStack
from modflow.tracing.ops import Kind, Op
from modflow.tracing.recording import call_site
from modflow.tracing.recording.dataflow import INPUT, MASK, RANDOM, SIZED_BY_VALUES

BRANCH = "a branch was chosen by a tensor's values; another input may differ"
LEFT_TORCH = "values left torch ({}); edges may be missing, and another input may differ"
SIZED = "a size that depends on values was read; another input may differ"
SCRIPTED = "the calls inside a scripted module cannot be seen"
INSIDE_OP = "the functions passed to {} cannot be seen; edges may be missing"
OTHER_THREAD = "it ran in another thread, which cannot be seen; edges may be missing"
ASSUMED = "there are no weights to route by, so {} was assumed to choose each option in turn"
UNFOLLOWED = "it cannot take symbolic values, so it is assumed to read all its arguments"
RANDOM_OUTSIDE_TORCH = "random numbers were drawn outside torch; another run may differ"
UNDONE_WRITE = "a write to a tensor outside the model was undone; if that is a cache, clear it"
LEAKED = (
    "a tensor without values is still held outside the model, as by a cache or a hook; "
    "drop it before the model runs"
)
AUTOCAST = "autocast does not apply to shape-only tensors, so dtypes are those without it"
NOT_A_TENSOR = "a symbolic value was tested for its type; a real run may differ"


class Notes:
    """Owns the notes of one run. Equal texts about one line of code merge into one note."""

    def __init__(self, calls: CallStack) -> None:
        self._calls, self._first_size_read = calls, ""
        self._scopes: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, scope: str, text: str, place: str = "") -> None:
        """Add a note about the module path `scope`. `place` is a line, such as "model.py:88"."""
        self._scopes.setdefault((text, place), {})[scope] = None

    def add_for_model(self, text: str) -> None:
        """Add a note about the model as a whole."""
        self.add(self._calls.all[0].scope, text)

    def add_here(self, text: str) -> None:
        """Add a note about the running module and the running line of the user's code."""
        self.add(self._calls.current.scope, text, call_site.users_line())

    def size_was_read(self) -> None:
        """Note that Python read a size that depends on values, unless it did so for a check.

        Later reads usually follow from the first, so all are reported at the first one's line.
        """
        if not call_site.is_only_a_check():
            self._first_size_read = self._first_size_read or call_site.users_line()
            self.add(self._calls.current.scope, SIZED, self._first_size_read)

    def values_were_read(self, op: Op, depends: int, *, in_layer: bool) -> None:
        """Note a value read, if the values could differ in another run.

        Args:
            depends: The bits of what the values depend on; see `dataflow.py`.
            in_layer: Whether the read is inside a layer. Only inputs and randomness count there.
        """
        depends &= INPUT | RANDOM if in_layer else ~SIZED_BY_VALUES
        if not depends:
            return
        # Most transformers ask in a helper function whether the mask can be dropped. That matters
        # only if the mask is dropped, and `findings.dead_ends` then notes that it reaches nothing.
        if op.kind is Kind.TRUTH and depends == MASK and not call_site.is_in_a_module():
            return
        self.add_here(BRANCH if op.kind is Kind.TRUTH else LEFT_TORCH.format(op.name))

    def lines(self) -> list[str]:
        """Return one line for each note, as in "blocks.0 and 11 more at model.py:88: text"."""
        lines = []
        for (text, place), scopes in self._scopes.items():
            others = f" and {len(scopes) - 1} more" if len(scopes) > 1 else ""
            lines.append(f"{next(iter(scopes))}{others}{f' at {place}' if place else ''}: {text}")
        return lines
