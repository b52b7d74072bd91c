"""What the tracer could not see, and where in the user's code that was."""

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
    """Owns the notes of one run. The same remark about one line is one note, wherever it ran."""

    def __init__(self, calls: CallStack) -> None:
        self._calls, self._first_size_read = calls, ""
        self._scopes: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, scope: str, text: str, place: str = "") -> None:
        self._scopes.setdefault((text, place), {})[scope] = None

    def add_for_model(self, text: str) -> None:
        self.add(self._calls.all[0].scope, text)

    def add_here(self, text: str) -> None:
        self.add(self._calls.current.scope, text, call_site.users_line())

    def size_was_read(self) -> None:
        """Every later size depends on the same values, so only the first place is named."""
        if not call_site.is_only_a_check():
            self._first_size_read = self._first_size_read or call_site.users_line()
            self.add(self._calls.current.scope, SIZED, self._first_size_read)

    def values_were_read(self, op: Op, depends: int, *, in_layer: bool) -> None:
        """Python was handed values with these dependencies."""
        depends &= INPUT | RANDOM if in_layer else ~SIZED_BY_VALUES
        if not depends:
            return
        # Most transformers have a helper ask whether the mask can be dropped. That is worth a
        # note only if it then is, and so reaches nothing.
        if op.kind is Kind.TRUTH and depends == MASK and not call_site.is_in_a_module():
            return
        self.add_here(BRANCH if op.kind is Kind.TRUTH else LEFT_TORCH.format(op.name))

    def lines(self) -> list[str]:
        lines = []
        for (text, place), scopes in self._scopes.items():
            others = f" and {len(scopes) - 1} more" if len(scopes) > 1 else ""
            lines.append(f"{next(iter(scopes))}{others}{f' at {place}' if place else ''}: {text}")
        return lines
