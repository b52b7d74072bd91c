"""What changed between two traces."""

from modflow.analysis.diff.comparison import compare
from modflow.analysis.diff.result import Diff  # saved pickles look for it here

__all__ = ["Diff", "compare"]
