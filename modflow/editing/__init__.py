"""New modules from a trace: parts of the model, the graph as a module, and pruned models.

Unlike the questions in `analysis/`, these need the model itself.

- `parts/` makes what `Trace.extract` returns.
- `standalone/` makes the same as a plain `torch.fx.GraphModule`, for `standalone=True`.
- `replays/` makes what `Trace.graph_module` returns.
- `pruning/` finds the channel groups, and makes what `Trace.prune` returns.
- `copying.py` makes the copy of the model that each of these starts from, and `reach.py`
  decides what that copy may share.
- `sharing.py` keeps the model safe while a part or a replay shares its weights.
- `dry_runs.py` runs such a copy as a test, and undoes the run.
- `methods.py` finds what a module's methods may assign or read.
- `stores.py` finds the objects outside a model to which its code and its hooks may write.
- `sparing.py` restores those objects, and all that they hold, after modflow's own runs.
- `targets.py` makes a path safe for the code of a standalone part or a replay.
- `models.py` and `bases.py` have the helpers and the base classes that all have in common.
"""

from modflow import saved

saved.provide_version_1_modules()  # Python runs this file before it imports any of those.
