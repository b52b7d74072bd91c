"""Makes the module that `Trace.graph_module` returns, which is called a *replay*.

A replay is a `torch.fx.GraphModule` on the model's weights. Its graph repeats the one run that was
traced, with every Python decision and every size that Python read baked in as a constant:

    >>> import modflow, torch
    >>> from torch import nn
    >>> class Net(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.fc = nn.Linear(4, 4)
    ...
    ...     def forward(self, x):
    ...         return self.fc(x) / len(x)
    >>> model = Net()
    >>> replay = modflow.trace(model, (2, 4)).graph_module()
    >>> list(replay.graph.nodes)[2].args
    (fc, 2)
    >>> x = torch.ones(5, 4)
    >>> torch.equal(replay(x), model(x))
    True

The graph divides by 2, which is wrong for a batch of 5. The replay still gets it right, because
each call goes through these steps:

1. The *guard* compares the call with the trace. If nothing that matters differs, the graph runs.
2. Otherwise the *fallback* runs, which is a copy of the model on the same weights. That happens
   here, since the model reads a size and the size has changed.
3. If the user has edited the graph, the fallback would ignore the edit. The fallback is then only
   traced on the new input. If that gives the graph of the first trace, the edited graph runs.
4. Otherwise the call raises a `ModflowError`.

Two calls depart from these steps. If gradients are on and the model controls them in a way that the
graph does not show, the fallback runs; an edited graph runs, but refuses a backward pass. And if an
edit has changed the graph's inputs, the graph runs unchecked.

The guard is not in the graph, so that fx's passes and TorchScript can take the graph as it is.

- `build.py` is the entry point. It makes the runnable graph, the fallback and the guard.
- `module.py` has the replay itself: the steps above, and saving and copying.
- `guard.py` decides whether the graph holds for a call, from what `retracing.py` has found.
- `exporting.py` warns if `torch.export` bypasses the guard where that would object.
- `fallback.py` runs and saves the copy of the model.
- `program.py` turns a graph into a flat list of instructions, to save, run or compare it.

Users save replays with `torch.save`. Read `modflow/saved.py` before you move or rename a class or a
function that it lists, or change the fields of such a class.
"""
