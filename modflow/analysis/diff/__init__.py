"""Find what changed between two traced models (`modflow.diff`).

`comparison.py` is the entry point, and `summary.py` words the result.
"""

from modflow.analysis.diff.comparison import find_diff
from modflow.analysis.diff.result import Diff  # Saved pickles import it from this package.

__all__ = ["Diff", "find_diff"]
