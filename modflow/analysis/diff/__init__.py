"""Find what changed between two traced models (`modflow.diff`).

`comparison.py` is the entry point, and `summary.py` words the result.
"""

from modflow.analysis.diff.comparison import find_diff
from modflow.analysis.diff.result import Changes, Diff  # Saved pickles import `Diff` from here.

__all__ = ["Changes", "Diff", "find_diff"]
