"""Which named layers of a PyTorch model connect.

Importing modflow does not import torch; tracing does.
"""

__version__ = "0.1.0"

from modflow.analysis.diff import Diff
from modflow.analysis.splitting import Cut, Stage
from modflow.api import diff, layer_graph, load, trace
from modflow.channels import ChannelGroup
from modflow.errors import LimitError, ModflowError, TraceError
from modflow.graph import LayerGraph
from modflow.traced import Trace

__all__ = [
    "ChannelGroup",
    "Cut",
    "Diff",
    "LayerGraph",
    "LimitError",
    "ModflowError",
    "Stage",
    "Trace",
    "TraceError",
    "diff",
    "layer_graph",
    "load",
    "trace",
]
