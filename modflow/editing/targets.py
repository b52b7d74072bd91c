"""Name the submodules and tensors of a graph module so that fx can write them into its code."""

from __future__ import annotations

import keyword
import re
from collections.abc import Container


def safe_name(target: str, position: int, reserved: Container[str]) -> str:
    """Return a name for a target that fx can write into source code; the target itself if it can.

    A keyword, a quote or a reserved name would break that code. `position` makes a new name unique.
    """
    is_safe = all(
        (part.isidentifier() or part.isdecimal())
        and not keyword.iskeyword(part)
        and not part.startswith("__")
        and part not in reserved
        for part in target.split(".")
    )
    return target if is_safe else f"_{position}_{re.sub(r'[^a-zA-Z0-9]', '_', target)}"
