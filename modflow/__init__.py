"""Which named layers of a PyTorch model connect.

Importing modflow does not import torch; tracing does.
"""

__version__ = "0.1.0"

from modflow.analysis.diff import Diff
from modflow.analysis.splitting import Cut, Stage
from modflow.api import compare, diff, layer_graph, load, match, trace
from modflow.channels import ChannelGroup
from modflow.errors import LimitError, ModflowError, TraceError
from modflow.graph import LayerGraph
from modflow.porting.results import Comparison, Divergence, Match
from modflow.positions.results import Mixing, ReceptiveField
from modflow.traced import Trace

__all__ = [
    "ChannelGroup",
    "Comparison",
    "Cut",
    "Diff",
    "Divergence",
    "LayerGraph",
    "LimitError",
    "Match",
    "Mixing",
    "ModflowError",
    "ReceptiveField",
    "Stage",
    "Trace",
    "TraceError",
    "compare",
    "diff",
    "layer_graph",
    "load",
    "match",
    "trace",
]
